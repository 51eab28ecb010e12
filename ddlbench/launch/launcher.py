"""What a launcher has to do, and the data that it takes and gives."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import ClassVar, Self

from ddlbench.core import records
from ddlbench.core.errors import Trouble
from ddlbench.core.tasks import Task
from ddlbench.launch.jobs import Allocation, Job
from ddlbench.study.sites import Site, SiteFile

#: A job's script prints this line as it exits.
_LAST_WORDS = "ddlbench: the job is ending"
_LOG_BYTES_READ = 2**16


class Busy(Trouble):
    """The scheduler cannot do this now, but it may later."""


class Unanswered(Busy):
    """The scheduler gave no answer, so it may still act on the request."""


class Refused(Exception):
    """The scheduler will never take this job."""


@dataclass(kw_only=True, eq=False)
class OpenJob:
    """A job that is not known to have ended. Its record is jobs/open/TOKEN.json."""

    name: str
    #: What identifies the job. An id does not, because process ids and job ids are reused.
    token: str
    #: It is None until the launcher has accepted the job.
    job_id: str | None = None
    #: The name of the launcher that it was submitted to.
    scheduler: str
    #: The host from which it was submitted, and the study folder's path at that time.
    host: str
    folder: str
    #: The paths of its tasks. The job that writes the report has none.
    tasks: list[str]
    #: Its state, in the launcher's own words.
    detail: str = "submitted"
    #: Whether it had yet to start when the launcher was last asked.
    is_pending: bool = False
    #: The records of pipeline cuts that its profile tasks were asked to write.
    partitions: list[str] = field(default_factory=list)
    #: The id of the enclosing allocation, if it runs as a process inside one.
    allocation: str | None = None
    #: The byte at which its log begins. Earlier attempts of the job wrote to the same file.
    log_from: int = 0
    #: If its submission got no answer, it is looked for until this time.
    doubted_until: float = 0
    #: The id of the user who submitted it.
    user: int = field(default_factory=os.getuid)
    #: The clusters that the user had chosen. It is "" for the local one, and None if not known.
    clusters: str | None = None
    #: The name of its script, if that is not NAME.sbatch.
    script: str | None = None
    #: The tokens of the jobs that it waits for.
    after: list[str] = field(default_factory=list)
    #: Whether it must not run at the same time as the study's other jobs.
    runs_alone: bool = False
    #: By task, the step of the furthest checkpoint that existed when it was submitted.
    saved_steps: dict[str, int] = field(default_factory=dict)
    #: How many jobs in a row before it were cut off without making progress.
    fruitless_jobs: int = 0
    #: Once it has ended: the tasks that wait for the job after it to be submitted.
    to_continue: list[str] = field(default_factory=list)
    #: Where the study folder is now, if it has been moved since. The queue sets it on loading.
    moved_to: str | None = None

    @property
    def study(self) -> Path:
        return Path(self.moved_to or self.folder)

    @property
    def record_path(self) -> Path:
        return self.study / "jobs" / "open" / f"{self.token}.json"

    @property
    def script_path(self) -> Path:
        """The path under which its script was submitted."""
        return Path(self.folder, "jobs", self.script or f"{self.name}.sbatch")

    @property
    def log_path(self) -> Path:
        return log_path(self.study, self.name)

    def log_lines(self) -> list[str]:
        """The last lines of its log. There are none if it has no log that this user can read."""
        try:
            with self.log_path.open("rb") as log:
                size = log.seek(0, os.SEEK_END)
                log.seek(max(self.log_from, size - _LOG_BYTES_READ))
                text = log.read().decode(errors="replace")
        except (FileNotFoundError, PermissionError):
            return []
        return [line.strip() for line in text.splitlines()]

    def has_logged_its_end(self) -> bool:
        return _LAST_WORDS in self.log_lines()

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """The job in this record, or None if the record is missing or damaged."""
        record = records.read(path)
        if record is None:
            return None
        if "user" not in record:
            record["user"] = path.parent.stat().st_uid  # Version 0.1.0 did not store it.
        return cls(**{each.name: record[each.name] for each in fields(cls) if each.name in record})

    def save(self) -> None:
        records.write(self.record_path, records.plain(self))


def log_path(folder: Path, job_name: str) -> Path:
    """Where a job's own output goes. Its ranks have their logs in their task's folder."""
    return folder / "jobs" / f"{job_name}.log"


@dataclass(frozen=True, kw_only=True)
class JobState:
    """What a launcher says about one open job."""

    job_id: str | None
    #: The state in the launcher's own words.
    detail: str
    #: Once the job is over, this is the status that its unfinished tasks get.
    ending: str | None = None
    #: Whether it is waiting for something that will never come.
    is_hopeless: bool = False
    #: Whether it has yet to start.
    is_pending: bool = False
    #: Whether it ended because its time ran out, or because its nodes were taken away.
    is_cut_off: bool = False


class Launcher(ABC):
    """One way of running jobs. The methods that have a body are optional."""

    #: What a site file's `scheduler` key and a job's record call it.
    name: ClassVar[str]
    #: The command that a job's script is given to.
    command: ClassVar[str]
    #: The words with which a script tells its reader how to start it by hand.
    rerun_hint: ClassVar[str]
    #: The shell variable that holds a job's id within its script.
    job_id_variable: ClassVar[str]
    #: Whether a job can wait for others by itself, so that no driver has to stay behind.
    can_detach: ClassVar[bool]
    #: The longest pause between two looks at the jobs.
    poll_seconds: ClassVar[float]
    #: Whether a query loads a server that others share. pacing.py then spaces the queries out.
    is_shared: ClassVar[bool] = False

    # Describing a site.

    @abstractmethod
    def describe(self, site: SiteFile, count_gpus: bool) -> Site:
        """Fill in what the file leaves out. Without `count_gpus`, a slow count may be skipped."""

    def node_states(self, site: Site) -> dict[str, bool]:
        """Whether each node is in service, by name. It is empty if jobs cannot choose a node."""
        return {}

    def free_queue_slots(self, site: Site) -> int | None:
        """How many more jobs this user may submit, or None if no limit is known."""
        return None

    # Writing a job's script.

    def job_header(self, job: Job, folder: Path) -> list[str]:
        """The lines at the top of the script that ask for the job's resources."""
        return []

    def report_header(self, site: Site, folder: Path) -> list[str]:
        """The same for the job that writes a detached study's report."""
        return []

    def job_preamble(self, job: Job) -> list[str]:
        """The lines of the script that come after the site's set-up, and before any task."""
        return []

    def rank_starter(self, job: Job, task: Task) -> list[str]:
        """The command that runs a program once for each of the task's ranks.

        If there is none, the worker's supervisor starts the ranks on its own machine.
        """
        return []

    def node_starter(self, job: Job) -> list[str]:
        """The command that runs a program once on each of the job's nodes."""
        return []

    # Submitting, querying and cancelling. Each may raise `Busy`.

    def chosen_clusters(self) -> str:
        """Where the user has asked for jobs to go. It is "" for the cluster of this machine."""
        return ""

    @abstractmethod
    def submit(self, job: OpenJob, after: Sequence[str]) -> str:
        """Start the job once the jobs with the ids `after` have ended, and return its id.

        It may also raise `Unanswered` or `Refused`. The job should get its token in the variable
        that the supervisor names.
        """

    @abstractmethod
    def states(self, jobs: Sequence[OpenJob]) -> list[JobState]:
        """The state of each job. A job is found by its token, even if its id was never stored."""

    @abstractmethod
    def cancel(self, jobs: Sequence[OpenJob]) -> None:
        """Stop these jobs, and never another that has since been given one of their ids."""

    # Allocations. A driver that is already inside one can run its jobs there.

    def enclosing_allocation(self) -> Allocation | None:
        """The running allocation that this process is inside, if there is one."""
        return None

    def enclosing_allocation_id(self) -> str | None:
        """The id of that allocation, without asking whether it is still running."""
        return None

    def is_allocation_running(self, job: OpenJob) -> bool:
        """Whether `job` was started inside one of this launcher's allocations that still runs."""
        return False
