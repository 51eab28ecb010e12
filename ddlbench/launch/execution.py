"""Carrying a plan out: submitting what is missing or failed, and following it or detaching."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ddlbench.advisor.launches import Forecast
from ddlbench.core import records, replacement
from ddlbench.core.errors import InputError, Trouble
from ddlbench.core.tasks import ProfileTask, RunTask, Task
from ddlbench.launch import continuation, launchers, pacing, takeover
from ddlbench.launch.jobs import REPORT_JOB, Allocation, Job, group
from ddlbench.launch.launcher import Busy, Launcher
from ddlbench.launch.queue import Queue
from ddlbench.study.plan import Plan
from ddlbench.study.sites import Site, SiteFile

#: A function that passes one line of news on to the user.
Say = Callable[[str], None]
#: A function that is called whenever there may be news of the queue.
Watch = Callable[[Queue], None]

#: The pause before a submission is tried again doubles up to this length.
LONGEST_RETRY_SECONDS = 60


def jobs_of(plan: Plan, tasks: list[Task], folder: Path | None = None) -> list[Job]:
    """The jobs for these tasks. Where the folder has their profiles, they have a predicted time."""
    jobs = group(tasks, plan.site, plan.study.seed, bool(plan.study.pack))
    for job in jobs:
        continuation.check_saves_in_time(job)
    if folder is None:
        return jobs
    forecast = Forecast(tasks, folder)
    return [_with_prediction(job, forecast, folder) for job in jobs]


def _with_prediction(job: Job, forecast: Forecast, folder: Path) -> Job:
    total_seconds = 0.0
    for task in job.tasks:
        seconds = forecast.seconds(task)
        if not seconds:
            return job
        total_seconds += seconds
    is_retry = any(records.attempts(folder / task.path) for task in job.tasks)
    return replace(job, seconds=total_seconds, is_retry=is_retry)


def execute(plan: Plan, folder: Path, watch: Watch | None = None, say: Say = print) -> None:
    """Submit the plan's unfinished tasks, and return when each of them has an outcome."""
    queue = Queue(folder)
    try:
        jobs = _jobs_to_submit(plan, queue, say)
        _reset_tasks(jobs, folder)
        if allocation := _allocation_to_run_in(plan, jobs, say):
            # The scripts stay those of the site's launcher, so that they start their ranks on the
            # allocation's nodes. But instead of being queued, they are run here, one at a time.
            jobs = [replace(job, allocation=allocation) for job in jobs]
            _follow(jobs, queue, launchers.LOCAL, max_open_jobs=1, watch=watch)
        else:
            launcher = launchers.for_site(plan.site)
            _follow(jobs, queue, launcher, plan.site.max_jobs or math.inf, watch)
    except KeyboardInterrupt:
        queue.interrupt()
        raise
    # Whoever has followed a detached study to its end writes its report.
    queue.drop_report_job()
    records.free_reserve(folder)


def _allocation_to_run_in(plan: Plan, jobs: list[Job], say: Say) -> Allocation | None:
    """The allocation that this process is inside, if it can hold every job.

    From a smaller one, such as one that only holds JupyterLab, jobs are submitted as usual.
    """
    if plan.study.pack is False or not jobs:
        return None
    allocation = launchers.for_site(plan.site).enclosing_allocation()
    if allocation is None:
        return None
    if all(allocation.holds(job.resources) and not job.node for job in jobs):
        say(f"Running inside this allocation, job {allocation.job_id}.")
        return allocation
    say(f"This allocation, job {allocation.job_id}, cannot hold every run. Submitting jobs.")
    return None


def _follow(
    jobs: list[Job], queue: Queue, launcher: Launcher, max_open_jobs: float, watch: Watch | None
) -> None:
    """Submit the jobs in order as the queue takes them, until every job has ended."""
    waiting = list(jobs)
    last_states: set[tuple[str | None, str]] = set()
    last_change = time.monotonic()
    retry_seconds, retry_at = 1.0, 0.0
    while True:
        if waiting and not queue.trouble and time.monotonic() >= retry_at:
            try:
                while waiting and len(queue.task_jobs) < max_open_jobs:
                    _submit(waiting[0], queue, launcher)
                    waiting.pop(0)
            except Busy as error:
                queue.trouble = str(error)
                retry_at = time.monotonic() + retry_seconds
                retry_seconds = min(2 * retry_seconds, LONGEST_RETRY_SECONDS)
        states = {(job.job_id, job.detail) for job in queue.task_jobs}
        if states != last_states:
            if len(states) < len(last_states):  # There may now be room.
                retry_seconds, retry_at = 1.0, 0.0
            last_states, last_change = states, time.monotonic()
            if queue.is_report_too_early:
                # This matters only if this driver is ended. Otherwise it writes the report.
                with contextlib.suppress(Trouble):
                    queue.renew_report_job()
        if watch:
            watch(queue)
        if not waiting and not queue.task_jobs:
            return
        # The longer nothing changes, the less often the folder is looked at.
        pause = max(0.5, (time.monotonic() - last_change) / 20)
        time.sleep(min(pause, launcher.poll_seconds))
        queue.settle_when_due(is_room_wanted=bool(waiting))


def check_can_detach(site: SiteFile) -> None:
    if not launchers.for_site(site).can_detach:
        raise InputError("--detach needs a Slurm site; on this machine, use nohup or tmux")


