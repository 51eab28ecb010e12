"""The partitioner: the cuts and replicas that make a pipeline's slowest stage fastest.

There are two levels of link, within a node and between nodes. Stages take consecutive ranks, so
the ranks that a stage starts and ends at decide which link its traffic crosses. The dynamic
program works from the last stage to the first, since a stage's memory depends on its depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.schedules import Rule


@dataclass(frozen=True)
class LayerCost:
    """One layer on one micro-batch."""

    forward_seconds: float
    backward_seconds: float
    update_seconds: float  # the optimiser's step, once a batch
    parameter_bytes: int
    activation_bytes: int  # kept for the backward pass
    output_bytes: int  # crosses a cut made after this layer

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        return cls(*(stored[key] for key in cls.__annotations__))


@dataclass(frozen=True)
class Link:
    latency_seconds: float = 0.0
    bytes_per_second: float = float("inf")

    @classmethod
    def of(cls, exchange: dict[str, float]) -> Self:
        return cls(exchange["seconds"], 1 / exchange["seconds_per_byte"])


@dataclass(frozen=True)
class Problem:
    """Matrices here are indexed [i, j], for a stage that holds layers i to j - 1."""

    layers: list[LayerCost]
    workers: int
    workers_per_node: int
    within: Link
    between: Link
    rule: Rule
    microbatches: int = 1
    optimiser_copies: int = 1
    memory_limit: float = float("inf")
    recompute: bool = False  # activations are rebuilt in the backward pass, not kept

    @cached_property
    def _sums(self) -> dict[str, np.ndarray]:
        columns = {k: [getattr(layer, k) for layer in self.layers] for k in vars(self.layers[0])}
        totals = {k: np.cumsum([0.0, *column]) for k, column in columns.items()}
        return {k: total[None, :] - total[:, None] for k, total in totals.items()}

    @cached_property
    def _cut_bytes(self) -> np.ndarray:
        return np.array([0.0, *(layer.output_bytes for layer in self.layers[:-1]), 0.0])

    def _nodes(self, ranks: range) -> int:
        return ranks[-1] // self.workers_per_node - ranks[0] // self.workers_per_node + 1

    def _cut_seconds(self, ranks: range, neighbour: int) -> np.ndarray:
        """Activations one way and gradients back, for a cut at each layer."""
        if not 0 <= neighbour < self.workers:
            return np.zeros_like(self._cut_bytes)
        if self._nodes(range(min(ranks[0], neighbour), max(ranks[-1], neighbour) + 1)) > 1:
            link, lanes = self.between, self._nodes(ranks)  # a node's workers share its link
        else:
            link, lanes = self.within, len(ranks)
        one_way = self._cut_bytes / lanes / link.bytes_per_second + link.latency_seconds
        return 2 * self.microbatches * one_way

    def seconds(self, ranks: range) -> np.ndarray:
        """A stage's time for a batch on these ranks. Transfers at its cuts overlap its compute."""
        sums, r = self._sums, len(ranks)
        link = self.between if self._nodes(ranks) > 1 else self.within
        passes = sums["forward_seconds"] * (1 + self.recompute) + sums["backward_seconds"]
        ring = sums["parameter_bytes"] / r / link.bytes_per_second + link.latency_seconds
        own = passes * self.microbatches / r + sums["update_seconds"] + 2 * (r - 1) * ring
        before, after = self._cut_seconds(ranks, ranks[0] - 1), self._cut_seconds(ranks, ranks.stop)
        return np.maximum(own, np.maximum(before[:, None], after[None, :]))

    def memory(self, replicas: int, depth: int) -> np.ndarray:
        """Bytes on each of a stage's workers."""
        versions = self.rule.delay(depth) + 1
        copies = versions + 1 + self.optimiser_copies  # the 1 is the gradient
        held = self.rule.in_flight(depth, self.microbatches)
        kept = self._sums["activation_bytes"]
        activations = kept + held * self._cut_bytes[:, None] if self.recompute else held * kept
        return self._sums["parameter_bytes"] * copies + activations / replicas

    def stage_figures(self, layout: Mesh) -> list[tuple[float, float]]:
        """The seconds and bytes of each stage."""
        figures = []
        for stage in range(layout.stages):
            ranks, layers = layout.ranks(stage), layout.layers(stage, len(self.layers))
            at = layers.start, layers.stop
            memory = self.memory(len(ranks), layout.stages - stage)
            figures.append((float(self.seconds(ranks)[at]), float(memory[at])))
        return figures

    def step_seconds(self, layout: Mesh) -> float:
        slowest = max(seconds for seconds, _ in self.stage_figures(layout))
        return slowest * self.rule.stretch(layout.stages, self.microbatches)


