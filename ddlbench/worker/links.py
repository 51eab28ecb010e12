"""The links of a profile: from rank 0 to a rank on its own node, and to one on another."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ddlbench.core.records import Record
from ddlbench.implementations.distributed import all_gather, reduce_scatter
from ddlbench.implementations.meter import now
from ddlbench.implementations.world import World
from ddlbench.worker import heartbeat

#: Each message is repeated for about this long, and the large one grows until it takes half of it.
SECONDS = 0.1
SMALL, LARGEST = 8, 2**26


def measure(world: World) -> Record:
    """For each link that these ranks have, what each operation costs between two ranks."""
    if world.size == 1:
        return {}
    world.start_torch_distributed()
    nodes = world.gather(world.node)
    peers = {"within": 1 if nodes[1] == 0 else 0, "between": nodes.index(1) if 1 in nodes else 0}
    return {name: _link(world, peer) for name, peer in peers.items() if peer}


def _link(world: World, peer: int) -> Record:
    pair = world.group([[0, peer]])

    def timed(operation: str, size: int) -> list[float]:
        is_ours = world.rank in (0, peer)
        call = _calls(world, pair, peer, size)[operation] if is_ours else lambda: None
        once = _repeated(world, call, 1)[0]
        least = 100 if size == SMALL else 2  # a small one's time depends on chance wake-ups
        return _repeated(world, call, max(min(round(SECONDS / once), 200), least))

    size = 2**22
    while size < LARGEST and timed("exchange", size)[0] < SECONDS / 2:
        size *= 4
    found = {}
    for operation in ("exchange", "all_reduce", "all_gather", "reduce_scatter"):
        (wall, cpu), (long_wall, long_cpu) = timed(operation, SMALL), timed(operation, size)
        found[operation] = {
            "seconds": wall,
            "seconds_per_byte": long_wall / size,
            "cpu_seconds": cpu,
            "cpu_seconds_per_byte": long_cpu / size,
        }
    return found


def _calls(world: World, pair: Any, peer: int, size: int) -> dict[str, Callable[[], object]]:
    """`size` is that of the whole array. In an exchange, each rank sends that much to the other."""
    whole, room = torch.zeros(2, size // 4, device=world.device)
    half, other = room[: size // 8], peer - world.rank
    both = [dist.P2POp(dist.irecv, room, other, pair), dist.P2POp(dist.isend, whole, other, pair)]
    return {
        "exchange": lambda: [request.wait() for request in dist.batch_isend_irecv(both)],
        "all_reduce": partial(dist.all_reduce, whole, group=pair),
        "all_gather": partial(all_gather, whole, half, group=pair),
        "reduce_scatter": partial(reduce_scatter, half, whole, group=pair),
    }


def _repeated(world: World, call: Callable[[], object], count: int) -> list[float]:
    """A call's seconds on rank 0, and those that it takes from a CPU worker's own cores."""
    heartbeat.beat()
    world.gather(None)
    began, used = now(world.device), time.process_time()
    for _ in range(count):
        call()
    wall, cpu = now(world.device) - began, time.process_time() - used
    share = min(cpu / torch.get_num_threads(), wall) * (world.device.type == "cpu")
    return world.gather([wall / count, share / count])[0]
