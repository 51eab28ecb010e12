"""Real sbatch and srun, on the lab cluster."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from helpers import ask, benchmark, ddlbench, processes_in, wait_for, write_study, write_workload

from ddlbench import InputError, Study, notebook
from ddlbench.analysis.results import rows
from ddlbench.analysis.sections import Analysis
from ddlbench.app.workflow import plan_study
from ddlbench.core import folder as folders
from ddlbench.core.errors import Trouble
from ddlbench.core.lock import is_driven, locked
from ddlbench.core.resources import commit
from ddlbench.launch.execution import execute
from ddlbench.launch.launcher import OpenJob
from ddlbench.launch.queue import Queue
from ddlbench.launch.slurm import Slurm


def real(test):
    """Mark a test that runs on the lab cluster."""
    return pytest.mark.slow(pytest.mark.needs("slurm")(pytest.mark.usefixtures("lab")(test)))


@pytest.fixture
def keys(tmp_path):
    """One short run on two nodes. Verification is off, except where it is the subject."""
    return write_workload(tmp_path, "faulty") | {
        "site": "slurm",
        "implementations": "ddp",
        "workers": 2,
        "workers_per_node": 1,
        "steps": 5,
        "verify": False,
    }


@pytest.fixture
def running_job(lab):
    """The id of a job on lab1 that has nothing to do with ddlbench."""
    job_id = ask("sbatch", "--parsable", "--nodelist=lab1", "--output=/dev/null", "--wrap=sleep 99")
    wait_for(lambda: state_of(job_id) == "RUNNING")
    yield job_id
    ask("scancel", job_id)
    wait_for(lambda: not state_of(job_id))


def state_of(job_id):
    return ask("squeue", "-h", "-j", job_id, "-o", "%T")


@pytest.fixture(scope="module")
def spread(lab, tmp_path_factory, workload):
    """The run and the task folder of each implementation, in a study with an awkward path."""
    out = tmp_path_factory.mktemp("spread") / '50% of $HOME\'s "study" %j'
    names = "pytorch, ddp, horovod, gpipe, pipedream, fsdp, deepspeed, lightning, allreduce"
    keys = {"implementations": names, "workers": 2, "epochs": 2, "zero_stage": 3}
    with pytest.MonkeyPatch.context() as patch:  # as if submitted from inside another job
        patch.setenv("SLURM_NTASKS", "7")
        patch.setenv("SLURM_PROCID", "5")
        runs = benchmark(
            out, **workload, **keys, site="slurm", workers_per_node=1, save_weights=True
        )
    return {run["implementation"]: (run, out / "runs" / run["run_id"]) for run in runs}


@real
@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("ddp", 2),
        pytest.param("horovod", 2, marks=pytest.mark.needs("horovod")),
        ("pipedream", 2),
        ("gpipe", 1),
        ("fsdp", 2),
        pytest.param("deepspeed", 2, marks=pytest.mark.needs("deepspeed")),
        pytest.param("lightning", 2, marks=pytest.mark.needs("lightning")),
        ("allreduce", 2),
    ],
)
def test_a_job_across_nodes(spread, name, nodes):
    run, task_folder = spread[name]
    assert (run["status"], run["nodes"], run["verified"]) == ("ok", nodes, True), run["reason"]
    assert len(json.loads((task_folder / "result.json").read_text())["hosts"]) == nodes
    nodes_and_state = ask("squeue", "-h", "-t", "all", "-j", run["job_id"], "-o", "%D %T")
    assert nodes_and_state == f"{nodes} COMPLETED"
    assert len(list(task_folder.parents[1].glob(f"jobs/{name}-*.log"))) == 1
    assert run["peak_memory_bytes"] > 1e8 and run["eval_samples"] == 37
    if name != "pipedream":
        serial_run, serial_folder = spread["pytorch"]
        assert run["accuracy"] == serial_run["accuracy"]
        weights = torch.load(task_folder / "weights.pt")
        serial_weights = torch.load(serial_folder / "weights.pt")
        torch.testing.assert_close(weights, serial_weights, atol=1e-5, rtol=0)


@real
def test_the_profile_measures_the_link_between_nodes(spread):
    (links,) = spread["pipedream"][1].parents[1].glob("profiles/*/links.json")
    assert json.loads(links.read_text())["between"]["latency_seconds"] > 0


@real
def test_a_replicated_stage_on_unevenly_filled_nodes(tmp_path, keys):
    keys |= {"implementations": "pipedream", "workers": 3, "workers_per_node": 2, "verify": True}
    (run,) = benchmark(tmp_path / "out", **keys, layout="1-2", cuts=2)
    assert (run["status"], run["nodes"], run["verified"]) == ("ok", 2, True), run["reason"]
    assert run["oversubscribed"] == (len(psutil.Process().cpu_affinity()) < 3)


@real
def test_a_killed_rank_is_named_and_the_script_can_be_submitted_again(tmp_path, keys):
    (tmp_path / "FAULT").write_text("os.kill(os.getpid(), 9)")
    (run,) = benchmark(tmp_path / "out", **keys, timeout=100)
    assert (run["status"], run["reason"]) == ("failed", "rank 1 ended: Killed")
    assert processes_in(tmp_path / "out") == []
    (tmp_path / "FAULT").unlink()
    ask("sbatch", next(tmp_path.glob("out/jobs/*.sbatch")))
    wait_for(lambda: not ask("squeue", "-h"))
    assert ddlbench("status", tmp_path / "out").stdout == "1 run: 1 ok\n"


@real
def test_ddlbench_cancel(tmp_path, keys):
    (tmp_path / "FAULT").write_text("time.sleep(100)")
    with ThreadPoolExecutor() as pool:
        driver = pool.submit(benchmark, tmp_path / "out", **keys)
        wait_for((tmp_path / "FAULT.time").exists)
        assert "RUNNING" in ddlbench("status", tmp_path / "out").stdout
        ddlbench("cancel", tmp_path / "out")
    assert [run["status"] for run in driver.result()] == ["cancelled"]
    assert processes_in(tmp_path / "out") == []


@real
@pytest.mark.parametrize(
    ("site", "reason"),
    [
        ("sbatch_options: --time=3-0", "can never start: PENDING (Partition"),
        ("sbatch_options: --constraint=none", "sbatch refused"),
        ("setup: no-such-command", "no-such-command: command not found"),
    ],
)
def test_a_job_that_can_never_start(tmp_path, keys, site, reason):
    (tmp_path / "site.yaml").write_text(site)
    (run,) = benchmark(tmp_path / "out", **keys | {"site": tmp_path / "site.yaml"})
    assert run["status"] == "failed" and reason in run["reason"]
    assert ask("squeue", "-h") == ""


@real
def test_planning_knows_the_cluster(tmp_path, keys):
    plan = plan_study(Study(**keys | {"implementations": "ddp, gpipe", "workers": 4}))
    nodes, cores = plan.unsupported.values()
    assert "needs 4 nodes, and slurm has 3" in nodes and "cannot leave a node" in cores
    (tmp_path / "site.yaml").write_text("partition: gpu")
    with pytest.raises(InputError, match='no partition "gpu"; name one of lab'):
        plan_study(Study(**keys | {"site": tmp_path / "site.yaml"}))
    (tmp_path / "site.yaml").write_text("time_limit: 3 days")
    with pytest.raises(InputError, match="over the partition's limit of 1,440 minutes"):
        plan_study(Study(**keys | {"site": tmp_path / "site.yaml"}))


@real
def test_a_job_that_slurm_has_forgotten_counts_as_ended():
    job = OpenJob(
        name="gone", token="gone", job_id="99999", scheduler="slurm", host="", folder="/s", tasks=[]
    )
    (state,) = Slurm().states([job])
    assert state.ending == "failed"


@real
def test_cancel_spares_a_job_that_was_given_the_same_id(tmp_path, keys):
    """A controller that has lost its state counts from the start again."""
    (tmp_path / "held.yaml").write_text("sbatch_options: --hold")
    out = tmp_path / "out"
    keys |= {"site": tmp_path / "held.yaml", "implementations": "pytorch", "repeats": 2}
    notebook.benchmark(Study(**keys), out, detach=True)
    jobs = {file: json.loads(file.read_text()) for file in out.glob("jobs/open/*.json")}
    lost, relabelled = [file for file, job in jobs.items() if job["tasks"]]
    ask("scancel", jobs[lost]["job_id"])
    unrelated = ask("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    lost.write_text(json.dumps(jobs[lost] | {"job_id": unrelated, "token": lost.stem + "-lost"}))
    lost.rename(lost.with_stem(lost.stem + "-lost"))
    # Some sites overwrite the comment that carries the token. That job is still ours.
    ask("scontrol", "update", f"job={jobs[relabelled]['job_id']}", "comment=billing")
    try:
        assert ddlbench("cancel", out).returncode == 0
        assert ask("squeue", "-h", "-o", "%i") == unrelated
    finally:
        ask("scancel", unrelated)


@real
def test_a_later_job_with_an_allocations_id_does_not_hold_the_study(tmp_path, running_job):
    folder = folders.claim(tmp_path)
    job = OpenJob(
        name="inside",
        token="inside",
        job_id="1234",
        scheduler="local",
        host="another-host",
        folder=str(folder),
        tasks=[],
        allocation=running_job,
    )
    job.save()
    with pytest.raises(Trouble, match=f"running on another-host, inside job {running_job};"):
        Queue(folder).cancel("test")
    an_hour_ago = time.time() - 3600
    os.utime(job.record_path, (an_hour_ago, an_hour_ago))
    Queue(folder).cancel("test")
    assert Queue(folder).jobs == []
    assert state_of(running_job) == "RUNNING"


@real
def test_a_shell_is_not_inside_a_later_job_with_its_id(running_job, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", running_job)
    monkeypatch.setenv("SLURM_JOB_NODELIST", "lab1")
    assert Slurm().enclosing_allocation().job_id == running_job
    monkeypatch.setenv("SLURM_JOB_NODELIST", "lab[2-3]")
    assert Slurm().enclosing_allocation() is None


@real
def test_the_lab_listens_on_loopback_only(lab):
    daemons = [psutil.Process(int(file.read_text())) for file in lab.glob("state/*.pid")]
    assert len(daemons) == 5
    connections = [each for daemon in daemons for each in daemon.net_connections()]
    assert {each.laddr.ip for each in connections if each.status == "LISTEN"} == {"127.0.0.1"}


@real
def test_pack_shares_one_allocation_and_stages_the_data_once_a_node(tmp_path, keys):
    (scratch := tmp_path / "local $disk").mkdir()
    site = {"scratch": "$NODE_DISK", "env": {"NODE_DISK": str(scratch), "NCCL_ALGO": "it's $HOME"}}
    site["env"] |= {"NCCL_SECRET_KEY": "hunter2", "MY_TOKEN": "hunter2"}
    # Were the data read from the study folder, the runs after the first would not find it.
    (tmp_path / "FAULT").write_text(
        "import glob, shutil\n"
        "shutil.rmtree('data', ignore_errors=True)\n"
        "assert len(glob.glob(glob.escape(os.environ['NODE_DISK']) + '/*/*/x_train.npy')) == 1"
    )
    keys |= {"site": write_study(tmp_path / "site.yaml", **site), "workers_per_node": 2}
    keys |= {"implementations": "ddp, gpipe", "cuts": 2, "pack": True, "stage_data": True}
    runs = benchmark(tmp_path / "out", **keys)
    assert [run["reason"] for run in runs] == [None, None]
    assert len({(run["job_id"], run["hosts"]) for run in runs}) == 1
    assert list(scratch.iterdir()) == []
    text = (tmp_path / "out" / "runs" / runs[0]["run_id"] / "result.json").read_text()
    record = json.loads(text)
    assert record["environment"]["NCCL_ALGO"] == "it's $HOME" and "hunter2" not in text
    assert record["resources"]["partition"] == "lab" and record["commit"] == commit()


@real
def test_inside_an_allocation_nothing_is_submitted(tmp_path, keys):
    study = write_study(tmp_path / "s.yaml", **keys)
    code = (
        "import ddlbench, ddlbench.notebook as n; n.benchmark(ddlbench.Study.load('s.yaml'), 'out')"
    )
    # As from an interactive shell: a step that holds the job's cores.
    inside = ["salloc", "--nodes=2", "--ntasks-per-node=2", "srun", "-N1", "-n1", "-c2"]
    done = subprocess.run(
        [*inside, sys.executable, "-c", code], cwd=study.parent, capture_output=True, text=True
    )
    (run,) = rows(tmp_path / "out")
    assert (run["status"], run["hosts"]) == ("ok", "lab1 lab2"), done.stderr
    assert f"Running inside this allocation, job {run['job_id']}." in done.stdout
    assert f"Granted job allocation {run['job_id']}" in done.stderr


@real
def test_each_node_names_the_slow_one(tmp_path, keys):
    (tmp_path / "FAULT").write_text(
        "time.sleep(1.5 if os.environ['SLURMD_NODENAME'] == 'lab2' else 0.5)"
    )
    keys |= {"implementations": "pytorch", "each_node": True, "warmup_steps": 1}
    ask("scontrol", "update", "nodename=lab3", "state=drain", "reason=test")
    try:
        runs = benchmark(tmp_path / "out", **keys | {"repeats": 2}, pack=True)
    finally:
        ask("scontrol", "update", "nodename=lab3", "state=resume")
    assert sorted(run["node"] for run in runs) == ["lab1", "lab1", "lab2", "lab2"]
    assert all(run["hosts"] == run["node"] for run in runs)
    assert len({run["seed"] for run in runs}) == 4
    assert re.search(r"slow: lab2|repeats: lab2", repr(Analysis(tmp_path / "out").findings()), re.I)


@real
def test_a_detached_study_builds_its_own_report_and_can_be_attached(tmp_path, keys, lab):
    (tmp_path / "FAULT").write_text("while os.path.exists(order): time.sleep(0.05)")
    keys |= {"site": str(lab / "site.yaml"), "implementations": "pytorch", "repeats": 2}
    study, out = write_study(tmp_path / "s.yaml", **keys), tmp_path / "out"
    done = ddlbench("run", study, "--out", out, "--detach", cwd=tmp_path)
    assert done.returncode == 0 and "3 jobs are in the queue" in done.stdout, done.stderr
    assert processes_in(tmp_path) == [] and not (out / "report.html").exists()
    assert ddlbench("status", out).stdout.count("PENDING (Dependency)") == 2

    def ctrl_c(queue):
        raise KeyboardInterrupt

    queued = ask("squeue", "-h", "-o", "%i")
    with pytest.raises(KeyboardInterrupt):
        execute(notebook.prepare(Study(**keys), out), out, ctrl_c)
    assert ask("squeue", "-h", "-o", "%i") == queued
    (tmp_path / "FAULT").unlink()
    wait_for(lambda: not ask("squeue", "-h"))
    assert "2 runs: 2 ok" in (out / "report.html").read_text()


@real
def test_the_doctor_passes_a_sound_site_and_gives_the_fix_for_a_broken_environment(tmp_path):
    ask(sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty")
    site = write_study(
        tmp_path / "site.yaml", environments={"gpipe": {"python": "empty/bin/python"}}
    )
    done = ddlbench("doctor", "--site", site, cwd=tmp_path)
    assert re.search(r"all-reduce on 2 nodes +ok +gloo", done.stdout), done.stdout + done.stderr
    assert re.findall(r"(?m)^(.*?) +FAILED .*has no torch", done.stdout) == ["python for gpipe"]
    assert "To fix python for gpipe: name a Python" in done.stdout and done.returncode == 1
    assert re.search(r"data on lab2 +warning", done.stdout)


@real
@pytest.mark.needs("namespaces")
@pytest.mark.parametrize("site", ["slurm", "local"])
def test_a_full_disk(tmp_path, site):
    (disk := tmp_path / "disk").mkdir()
    keys = write_workload(tmp_path, "faulty") | {"site": site, "steps": 5, "verify": False}
    ask("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk)
    try:
        (first,) = benchmark(disk / "out", **keys)
        (tmp_path / "FAULT").write_text(f"os.system('cat /dev/zero > {disk}/filler')")
        kept, run = benchmark(disk / "out", **keys | {"repeats": 2})
        assert kept == first and run["status"] == "failed" and "disk is full" in run["reason"]
        subprocess.run(f"cat /dev/zero > {disk}/more", shell=True, capture_output=True)
        with pytest.raises(OSError, match="No space"):
            benchmark(disk / "out", **keys | {"repeats": 2})
        for path in (tmp_path / "FAULT", disk / "filler"):
            path.unlink()
        kept, run = benchmark(disk / "out", **keys | {"repeats": 2})
        assert kept == first and run["status"] == "ok"
    finally:
        ask("umount", "--lazy", disk)


@real
def test_a_job_whose_sbatch_got_no_answer_is_not_submitted_again(tmp_path, keys, monkeypatch):
    """The real sbatch is called only after the driver has looked for the job in vain."""
    calls = tmp_path / "calls"
    looked = tmp_path / "looked"
    sbatch = tmp_path / "sbatch"
    sbatch.write_text(
        f"""#!/bin/sh
        echo call >> {calls}
        (
            for _ in $(seq 600); do [ -e {looked} ] || sleep 0.1; done
            {shutil.which("sbatch")} "$@"
        ) >/dev/null 2>&1 &
        echo 'Socket timed out on send/recv operation' >&2
        exit 1"""
    )
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def watch(queue):
        if queue.trouble == "sbatch got no answer; looking out for its job":
            looked.touch()

    out = tmp_path / "out"
    execute(notebook.prepare(Study(**keys | {"implementations": "pytorch"}), out), out, watch)
    (run,) = rows(out)
    assert (run["status"], calls.read_text(), looked.exists()) == ("ok", "call\n", True)


def test_a_driver_on_another_host_holds_the_folder_until_its_lease_ends(tmp_path):
    (tmp_path / ".driver.lock").write_text("login2")
    with pytest.raises(InputError, match="on login2"), locked(tmp_path):
        pass
    os.utime(tmp_path / ".driver.lock", (0, 0))
    with locked(tmp_path):
        assert is_driven(tmp_path)
