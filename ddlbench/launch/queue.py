"""A study folder's jobs that are not known to have ended. Any process can pick them up."""

import socket
import time
import uuid
from pathlib import Path

from ddlbench import records
from ddlbench.launch.local import Local
from ddlbench.launch.scheduler import Busy, Refused, Scheduler
from ddlbench.launch.slurm import Slurm
from ddlbench.records import Record
from ddlbench.study import folder as folders


class Queue:
    def __init__(self, folder: Path) -> None:
        folders.plan(folder)
        self.folder = folder
        self.schedulers: dict[str, Scheduler] = {"local": Local(), "slurm": Slurm()}
        found = map(records.read, sorted(folder.glob("jobs/open/*.json")))
        # The jobs listed in a copy of a folder are the original's.
        self.jobs: list[Record] = [job for job in found if job and job["folder"] == str(folder)]
        self.trouble: str | None = None  # why the scheduler is not answering, if it is not

    def submit(
        self, scheduler: str, name: str, script: str, tasks: list[str], after: list[str]
    ) -> None:
        """The record is written first, so a driver that is killed cannot lose track of a job."""
        path = self.folder / "jobs" / f"{name}.sbatch"
        records.write_text(path, script)
        job: Record = {"name": name, "token": f"ddlbench-{uuid.uuid4().hex}", "job_id": None}
        job |= {"scheduler": scheduler, "host": socket.gethostname(), "folder": str(self.folder)}
        job |= {"tasks": tasks, "detail": "submitted"}
        records.write(self._path(job), job)
        self.jobs.append(job)
        try:
            job["job_id"] = self.schedulers[scheduler].submit(path, job["token"], after)
        except Refused as error:
            self._close(job, "failed", f"sbatch refused the job: {error}")
        else:
            records.write(self._path(job), job)

    def refresh(self, is_driver: bool = False) -> None:
        """One query for all jobs. What a job that has ended left unfinished gets its outcome."""
        self.trouble = None
        for name, scheduler in self.schedulers.items():
            jobs = [job for job in self.jobs if job["scheduler"] == name]
            try:
                states = scheduler.states(jobs) if jobs else []
            except Busy as error:
                self.trouble = str(error)
                continue
            for job, state in zip(jobs, states, strict=True):
                job.update(job_id=state.job_id, detail=state.detail)
                # A job with no id may be on its way in; one on another host cannot be seen.
                is_unsure = not state.job_id or (
                    name == "local" and job["host"] != socket.gethostname()
                )
                if state.hopeless and state.job_id:
                    self._end_tasks(
                        job, "failed", f"job {state.job_id} can never start: {state.detail}"
                    )
                    scheduler.cancel([state.job_id])
                elif state.ended and (is_driver or not is_unsure):
                    where = f"see jobs/{job['name']}.log"
                    reason = f"job {state.job_id} stopped first ({state.detail}); {where}"
                    self._close(job, state.ended if state.job_id else None, reason)

    def cancel(self, reason: str) -> int:
        """Stop every job, and mark what has not finished. Gives the number of tasks marked."""
        tasks = [self.folder / path for path in folders.plan(self.folder)["tasks"]]
        tasks = [task for task in tasks if not (task / "result.json").exists()]
        for task in tasks:  # first, so that a driver that is still running submits no more
            records.end(task, "cancelled", reason)
        deadline, told = time.monotonic() + 60, set[str]()
        self.jobs = Queue(self.folder).jobs
        while self.jobs and time.monotonic() < deadline:
            self.refresh(is_driver=True)
            if self.trouble:
                raise Busy(self.trouble)
            for name, scheduler in self.schedulers.items():
                ids = {job["job_id"] for job in self.jobs if job["scheduler"] == name}
                scheduler.cancel(sorted(ids - told))
                told |= ids
            for job in self.jobs:
                self._end_tasks(job, "cancelled", reason)
            time.sleep(0.2)
        return sum(task.parent.name == "runs" for task in tasks)

    def _path(self, job: Record) -> Path:
        return self.folder / "jobs" / "open" / f"{job['token']}.json"

    def _end_tasks(self, job: Record, status: str, reason: str) -> None:
        for task in job["tasks"]:
            if not (self.folder / task / "result.json").exists():
                records.end(self.folder / task, status, reason, job_id=job["job_id"])

    def _close(self, job: Record, status: str | None, reason: str) -> None:
        """With no status, the job never reached the scheduler and its tasks are still to do."""
        if status and self._path(job).exists():
            self._end_tasks(job, status, reason)
        self._path(job).unlink(missing_ok=True)
        self.jobs.remove(job)
