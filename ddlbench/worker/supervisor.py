"""Starts a task's ranks and makes sure that it ends with a record. Standard library only."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from ddlbench import records
from ddlbench.records import Record
from ddlbench.spec import Spec

_SRUN_TASK_ENDED = re.compile(r"srun: error: .*: tasks? (\d+)[-,\d]*: (.+)")


def launch(task: Path, srun: list[str]) -> int:
    """With no srun command, the ranks are processes on this machine."""
    if records.is_finished(task):
        return 0
    spec, study = Spec.load(task), task.parents[1]
    records.reset(task)
    job: Record = {"job_id": os.environ["SLURM_JOB_ID"] if srun else str(os.getppid())}
    if spec.partition and spec.profile and not (study / spec.partition).exists():
        profile = records.read(study / spec.profile / "result.json") or {}
        records.end(
            task, profile.get("status", "failed").replace("ok", "failed"), _blame(profile), **job
        )
        return 1
    logs = task / "logs" / f"attempt{len(list(task.glob('logs/attempt*'))) + 1}"
    logs.mkdir(parents=True)
    job["started_at"] = time.time()
    records.write(task / "started.json", job)

    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    ranks = _start(spec, [sys.executable, sys.argv[0], "rank", str(task), logs.name], srun, logs)
    try:
        failure = _watch(ranks, spec, logs, stopping)
    finally:
        _stop(ranks, gently=bool(srun))
    if stopping.is_set():
        return 1  # only the scheduler knows whether this is a cancellation or a time limit
    if records.is_finished(task):
        if failure and spec.verdict:
            verdict = {"verified": False, "reason": failure["reason"], **describe_check(spec)}
            records.write(study / spec.verdict, verdict, replace=False)
        return 0
    failure = failure or {"status": "failed", "reason": "the ranks ended without leaving a result"}
    records.end(task, failure["status"], failure["reason"], **job)
    print(f"{task.name}: {failure['status']}: {failure['reason']}", file=sys.stderr)
    return 1


def describe_check(spec: Spec) -> Record:
    return {key: getattr(spec.config, key) for key in ("implementation", "workers", "layout")}


def _blame(profile: Record) -> str:
    return f"while profiling the model: {profile.get('reason') or 'no partition was stored'}"


def _start(spec: Spec, command: list[str], srun: list[str], logs: Path) -> list[subprocess.Popen]:
    env = {k: v for k, v in os.environ.items() if not k.startswith("DDLBENCH_RANK")}
    cores = spec.config.threads * spec.config.workers // spec.processes
    env.update(OMP_NUM_THREADS=str(cores), MKL_NUM_THREADS=str(cores), PYTHONFAULTHANDLER="1")
    if srun and spec.config.nodes > 1:
        # Slurm's node names need not resolve; the addresses that it uses itself do.
        query = ["scontrol", "--oneliner", "show", "node", os.environ["SLURM_JOB_NODELIST"]]
        nodes = subprocess.run(query, capture_output=True, text=True, check=False).stdout
        pairs = re.findall(r"NodeName=(\S+).*? NodeAddr=(\S+)", nodes)[:2]
        env["DDLBENCH_NODES"] = " ".join(f"{name}={address}" for name, address in pairs)
    places = [{}] if srun else [{"DDLBENCH_RANK": str(rank)} for rank in range(spec.processes)]
    with (logs / "launcher.log").open("a") as log:
        return [
            subprocess.Popen(
                [*srun, *command],
                env=env | place,
                stdin=subprocess.DEVNULL if srun else subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for place in places
        ]


def _watch(
    ranks: list[subprocess.Popen], spec: Spec, logs: Path, stopping: threading.Event
) -> Record | None:
    """Wait until every rank has finished or one has failed, and say what went wrong."""
    deadline = time.monotonic() + (spec.timeout or float("inf"))
    while not stopping.wait(0.05):
        codes = [rank.poll() for rank in ranks]
        if any(codes):
            if not (logs / "error.json").exists():
                stopping.wait(0.5)  # a scheduler that ends a job may reach the ranks first
            return _cause(codes, logs)
        if None not in codes:
            break
        if time.monotonic() > deadline:
            return {"status": "timeout", "reason": f"not finished after {spec.timeout:g} s"}
    return None


def _cause(codes: list[int | None], logs: Path) -> Record:
    """The survivors of a rank that was killed report only a lost connection, so it comes first."""
    launcher = (logs / "launcher.log").read_text(errors="replace")
    rank, code = next((rank, code) for rank, code in enumerate(codes) if code)
    how = (
        f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    )
    if ended := _SRUN_TASK_ENDED.search(launcher):
        rank, how = int(ended[1]), f"ended: {ended[2]}"
    if re.search(r"oom[-_]kill|Out Of Memory", launcher):
        return {"status": "out_of_memory", "reason": f"Slurm killed rank {rank} for its memory"}
    error = records.read(logs / "error.json")
    log = logs / f"rank{rank}.log"
    output = log.read_text(errors="replace") if log.exists() else launcher
    if error and (error["rank"] == rank or "Traceback" in output):
        return error
    said = [line.strip() for line in output.splitlines() if re.search("error|what", line, re.I)]
    return {"status": "failed", "reason": "; ".join([f"rank {rank} {how}", *said[:1]])[:500]}


def _stop(ranks: list[subprocess.Popen], gently: bool) -> None:
    """End each rank with whatever it started. srun has to be asked, so that it ends its tasks."""
    for rank in ranks:
        if gently and rank.poll() is None:
            rank.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                rank.wait(10)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(rank.pid, signal.SIGKILL)
        rank.wait()
