"""Faults on real Slurm, with each node in a network of its own.

One study lives through them all. Each test grows it by a run, which meets the fault; then the study
is run again and must be complete, with its earlier results untouched and no job submitted twice.
"""

import json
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
from ddlbench.launch.slurm import Slurm

needs = pytest.mark.needs
pytestmark = [pytest.mark.slow, needs("slurm"), needs("namespaces"), needs("accounting")]
HOLD = "while os.path.exists(order): time.sleep(0.05)"


class Growing:
    def __init__(self, folder, lab):
        self.folder, self.out, self.lab = folder, folder / "out", lab
        self.fault, self.marker = folder / "FAULT", folder / "FAULT.time"
        self.keys = write_workload(folder, "faulty") | {"site": "slurm", "implementations": "ddp"}
        self.keys |= {"workers": 2, "workers_per_node": 1, "epochs": 1, "evals_per_epoch": 5}
        self.keys |= {"verify": False}

    def grow(self, fault=None):
        self.keys["repeats"] += 1
        self.finished = self.results()
        self.marker.unlink(missing_ok=True)
        self.first_job = max(self.jobs()) + 1
        if fault:
            self.fault.write_text(fault)

    def run(self, **keys):
        return benchmark(self.out, **self.keys | keys)[-1]

    @contextmanager
    def held(self, **keys):
        """While the new run stands still in the middle of its training."""
        self.grow(HOLD)
        with ThreadPoolExecutor() as pool:
            self.driver = pool.submit(self.run, **keys)
            try:
                wait_for(self.marker.exists)
                yield ask("squeue", "-h", "-o", "%i")
            except BaseException:
                self.fault.unlink(missing_ok=True)
                raise

    def completes(self, jobs):
        self.fault.unlink(missing_ok=True)
        self.run()
        assert {run["status"] for run in rows(self.out)} == {"ok"}
        assert self.results().items() > self.finished.items()
        assert sum(job >= self.first_job for job in self.jobs()) == jobs
        assert processes_in(self.out) == []

    def results(self):
        return {path: path.read_bytes() for path in self.out.glob("runs/*/result.json")}

    def jobs(self):
        return [int(job) for job in ask("squeue", "-h", "-t", "all", "-o", "%i").split()]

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
    study = Growing(tmp_path_factory.mktemp("faults"), cluster)
    first = study.run()
    assert (first["status"], first["hosts"]) == ("ok", "lab1 lab2"), first["reason"]
    return study


@pytest.mark.parametrize(
    ("fault", "keys", "status", "reason"),
    [
        ("os.kill(os.getpid(), 9)", {}, "failed", "rank 1 ended: Killed"),
        ("time.sleep(999)", {"stall_timeout": 25}, "timeout", "no progress for 25 s"),
        ("x = torch.ones(2**29); time.sleep(60)", {"site": "small"}, "out_of_memory", "memory"),
        ("os.system('scancel $SLURM_JOB_ID'); time.sleep(999)", {}, "cancelled", "CANCELLED"),
    ],
    ids=["killed", "hung", "memory", "scancel"],
)
def test_a_fault_in_a_rank(study, fault, keys, status, reason):
    if "site" in keys:
        keys = {
            "site": write_study(study.folder / "s.yaml", name="slurm", sbatch_options="--mem=2G")
        }
    study.grow(fault)
    run = study.run(**keys)
    assert (run["status"], run["samples_per_second"]) == (status, None), run["reason"]
    assert reason in run["reason"] and run["environment_id"]
    if status == "timeout":
        log = study.out / "runs" / run["run_id"] / "logs" / "attempt1" / "rank1.log"
        assert "net.py" in log.read_text()  # the stack shows where it hung
    study.completes(jobs=2)


def test_a_node_set_down(study):
    with study.held():
        ask("scontrol", "update", "nodename=lab2", "state=down", "reason=test")
    run = study.driver.result()
    ask("scontrol", "update", "nodename=lab2", "state=resume")
    assert run["status"] == "failed" and "NODE_FAIL" in run["reason"]
    study.completes(jobs=2)


def test_a_cut_link(study):
    with study.held(stall_timeout=25):
        study.on("lab2", "ip", "link", "set", "eth0", "down")
        study.fault.unlink()
        try:
            wait_for(lambda: rows(study.out)[-1]["status"] != "running")
        finally:
            study.on("lab2", "ip", "link", "set", "eth0", "up")
    assert study.driver.result()["status"] == "timeout"
    study.completes(jobs=2)


