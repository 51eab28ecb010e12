"""Which of an ended job's tasks go on in another job, without the user having to ask.

With `save_every`, a job that was cut off is followed by another, for as long as that gets it
further. And a run that was disturbed is repeated, once.
"""

import math
from dataclasses import dataclass
from pathlib import Path

from ddlbench.core import checkpoints, records, replacement
from ddlbench.core import folder as folders
from ddlbench.core.errors import InputError
from ddlbench.core.outcomes import CutOff
from ddlbench.core.tasks import RunTask, load_task
from ddlbench.launch.jobs import Job
from ddlbench.launch.launcher import JobState, OpenJob

#: It is given up after this many jobs in a row have run out of time without making progress.
MOST_FRUITLESS_TIME_LIMITS = 2
#: Pre-emptions and failed nodes are a matter of luck, so more of those are allowed.
MOST_FRUITLESS_JOBS = 5


@dataclass(frozen=True)
class Continuation:
    #: The paths of the tasks that the next job is for. There is no next job without any.
    tasks: list[str]
    #: How many jobs in a row have now been cut off without making progress.
    fruitless_jobs: int = 0
    #: Why tasks that could be continued are not.
    given_up: str | None = None


def check_saves_in_time(job: Job) -> None:
    """Refuse a job that would be cut off before its first checkpoint, time after time."""
    for task in job.tasks:
        limit = min(task.timeout or math.inf, job.site.time_limit or math.inf)
        if job.partition and job.partition.max_time:
            limit = min(limit, job.partition.max_time)
        if isinstance(task, RunTask) and task.save_every and task.save_every >= limit:
            raise InputError(
                f"save_every is {task.save_every:,g} s, but a run is stopped after {limit:,g} s, "
                "so it would never save; shorten save_every, or allow more time"
            )


def after(job: OpenJob, state: JobState) -> Continuation:
    study = job.study
    plan = folders.plan(study)
    if plan.get("is_autotuned"):
        return Continuation([])  # Only the search knows whether its budget allows another launch.
    planned = set(plan["tasks"])
    paths = [path for path in job.tasks if path in planned]
    statuses = {path: _status(study / path) for path in paths}
    was_cancelled = state.ending == "cancelled" and not state.is_cut_off
    if was_cancelled or "cancelled" in statuses.values() or job.moved_to:
        return Continuation([])
    if job.to_continue:
        waiting = [path for path in paths if path in job.to_continue and statuses[path] is None]
        return Continuation(waiting, job.fruitless_jobs)

    repeats = [path for path in paths if _awaits_repeat(study / path)]
    is_out_of_time = state.ending == "timeout"
    if not state.is_cut_off:
        noted = {path: noted_cut_off(study / path) for path in paths if statuses[path] is None}
        stopped = [path for path, cut_off in noted.items() if cut_off]
        is_out_of_time = any(it and it["status"] == "timeout" for it in noted.values())
    elif any(saves_checkpoints(study / path) for path in paths):
        # Slurm may stop the ranks before their supervisor, which then takes that for a failure.
        stopped = [path for path in paths if statuses[path] in (None, "failed")]
    else:
        stopped = []
    if not stopped:
        return Continuation(repeats)

    steps = saved_steps(study, stopped)
    has_saved = any(step > job.saved_steps.get(path, 0) for path, step in steps.items())
    has_progressed = has_saved or len(stopped) < len(paths)
    fruitless = 0 if has_progressed else job.fruitless_jobs + 1
    if fruitless < (MOST_FRUITLESS_TIME_LIMITS if is_out_of_time else MOST_FRUITLESS_JOBS):
        return Continuation([path for path in paths if path in stopped + repeats], fruitless)
    given_up = (
        f"it is not continued, because {fruitless} jobs in a row saved no new checkpoint; "
        "shorten save_every, or allow more time"
    )
    return Continuation(repeats, given_up=given_up)


def prepare(job: OpenJob, task_paths: list[str]) -> list[str]:
    """Make way for the next attempt of an ended job's tasks. Return what to tell the user."""
    news = []
    for path in task_paths:
        task_folder = job.study / path
        title = load_task(task_folder).title
        if _awaits_repeat(task_folder):
            disturbance = replacement.unrepeated_disturbance(task_folder)
            news.append(f"{title}: DISTURBED, {disturbance}. It is repeated once.")
            replacement.begin(task_folder)
            continue
        if (records.working_folder(task_folder) / "started.json").exists():
            step = saved_step(task_folder)
            how = f"continues from step {step:,}" if step else "has no checkpoint, and starts again"
            cut_off = noted_cut_off(task_folder)
            cause = cut_off["reason"] if cut_off else job.detail
            news.append(f"{title}: cut off in job {job.job_id} ({cause}). It {how}.")
        records.reset(task_folder)
    return news


def saved_steps(study: Path, task_paths: list[str]) -> dict[str, int]:
    """The step of each task's newest checkpoint, if it has one."""
    steps = {path: saved_step(study / path) for path in task_paths}
    return {path: step for path, step in steps.items() if step}


def saved_step(task_folder: Path) -> int:
    return checkpoints.saved_step(records.working_folder(task_folder))


def noted_cut_off(task_folder: Path) -> CutOff | None:
    """The supervisor outlives the ranks if they reach the study's `timeout`, or in a grace time."""
    started = records.read(records.working_folder(task_folder) / "started.json") or {}
    return started.get("cut_off")


def saves_checkpoints(task_folder: Path) -> bool:
    try:
        task = load_task(task_folder)
    except FileNotFoundError:
        return False
    return isinstance(task, RunTask) and bool(task.save_every)


def _status(task_folder: Path) -> str | None:
    """That of the current attempt, once it is over."""
    if not records.has_outcome(task_folder):
        return None
    return folders.outcome(records.working_folder(task_folder))["status"]


def _awaits_repeat(task_folder: Path) -> bool:
    has_begun = records.working_folder(task_folder) != task_folder
    return not has_begun and replacement.unrepeated_disturbance(task_folder) is not None
