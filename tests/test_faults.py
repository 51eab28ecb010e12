"""Faults on real Slurm, with each node in a network of its own.

One study lives through them all. In each test its last run meets a fault, which takes exactly one
new job and leaves the earlier results untouched. A run that has failed is tried again by the next
test, so that each test also shows the recovery from the fault before it.
"""

import json
import math
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from helpers import (
    ask,
    benchmark,
    ddlbench,
    lab_cluster,
    processes_in,
    wait_for,
    write_study,
    write_workload,
)

from ddlbench import InputError, Study, load_curves, notebook
from ddlbench.analysis.results import rows
from ddlbench.launch.launcher import OpenJob
from ddlbench.launch.slurm import Slurm

needs = pytest.mark.needs
pytestmark = [pytest.mark.slow, needs("slurm"), needs("namespaces"), needs("accounting")]
HOLD = "while os.path.exists(order): time.sleep(0.05)"


class LongLivedStudy:
    def __init__(self, folder, lab):
        self.folder = folder
        self.lab = lab
        self.out = folder / "out"
        #: The last rank runs the code in this file at its third step, after writing the marker.
        self.fault = folder / "FAULT"
        self.marker = folder / "FAULT.time"
        self.keys = write_workload(folder, "faulty") | {
            "site": "slurm",
            "implementations": "ddp",
            "workers": 2,
            "workers_per_node": 1,
            "epochs": 1,
            "evals_per_epoch": 5,
            "verify": False,
        }

    def begin(self, fault=None):
        """Leave exactly one run to do. It is a new one, unless the last has yet to succeed."""
        if rows(self.out)[-1]["status"] == "ok":
            self.keys["repeats"] += 1
        self.note_the_state()
        self.marker.unlink(missing_ok=True)
        self.fault.unlink(missing_ok=True)
        if fault:
            self.fault.write_text(fault)

    def note_the_state(self):
        self.finished = self.ok_results()
        self.first_job = max(self.job_ids()) + 1

    def run(self, **keys):
        """Run the study, and return its last run."""
        return benchmark(self.out, **self.keys | keys)[-1]

    @contextmanager
    def held(self, **keys):
        """The run stands still in the middle of its training. This gives its job's id."""
        self.begin(HOLD)
        with ThreadPoolExecutor() as pool:
            self.driver = pool.submit(self.run, **keys)
            try:
                wait_for(self.marker.exists)
                yield ask("squeue", "-h", "-o", "%i")
            except BaseException:
                self.fault.unlink(missing_ok=True)
                raise

    def assert_unharmed(self, new_jobs=1):
        assert self.ok_results().items() >= self.finished.items()
        assert sum(job_id >= self.first_job for job_id in self.job_ids()) == new_jobs
        wait_for(lambda: processes_in(self.out) == [], seconds=30)

    def assert_completes(self, new_jobs=1):
        self.fault.unlink(missing_ok=True)
        self.run()
        assert {run["status"] for run in rows(self.out)} == {"ok"}
        assert len(self.ok_results()) == len(self.finished) + 1
        self.assert_unharmed(new_jobs)
        assert processes_in(self.out) == []

    def ok_results(self):
        run_ids = [run["run_id"] for run in rows(self.out) if run["status"] == "ok"]
        paths = [self.out / "runs" / run_id / "result.json" for run_id in run_ids]
        return {path: path.read_bytes() for path in paths}

    def job_ids(self):
        return [int(job_id) for job_id in ask("squeue", "-h", "-t", "all", "-o", "%i").split()]

    def stall_timeout(self):
        """Well above the time of a whole healthy run on this machine, start-up included."""
        result = json.loads(next(iter(self.ok_results().values())))
        return max(10, math.ceil(2 * (result["ended_at"] - result["started_at"])))

    def on(self, node, *command):
        pid = (self.lab / "state" / f"{node}.holder.pid").read_text()
        return ask("nsenter", f"--target={pid}", "--net", *command)


