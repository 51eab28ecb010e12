"""Timing collective operations from the smallest message to the largest, and checking their values.

A size is that of the whole array, as in NCCL's own tests.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from ddlbench.core.config import Config
from ddlbench.core.outcomes import Outcome
from ddlbench.core.records import Record
from ddlbench.core.tasks import CollectivesTask
from ddlbench.implementations import tuning
from ddlbench.implementations.distributed import Collectives
from ddlbench.implementations.meter import now
from ddlbench.implementations.world import World
from ddlbench.worker import heartbeat
from ddlbench.worker.session import Session
from ddlbench.worker.training import trainer_class

#: Each size is repeated for about this long.
SECONDS = 0.1


def run(session: Session[CollectivesTask]) -> None:
    config = session.task.config
    tuning.tune_process(config)
    world = session.join()
    operations = trainer_class(config.implementation).collectives(world)
    session.finish(cast(Outcome, {"measurements": measure(config, world, operations)}))


def measure(config: Config, world: World, operations: Collectives) -> list[Record]:
    most, n, rows = (config.max_message or 4) // 4, world.size, []
    counts = sorted({min(4**power, most) for power in range(17)})
    to_bus = {
        "all-reduce": 2 * (n - 1) / n,
        "all-gather": (n - 1) / n,
        "reduce-scatter": (n - 1) / n,
    }
    for name in (name for name in (config.collectives or "").split() if name in operations):
        is_split = name in ("all-gather", "reduce-scatter")
        for count in sorted({max(c - c % n, n) if is_split else c for c in counts}):
            x, expected = _tensors(name, count, world)
            out = torch.zeros_like(x if expected is None else expected)
            found = operations[name](x, out)
            if expected is not None and not torch.equal(found, expected):
                raise RuntimeError(f"{name} of {4 * count} bytes gave wrong values")
            x.zero_()  # or sums would overflow
            seconds = _seconds(operations[name], x, out, world) / (1 + (name == "point-to-point"))
            rate = 4 * count / seconds
            row = {"collective": name, "bytes": 4 * count, "seconds": seconds}
            rows.append(
                row
                | {
                    "algorithm_bytes_per_second": rate,
                    "bus_bytes_per_second": rate * to_bus.get(name, 1),
                }
            )
    return rows


def _tensors(name: str, count: int, world: World) -> tuple[Tensor, Tensor | None]:
    """What this rank gives, and what it should get. All values are small whole numbers."""
    n, rank = world.size, world.rank
    pattern = torch.arange(1.0, 8, device=world.device).repeat(count // 7 + 1)[:count]
    total = n * (n + 1) / 2
    if name == "all-gather":
        parts = [part * (index + 1) for index, part in enumerate(pattern.chunk(n))]
        return parts[rank], torch.cat(parts)
    x = pattern * (rank + 1)
    if name == "all-reduce":
        return x, pattern * total
    if name == "reduce-scatter":
        return x, pattern.chunk(n)[rank] * total
    # Point-to-point goes from the first rank to the last, and back.
    return x, pattern if name == "broadcast" or rank in (0, n - 1) else None


def _seconds(
    operation: Callable[[Tensor, Tensor], Tensor], x: Tensor, out: Tensor, world: World
) -> float:
    """A call's mean time on the slowest rank."""

    def timed(calls: int) -> float:
        heartbeat.beat()
        now(x.device)
        world.gather(None)
        began = now(x.device)
        for _ in range(calls):
            operation(x, out)
        return max(world.gather(now(x.device) - began)) / calls

    once = timed(1)
    return once if once > 5 * SECONDS else timed(min(max(round(SECONDS / once), 2), 500))
