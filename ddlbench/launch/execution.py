"""Carrying a plan out: submit what is missing or failed, and follow it or leave it running."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ddlbench.advisor.launches import Forecast
from ddlbench.core import records, snapshot
from ddlbench.core.errors import InputError, Trouble
from ddlbench.core.tasks import Resources, Task
from ddlbench.launch import scripts
from ddlbench.launch.jobs import Job, group
from ddlbench.launch.queue import REPORT, Queue
from ddlbench.launch.scheduler import Busy
from ddlbench.study import cluster
from ddlbench.study.plan import Plan


def jobs_of(plan: Plan, specs: list[Task], folder: Path | None = None) -> list[Job]:
    """Where the folder has their profiles, jobs know how long they should take."""
    jobs = group(specs, plan.site, plan.study.seed, bool(plan.study.pack))
    forecast = Forecast(specs, folder)

    def timed(job: Job) -> Job:
        seconds = [forecast.seconds(spec) for spec in job.tasks]
        if not (folder and all(seconds)):
            return job
        is_retry = any(records.attempts(folder / spec.path) for spec in job.tasks)
        return replace(job, seconds=sum(filter(None, seconds)), is_retry=is_retry)

    return [*map(timed, jobs)]


def execute(
    plan: Plan,
    folder: Path,
    watch: Callable[[Queue], None] = lambda queue: None,
    say: Callable[[str], None] = print,
) -> None:
    """Returns when every task has an outcome."""
    queue = Queue(folder)
    try:
        waiting = _waiting(plan, queue, say)
        _reset(waiting, folder)
        is_here = plan.site.is_local or _fits_this_allocation(plan, waiting, say)
        scheduler = "local" if is_here else "slurm"
        most = 1 if is_here else plan.site.max_jobs or float("inf")
        seen, changed = set[tuple[str, str]](), time.monotonic()
        while True:
            queue.refresh(is_driver=True)
            while waiting and not queue.trouble and len(queue.jobs) - queue.is_detached < most:
                if _submit(waiting[0], queue, scheduler):
                    waiting.pop(0)
            watch(queue)
            if not waiting and all(job.name == REPORT for job in queue.jobs):
                break
            states = {(job.job_id, job.detail) for job in queue.jobs if job.job_id}
            if states != seen:
                seen, changed = states, time.monotonic()
            # The longer nothing changes, the less often the scheduler is asked.
            pause = max(1.0 if queue.trouble else 0.5, (time.monotonic() - changed) / 20)
            time.sleep(min(pause, queue.schedulers[scheduler].poll_seconds))
    except KeyboardInterrupt:
        queue.interrupt()
        raise
    queue.drop_report_job()  # whoever followed the study to its end builds the report
    records.free_reserve(folder)


def detach(plan: Plan, folder: Path, say: Callable[[str], None] = print) -> int:
    """Submit everything, and a last job for the report. Gives the number of jobs now queued."""
    site, queue = plan.site, Queue(folder)
    if site.is_local:
        raise InputError("--detach needs a Slurm site; on this machine, use nohup or tmux")
    waiting = _waiting(plan, queue, say)
    if not waiting and not queue.jobs:
        return 0
    needed = len(waiting) + (not queue.is_detached)
    room = cluster.queue_room(site.account, site.qos, site.partition_names)
    if site.max_jobs and (room is None or site.max_jobs - len(queue.jobs) < room):
        room = site.max_jobs - len(queue.jobs)
    if room is not None and needed > room:
        packed = len(group([s for job in waiting for s in job.tasks], site, 0, pack=True)) + 1
        mend = f"pack: true would need {packed}; or run" if packed < needed else "run"
        raise InputError(
            f"--detach needs {needed} jobs and the queue has room for {max(room, 0)}. "
            f"{mend} without --detach, which submits as room comes free"
        )
    _reset(waiting, folder)
    queue.drop_report_job()
    for count, job in enumerate(waiting):
        if not _submit(job, queue, "slurm"):
            raise Trouble(
                f"Slurm took {count} of {needed} jobs, then said: {queue.trouble}. Those go on. "
                "Run again later for the rest, without --detach, or with pack: true"
            )
    time.sleep(2)  # until the scheduler has said which jobs can never start
    queue.refresh(is_driver=True)
    after = [job.job_id for job in queue.jobs if job.job_id]
    queue.submit("slurm", REPORT, scripts.report_script(site, folder), [], after)
    return len(queue.jobs)


def _waiting(plan: Plan, queue: Queue, say: Callable[[str], None]) -> list[Job]:
    """The jobs to submit. Those of an earlier driver are taken over."""
    queue.refresh(is_driver=True)
    specs = plan.to_do(queue.folder)
    if any(spec.kind == "profile" and _is_outgrown(spec, queue) for spec in specs):
        say("Waiting for an earlier profile job, which lacks some of this study.")
        while any(path.startswith("profiles/") for job in queue.jobs for path in job.tasks):
            time.sleep(5)
            queue.refresh(is_driver=True)
        specs = plan.to_do(queue.folder)
    taken = {path for job in queue.jobs for path in job.tasks}
    return jobs_of(plan, [spec for spec in specs if spec.path not in taken], queue.folder)


def _is_outgrown(profile: Task, queue: Queue) -> bool:
    jobs = [job for job in queue.jobs if profile.path in job.tasks]
    return any(profile.requests.keys() - set(job.partitions) for job in jobs)


def _reset(jobs: list[Job], folder: Path) -> None:
    for spec in (spec for job in jobs for spec in job.tasks):
        records.reset(folder / spec.path)
        spec.save(folder)


def _submit(job: Job, queue: Queue, scheduler: str) -> bool:
    """False if the scheduler cannot take it just now."""
    folder = queue.folder
    # An outcome here means that it was cancelled, or that a doubtful sbatch did work.
    tasks = [s.path for s in job.tasks if not (folder / s.path / "result.json").exists()]
    if not tasks or any(other.name == job.name for other in queue.jobs):
        return True
    records.keep_reserve(folder)
    profiles = {spec.profile for spec in job.tasks if spec.partition}
    after = [
        other.job_id
        for other in queue.jobs
        if other.job_id and other.tasks and (job.site.one_at_a_time or profiles & set(other.tasks))
    ]
    script = scripts.job_script(job, folder, snapshot.path())
    partitions = [path for spec in job.tasks for path in spec.requests]
    try:
        queue.submit(scheduler, job.name, script, tasks, after, partitions=partitions)
    except Busy as error:
        queue.trouble = str(error)
        return False
    return True


def _fits_this_allocation(plan: Plan, jobs: list[Job], say: Callable[[str], None]) -> bool:
    """A small allocation, such as one that only holds JupyterLab, submits jobs as usual."""
    if plan.study.pack is False or not jobs or not (here := cluster.enclosing()):
        return False

    def fits(shape: Resources) -> bool:
        cores = shape.cores_per_process * shape.processes_per_node
        return (
            shape.nodes <= here.nodes and cores <= here.cores and shape.gpus_per_node <= here.gpus
        )

    if all(fits(job.resources) and not job.tasks[0].node for job in jobs):
        say(f"Running inside this allocation, job {here.job_id}.")
        return True
    say(f"This allocation, job {here.job_id}, cannot hold every run; submitting.")
    return False