@pytest.fixture(scope="module")
def cluster():
    memory = ["JobAcctGatherType=jobacct_gather/linux", "JobAcctGatherParams=OverMemoryKill"]
    memory += ["SelectTypeParameters=CR_Core_Memory", "DefMemPerCPU=8000"]
    conf = [*memory, "JobAcctGatherFrequency=task=1", "MinJobAge=3600"]
    options = [
        "--namespaces",
        "--accounting",
        "--rate=200mbit",
        *(f"--conf={line}" for line in conf),
    ]
    with lab_cluster(*options) as folder:
        yield folder


@pytest.fixture(scope="module")
def study(cluster, tmp_path_factory):
    study = LongLivedStudy(tmp_path_factory.mktemp("faults"), cluster)
    first = study.run()
    assert (first["status"], first["hosts"]) == ("ok", "lab1 lab2"), first["reason"]
    return study


def assert_cut_short(run, status, reason):
    assert (run["status"], run["samples_per_second"]) == (status, None), run["reason"]
    assert reason in run["reason"] and run["environment_id"]


def test_a_killed_rank(study):
    study.begin("os.kill(os.getpid(), 9)")
    assert_cut_short(study.run(), "failed", "rank 1 ended: Killed")
    study.assert_unharmed()


def test_a_hung_rank(study):
    study.begin("time.sleep(999)")
    seconds = study.stall_timeout()
    run = study.run(stall_timeout=seconds)
    assert_cut_short(run, "timeout", f"no progress for {seconds} s")
    latest_logs = max((study.out / "runs" / run["run_id"] / "logs").iterdir())
    assert "net.py" in (latest_logs / "rank1.log").read_text()  # the stack shows where it hung
    study.assert_unharmed()


def test_a_rank_that_takes_too_much_memory(study):
    study.begin("x = torch.ones(2**29); time.sleep(60)")
    site = write_study(study.folder / "s.yaml", name="slurm", sbatch_options="--mem=2G")
    assert_cut_short(study.run(site=site), "out_of_memory", "memory")
    study.assert_unharmed()


def test_scancel(study):
    study.begin("os.system('scancel $SLURM_JOB_ID'); time.sleep(999)")
    assert_cut_short(study.run(), "cancelled", "CANCELLED")
    study.assert_unharmed()


def test_a_node_set_down(study):
    with study.held():
        ask("scontrol", "update", "nodename=lab2", "state=down", "reason=test")
    run = study.driver.result()
    ask("scontrol", "update", "nodename=lab2", "state=resume")
    assert run["status"] == "failed" and "NODE_FAIL" in run["reason"]
    study.assert_unharmed()


def test_a_cut_link(study):
    with study.held(stall_timeout=study.stall_timeout()):
        study.on("lab2", "ip", "link", "set", "eth0", "down")
        study.fault.unlink()
        try:
            wait_for(lambda: rows(study.out)[-1]["status"] != "running")
        finally:
            study.on("lab2", "ip", "link", "set", "eth0", "up")
    assert study.driver.result()["status"] == "timeout"
    study.assert_unharmed()


def test_a_time_limit_keeps_the_curve(study):
    with study.held() as job:
        ask("scontrol", "update", f"jobid={job}", "endtime=now+1")
    run = study.driver.result()
    curves = load_curves(study.out)
    assert run["status"] == "timeout" and "TIMEOUT" in run["reason"]
    assert list(curves[curves.run_id == run["run_id"]].step) == [1, 2]
    study.assert_completes(new_jobs=2)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_driver_killed_on_either_side_of_sbatch(study, moment):
    study.begin()
    (shim := study.folder / moment).mkdir()
    real = f'{study.lab}/bin/sbatch "$@"\n' if moment == "after" else ""
    (shim / "sbatch").write_text(f"#!/bin/sh\n{real}kill -9 $PPID\n")
    (shim / "sbatch").chmod(0o755)
    code = f"import ddlbench.notebook as n; n.benchmark(n.Study(**{study.keys}), 'out')"
    env = os.environ | {"PATH": f"{shim}:{os.environ['PATH']}"}
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=study.folder)
    assert done.returncode == -signal.SIGKILL
    (record,) = study.out.glob("jobs/open/*.json")
    assert json.loads(record.read_text())["job_id"] is None
    study.assert_completes()


