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

from ddlbench.core import records
from ddlbench.core.records import Record
from ddlbench.core.tasks import Task, load_task
from ddlbench.worker import heartbeat

OUT_OF_MEMORY = re.compile(r"oom[-_]kill|Out Of Memory|exceeded (job )?memory limit", re.I)
_SRUN_TASK_ENDED = re.compile(r"srun: error: .*: tasks? (\d+)[-,\d]*: (.+)")
#: What a job, or a step around us, would impose on our own steps.
_JOB_SHAPE = re.compile(
    r"DDLBENCH_RANK|SRUN_CPUS_PER_TASK|SLURM_(NTASKS.*|NPROCS|\w+_PER_TASK|DIST\w+|\w+_BIND.*)"
    r"|SLURM_(GPUS|CPUS_PER_GPU)"
)
_RESOURCES = (
    *("JOB_PARTITION", "JOB_QOS", "JOB_NODELIST", "JOB_NUM_NODES", "JOB_CPUS_PER_NODE"),
    *("GPUS_ON_NODE", "MEM_PER_NODE", "MEM_PER_CPU", "JOB_ACCOUNT", "CLUSTER_NAME"),
)


def launch(task: Path, python: list[str]) -> int:
    """`python` starts the interpreter: through srun, or once for each rank on this host."""
    if records.is_finished(task):
        return 0
    spec, study, is_srun = load_task(task), task.parents[1], python[0] == "srun"
    records.reset(task)
    job: Record = {"job_id": os.environ["DDLBENCH_JOB"], "commit": spec.commit}
    if spec.partition and spec.profile and not (study / spec.partition).exists():
        profile = records.read(study / spec.profile / "result.json") or {}
        status = profile.get("status", "failed")
        records.end(task, "failed" if status == "ok" else status, _blame(profile), **job)
        return 1
    logs = task / "logs" / f"attempt{records.attempts(task) + 1}"
    job |= {"started_at": time.time(), "resources": _resources() if is_srun else {}}
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    ranks: list[subprocess.Popen] = []
    try:
        logs.mkdir(parents=True)
        records.write(task / "started.json", job)
        ranks = _start(spec, [*python, sys.argv[0], "rank", str(task), logs.name], logs)
        failure = _watch(ranks, spec, logs, stopping)
    except OSError as error:
        is_missing = error.filename == python[0]
        failure = {"status": "unavailable" if is_missing else "failed", "reason": str(error)}
    finally:
        _stop(ranks, gently=is_srun)
    if stopping.is_set():
        return 1  # only the scheduler knows whether this is a cancellation or a time limit
    if records.is_finished(task):
        if failure and spec.verdict:
            verdict = {"verified": False, "reason": failure["reason"], **describe_check(spec)}
            records.write(study / spec.verdict, verdict, replace=False)
        return 0
    failure = failure or {"status": "failed", "reason": "the ranks ended without leaving a result"}
    records.end(task, failure["status"], failure["reason"], **job)
    print(f"ddlbench: {task.name}: {failure['status']}: {failure['reason']}", file=sys.stderr)
    return 1


def _resources() -> Record:
    found = {name: os.environ.get(f"SLURM_{name}") for name in _RESOURCES}
    return {name.removeprefix("JOB_").lower(): value for name, value in found.items() if value}


def describe_check(spec: Task) -> Record:
    usual = {"optimizer": "sgd", "accumulation": 1, "checkpoint": "never"}
    settings = {
        key: getattr(spec.config, key) for key in ("zero_stage", "sharding", "clip", *usual)
    }
    said = {key: value for key, value in settings.items() if value not in (None, usual.get(key))}
    about = {key: getattr(spec.config, key) for key in ("implementation", "workers", "layout")}
    return about | {"settings": ", ".join(f"{key} {value}" for key, value in said.items())}


def _blame(profile: Record) -> str:
    return f"while profiling the model: {profile.get('reason') or 'no partition was stored'}"


def _start(spec: Task, command: list[str], logs: Path) -> list[subprocess.Popen]:
    srun = command[0] == "srun"
    env = {k: v for k, v in os.environ.items() if not _JOB_SHAPE.fullmatch(k)}
    if "SLURM_STEP_ID" in env:  # the driver is itself a step, and holds the cores
        env["SLURM_OVERLAP"] = "1"
    if scratch := os.path.expandvars(spec.scratch or ""):
        binds = env.get("APPTAINER_BIND") or env.get("SINGULARITY_BIND")  # for a container
        paths = [binds, Path(scratch).is_dir() and scratch]
        env["APPTAINER_BIND"] = env["SINGULARITY_BIND"] = ",".join(path for path in paths if path)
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
                command,
                env=env | place,
                stdin=subprocess.DEVNULL if srun else subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for place in places
        ]


def _watch(
    ranks: list[subprocess.Popen], spec: Task, logs: Path, stopping: threading.Event
) -> Record | None:
    """Wait until every rank has finished or one has failed, and say what went wrong."""
    began = moved = looked = time.monotonic()
    pulse, kills = None, _kernel_kills()
    while not stopping.wait(0.05):
        codes, now = [rank.poll() for rank in ranks], time.monotonic()
        if any(codes):
            if not (logs / "error.json").exists():
                stopping.wait(0.5)  # a scheduler that ends a job may reach the ranks first
            return _cause(codes, logs, was_memory_short=_kernel_kills() > kills)
        if None not in codes:
            break
        if spec.timeout and now - began > spec.timeout:
            return {"status": "timeout", "reason": f"not finished after {spec.timeout:g} s"}
        if spec.stall_timeout and now - looked > spec.stall_timeout / 20:
            looked, file = now, logs / heartbeat.FILE
            if (latest := file.exists() and file.stat().st_mtime_ns) != pulse:
                pulse, moved = latest, now
            elif now - moved > spec.stall_timeout * 1.1:  # a beat may be a tenth late
                for rank in ranks:
                    rank.send_signal(signal.SIGUSR1)  # each writes its stack; srun passes it on
                stopping.wait(1)
                reason = (
                    f"no progress for {spec.stall_timeout:g} s; the ranks' logs have their stacks"
                )
                return {"status": "timeout", "reason": reason}
    return None


def _kernel_kills() -> int:
    """How many processes Linux has killed for want of memory."""
    stats = Path("/proc/vmstat")
    found = re.search(r"oom_kill (\d+)", stats.read_text()) if stats.exists() else None
    return int(found[1]) if found else 0


def _cause(codes: list[int | None], logs: Path, was_memory_short: bool) -> Record:
    """The survivors of a rank that was killed report only a lost connection, so it comes first."""
    launcher = (logs / "launcher.log").read_text(errors="replace")
    rank, code = next((rank, code) for rank, code in enumerate(codes) if code)
    how = (
        f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    )
    if ended := _SRUN_TASK_ENDED.search(launcher):
        rank, how = int(ended[1]), f"ended: {ended[2]}"
    is_killed = "kill" in how.lower()
    if OUT_OF_MEMORY.search(launcher) or (is_killed and was_memory_short):
        return {"status": "out_of_memory", "reason": f"rank {rank} was killed for its memory"}
    error = records.read(logs / "error.json")
    log = logs / f"rank{rank}.log"
    output = log.read_text(errors="replace") if log.exists() else launcher
    if error and (error["rank"] == rank or "Traceback" in output):
        return error
    if missing := re.search(r"execve\(\): (.*)", launcher):
        return {"status": "unavailable", "reason": missing[1]}
    said = [x.strip() for x in output.splitlines() if re.search("error|what|errno|fatal", x, re.I)]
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