def partition(
    problem: Problem,
    replicas: list[int] | None = None,
    equal_replicas: bool = False,
    most_replicas: int | None = None,
) -> Mesh:
    """The best cuts for the given replicas, or the best of both if none are given."""
    workers = problem.workers
    stages = min(workers, len(problem.layers))
    if problem.rule.needs_a_microbatch_per_stage:
        stages = min(stages, problem.microbatches)
    counts = range(1, min(most_replicas or workers, workers) + 1)
    if replicas:
        found = _search(problem, [[r] for r in reversed(replicas)])
    elif equal_replicas:
        divisors = [r for r in reversed(counts) if workers % r == 0 and workers // r <= stages]
        found = [x for r in divisors for x in _search(problem, [[r]] * (workers // r))]
    else:
        found = _search(problem, [counts] * stages)
    if not found:
        limit = problem.memory_limit / 2**20
        raise Unsupported(f"no partition over {workers} workers fits in {limit:,.0f} MiB a worker")
    return min(found, key=problem.step_seconds)


def _search(problem: Problem, choices: Sequence[Sequence[int]]) -> list[Mesh]:
    """The best layout of each number of stages, fewest first.

    `choices` are the replicas that each stage may have, from the last stage to the first.
    """
    count, workers = len(problem.layers), problem.workers
    index = np.arange(count + 1)
    is_empty = index[:, None] >= index[None, :]
    seconds = cache(lambda first, r: problem.seconds(range(first, first + r)))
    # best[w, i]: the slowest stage, if layers i and after lie on ranks w and after.
    best = np.full((workers + 1, count + 1), np.inf)
    best[workers, count] = 0
    trail: list[tuple[np.ndarray, np.ndarray]] = []  # by depth: the chosen replicas and next layer
    found, record = [], np.inf
    for depth, counts in enumerate(choices, 1):
        # More stages never stretch a step less, so what is slower than a layout in hand is dropped.
        rest = np.where(best < record, best, np.inf)
        best = np.full_like(rest, np.inf)
        replicas, ends = np.zeros(best.shape, int), np.zeros(best.shape, int)
        trail.append((replicas, ends))
        reachable = np.flatnonzero(np.isfinite(rest).any(axis=1))
        for r in counts:
            barred = np.where(
                is_empty | (problem.memory(r, depth) > problem.memory_limit), np.inf, 0
            )
            for first in reachable[reachable >= r] - r:
                slowest = np.maximum(seconds(first, r), rest[first + r]) + barred
                end = slowest.argmin(axis=1)
                better = slowest[index, end] < best[first]
                best[first, better] = slowest[index, end][better]
                replicas[first, better], ends[first, better] = r, end[better]
        if best[0, 0] < record:
            record = best[0, 0]
            found.append(_retrace(trail))
    return found


def _retrace(trail: list[tuple[np.ndarray, np.ndarray]]) -> Mesh:
    replicas: list[int] = []
    edges = [0]
    for chosen, ends in reversed(trail):
        at = sum(replicas), edges[-1]
        replicas.append(int(chosen[at]))
        edges.append(int(ends[at]))
    return Mesh(replicas, edges[1:-1])
