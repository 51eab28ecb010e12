"""A study folder's jobs that are not known to have ended. Any process can pick them up."""

import os
import re
import socket
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.errors import Trouble
from ddlbench.launch.launcher import OpenJob
from ddlbench.launch.local import Local
from ddlbench.launch.scheduler import Busy, Doubtful, Refused, Scheduler
from ddlbench.launch.slurm import Slurm
from ddlbench.study import cluster
from ddlbench.worker.supervisor import OUT_OF_MEMORY

#: The name of the job that builds a detached study's report.
REPORT = "report"
#: How long a job whose sbatch got no answer is looked for, before it is submitted again.
DOUBT_SECONDS = 120


class Queue:
    def __init__(self, folder: Path) -> None:
        folders.plan(folder)
        self.folder = folder
        self.schedulers: dict[str, Scheduler] = {"local": Local(), "slurm": Slurm()}
        found = map(OpenJob.load, sorted(folder.glob("jobs/open/*.json")))
        # The jobs listed in a copy of a folder are the original's.
        self.jobs: list[OpenJob] = [job for job in found if job and job.folder == str(folder)]
        self.trouble: str | None = None  # why the scheduler is not answering, if it is not

    @property
    def is_detached(self) -> bool:
        return any(job.name == REPORT for job in self.jobs)

    @property
    def task_paths(self) -> set[str]:
        """The tasks of all open jobs."""
        return {path for job in self.jobs for path in job.tasks}

    def submit(
        self,
        scheduler: str,
        name: str,
        script: str,
        tasks: list[str],
        after: list[str],
        partitions: Sequence[str] = (),
    ) -> None:
        """The record is written first, so a driver that is killed cannot lose track of a job."""
        path = self.folder / "jobs" / f"{name}.sbatch"
        records.write_text(path, script)
        log = path.with_suffix(".log")
        job = OpenJob(
            name=name,
            token=f"ddlbench-{uuid.uuid4().hex}",
            scheduler=scheduler,
            host=socket.gethostname(),
            folder=str(self.folder),
            tasks=tasks,
            partitions=list(partitions),
            allocation=os.environ.get("SLURM_JOB_ID") if scheduler == "local" else None,
            log_from=log.stat().st_size if log.exists() else 0,
        )
        records.write(self._path(job), records.plain(job))
        self.jobs.append(job)
        try:
            job.job_id = self.schedulers[scheduler].submit(path, job.token, after)
        except Doubtful:
            job.doubted_until = time.time() + DOUBT_SECONDS
            records.write(self._path(job), records.plain(job))
            raise
        except Refused as error:
            self._close(job, "failed", f"sbatch refused the job: {error}")
            if not tasks:
                raise Trouble(f"sbatch refused the {name} job: {error}") from None
        else:
            records.write(self._path(job), records.plain(job))

    def refresh(self, is_driver: bool = False) -> None:
        """One query for all jobs. What a job that has ended left unfinished gets its outcome."""
        self.trouble = None
        for name, scheduler in self.schedulers.items():
            jobs = [job for job in self.jobs if job.scheduler == name]
            try:
                states = scheduler.states(jobs) if jobs else []
            except Busy as error:
                self.trouble = str(error)
                continue
            for job, state in zip(jobs, states, strict=True):
                job.job_id = state.job_id
                job.detail = state.detail
                # A job with no id may be on its way in; one on another host cannot be seen.
                is_unsure = not state.job_id or (
                    name == "local" and job.host != socket.gethostname()
                )
                if not state.job_id and time.time() < job.doubted_until:
                    self.trouble = "sbatch got no answer; looking out for its job"
                elif self._is_elsewhere(job):
                    job.detail = f"running on {job.host}"
                elif state.hopeless and state.job_id:
                    self._end_tasks(
                        job, "failed", f"job {state.job_id} can never start: {state.detail}"
                    )
                    scheduler.cancel([job])
                elif state.ended and (is_driver or not is_unsure):
                    status, reason = self._ending(job, state.ended)
                    self._close(job, status if state.job_id else None, reason)

    def drop_report_job(self) -> None:
        for job in [job for job in self.jobs if job.name == REPORT]:
            self.schedulers[job.scheduler].cancel([job])
            self._close(job, None, "")

    def interrupt(self) -> None:
        """Ctrl-C cancels the jobs, unless they were detached: then it only stops following them."""
        if not self.is_detached:
            self.cancel("interrupted")

    def cancel(self, reason: str) -> int:
        """Stop every job, and mark what has not finished. Gives the number of tasks marked."""
        for job in filter(self._is_elsewhere, Queue(self.folder).jobs):
            where = f"on {job.host}, inside job {job.allocation}"
            raise Trouble(f"the study is running {where}; cancel it there, or scancel that job")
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
                untold = [j for j in self.jobs if j.scheduler == name and j.token not in told]
                scheduler.cancel(untold)
                told.update(job.token for job in untold)
            for job in self.jobs:
                self._end_tasks(job, "cancelled", reason)
            time.sleep(0.2)
        return sum(task.parent.name == "runs" for task in tasks)

    def _is_elsewhere(self, job: OpenJob) -> bool:
        """A process in an allocation that is still running, on a host that we cannot see into."""
        if not job.allocation or job.host == socket.gethostname():
            return False
        return cluster.is_running(job.allocation)

    def _ending(self, job: OpenJob, status: str) -> tuple[str, str]:
        """The status and reason for whatever a job left unfinished."""
        name, stopped = f"jobs/{job.name}.log", f"job {job.job_id} stopped first"
        if not (self.folder / name).exists():
            hint = "; it left no log, so its node may not see this folder" * (status == "failed")
            return status, f"{stopped} ({job.detail}){hint}"
        text = (self.folder / name).read_bytes()[job.log_from :].decode(errors="replace")
        # The supervisor's own lines are about tasks that have their outcome.
        said = [line.strip() for line in text.splitlines() if not line.startswith("ddlbench: ")]
        if any(map(OUT_OF_MEMORY.search, said[-10:])) and status != "timeout":
            return "out_of_memory", f"Slurm ended job {job.job_id} for its memory; see {name}"
        errors = [line for line in said if re.search("error|not found|no such", line, re.I)]
        last = f": {(errors or said)[-1][:300]}" if any(said) and status == "failed" else ""
        return status, f"{stopped} ({job.detail}){last}; see {name}"

    def _path(self, job: OpenJob) -> Path:
        return self.folder / "jobs" / "open" / f"{job.token}.json"

    def _end_tasks(self, job: OpenJob, status: str, reason: str) -> None:
        for task in job.tasks:
            if not (self.folder / task / "result.json").exists():
                records.end(self.folder / task, status, reason, job_id=job.job_id)

    def _close(self, job: OpenJob, status: str | None, reason: str) -> None:
        """With no status, the job never reached the scheduler and its tasks are still to do."""
        if status and self._path(job).exists():
            self._end_tasks(job, status, reason)
        self._path(job).unlink(missing_ok=True)
        self.jobs.remove(job)
