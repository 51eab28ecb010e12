"""Timing the links of a profile: from rank 0 to a rank on its own node, and to one on another."""

from collections.abc import Callable
from functools import partial
from typing import get_args

import torch
import torch.distributed as dist

from ddlbench.advisor.measurements import LinkCosts, Operation, OperationCost
from ddlbench.advisor.profile import Transfer
from ddlbench.implementations.distributed import all_gather, reduce_scatter
from ddlbench.implementations.world import World
from ddlbench.worker.collectives import ELEMENT_BYTES, TARGET_SECONDS, time_calls

#: The small message shows the latency. Each of the two ranks has one element of it.
SMALL_BYTES = 2 * ELEMENT_BYTES
#: The large message shows the bandwidth. It grows between these sizes until it is slow enough.
LARGE_BYTES_FROM = 2**22
LARGE_BYTES_TO = 2**26
#: A small message needs many calls, because its time depends on when threads happen to wake.
FEWEST_SMALL_CALLS = 100
FEWEST_LARGE_CALLS = 2
MOST_CALLS = 200


def measure(world: World) -> LinkCosts:
    """For each kind of link that these ranks have, what each operation costs between two ranks."""
    if world.size == 1:
        return {}
    world.start_torch_distributed()
    node_of_rank = world.gather(world.node)
    costs: LinkCosts = {}
    if node_of_rank[1] == 0:
        costs["within"] = _Pair(world, peer=1).costs()
    if 1 in node_of_rank:
        costs["between"] = _Pair(world, peer=node_of_rank.index(1)).costs()
    return costs


class _Pair:
    """Rank 0 and one peer. The other ranks make the same calls here, but only wait."""

    def __init__(self, world: World, peer: int) -> None:
        self.world = world
        self.peer = peer
        self.group = world.group([[0, peer]])

    def costs(self) -> dict[Operation, OperationCost]:
        size = LARGE_BYTES_FROM
        while size < LARGE_BYTES_TO and self._time("exchange", size).seconds < TARGET_SECONDS / 2:
            size *= 4
        costs = {}
        for operation in get_args(Operation):
            small = self._time(operation, SMALL_BYTES)
            large = self._time(operation, size)
            costs[operation] = OperationCost(
                seconds=small.seconds,
                seconds_per_byte=large.seconds / size,
                cpu_seconds=small.cpu_seconds,
                cpu_seconds_per_byte=large.cpu_seconds / size,
            )
        return costs

    def _time(self, operation: Operation, size: int) -> Transfer:
        """A call's time on rank 0, and the part of it for which a CPU worker's cores are busy."""
        world = self.world
        call = self._call(operation, size)
        once = time_calls(world, call, 1)[0].seconds
        fewest = FEWEST_SMALL_CALLS if size == SMALL_BYTES else FEWEST_LARGE_CALLS
        count = max(min(round(TARGET_SECONDS / once), MOST_CALLS), fewest)
        mean = time_calls(world, call, count)[0]
        if world.device.type != "cpu":
            return Transfer(seconds=mean.seconds, cpu_seconds=0.0)
        per_core = mean.cpu_seconds / torch.get_num_threads()
        return Transfer(seconds=mean.seconds, cpu_seconds=min(per_core, mean.seconds))

    def _call(self, operation: Operation, size: int) -> Callable[[], object]:
        """`size` is that of the whole array. In an exchange, each rank sends that much."""
        world, group = self.world, self.group
        if world.rank not in (0, self.peer):
            return lambda: None
        array, received = torch.zeros(2, size // ELEMENT_BYTES, device=world.device)
        half = received[: len(received) // 2]
        if operation == "all_reduce":
            return partial(dist.all_reduce, array, group=group)
        if operation == "all_gather":
            return partial(all_gather, array, half, group=group)
        if operation == "reduce_scatter":
            return partial(reduce_scatter, half, array, group=group)
        other = self.peer if world.rank == 0 else 0
        both_ways = [
            dist.P2POp(dist.irecv, received, other, group),
            dist.P2POp(dist.isend, array, other, group),
        ]

        def exchange() -> None:
            for request in dist.batch_isend_irecv(both_ways):
                request.wait()

        return exchange
