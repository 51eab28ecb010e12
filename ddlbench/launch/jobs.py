"""Grouping tasks into jobs, and working out what each job asks for."""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

from ddlbench.core.errors import InputError
from ddlbench.core.records import digest
from ddlbench.core.tasks import DoctorTask, Resources, Task
from ddlbench.study.refusals import size_refusal
from ddlbench.study.sites import Partition, Site

#: The name of the job that writes a detached study's report.
REPORT_JOB = "report"
#: A task is allowed this long on top of its timeout, for starting and stopping it.
TASK_MARGIN_SECONDS = 60
#: Without a timeout, a job asks for this multiple of its predicted length, and for the margin.
PREDICTION_FACTOR = 3
PREDICTION_MARGIN_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """The resources of a scheduler's job that this process is running inside."""

    job_id: str
    nodes: int
    #: Those of its smallest node.
    cores_per_node: int
    gpus_per_node: int
    #: What else it has on each node, in the scheduler's words, such as "nvme:200".
    other_resources: tuple[str, ...] = ()

    def holds(self, resources: Resources) -> bool:
        return (
            resources.nodes <= self.nodes
            and resources.processes_per_node * resources.cores_per_process <= self.cores_per_node
            and resources.gpus_per_node <= self.gpus_per_node
        )


@dataclass(frozen=True)
class Job:
    """Tasks that need the same allocation, and run in it one after another."""

    site: Site
    tasks: list[Task]
    #: How long it is predicted to take, if every task has a prediction.
    seconds: float | None = None
    #: Whether one of its tasks has been tried before.
    is_retry: bool = False
    #: The allocation that it runs inside, if it gets none of its own.
    allocation: Allocation | None = None

    @cached_property
    def name(self) -> str:
        first = self.tasks[0]
        unique = digest([task.path for task in self.tasks])[:6]
        if first.is_preparation or isinstance(first, DoctorTask):
            return f"{first.kind}-{unique}"
        workers = first.config.workers
        is_packed = len({(task.config.implementation, task.repeat) for task in self.tasks}) > 1
        if is_packed:
            return f"pack-w{workers}-{unique}"
        return f"{first.config.implementation}-w{workers}-r{first.repeat}-{unique}"

    @cached_property
    def resources(self) -> Resources:
        """Its tasks need the same cores and GPUs, but some divide them among fewer processes."""
        return max(self.tasks, key=lambda task: task.processes).resources

    @property
    def node(self) -> str | None:
        """The node that it must run on."""
        return self.tasks[0].node

    @cached_property
    def partition(self) -> Partition | None:
        """The first that holds it for long enough, or else the one that holds it for longest."""
        nodes = self.resources.nodes
        gpus = nodes * self.resources.gpus_per_node
        large_enough = [each for each in self.site.partition if each.holds(nodes, gpus)]
        wanted_seconds = self._wanted_seconds() or math.inf

        def granted_seconds(partition: Partition) -> float:
            return min(wanted_seconds, partition.max_time or math.inf)

        return max(large_enough, key=granted_seconds, default=None)

    @cached_property
    def minutes(self) -> int | None:
        """Its time limit, if anything sets one."""
        seconds = self._wanted_seconds()
        if self.partition:
            seconds = _tightest(seconds or self.partition.default_time, self.partition.max_time)
        return math.ceil(seconds / 60) if seconds else None

    @property
    def is_exclusive(self) -> bool:
        """Whether it takes whole nodes. Slurm honours core masks only on a whole node."""
        if self.site.exclusive or (self.partition and self.partition.exclusive):
            return True
        return self.core_masks(self.resources) is not None

    @property
    def takes_whole_cores(self) -> bool:
        """Whether Slurm has to be told not to give two of its CPU workers one physical core.

        Workers that outnumber the cores have to share them, and are then marked `oversubscribed`.
        """
        threads_per_core = self.site.threads_per_core or 1
        resources = self.resources
        if threads_per_core == 1 or resources.gpus_per_node or self.core_masks(resources):
            return False
        needed = resources.processes_per_node * resources.cores_per_process
        return needed <= (self.site.cores_per_node or 0) // threads_per_core

    @property
    def uses_scratch(self) -> bool:
        return any(task.scratch for task in self.tasks)

    @property
    def devices(self) -> int:
        """How many workers' worth of hardware it holds, whether or not it uses it all."""
        config = self.tasks[0].config
        if not self.is_exclusive and "--exclusive" not in self.site.sbatch_options:
            return config.nodes * config.workers_per_node
        if self.resources.gpus_per_node:
            devices_per_node = self.site.gpus_per_node or 0
        else:
            devices_per_node = (self.site.cores_per_node or 0) // config.threads
        return max(config.nodes * devices_per_node, config.workers)

    @property
    def device_hours(self) -> float | None:
        """The most that it can use, if it has a time limit."""
        if self.minutes is None:
            return None
        return self.devices * self.minutes / 60

    def core_masks(self, resources: Resources) -> list[int] | None:
        """A bit mask for each process of a node, if the site's lists of cores suit them."""
        core_lists = self.site.core_binding
        if not isinstance(core_lists, list) or len(core_lists) != resources.processes_per_node:
            return None
        if any(len(cores) < resources.cores_per_process for cores in core_lists):
            return None
        return [sum(1 << core for core in cores) for cores in core_lists]

    def check_fits(self) -> None:
        """Refuse a job that no partition takes. One that is only too long gets a shorter limit."""
        nodes = self.resources.nodes
        if reason := size_refusal(self.site, nodes, nodes * self.resources.gpus_per_node):
            raise InputError(f"job {self.name}: {reason}")

    def _wanted_seconds(self) -> float | None:
        """The time limit that it would have, whatever the partitions allow."""
        limits = [task.timeout + TASK_MARGIN_SECONDS for task in self.tasks if task.timeout]
        seconds = sum(limits) if limits else None
        if not self.site.enforces_time_limits:
            return seconds
        # A prediction sets no limit on a retry, since it may be what cut the first attempt off.
        if seconds is None and self.seconds and not self.is_retry:
            seconds = PREDICTION_FACTOR * self.seconds + PREDICTION_MARGIN_SECONDS
        return _tightest(seconds, self.site.time_limit)


def group(tasks: Iterable[Task], site: Site, seed: int, pack: bool = False) -> list[Job]:
    """A job for each allocation, implementation and repeat. With `pack`, one for each allocation.

    The tasks that prepare for others come first, and the rest follow repeat by repeat. Within a
    repeat the order is random, so that a drift in the machine's speed favours no implementation.
    """
    ordered = sorted(tasks, key=lambda task: task.path)
    random.Random(seed).shuffle(ordered)
    ordered.sort(key=lambda task: -1 if task.is_preparation else task.repeat)
    groups: dict[Hashable, list[Task]] = defaultdict(list)
    for task in ordered:
        config = task.config
        size = (config.workers, config.workers_per_node, config.threads, config.device)
        subject = None if pack else (config.implementation, task.repeat)
        groups[task.is_preparation, size, task.node, subject].append(task)
    jobs = [Job(site, members) for members in groups.values()]
    for job in jobs:
        job.check_fits()
    return jobs


def _tightest(*limits: float | None) -> float | None:
    return min((limit for limit in limits if limit), default=None)
