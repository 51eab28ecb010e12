"""A stored profile. It also answers for batch sizes, workers and links that it never saw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ddlbench.advisor.measurements import (
    LAYER_FIELDS,
    LayerCost,
    LinkKind,
    Measurements,
    Operation,
    OperationCost,
    StepParts,
    layers_file,
    read_layers,
    read_measurements,
)
from ddlbench.core.config import Config
from ddlbench.core.errors import Unsupported
from ddlbench.core.tasks import ProfileTask

#: The share of a link's nominal rate that carries data. The rest is Ethernet, IP and TCP headers.
PAYLOAD_SHARE = 0.95
#: What is assumed of a link when only its bandwidth is given, and the profile has no other link.
UNMEASURED_LINK = OperationCost(
    seconds=50e-6, seconds_per_byte=0, cpu_seconds=0, cpu_seconds_per_byte=0
)
#: The share of a worker's memory that a model can use. The runtime and fragmentation take the rest.
USABLE_MEMORY_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class LayerTable:
    """The figures of consecutive layers. Each is an array with one entry per layer.

    `LayerCost` explains all but `trained_bytes`, which are the weights that get gradients.
    """

    forward_seconds: np.ndarray
    backward_seconds: np.ndarray
    update_seconds: np.ndarray
    parameter_bytes: np.ndarray
    activation_bytes: np.ndarray
    output_bytes: np.ndarray
    trained_bytes: np.ndarray

    @classmethod
    def from_costs(cls, costs: Sequence[LayerCost], trained_bytes: Sequence[int]) -> Self:
        columns = {
            name: np.array([getattr(cost, name) for cost in costs], float) for name in LAYER_FIELDS
        }
        return cls(**columns, trained_bytes=np.array(trained_bytes, float))

    def __len__(self) -> int:
        return len(self.forward_seconds)

    def costs(self) -> list[LayerCost]:
        return [
            LayerCost(**{name: getattr(self, name)[index] for name in LAYER_FIELDS})
            for index in range(len(self))
        ]

    @property
    def pass_seconds(self) -> float:
        """The time of one forward pass and one backward pass through all of these layers."""
        return self.forward_seconds.sum() + self.backward_seconds.sum()

    def part(self, span: range) -> Self:
        columns = {name: getattr(self, name)[span.start : span.stop] for name in _COLUMNS}
        return replace(self, **columns)

    def towards(self, other: Self, fraction: float) -> Self:
        """The table that lies this fraction of the way from this one to another."""
        columns = {}
        for name in _COLUMNS:
            start, end = getattr(self, name), getattr(other, name)
            columns[name] = start + (end - start) * fraction
        return replace(self, **columns)

    def with_times_scaled(self, forward: float, backward: float, update: float) -> Self:
        return replace(
            self,
            forward_seconds=self.forward_seconds * forward,
            backward_seconds=self.backward_seconds * backward,
            update_seconds=self.update_seconds * update,
        )


_COLUMNS = tuple(member.name for member in fields(LayerTable))


class Transfer(NamedTuple):
    #: The time until the data has arrived.
    seconds: float
    #: The time that it takes from a CPU worker's compute, even where the two overlap.
    cpu_seconds: float


@dataclass(frozen=True)
class Profile:
    measured: Measurements
    #: The layers as they were timed, by batch size in rising order.
    timed_layers: dict[int, LayerTable]
    #: Bytes per second between nodes. If it is given, it replaces the rate that was measured.
    bandwidth: float | None = None

    @classmethod
    def load(cls, task_folder: Path) -> Self | None:
        """None if it is missing or damaged, or has only the layers that pipelines are cut by."""
        measured = read_measurements(task_folder)
        if measured is None:
            return None
        timed_layers = {}
        for batch_size in measured.batch_sizes:
            costs = read_layers(layers_file(task_folder, batch_size))
            if costs is None:
                return None
            timed_layers[batch_size] = LayerTable.from_costs(costs, measured.weights.trained_bytes)
        return cls(measured, timed_layers)

    def with_bandwidth(self, bytes_per_second: float | None) -> Self:
        return replace(self, bandwidth=bytes_per_second)

    @property
    def layer_count(self) -> int:
        return len(self.measured.weights.trained_bytes)

    # Compute.

    def layers(self, batch_size: float, together: bool = False, tuned: bool = True) -> LayerTable:
        """The layers at any batch size. `together` means that other workers compute meanwhile.

        Between two timed sizes, each figure is interpolated linearly. Above the largest, the
        passes take proportionally longer. Below the smallest, they get no faster.
        """
        steps = self.measured.steps
        if together and steps.together and not self.measured.oversubscribed:
            tables = self._layers_together
        else:
            tables = self._layers_alone
        sizes = list(self.timed_layers)
        position = float(np.interp(batch_size, sizes, range(len(sizes))))
        layers = tables[math.floor(position)].towards(tables[math.ceil(position)], position % 1)

        slowdown = max(batch_size / sizes[-1], 1)
        growth = batch_size / min(max(batch_size, sizes[0]), sizes[-1])
        layers = replace(
            layers,
            forward_seconds=layers.forward_seconds * slowdown,
            backward_seconds=layers.backward_seconds * slowdown,
            activation_bytes=layers.activation_bytes * growth,
            output_bytes=layers.output_bytes * growth,
        )
        if not tuned:
            for size, untuned in steps.untuned.items():
                layers = layers.with_times_scaled(*np.divide(untuned, steps.alone[size]))
        return layers

    @cached_property
    def _layers_alone(self) -> list[LayerTable]:
        return self._scaled_to(self.measured.steps.alone)

    @cached_property
    def _layers_together(self) -> list[LayerTable]:
        return self._scaled_to(self.measured.steps.together)

    def _scaled_to(self, whole_steps: dict[int, StepParts]) -> list[LayerTable]:
        """Layer timings are scaled so that they add up to the measured step time.

        A batch size that has no whole step is scaled by the factors of the nearest that has one.
        """
        if not whole_steps:
            return list(self.timed_layers.values())
        tables = []
        for batch_size, layers in self.timed_layers.items():
            nearest = min(whole_steps, key=lambda size: abs(size - batch_size))
            step, timed = whole_steps[nearest], self.timed_layers[nearest]
            # A model whose weights are all frozen has no update, and so the sum can be zero.
            scaled = layers.with_times_scaled(
                forward=step.forward / max(timed.forward_seconds.sum(), 1e-9),
                backward=step.backward / max(timed.backward_seconds.sum(), 1e-9),
                update=step.update / max(timed.update_seconds.sum(), 1e-9),
            )
            tables.append(scaled)
        return tables

    # Memory.

    def copy_seconds(self, size: float) -> float:
        """The time to copy this many bytes within a worker's memory."""
        return size * self.measured.copy_seconds_per_byte

    def usable_bytes(self, config: Config) -> float:
        """The memory that each worker of this configuration can count on."""
        total: float = self.measured.memory_bytes
        if config.device == "cpu" and self.measured.shares_memory:
            total /= config.workers_per_node
        return USABLE_MEMORY_SHARE * total

    # Communication.

    def transfer(
        self, operation: Operation, size: float, ranks: range, config: Config, messages: float = 1
    ) -> Transfer:
        """An operation among these ranks on `size` bytes in all, which go in so many `messages`.

        An exchange is between two of the ranks. Every operation runs at the pace of the slowest
        link that the ranks span.
        """
        workers = len(ranks)
        if workers == 1:
            return Transfer(seconds=0, cpu_seconds=0)
        kind: LinkKind = "between" if spans_nodes(ranks, config) else "within"
        cost = self.link_cost(operation, kind, config)
        if operation != "exchange":
            # The cost was measured on two workers. A ring of n has n - 1 hops, where NCCL's trees
            # have only log2(n), and it carries 2 (n - 1) / n times as many bytes per worker.
            messages *= math.log2(workers) if config.device == "cuda" else workers - 1
            size *= 2 * (workers - 1) / workers
        return Transfer(
            seconds=messages * cost.seconds + size * cost.seconds_per_byte,
            cpu_seconds=messages * cost.cpu_seconds + size * cost.cpu_seconds_per_byte,
        )

    def link_cost(self, operation: Operation, kind: LinkKind, config: Config) -> OperationCost:
        """What the operation costs between two workers. Raises `Unsupported` if that is unknown."""
        links = self.measured.links
        if kind == "between" and self.bandwidth:
            return self._supposed_cost(operation, self.bandwidth, config)
        if links.get(kind):
            return links[kind][operation]
        if kind == "between":
            raise Unsupported("the profile has no link between nodes; give a bandwidth")
        raise Unsupported("the profile has no link within a node")

    def _supposed_cost(
        self, operation: Operation, bandwidth: float, config: Config
    ) -> OperationCost:
        """A link of another bandwidth keeps the latency and the CPU time that were measured."""
        links = self.measured.links
        nearest_link = links.get("between") or links.get("within") or {}
        cost = nearest_link.get(operation, UNMEASURED_LINK)
        # Gloo keeps the link busy for the whole array. NCCL gathers and scatters in half the time.
        is_halved = config.device == "cuda" and operation in ("all_gather", "reduce_scatter")
        wire_seconds_per_byte = (0.5 if is_halved else 1) / (bandwidth * PAYLOAD_SHARE)
        return replace(cost, seconds_per_byte=max(wire_seconds_per_byte, cost.cpu_seconds_per_byte))


def spans_nodes(ranks: range, config: Config) -> bool:
    return ranks[0] // config.workers_per_node != ranks[-1] // config.workers_per_node


def links_used_by(config: Config) -> list[LinkKind]:
    kinds: list[LinkKind] = []
    if config.workers_per_node > 1:
        kinds.append("within")
    if config.nodes > 1:
        kinds.append("between")
    return kinds


def is_covered(task: ProfileTask, study: Path) -> bool:
    """Whether the stored profile has all the batch sizes, links and data that the task asks for."""
    profile = Profile.load(study / task.path)
    if profile is None:
        return False
    measured = profile.measured
    return (
        all(size in measured.asked_batch_sizes for size in task.batch_sizes)
        and all(kind in measured.links for kind in links_used_by(task.config))
        and all(label in measured.input_seconds for label in task.datasets)
        and measured.node_capacity == task.node_capacity
        and all((study / path).exists() for path in task.requests)
    )
