"""The status and reason for the tasks that a job leaves unfinished.

A task that starts gets its outcome from the worker's supervisor. These are for the tasks that never
started, or whose supervisor was stopped together with the job.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from ddlbench.launch import continuation
from ddlbench.launch.launcher import OpenJob
from ddlbench.worker.supervisor import OUT_OF_MEMORY

# The doctor and the search tell the causes apart by these parts of a reason.
REFUSED = "refused the job"
NEVER_STARTS = "can never start"
NO_LOG = "it left no log"

_ERROR_LINE = re.compile(r"error|not found|no such", re.IGNORECASE)
#: The scheduler says within this many last lines of a log that it ended the job for its memory.
_LAST_LINES = 10
_MAX_QUOTED_CHARACTERS = 300


@dataclass(frozen=True)
class Ending:
    status: str
    reason: str
    #: What to add to the reason of each task that could have been continued.
    advice: str | None = None


def for_task(ending: Ending, task_folder: Path) -> tuple[str, str]:
    """The status and the reason that one of the job's unfinished tasks gets."""
    status, reason = ending.status, ending.reason
    if status == "failed" and (cut_off := continuation.noted_cut_off(task_folder)):
        status, reason = cut_off["status"], cut_off["reason"]
    if ending.advice:
        reason += f"; {ending.advice}"
    elif step := continuation.saved_step(task_folder):
        reason += f"; the next `run` continues it from step {step:,}"
    return status, reason


def is_refusal(reason: str) -> bool:
    """Whether the scheduler would not run the task's job. That says nothing of the task's work."""
    return REFUSED in reason or NEVER_STARTS in reason


def of_refused_job(command: str, message: str) -> Ending:
    return Ending("failed", f"{command} {REFUSED}: {message}")


def of_hopeless_job(job: OpenJob) -> Ending:
    return Ending("failed", f"job {job.job_id} {NEVER_STARTS}: {job.detail}")


def of_ended_job(job: OpenJob, status: str) -> Ending:
    """`status` is the launcher's view of how the job ended. The job's log may tell more."""
    reason = f"job {job.job_id} stopped first ({job.detail})"
    if job.moved_to:
        return Ending(status, f"{reason}; the study folder has been moved since it was submitted")
    if not job.log_path.exists():
        if status == "failed":
            reason += f"; {NO_LOG}, so its node may not see this folder"
        return Ending(status, reason)
    see_log = f"see {job.log_path.relative_to(job.study)}"
    lines = _log_lines(job)
    if status != "timeout" and any(OUT_OF_MEMORY.search(line) for line in lines[-_LAST_LINES:]):
        return Ending("out_of_memory", f"Slurm ended job {job.job_id} for its memory; {see_log}")
    if status == "failed" and any(lines):
        errors = [line for line in lines if _ERROR_LINE.search(line)]
        last_line = errors[-1] if errors else lines[-1]
        reason += f": {last_line[:_MAX_QUOTED_CHARACTERS]}"
    return Ending(status, f"{reason}; {see_log}")


def _log_lines(job: OpenJob) -> list[str]:
    # The supervisor's own lines are about tasks that already have their outcome.
    return [line for line in job.log_lines() if not line.startswith("ddlbench: ")]