def detach(plan: Plan, folder: Path, say: Say = print) -> int:
    """Submit every job, and a last one for the report. Return the number of jobs now queued.

    If all have ended at once, or were refused, that is 0, and no job will write the report.
    """
    queue = Queue(folder)
    check_can_detach(plan.site)
    launcher = launchers.for_site(plan.site)
    jobs = _jobs_to_submit(plan, queue, say)
    if not jobs and not queue.task_jobs:
        queue.drop_report_job()
        return 0
    _check_open_jobs(queue, launcher)
    needed = len(jobs) if queue.is_detached else len(jobs) + 1
    _check_queue_slots(needed, jobs, plan.site, queue, launcher)
    _reset_tasks(jobs, folder)
    # An earlier report job would not wait for the new jobs.
    queue.drop_report_job()
    for count, job in enumerate(jobs):
        try:
            _submit(job, queue, launcher)
        except Busy as error:
            raise Trouble(
                f"{launcher.command} took {count} of {needed} jobs, then said: {error}. Those jobs "
                "go on. For the rest, run again later, or without --detach, or with pack: true"
            ) from None
    if jobs:
        drop_hopeless_jobs(queue)
    if queue.jobs:
        script = launchers.report_script(plan.site, folder)
        queue.submit(launcher, REPORT_JOB, script, after=queue.jobs)
    return len(queue.jobs)


def drop_hopeless_jobs(queue: Queue) -> None:
    """No driver will be left to cancel the jobs that can never start, so that is done now.

    The scheduler says so of a job only once those that it waits for are gone.
    """
    time.sleep(pacing.SCHEDULING_SECONDS)
    while queue.jobs:
        before = len(queue.jobs)
        while not queue.settle_when_due():
            time.sleep(0.5)
        if len(queue.jobs) == before:
            return


def _check_open_jobs(queue: Queue, launcher: Launcher) -> None:
    """New jobs will wait for the open ones by id, so those ids must be known to be still theirs."""
    if queue.trouble:
        raise Trouble(f"the study's earlier jobs cannot be checked: {queue.trouble}. Try again")
    for job in queue.jobs:
        if job.scheduler != launcher.name:
            raise Trouble(
                f"job {job.name} is running on {job.host}, outside the queue. "
                "Run without --detach, or wait until that job has ended"
            )


def _check_queue_slots(
    needed: int, jobs: list[Job], site: Site, queue: Queue, launcher: Launcher
) -> None:
    free_slots = launcher.free_queue_slots(site)
    if site.max_jobs:
        left_by_site = site.max_jobs - len(queue.jobs)
        free_slots = left_by_site if free_slots is None else min(free_slots, left_by_site)
    if free_slots is None or needed <= free_slots:
        return
    tasks = [task for job in jobs for task in job.tasks]
    needed_if_packed = len(group(tasks, site, seed=0, pack=True)) + 1
    advice = "Run without --detach, which submits jobs as others end"
    if needed_if_packed < needed:
        advice += f", or set pack: true, which needs {needed_if_packed}"
    raise InputError(
        f"--detach needs {needed} jobs, and the queue takes only {max(free_slots, 0)} more. "
        f"{advice}"
    )


def _jobs_to_submit(plan: Plan, queue: Queue, say: Say) -> list[Job]:
    """The jobs for the unfinished tasks. Those that an earlier driver queued are left to run."""
    takeover.take_over(queue, say)
    tasks = plan.to_do(queue.folder)
    if _has_outgrown_profile_job(tasks, queue):
        say("Waiting for an earlier profile job, which covers only a part of this study.")
        while _has_outgrown_profile_job(tasks, queue):
            time.sleep(0.5)
            queue.settle_when_due(is_room_wanted=True)
        tasks = plan.to_do(queue.folder)
    queued = queue.task_paths
    return jobs_of(plan, [task for task in tasks if task.path not in queued], queue.folder)


def _has_outgrown_profile_job(tasks: list[Task], queue: Queue) -> bool:
    """Whether a profile is queued that was asked for fewer pipeline cuts than are now needed."""
    profiles = [task for task in tasks if isinstance(task, ProfileTask)]
    return any(
        profile.path in job.tasks and not set(profile.requests) <= set(job.partitions)
        for profile in profiles
        for job in queue.jobs
    )


def _reset_tasks(jobs: list[Job], folder: Path) -> None:
    """Clear what earlier attempts left, and store the tasks as they are now planned."""
    for job in jobs:
        for task in job.tasks:
            task_folder = folder / task.path
            replacement.complete(task_folder)
            if task.subfolder != RunTask.subfolder:
                records.forget(task_folder)
            elif records.is_finished(task_folder):
                # Its result stays until the new one is complete.
                replacement.begin(task_folder)
            else:
                records.reset(task_folder)
            task.save(folder)


def _submit(job: Job, queue: Queue, launcher: Launcher) -> None:
    """This raises `Busy` if the launcher cannot take the job at the moment."""
    # A task already has an outcome if it was cancelled while it waited. The job may also have run,
    # or be in the queue, if its submission got no answer but did work.
    task_paths = queue.without_outcome([task.path for task in job.tasks])
    if not task_paths or queue.task_paths.issuperset(task_paths):
        return
    records.keep_reserve(queue.folder)
    required = {each.task for task in job.tasks for each in task.prerequisites if each.is_required}
    after = [
        other
        for other in queue.live_jobs
        if job.site.one_at_a_time or required.intersection(other.tasks)
    ]
    profiles = [task for task in job.tasks if isinstance(task, ProfileTask)]
    queue.submit(
        launcher,
        job.name,
        launchers.job_script(job, queue.folder),
        tasks=task_paths,
        partitions=[path for profile in profiles for path in profile.requests],
        after=after,
        runs_alone=bool(job.site.one_at_a_time),
    )
