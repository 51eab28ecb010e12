"""Runs one task: it starts the ranks, watches them, and makes sure that the task gets an outcome.

    job script -> supervisor -> ranks (started directly, or through srun) -> result.json

When all goes well, rank 0 writes result.json. When a rank dies, stalls or runs out of time, the
supervisor stops the others and writes the cause there instead.

The supervisor uses only the standard library. It can therefore run outside the ranks' container,
and it still works when their torch does not.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from ddlbench.core import folder as folders
from ddlbench.core import records, verdicts
from ddlbench.core.outcomes import Outcome
from ddlbench.core.tasks import RunTask, Task, load_task
from ddlbench.worker import diagnosis, heartbeat
from ddlbench.worker.diagnosis import OUT_OF_MEMORY, Failure
from ddlbench.worker.processes import RankProcesses

__all__ = ["OUT_OF_MEMORY", "launch"]

_POLL_SECONDS = 0.05
#: What a result records of its Slurm job. Each is a variable's name, without the prefix SLURM_.
_ALLOCATION_VARIABLES = (
    "JOB_PARTITION",
    "JOB_QOS",
    "JOB_NODELIST",
    "JOB_NUM_NODES",
    "JOB_CPUS_PER_NODE",
    "GPUS_ON_NODE",
    "MEM_PER_NODE",
    "MEM_PER_CPU",
    "JOB_ACCOUNT",
    "CLUSTER_NAME",
)


def launch(task_folder: Path, python: list[str]) -> int:
    """Run the task unless it has finished already. Return 0 if it has finished, and otherwise 1.

    `python` is the command that starts the ranks' interpreter. It may begin with srun.
    """
    if records.is_finished(task_folder):
        return 0
    task = load_task(task_folder)
    study_folder = task_folder.parents[1]
    records.reset(task_folder)
    start = Outcome(job_id=os.environ["DDLBENCH_JOB"], commit=task.commit)

    if failure := _missing_prerequisite(task, study_folder):
        _record_failure(task_folder, failure, start)
        return 1

    ranks = RankProcesses(task, task_folder, python)
    start["started_at"] = time.time()
    start["resources"] = _slurm_allocation() if ranks.uses_srun else {}
    interrupted = _catch_interruptions()
    failure = _attempt(ranks, start, interrupted)

    if interrupted.is_set():
        # Only the scheduler knows whether this is a cancellation or a time limit. The driver
        # asks it, and records the outcome.
        return 1
    if records.is_finished(task_folder):
        if failure:
            _record_incomplete_check(task, task_folder, failure)
        return 0
    failure = failure or Failure("failed", "the ranks ended without leaving a result")
    _record_failure(task_folder, failure, start)
    print(f"ddlbench: {task_folder.name}: {failure.status}: {failure.reason}", file=sys.stderr)
    return 1


def _attempt(ranks: RankProcesses, start: Outcome, interrupted: threading.Event) -> Failure | None:
    """Start the ranks and watch them. However that ends, none is left running."""
    try:
        ranks.logs.mkdir(parents=True)
        records.write(ranks.task_folder / "started.json", start)
        ranks.start()
        return _watch(ranks, interrupted)
    except OSError as error:
        is_program_missing = error.filename == ranks.python[0]
        return Failure("unavailable" if is_program_missing else "failed", str(error))
    finally:
        ranks.stop()


def _watch(ranks: RankProcesses, interrupted: threading.Event) -> Failure | None:
    """Wait until every rank has finished, or until something goes wrong. Return what went wrong."""
    task = ranks.task
    began = time.monotonic()
    progress = heartbeat.Monitor(ranks.logs, task.stall_timeout)
    earlier_kills = diagnosis.out_of_memory_kills()

    while not interrupted.wait(_POLL_SECONDS):
        exit_statuses = ranks.exit_statuses()
        if all(status == 0 for status in exit_statuses):
            return None

        if any(status not in (None, 0) for status in exit_statuses):
            if not diagnosis.has_error_report(ranks.logs):
                # A scheduler that ends the job may reach the ranks before it reaches us.
                interrupted.wait(0.5)
            was_memory_short = diagnosis.out_of_memory_kills() > earlier_kills
            return diagnosis.cause_of_death(exit_statuses, ranks.logs, was_memory_short)

        if task.timeout and time.monotonic() - began > task.timeout:
            return Failure("timeout", f"not finished after {task.timeout:g} s")

        if progress.has_stalled():
            ranks.ask_for_stacks()
            interrupted.wait(1)
            reason = f"no progress for {task.stall_timeout:g} s; the ranks' logs have their stacks"
            return Failure("timeout", reason)
    return None


def _missing_prerequisite(task: Task, study_folder: Path) -> Failure | None:
    """A task that lacks a record from its profile fails for the reason that the profile did."""
    for prerequisite in task.prerequisites:
        if prerequisite.is_required and not (study_folder / prerequisite.record).exists():
            result = records.read(study_folder / prerequisite.task / "result.json") or {}
            status = result.get("status", "failed")
            cause = result.get("reason") or "no partition was stored"
            return Failure(
                "failed" if status == "ok" else status, f"while profiling the model: {cause}"
            )
    return None


def _record_failure(task_folder: Path, failure: Failure, start: Mapping[str, object]) -> None:
    # `start` is passed as well as stored, because writing started.json may be what failed.
    records.end(task_folder, failure.status, failure.reason, **start)


def _record_incomplete_check(task: Task, task_folder: Path, failure: Failure) -> None:
    """A run is verified after its result is written. A failure at that point leaves the result as
    it is, and gives no verdict either."""
    if not (isinstance(task, RunTask) and task.verdict):
        return
    outcome = folders.outcome(task_folder)
    if path := verdicts.path(task, outcome):
        verdict = verdicts.incomplete(task, outcome, failure.reason)
        records.write(task_folder.parents[1] / path, verdict, replace=False)


def _catch_interruptions() -> threading.Event:
    """The event is set when the scheduler or the user tells this job to stop."""
    interrupted = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: interrupted.set())
    return interrupted


def _slurm_allocation() -> dict[str, str]:
    allocation = {}
    for name in _ALLOCATION_VARIABLES:
        if value := os.environ.get(f"SLURM_{name}"):
            allocation[name.removeprefix("JOB_").lower()] = value
    return allocation
