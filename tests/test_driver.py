"""The driver on a login node: signals, limits on its address space, and its memory."""

import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import made_up
import psutil
import pytest
from driver_memory import TARGET_BYTES, resident_bytes
from helpers import (
    ROOT,
    ask,
    ddlbench,
    processes_in,
    restore_signals,
    start_ddlbench,
    wait_for,
    write_study,
    write_workload,
)
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from ddlbench.analysis.report import CHART
from ddlbench.analysis.results import rows
from ddlbench.study.names import torchvision_names_in_source
from ddlbench.workloads.models import torchvision_names

pytestmark = pytest.mark.slow
GIB = 2**30
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def on_slurm(test):
    return pytest.mark.needs("slurm")(pytest.mark.usefixtures("empty_queue")(test))


@pytest.fixture
def empty_queue(lab):
    yield
    if ids := queued():
        ask("scancel", *ids)
    wait_for(lambda: not queued())


def queued():
    return ask("squeue", "-h", "-o", "%i").split()


def study_file(folder, **changes):
    keys = write_workload(folder, "faulty") | {"steps": 5, "verify": False}
    return write_study(folder / "s.yaml", **keys | changes)


def held_study(folder, **changes):
    """Its one job stays in the queue until it is released."""
    (folder / "held.yaml").write_text("sbatch_options: --hold")
    return study_file(folder, site="held.yaml", **changes)


def wait_until_followed(out):
    def has_job_id():
        return any(json.loads(it.read_text())["job_id"] for it in out.glob("jobs/open/*.json"))

    wait_for(has_job_id)


@contextmanager
def ended_afterwards(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


def driving(study, out):
    return ended_afterwards(start_ddlbench("run", study, "--out", out, **PIPES))


def wait_until_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, processes)))


def statuses(out):
    return [run["status"] for run in rows(out)]


# Signals.


@on_slurm
def test_jobs_outlive_sigterm_and_sighup_and_are_taken_over(tmp_path):
    study, out = held_study(tmp_path), tmp_path / "my study"
    for number in (signal.SIGTERM, signal.SIGHUP):
        with driving(study, out) as driver:
            while not driver.stdout.readline().startswith("Waiting"):
                assert driver.poll() is None
            family = psutil.Process(driver.pid).children(recursive=True)
            driver.send_signal(number)
            _, said = driver.communicate(timeout=120)
        assert driver.returncode == 143 and "Traceback" not in said
        assert f"run the same command with --out '{out}'" in said
        wait_until_gone(family)
        assert (len(queued()), statuses(out)) == (1, ["pending"])
        # Otherwise another login node would have to wait for the lease to run out.
        assert [file.read_text() for file in out.glob(".*.lock")] == ["", ""]
    (job_id,) = queued()
    ask("scontrol", "release", job_id)
    assert ddlbench("run", study, "--out", out).returncode == 0
    assert [(run["status"], run["job_id"]) for run in rows(out)] == [("ok", job_id)]


@on_slurm
def test_ctrl_c_cancels_the_jobs(tmp_path):
    out = tmp_path / "out"
    with driving(held_study(tmp_path), out) as driver:
        wait_until_followed(out)
        os.killpg(driver.pid, signal.SIGINT)
        driver.communicate(timeout=120)
    assert (driver.returncode, queued(), statuses(out)) == (130, [], ["cancelled"])


def test_sigterm_stops_the_processes_of_a_local_study(tmp_path):
    study, out = study_file(tmp_path), tmp_path / "out"
    (tmp_path / "FAULT").write_text("time.sleep(600)")
    with driving(study, out) as driver:
        wait_for((tmp_path / "FAULT.time").exists)
        driver.terminate()
        _, said = driver.communicate(timeout=120)
    assert (driver.returncode, statuses(out)) == (143, ["cancelled"]) and "go on" not in said
    wait_for(lambda: not processes_in(out))


@on_slurm
@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, "pending"), (signal.SIGHUP, "pending"), (signal.SIGINT, "cancelled")],
)
def test_only_ctrl_c_makes_papermill_cancel_the_jobs(tmp_path, number, status):
    out = tmp_path / "out"
    command = [sys.executable, "-m", "papermill", ROOT / "notebooks" / "3_benchmark.ipynb"]
    command += [tmp_path / "done.ipynb", "-p", "out", out, "-p", "study_file", held_study(tmp_path)]
    started = subprocess.Popen(
        command,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        preexec_fn=restore_signals,
    )
    with ended_afterwards(started) as papermill:
        wait_until_followed(out)
        family = psutil.Process(papermill.pid).children(recursive=True)
        papermill.send_signal(number)
        papermill.wait(timeout=120)
    wait_until_gone(family)
    assert (statuses(out), len(queued())) == ([status], status == "pending")