def test_a_second_driver_is_refused_and_the_first_outlasts_the_controller(study, capsys):
    with study.held():
        with pytest.raises(InputError, match="another ddlbench"):
            study.run()
        controller = psutil.Process(int((study.lab / "state" / "slurmctld.pid").read_text()))
        command = controller.cmdline()
        controller.terminate()
        wait_for(lambda: "Unable to contact" in capsys.readouterr().out)
        study.on("hub", "sh", "-c", f"cd {study.lab}/state; setsid -f {' '.join(command)} >&- 2>&-")
        study.fault.unlink()
    assert study.driver.result()["status"] == "ok"
    study.assert_completes()


def test_half_written_records(study):
    study.run()
    study.note_the_state()
    task_folders = [study.out / "runs" / run["run_id"] for run in rows(study.out)]
    first, last = task_folders[0], task_folders[-1]
    for path in (last / "result.json", last / "metrics.jsonl", first / "spec.json"):
        path.write_bytes(path.read_bytes()[:50])
    assert "its result.json is damaged" in ddlbench("status", study.out).stdout
    (study.out / "plan.json").write_text("{")
    del study.finished[last / "result.json"]
    study.assert_completes()


def test_a_full_queue_is_waited_for_and_too_long_a_job_is_not(study, tmp_path, capsys):
    def limit(*settings):
        ask("sacctmgr", "--immediate", "modify", "qos", "normal", "set", *settings)

    keys = study.keys | {"implementations": "pytorch", "repeats": 2}
    refusal = r"needs 3 jobs, and the queue takes only 1 more\. .* pack: true, which needs 2"
    limit("MaxSubmitJobsPerUser=1", "MaxWall=10", "Flags=DenyOnLimit")
    try:
        with pytest.raises(InputError, match=refusal):
            notebook.benchmark(Study(**keys), tmp_path, detach=True)
        assert not (tmp_path / "jobs").exists()
        assert [run["status"] for run in benchmark(tmp_path, **keys, timeout=100)] == ["ok"] * 2
        assert "MaxSubmitJobPerUserLimit" in capsys.readouterr().out
        run = benchmark(tmp_path, **keys | {"repeats": 3}, timeout="1h")[-1]
        assert run["status"] == "failed" and "MaxWallDurationPerJobLimit" in run["reason"]
    finally:
        limit("MaxSubmitJobsPerUser=-1", "MaxWall=-1")


def test_accounting_remembers_a_job_that_the_queue_has_purged(cluster, tmp_path, monkeypatch):
    (folder := tmp_path / 'it\'s "50%" | more').mkdir()
    job_id = ask("sbatch", "--parsable", "--hold", f"--chdir={folder}", "--wrap=true")
    ask("scancel", job_id)
    # The folder reaches the accounts a few seconds after the state.
    query = ["sacct", "-P", "-j", job_id, "--format=State,WorkDir"]
    wait_for(lambda: re.search("CANCELLED by .*more", ask(*query)))
    (tmp_path / "squeue").symlink_to("/bin/true")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    fields = {"name": "gone", "job_id": job_id, "scheduler": "slurm", "host": "", "tasks": []}
    ours = OpenJob(token="ours", folder=str(folder), **fields)
    of_another_study = OpenJob(token="another", folder=str(tmp_path), **fields)
    assert Slurm().states([ours])[0].ending == "cancelled"
    assert Slurm().states([of_another_study])[0].detail == "left the queue"


def test_the_nodes_links_are_their_own_and_shaped(study):
    assert re.search(r"tbf .* rate 200Mbit", study.on("lab1", "tc", "qdisc", "show", "dev", "eth0"))
    assert "10.77." not in ask("ip", "address")
    assert ask("srun", "-w", "lab2", "getent", "ahostsv4", "lab2").startswith("127.0.1.1")


@needs("horovod")
def test_horovod_between_nodes_whose_names_lead_to_loopback(study, tmp_path):
    (run,) = benchmark(tmp_path, **study.keys | {"implementations": "horovod", "repeats": 1})
    assert (run["status"], run["interface"]) == ("ok", "eth0"), run["reason"]
