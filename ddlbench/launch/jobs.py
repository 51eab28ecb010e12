"""Grouping tasks into jobs, and what each job asks of the scheduler."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from ddlbench.core.records import digest
from ddlbench.core.tasks import Resources, Task
from ddlbench.study.sites import Partition, Site

#: Allowed for each task on top of its timeout, for starting and stopping it.
MARGIN_SECONDS = 60
#: With no timeout, a job gets this many times its predicted length, and these seconds more.
MARGIN_FACTOR, MARGIN_OF_A_JOB = 3, 600


@dataclass(frozen=True)
class Job:
    """Tasks that need the same allocation, run one after another."""

    site: Site
    tasks: list[Task]
    seconds: float | None = None  # predicted
    is_retry: bool = False  # so the prediction may be what cut it off, and sets no limit

    @cached_property
    def name(self) -> str:
        spec, unique = self.tasks[0], digest([spec.path for spec in self.tasks])[:6]
        if spec.kind in ("profile", "doctor"):
            return f"{spec.kind}-{unique}"
        if len({(spec.config.implementation, spec.repeat) for spec in self.tasks}) > 1:
            return f"pack-w{spec.config.workers}-{unique}"
        return f"{spec.config.implementation}-w{spec.config.workers}-r{spec.repeat}-{unique}"

    @cached_property
    def resources(self) -> Resources:
        return max(self.tasks, key=lambda task: task.processes).resources

    @cached_property
    def partition(self) -> Partition | None:
        """The first that holds it for long enough, or else the one that holds it longest."""
        gpus, wanted = (
            self.resources.gpus_per_node * self.resources.nodes,
            self._wanted_seconds() or math.inf,
        )
        fitting = [p for p in self.site.partition if p.holds(self.resources.nodes, gpus)]
        return max(fitting, key=lambda p: min(p.max_time or math.inf, wanted), default=None)

    @cached_property
    def minutes(self) -> int | None:
        """Its time limit, if anything sets one."""
        seconds = self._wanted_seconds()
        if self.partition:
            limits = (seconds or self.partition.default_time, self.partition.max_time)
            seconds = min(filter(None, limits), default=None)
        return math.ceil(seconds / 60) if seconds else None

    @property
    def is_exclusive(self) -> bool:
        return self.site.exclusive or self.core_masks(self.resources) is not None

    @property
    def devices(self) -> int:
        """The workers' worth of hardware that it holds, used or not."""
        site, config = self.site, self.tasks[0].config
        if self.is_exclusive:
            room = (
                site.gpus_per_node
                if self.resources.gpus_per_node
                else (site.cores_per_node or 0) // config.threads
            )
            return max(config.nodes * (room or 0), config.workers)
        return config.nodes * config.workers_per_node

    @property
    def device_hours(self) -> float | None:
        return self.minutes and self.devices * self.minutes / 60

    def core_masks(self, shape: Resources) -> list[int] | None:
        """A site's own cores for each local rank. Slurm honours them on a whole node only."""
        ranks = self.site.core_binding
        if not isinstance(ranks, list) or shape.processes_per_node != len(ranks):
            return None
        if shape.cores_per_process > min(map(len, ranks)):
            return None
        return [sum(1 << core for core in cores) for cores in ranks]

    def _wanted_seconds(self) -> float | None:
        timeout = self.tasks[0].timeout
        needed = timeout and (timeout + MARGIN_SECONDS) * len(self.tasks)
        if self.seconds and not (timeout or self.is_retry or self.site.is_local):
            needed = MARGIN_FACTOR * self.seconds + MARGIN_OF_A_JOB
        limits = (needed, None if self.site.is_local else self.site.time_limit)
        return min(filter(None, limits), default=None)


def group(specs: list[Task], site: Site, seed: int, pack: bool = False) -> list[Job]:
    """A job for each implementation, allocation and repeat, or if packed, for each allocation.

    Profiles come first, then repeat by repeat. Within a repeat the order is random, so that drift
    in the machine favours no implementation.
    """
    shuffled = sorted(specs, key=lambda spec: spec.path)
    random.Random(seed).shuffle(shuffled)
    groups = defaultdict(list)
    for spec in sorted(shuffled, key=lambda spec: -1 if spec.kind == "profile" else spec.repeat):
        config = spec.config
        size = config.workers, config.workers_per_node, config.threads, config.device, spec.node
        turn = None if pack else (config.implementation, spec.repeat)
        groups[spec.kind == "profile", size, turn].append(spec)
    return [Job(site, members) for members in groups.values()]
