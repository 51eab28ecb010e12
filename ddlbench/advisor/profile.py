"""A stored profile, asked about batch sizes, numbers of workers and links that it never saw."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ddlbench.advisor.partition import LayerCost
from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.errors import Unsupported
from ddlbench.core.records import Record
from ddlbench.core.tasks import ProfileTask

#: Of a link's nominal rate; the rest is the headers of Ethernet, IP and TCP.
PAYLOAD = 0.95
#: Seconds, for a link of which only the bandwidth is given.
USUAL_LATENCY = 50e-6


class Layers(NamedTuple):
    """LayerCost's fields, and the bytes that have gradients, each as an array over the layers."""

    forward: np.ndarray
    backward: np.ndarray
    update: np.ndarray
    weights: np.ndarray
    kept: np.ndarray
    output: np.ndarray
    trained: np.ndarray

    def part(self, span: range) -> "Layers":
        return Layers(*(column[span.start : span.stop] for column in self))

    def costs(self) -> list[LayerCost]:
        return [LayerCost(*row[:-1]) for row in zip(*self, strict=True)]


class Transfer(NamedTuple):
    seconds: float  # until it has arrived
    cpu_seconds: float  # which a CPU worker's compute loses to it, even where the two overlap


@dataclass(frozen=True)
class Profile:
    costs: Record  # costs.json
    timed: dict[int, Layers]  # by rows
    is_crowded: bool = False  # its ranks had too few cores, so what they did together is no guide
    bandwidth: float | None = None  # bytes a second between nodes, in place of the measured

    @classmethod
    def load(cls, task: Path) -> Self | None:
        """None if it is missing or damaged, or has only the layers that pipelines are cut by."""
        if not (costs := records.read(task / "costs.json")):
            return None
        timed = {}
        for rows in costs["rows"]:
            if not (stored := records.read(task / f"layers-{rows}.json")):
                return None
            table = [
                [layer[key] for key in LayerCost.__annotations__] for layer in stored["layers"]
            ]
            timed[rows] = Layers(*np.vstack([np.transpose(table), costs["trained_bytes"]]))
        return cls(costs, timed, bool(costs["oversubscribed"]))

    def on_link(self, bytes_per_second: float | None) -> Self:
        return replace(self, bandwidth=bytes_per_second)

    def __len__(self) -> int:
        return len(self.costs["trained_bytes"])

    @cached_property
    def _scaled(self) -> dict[str, np.ndarray]:
        """[size, field, layer]. Layers timed alone give the shares, and a whole step the sum."""
        tables = {}
        for company in ("alone", "together"):
            whole = {int(rows): seconds for rows, seconds in self.costs[company].items()}
            table = np.array([*self.timed.values()])
            for rows, layers in zip(self.timed, table, strict=True) if whole else ():
                nearest = min(whole, key=lambda size: abs(size - rows))
                sums = np.array(self.timed[nearest][:3]).sum(axis=1)
                layers[:3] *= (whole[nearest] / np.maximum(sums, 1e-9))[:, None]
            tables[company] = table
        return tables

    def layers(self, rows: float, together: bool = False, untuned: bool = False) -> Layers:
        """On a straight line between the sizes that were timed. Above them, passes grow in
        proportion; below them, they get no quicker."""
        together = together and bool(self.costs["together"]) and not self.is_crowded
        sizes, tables = [*self.timed], self._scaled["together" if together else "alone"]
        place = float(np.interp(rows, sizes, range(len(sizes))))
        low, high = tables[math.floor(place)], tables[math.ceil(place)]
        table = low + (high - low) * (place % 1)
        table[:2] *= max(rows / sizes[-1], 1)
        table[4:6] *= rows / min(max(rows, sizes[0]), sizes[-1])
        for size, seconds in self.costs["untuned"].items() if untuned else ():
            table[:3] *= (np.array(seconds) / self.costs["alone"][size])[:, None]
        return Layers(*table)

    def copying(self, size: float) -> float:
        return size * self.costs["copy_seconds_per_byte"]

    def link(self, operation: str, crosses_nodes: bool, config: Config) -> Record:
        """What the operation costs between two workers: for a message, and for each byte."""
        links = self.costs["links"]
        if crosses_nodes and self.bandwidth:
            blank = {"seconds": USUAL_LATENCY, "cpu_seconds": 0, "cpu_seconds_per_byte": 0}
            like = (links.get("between") or links.get("within") or {}).get(operation, blank)
            # Gloo keeps the link busy for the whole array; NCCL gathers and scatters in half.
            is_halved = config.device == "cuda" and operation in ("all_gather", "reduce_scatter")
            wire = (0.5 if is_halved else 1) / (self.bandwidth * PAYLOAD)
            return like | {"seconds_per_byte": max(wire, like["cpu_seconds_per_byte"])}
        if found := links.get("between" if crosses_nodes else "within"):
            return found[operation]
        if crosses_nodes:
            raise Unsupported("the profile has no link between nodes; give a bandwidth")
        raise Unsupported("the profile has no link within a node")

    def transfer(
        self, operation: str, size: float, ranks: range, config: Config, messages: float = 1
    ) -> Transfer:
        """`size` bytes in all, among these ranks. An exchange is between two of them."""
        if len(ranks) == 1:
            return Transfer(0, 0)
        first, last = (rank // config.workers_per_node for rank in (ranks[0], ranks[-1]))
        cost, n = self.link(operation, first != last, config), len(ranks)
        if operation != "exchange":  # around a ring, though NCCL's trees need fewer hops
            messages *= math.log2(n) if config.device == "cuda" else n - 1
            size *= 2 * (n - 1) / n
        return Transfer(
            messages * cost["seconds"] + size * cost["seconds_per_byte"],
            messages * cost["cpu_seconds"] + size * cost["cpu_seconds_per_byte"],
        )


def is_covered(task: ProfileTask, study: Path) -> bool:
    """Whether the stored profile has all the batch sizes, links and data that the task asks for."""
    if not (stored := Profile.load(study / task.path)):
        return False
    costs, config = stored.costs, task.config
    links = {"within"} if config.workers_per_node > 1 else set()
    links |= {"between"} if config.nodes > 1 else set()
    return (
        {*task.batch_sizes} <= {*costs["asked_rows"]}
        and links <= {*costs["links"]}
        and {*task.datasets} <= {*costs["input_seconds"]}
        and costs["room"] == task.node_capacity
        and all((study / path).exists() for path in task.requests)
    )
