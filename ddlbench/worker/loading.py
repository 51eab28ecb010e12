"""How many loaders a rank gets, and on which cores.

In data parallelism, every rank decodes its own samples on its own cores. In a pipeline, the first
stage decodes all of them. So that both have the same resources, ranks that read nothing lend their
cores to those on their node that do. Cores cannot be lent to another node, so each run records how
many could decode its inputs.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ddlbench.core.data import Data, Model
from ddlbench.core.mesh import Share
from ddlbench.core.tasks import ProfileTask, TrainerTask
from ddlbench.implementations.world import World
from ddlbench.worker import cores
from ddlbench.workloads import usercode, userdata
from ddlbench.workloads.batches import Batches
from ddlbench.workloads.loaders import Loaders


class RankCores(NamedTuple):
    node: int
    #: Whether it needs loaders.
    reads: bool
    threads: int
    #: The hardware threads that it may run on.
    cpus: list[int]


class Decoders(NamedTuple):
    """One rank's loaders of inputs."""

    machine: str
    #: How many of them can have work at the same time.
    busy: int
    cpus: list[int]


def start(task: TrainerTask, share: Share, world: World) -> Loaders | None:
    """Fork this rank's loaders, if the data needs any. All ranks must call this together.

    `share` is the mesh's, as there is no trainer yet. A plug-in's trainer may read more than that,
    so even a rank that lends its cores has loaders, which usually stay idle.
    """
    config, data = task.config, task.data
    read_ahead = data.read_ahead(config.threads)
    if not read_ahead:
        return None
    _load_users_code(task.model, data)
    this_rank = RankCores(
        node=world.node,
        reads=data.needs_loaders(share),
        threads=config.threads * len(world.devices),
        cpus=cores.usable_cores(),
    )
    ranks = [RankCores(*fields) for fields in world.gather(this_rank)]
    count, cpus = allot(this_rank, ranks)
    return Loaders(count, read_ahead, cpus)


def start_for_profile(task: ProfileTask) -> Loaders | None:
    """Fork loaders for all of the profile's datasets, on this rank's own cores."""
    threads = task.config.threads
    slow = [data for data in task.datasets.values() if data.read_ahead(threads)]
    if not slow:
        return None
    for data in slow:
        # If the data cannot be read, its own runs will report that.
        with suppress(Exception):
            _load_users_code(task.model, data)
    return Loaders(threads, slow[0].read_ahead(threads))


def _load_users_code(model: Model, data: Data) -> None:
    """The loaders then share what a factory has built, and whatever the imports have set."""
    if model.code:
        usercode.load(model.code)
    if data.kind == "factory":
        userdata.own_data(data.code)


def allot(rank: RankCores, ranks: Sequence[RankCores]) -> tuple[int, list[int]]:
    """The number of a rank's loaders, and the hardware threads that they may run on."""
    if not rank.reads:
        return rank.threads, rank.cpus
    neighbours = [other for other in ranks if other.node == rank.node]
    lenders = [other for other in neighbours if not other.reads]
    readers = len(neighbours) - len(lenders)
    borrowed = math.ceil(sum(lender.threads for lender in lenders) / readers)
    cpus = {cpu for other in [rank, *lenders] for cpu in other.cpus}
    return rank.threads + borrowed, sorted(cpus)


def input_cores(world: World, batches: Batches, loaders: Loaders | None) -> int | None:
    """How many cores could decode the inputs at once. All ranks must call this together."""
    this_rank = None
    if loaders and batches.share.inputs:
        # A loader is asked, because Slurm's cgroup may have refused it some of the borrowed cores.
        cpus = loaders.call(cores.usable_cores)
        this_rank = Decoders(cores.machine(), batches.busy_loaders(loaders), cpus)
    ranks = [Decoders(*fields) for fields in world.gather(this_rank) if fields]
    if batches.reads_whole_batches:
        ranks = ranks[:1]  # The others only repeat its work.
    return count_cores(ranks, cores.quota()) or None


def count_cores(ranks: Iterable[Decoders], quota: float) -> int:
    """A core that several ranks share counts once. `quota` is the most that a machine gives."""
    busy: dict[str, int] = defaultdict(int)
    cpus: dict[str, set[int]] = defaultdict(set)
    for rank in ranks:
        busy[rank.machine] += min(rank.busy, len(rank.cpus))
        cpus[rank.machine].update(rank.cpus)
    return sum(math.ceil(min(busy[machine], len(cpus[machine]), quota)) for machine in busy)