def test_slurms_commands_outlive_a_signal_to_the_drivers_process_group(tmp_path):
    """ipykernel sends one as papermill shuts it down, which is while the jobs are cancelled."""
    command = tmp_path / "slow-command"
    command.write_text('#!/bin/bash\nkill -TERM -- "-$PPID"\necho finished\n')
    command.chmod(0o755)
    program = (
        "import signal, sys\n"
        "from ddlbench.launch.slurm_commands import call\n"
        "signal.signal(signal.SIGTERM, lambda *_: print('signalled'))\n"
        "answer = call(sys.argv[1])\n"
        "print(answer.returncode, answer.stdout)"
    )
    driver = subprocess.run(
        [sys.executable, "-c", program, command], start_new_session=True, check=True, **PIPES
    )
    assert driver.stdout.split() == ["signalled", "0", "finished"]


@on_slurm
@pytest.mark.parametrize("function", ["notebook.benchmark", "run"])
@pytest.mark.parametrize(("action", "status"), [("shut down", "pending"), ("stop", "cancelled")])
def test_jupyter_cancels_the_jobs_with_its_stop_button_only(tmp_path, function, action, status):
    class ThisPython(KernelManager):
        kernel_spec = KernelSpec(
            argv=[sys.executable, "-m", "ipykernel", "-f", "{connection_file}"]
        )

    out = tmp_path / "out"
    manager = ThisPython(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready()
        study = f"Study.load({str(held_study(tmp_path))!r})"
        cell = f"from ddlbench import Study, notebook, run; {function}({study}, '{out}')"
        request = client.execute(cell)
        wait_until_followed(out)
        if action == "stop":
            manager.interrupt_kernel()
            # A kernel that started slowly has answered the greeting more than once.
            replies = iter(lambda: client.get_shell_msg(timeout=120), None)
            reply = next(it for it in replies if it["parent_header"]["msg_id"] == request)
            assert reply["content"]["ename"] == "KeyboardInterrupt"
    finally:
        manager.shutdown_kernel()
        client.stop_channels()
    assert (statuses(out), len(queued())) == ([status], status == "pending")


# Memory.


@on_slurm
def test_the_driver_is_small_and_a_killed_kernel_is_explained(tmp_path):
    """torchvision's names are known only to torchvision, which must still stay out of memory."""
    out = tmp_path / "out"
    study = held_study(tmp_path, models="squeezenet1_1", datasets="cifar10", synthetic=True)
    with driving(study, out) as driver:
        wait_until_followed(out)
        assert resident_bytes(driver.pid) < TARGET_BYTES
        children = psutil.Process(driver.pid).children()
        (kernel,) = [child for child in children if "ipykernel" in " ".join(child.cmdline())]
        kernel.kill()
        _, said = driver.communicate(timeout=120)
    assert (driver.returncode, said.count("\n")) == (1, 1), said
    assert "the kernel that runs 3_benchmark.ipynb was killed" in said
    assert (len(queued()), statuses(out)) == (1, ["pending"])


def test_the_names_in_torchvisions_source_are_those_that_it_registers():
    assert torchvision_names_in_source() == sorted(torchvision_names())


def test_a_model_that_kills_the_planning_process_is_explained(tmp_path):
    study = study_file(tmp_path, models="fatal.py:build")
    (tmp_path / "fatal.py").write_text(
        "import os\ndef build(shape, classes): os.kill(os.getpid(), 9)"
    )
    done = ddlbench("run", study, "--out", tmp_path / "out")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert "the process that plans the study was killed" in done.stderr


def limited_to(size):
    return lambda: resource.setrlimit(resource.RLIMIT_AS, (size, size))


@on_slurm
@pytest.mark.parametrize("gibibytes", [4, 64])
def test_a_study_ends_with_a_report_under_a_limit_on_the_address_space(tmp_path, gibibytes):
    study, out = study_file(tmp_path, site="slurm"), tmp_path / "out"
    limit = limited_to(gibibytes * GIB)
    done = ddlbench("run", study, "--out", out, preexec_fn=limit, cwd=tmp_path)
    assert (done.returncode, done.stderr, statuses(out)) == (0, "", ["ok"])
    page = (out / "report.html").read_text()
    assert "Throughput against workers" in page and "window.vegaEmbed" in page
    assert CHART in (out / "notebooks" / "4_analysis.ipynb").read_text()
    assert not list(tmp_path.glob("core*"))


def test_export_without_the_renderer_saves_the_tables_and_says_what_is_missing(tmp_path):
    made_up.add(tmp_path / "study", "pytorch", 1, [100, 101])
    done = ddlbench(
        "report", "study", "--export", "files", preexec_fn=limited_to(8 * GIB), cwd=tmp_path
    )
    assert done.returncode == 1 and "does not run under `ulimit -v 8388608`" in done.stderr
    assert {file.suffix for file in (tmp_path / "files").iterdir()} == {".csv", ".md"}
    assert (tmp_path / "study" / "report.html").exists()
