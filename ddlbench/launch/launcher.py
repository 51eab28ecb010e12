"""What a launcher has to do, and the data that it takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import ClassVar, Self

from ddlbench.core import records
from ddlbench.core.errors import Trouble
from ddlbench.core.tasks import Resources, Task
from ddlbench.launch.jobs import Job
from ddlbench.study.sites import Site, SiteFile


class Busy(Trouble):
    """The scheduler cannot do this now, but it may later."""


class Unanswered(Busy):
    """The scheduler gave no answer, so it may still act on the request."""


class Refused(Exception):
    """The scheduler will never take this job."""


@dataclass(kw_only=True)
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
    #: The records of pipeline cuts that its profile tasks were asked to write.
    partitions: list[str] = field(default_factory=list)
    #: The id of the enclosing allocation, if it runs as a process inside one.
    allocation: str | None = None
    #: The byte at which its log begins. Earlier attempts of the job wrote to the same file.
    log_from: int = 0
    #: If its submission got no answer, it is looked for until this time.
    doubted_until: float = 0

    @property
    def record_path(self) -> Path:
        return Path(self.folder, "jobs", "open", f"{self.token}.json")

    @property
    def script_path(self) -> Path:
        return Path(self.folder, "jobs", f"{self.name}.sbatch")

    @property
    def log_path(self) -> Path:
        return log_path(Path(self.folder), self.name)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """The job in this record, or None if the record is missing or damaged."""
        record = records.read(path)
        if record is None:
            return None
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


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """The resources of a scheduler's job that this process is running inside."""

    job_id: str
    nodes: int
    #: Those of its smallest node.
    cores_per_node: int
    gpus_per_node: int

    def holds(self, resources: Resources) -> bool:
        return (
            resources.nodes <= self.nodes
            and resources.processes_per_node * resources.cores_per_process <= self.cores_per_node
            and resources.gpus_per_node <= self.gpus_per_node
        )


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
    #: The longest pause between two queries.
    poll_seconds: ClassVar[float]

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

    def rank_starter(self, job: Job, task: Task) -> list[str]:
        """The command that runs a program once for each of the task's ranks.

        If there is none, the worker's supervisor starts the ranks on its own machine.
        """
        return []

    def node_starter(self, job: Job) -> list[str]:
        """The command that runs a program once on each of the job's nodes."""
        return []

    # Submitting, querying and cancelling. Each may raise `Busy`.

    @abstractmethod
    def submit(self, job: OpenJob, after: Sequence[str]) -> str:
        """Start the job once the jobs with the ids `after` have ended, and return its id.

        It may also raise `Unanswered` or `Refused`.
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
