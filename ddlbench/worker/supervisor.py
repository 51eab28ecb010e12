"""Runs one task: it starts the ranks, watches them, and makes sure that the task gets an outcome.

    job script -> supervisor -> ranks (started directly, or through srun) -> result.json

When all goes well, rank 0 writes result.json. When a rank dies, stalls or runs out of time, the
supervisor stops the others and writes the cause there instead.

The supervisor uses only the standard library. It can therefore run outside the ranks' container,
and it still works when their torch does not.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from ddlbench.core import folder as folders
from ddlbench.core import records, replacement, verdicts
from ddlbench.core.outcomes import CutOff, Outcome
from ddlbench.core.tasks import RunTask, ScriptTask, Task, load_task
from ddlbench.worker import diagnosis, heartbeat, nccl_log, ranklogs, script_progress
from ddlbench.worker.diagnosis import OUT_OF_MEMORY, Failure
from ddlbench.worker.pauses import SHORTEST_PAUSE_SECONDS
from ddlbench.worker.processes import RankProcesses

__all__ = ["OUT_OF_MEMORY", "TOKEN_VARIABLE", "launch"]

#: A job that the driver submits has its token in this variable, and so can find its own record.
TOKEN_VARIABLE = "DDLBENCH_TOKEN"
_POLL_SECONDS = 0.05
_STUDY_MOVED = "the study folder has been moved"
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
    """Run the task unless it is done already. Return 0 if it has finished, and otherwise 1.

    `python` is the command that starts the ranks' interpreter. It may begin with srun.
    """
    task = load_task(task_folder)
    study_folder = task_folder.parents[1]
    if not _is_part_of_job(task, study_folder) or not _make_way(task, task_folder):
        return 0
    start = Outcome(job_id=os.environ["DDLBENCH_JOB"], commit=task.commit)
    if disturbance := replacement.unrepeated_disturbance(task_folder):
        start["repeated_because"] = f"the first attempt was disturbed: {disturbance}"

    if failure := _missing_prerequisite(task, study_folder):
        _record_failure(task_folder, failure, start)
        return 1

    ranks = RankProcesses(task, task_folder, python)
    start["started_at"] = time.time()
    start["resources"] = _slurm_allocation() if ranks.uses_srun else {}
    interrupted = _catch_interruptions()
    failure = _attempt(ranks, start, interrupted)

    if ranks.has_study_moved():
        # Its old path is now nothing, or somebody else's. The driver records the outcome.
        print(f"ddlbench: {task_folder.name}: {_STUDY_MOVED}", file=sys.stderr)
        return 1
    if interrupted.is_set():
        # Only the scheduler knows whether this is a cancellation or a time limit. The driver
        # asks it, and records the outcome.
        return 1
    return _conclude(ranks, failure, start)


def _is_part_of_job(task: Task, study_folder: Path) -> bool:
    """The job's record may list fewer tasks than its script, as when the study has been edited.

    A script that was submitted by hand has no record.
    """
    token = os.environ.get(TOKEN_VARIABLE)
    job = records.read(study_folder / "jobs" / "open" / f"{token}.json") if token else None
    return job is None or task.path in job["tasks"]


def _make_way(task: Task, task_folder: Path) -> bool:
    """Prepare the folder for a new attempt. Return False if the task turns out to be done."""
    replacement.complete(task_folder)
    if task.is_done(task_folder.parents[1]):
        return False
    if records.is_finished(task_folder):
        replacement.begin(task_folder)
    return records.reset(task_folder)


def _conclude(ranks: RankProcesses, failure: Failure | None, start: Outcome) -> int:
    """Record how the attempt has ended, unless rank 0 has. Return the exit status."""
    task, task_folder = ranks.task, ranks.task_folder
    folder = records.working_folder(task_folder)
    if not records.is_finished(folder):
        cause = failure or Failure("failed", "the ranks ended without leaving a result")
        if isinstance(task, ScriptTask):
            cause = script_progress.explained(cause, task.config, ranks.logs)
        if cause.is_cut_off and isinstance(task, RunTask) and task.save_every:
            # It gets no outcome, because the driver may continue it in another job.
            started = records.read(folder / "started.json") or start
            cut_off = CutOff(status=cause.status, reason=cause.reason)
            records.write(folder / "started.json", {**started, "cut_off": cut_off})
        else:
            _record_failure(task_folder, cause, start)
        # On a network file system, rank 0's result may have come to light only now.
        if not records.is_finished(folder):
            print(f"ddlbench: {task_folder.name}: {cause.status}: {cause.reason}", file=sys.stderr)
            return 1
    replacement.complete(task_folder)
    if failure:
        _record_incomplete_check(task, task_folder, failure)
    # A full disk is no reason to fail a task that has its result.
    with contextlib.suppress(OSError):
        _note_end(task_folder)
        if not failure:
            ranklogs.merge(ranks.logs)
    return 0


def _note_end(task_folder: Path) -> None:
    """If the user deletes the result, the task is then pending, and does not look as if it ran."""
    if started := records.read(task_folder / "started.json"):
        records.write(task_folder / "started.json", started | {"ended_at": time.time()})


def _attempt(ranks: RankProcesses, start: Outcome, interrupted: threading.Event) -> Failure | None:
    """Start the ranks and watch them. However that ends, none is left running."""
    try:
        ranks.logs.mkdir(parents=True)
        records.write(records.working_folder(ranks.task_folder) / "started.json", start)
        ranks.start()
        return _watch(ranks, interrupted)
    except OSError as error:
        is_program_missing = error.filename == ranks.python[0]
        return Failure("unavailable" if is_program_missing else "failed", str(error))
    finally:
        ranks.stop()
        # If the disk is full, NCCL's own files stay.
        with contextlib.suppress(OSError):
            if not ranks.has_study_moved():
                nccl_log.move_to_rank_logs(ranks.logs)


def _watch(ranks: RankProcesses, interrupted: threading.Event) -> Failure | None:
    """Wait until every rank has finished, or until something goes wrong. Return what went wrong."""
    task = ranks.task
    running_seconds = 0.0
    looked_at = time.monotonic()
    progress = heartbeat.Monitor(ranks.logs, task.stall_timeout)
    earlier_kills = diagnosis.out_of_memory_kills()

    while not interrupted.wait(_POLL_SECONDS):
        # A long gap means that the whole job was suspended. That counts towards no time limit.
        now = time.monotonic()
        running_seconds += min(now - looked_at, SHORTEST_PAUSE_SECONDS)
        looked_at = now

        if ranks.has_study_moved():
            return Failure("failed", _STUDY_MOVED)

        exit_statuses = ranks.exit_statuses()
        if all(status == 0 for status in exit_statuses):
            return None

        if any(status not in (None, 0) for status in exit_statuses):
            if not diagnosis.has_error_report(ranks.logs):
                # A scheduler that ends the job may reach the ranks before it reaches us.
                interrupted.wait(0.5)
            was_memory_short = diagnosis.out_of_memory_kills() > earlier_kills
            return diagnosis.cause_of_death(exit_statuses, ranks.logs, was_memory_short)

        if task.timeout and running_seconds > task.timeout:
            return Failure("timeout", f"not finished after {task.timeout:g} s", is_cut_off=True)

        if progress.has_stalled(running_seconds):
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
