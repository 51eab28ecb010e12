"""Carrying a plan out: submit what is missing or failed, and follow it to the end."""

import time
from collections.abc import Callable
from pathlib import Path

from ddlbench import records
from ddlbench.launch.jobs import Job, group
from ddlbench.launch.queue import Queue
from ddlbench.launch.scheduler import Busy
from ddlbench.spec import Spec
from ddlbench.study import folder as folders
from ddlbench.study.plan import Plan


def to_do(plan: Plan, folder: Path | None) -> list[Spec]:
    """What can be done and has not been, with the profiles that it is waiting for."""
    specs = [s for s in plan.specs if s.kind != "profile" and s.config.id not in plan.unsupported]
    if folder:
        specs = [spec for spec in specs if not _is_done(spec, folder)]
    needed = {
        s.profile for s in specs if s.partition and not (folder and (folder / s.partition).exists())
    }
    return [spec for spec in plan.specs if spec.path in needed] + specs


def _is_done(spec: Spec, folder: Path) -> bool:
    task = folder / spec.path
    return records.is_finished(task) and (not spec.save_weights or (task / "weights.pt").exists())


def execute(plan: Plan, folder: Path, watch: Callable[[Queue], None] = lambda queue: None) -> None:
    """Returns when every task has an outcome. Ctrl-C cancels the jobs."""
    queue = Queue(folder)
    try:
        queue.refresh(is_driver=True)
        plan.save(folder)
        while any(path.startswith("profiles/") for job in queue.jobs for path in job["tasks"]):
            time.sleep(1)  # an earlier driver's, which may not know of all that this study needs
            queue.refresh(is_driver=True)
        taken = {path for job in queue.jobs for path in job["tasks"]}
        specs = [spec for spec in to_do(plan, folder) if spec.path not in taken]
        for spec in specs:
            records.reset(folder / spec.path)
            spec.save(folder)
        _follow(plan, queue, group(specs, plan.study.seed), watch)
    except KeyboardInterrupt:
        queue.cancel("interrupted")
        raise


def _follow(plan: Plan, queue: Queue, waiting: list[Job], watch: Callable[[Queue], None]) -> None:
    site, folder, worker = plan.site, queue.folder, folders.worker_path()
    scheduler = "local" if site.is_local else "slurm"
    changed = time.monotonic()
    while True:
        before = [job["detail"] for job in queue.jobs]
        queue.refresh(is_driver=True)
        while waiting and not queue.trouble and len(queue.jobs) < (site.max_jobs or float("inf")):
            job = waiting[0]
            open_tasks = {path for other in queue.jobs for path in other["tasks"]}
            # An outcome here means that it was cancelled, or that a doubtful sbatch did work.
            tasks = [s.path for s in job.specs if not (folder / s.path / "result.json").exists()]
            if set(tasks) - open_tasks:
                profiles = {spec.profile for spec in job.specs}
                after = [other["job_id"] for other in queue.jobs if profiles & set(other["tasks"])]
                try:
                    queue.submit(
                        scheduler, job.name, job.script(site, folder, worker), tasks, after
                    )
                except Busy as error:
                    queue.trouble = str(error)
                    break
            waiting.pop(0)
        watch(queue)
        if not (waiting or queue.jobs):
            return
        if before != [job["detail"] for job in queue.jobs]:
            changed = time.monotonic()
        # The longer nothing changes, the less often the scheduler is asked.
        pause = max(1.0 if queue.trouble else 0.5, (time.monotonic() - changed) / 20)
        time.sleep(min(pause, queue.schedulers[scheduler].poll_seconds))