def test_a_time_limit_keeps_the_curve(study):
    with study.held() as job:
        ask("scontrol", "update", f"jobid={job}", "endtime=now+1")
    run, curves = study.driver.result(), load_curves(study.out)
    assert run["status"] == "timeout" and "TIMEOUT" in run["reason"]
    assert list(curves[curves.run_id == run["run_id"]].step) == [1, 2]
    study.completes(jobs=2)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_driver_killed_on_either_side_of_sbatch(study, moment):
    study.grow()
    (shim := study.folder / moment).mkdir()
    real = f'{study.lab}/bin/sbatch "$@"\n' * (moment == "after")
    (shim / "sbatch").write_text(f"#!/bin/sh\n{real}kill -9 $PPID\n")
    (shim / "sbatch").chmod(0o755)
    code = f"import ddlbench.notebook as n; n.benchmark(n.Study(**{study.keys}), 'out')"
    env = os.environ | {"PATH": f"{shim}:{os.environ['PATH']}"}
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=study.folder)
    assert done.returncode == -signal.SIGKILL
    (record,) = study.out.glob("jobs/open/*.json")
    assert json.loads(record.read_text())["job_id"] is None
    study.completes(jobs=1)


def test_a_second_driver_is_refused_and_the_first_outlasts_the_controller(study, capsys):
    with study.held():
        with pytest.raises(InputError, match="another ddlbench"):
            study.run()
        controller = psutil.Process(int((study.lab / "state" / "slurmctld.pid").read_text()))
        command, said = controller.cmdline(), []
        controller.terminate()
        wait_for(
            lambda: said.append(capsys.readouterr().out) or "Unable to contact" in "".join(said)
        )
        study.on("hub", "sh", "-c", f"cd {study.lab}/state; setsid -f {' '.join(command)} >&- 2>&-")
        study.fault.unlink()
    assert study.driver.result()["status"] == "ok"
    study.completes(jobs=1)


def test_half_written_records(study):
    study.grow()
    study.keys["repeats"] -= 1
    first, last = (
        study.out / "runs" / run["run_id"] for run in (rows(study.out)[i] for i in (0, -1))
    )
    for path in (last / "result.json", last / "metrics.jsonl", first / "spec.json"):
        path.write_bytes(path.read_bytes()[:50])
    assert "its result.json is damaged" in ddlbench("status", study.out).stdout
    (study.out / "plan.json").write_text("{")
    del study.finished[last / "result.json"]
    study.completes(jobs=1)


def test_a_full_queue_is_waited_for_and_too_long_a_job_is_not(study, tmp_path, capsys):
    def limit(*settings):
        ask("sacctmgr", "--immediate", "modify", "qos", "normal", "set", *settings)

    keys = study.keys | {"implementations": "pytorch", "repeats": 2}
    limit("MaxSubmitJobsPerUser=1", "MaxWall=10", "Flags=DenyOnLimit")
    try:
        with pytest.raises(InputError, match=r"needs 3 jobs and the queue has room for 1\. pack"):
            notebook.benchmark(Study(**keys), tmp_path, detach=True)
        assert not (tmp_path / "jobs").exists()
        assert [run["status"] for run in benchmark(tmp_path, **keys, timeout=100)] == ["ok"] * 2
        assert "MaxSubmitJobPerUserLimit" in capsys.readouterr().out
        run = benchmark(tmp_path, **keys | {"repeats": 3}, timeout="1h")[-1]
        assert run["status"] == "failed" and "MaxWallDurationPerJobLimit" in run["reason"]
    finally:
        limit("MaxSubmitJobsPerUser=-1", "MaxWall=-1")


def test_accounting_remembers_a_job_that_the_queue_has_purged(cluster, tmp_path, monkeypatch):
    job = ask("sbatch", "--parsable", "--hold", "--wrap=true")
    ask("scancel", job)
    wait_for(lambda: "CANCELLED by" in ask("sacct", "-P", "-j", job))
    (tmp_path / "squeue").symlink_to("/bin/true")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert Slurm().states([{"job_id": job, "token": "gone"}])[0].ended == "cancelled"


def test_the_nodes_links_are_their_own_and_shaped(study):
    assert re.search(r"tbf .* rate 200Mbit", study.on("lab1", "tc", "qdisc", "show", "dev", "eth0"))
    assert "10.77." not in ask("ip", "address")
    assert ask("srun", "-w", "lab2", "getent", "ahostsv4", "lab2").startswith("127.0.1.1")


@needs("horovod")
def test_horovod_between_nodes_whose_names_lead_to_loopback(study, tmp_path):
    (run,) = benchmark(tmp_path, **study.keys | {"implementations": "horovod", "repeats": 1})
    assert (run["status"], run["interface"]) == ("ok", "eth0"), run["reason"]
