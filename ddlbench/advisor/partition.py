"""The partitioner: the cuts and replicas that make a pipeline's slowest stage fastest.

There are two kinds of link, within a node and between nodes. Stages take consecutive ranks, so
the ranks at which a stage starts and ends decide which link its traffic crosses. The dynamic
program works from the last stage to the first, because a stage's memory depends on its depth,
which is the number of stages from it to the last.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np

from ddlbench.advisor.measurements import LAYER_FIELDS, LayerCost, OperationCost
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.schedules import Rule

__all__ = ["LayerCost", "Link", "Problem", "partition"]


@dataclass(frozen=True)
class Link:
    """The defaults describe a link that costs nothing."""

    latency_seconds: float = 0.0
    bytes_per_second: float = math.inf

    @classmethod
    def from_exchange(cls, exchange: OperationCost) -> Self:
        return cls(latency_seconds=exchange.seconds, bytes_per_second=1 / exchange.seconds_per_byte)

    def seconds(self, size: np.ndarray) -> np.ndarray:
        return size / self.bytes_per_second + self.latency_seconds


class StageEstimate(NamedTuple):
    seconds: float
    memory_bytes: float


@dataclass(frozen=True)
class Problem:
    """A model to be cut. In every matrix here, [i, j] is the stage that has layers i to j - 1."""

    layers: list[LayerCost]
    workers: int
    workers_per_node: int
    within: Link
    between: Link
    rule: Rule
    microbatches: int = 1
    optimiser_copies: int = 1
    memory_limit: float = math.inf
    #: Whether activations are computed again in the backward pass, instead of being kept.
    recompute: bool = False

    def seconds(self, ranks: range) -> np.ndarray:
        """A stage's time per batch on these ranks. The transfers at its cuts overlap its work."""
        replicas = len(ranks)
        forward_passes = 2 if self.recompute else 1
        passes = self._sums["forward_seconds"] * forward_passes + self._sums["backward_seconds"]
        link = self.between if self._nodes(ranks) > 1 else self.within
        all_reduce = 2 * (replicas - 1) * link.seconds(self._sums["parameter_bytes"] / replicas)
        work = passes * self.microbatches / replicas + self._sums["update_seconds"] + all_reduce
        first_cut = self._cut_seconds(ranks, neighbour=ranks.start - 1)
        last_cut = self._cut_seconds(ranks, neighbour=ranks.stop)
        return np.maximum(work, np.maximum(first_cut[:, None], last_cut[None, :]))

    def memory(self, replicas: int, depth: int) -> np.ndarray:
        """The bytes on each of a stage's workers."""
        weight_versions = self.rule.delay(depth) + 1
        gradients = 1
        copies = weight_versions + gradients + self.optimiser_copies
        in_flight = self.rule.in_flight(depth, self.microbatches)
        if self.recompute:
            activations = self._sums["activation_bytes"] + in_flight * self._cut_bytes[:, None]
        else:
            activations = in_flight * self._sums["activation_bytes"]
        return self._sums["parameter_bytes"] * copies + activations / replicas

    def stage_estimates(self, mesh: Mesh) -> list[StageEstimate]:
        estimates = []
        for stage in range(mesh.stages):
            ranks, layers = mesh.ranks(stage), mesh.layers(stage, len(self.layers))
            seconds = self.seconds(ranks)[layers.start, layers.stop]
            memory = self.memory(len(ranks), mesh.stages - stage)[layers.start, layers.stop]
            estimates.append(StageEstimate(float(seconds), float(memory)))
        return estimates

    def step_seconds(self, mesh: Mesh) -> float:
        slowest = max(stage.seconds for stage in self.stage_estimates(mesh))
        return slowest * self.rule.stretch(mesh.stages, self.microbatches)

    @cached_property
    def _sums(self) -> dict[str, np.ndarray]:
        """For each field of `LayerCost`, the matrix of its sums over a stage's layers."""
        sums = {}
        for name in LAYER_FIELDS:
            totals = np.cumsum([0.0, *(getattr(layer, name) for layer in self.layers)])
            sums[name] = totals[None, :] - totals[:, None]
        return sums

    @cached_property
    def _cut_bytes(self) -> np.ndarray:
        """What crosses a cut before each layer. Nothing crosses the two ends of the model."""
        return np.array([0.0, *(layer.output_bytes for layer in self.layers[:-1]), 0.0])

    def _nodes(self, ranks: range) -> int:
        return ranks[-1] // self.workers_per_node - ranks[0] // self.workers_per_node + 1

    def _cut_seconds(self, ranks: range, neighbour: int) -> np.ndarray:
        """For a cut before each layer, the time to send a batch's activations and gradients."""
        if not 0 <= neighbour < self.workers:
            return np.zeros_like(self._cut_bytes)
        with_neighbour = range(min(ranks[0], neighbour), max(ranks[-1], neighbour) + 1)
        if self._nodes(with_neighbour) > 1:
            # The workers of a node share its link.
            one_way = self.between.seconds(self._cut_bytes / self._nodes(ranks))
        else:
            one_way = self.within.seconds(self._cut_bytes / len(ranks))
        return 2 * self.microbatches * one_way


def partition(
    problem: Problem,
    replicas: list[int] | None = None,
    equal_replicas: bool = False,
    most_replicas: int | None = None,
) -> Mesh:
    """The best cuts for the given replicas. If none are given, it chooses the replicas too."""
    workers = problem.workers
    most_stages = min(workers, len(problem.layers))
    if problem.rule.needs_a_microbatch_per_stage:
        most_stages = min(most_stages, problem.microbatches)
    counts = range(1, min(most_replicas or workers, workers) + 1)
    if replicas:
        meshes = _search(problem, [[count] for count in reversed(replicas)])
    elif equal_replicas:
        meshes = []
        for count in reversed(counts):
            if workers % count == 0 and workers // count <= most_stages:
                meshes += _search(problem, [[count]] * (workers // count))
    else:
        meshes = _search(problem, [counts] * most_stages)
    if not meshes:
        limit = problem.memory_limit / 2**20
        raise Unsupported(
            f"no partition over {workers} workers fits in {limit:,.0f} MiB per worker"
        )
    return min(meshes, key=problem.step_seconds)


class _BestStages(NamedTuple):
    """For one depth, the best stage that starts at each [rank, layer]."""

    replicas: np.ndarray
    #: The first layer of the next stage.
    end: np.ndarray


def _search(problem: Problem, allowed_replicas: Sequence[Sequence[int]]) -> list[Mesh]:
    """The best mesh of each number of stages, if it beats those that have fewer.

    `allowed_replicas` lists what each stage may have, from the last stage to the first.
    """
    layer_count = len(problem.layers)
    starts = np.arange(layer_count + 1)
    is_empty = starts[:, None] >= starts[None, :]

    @cache
    def stage_seconds(first_rank: int, replicas: int) -> np.ndarray:
        return problem.seconds(range(first_rank, first_rank + replicas))

    # slowest[w, i] is the time of the slowest stage when the layers from i on are placed on the
    # ranks from w on, in the best way that has `depth` stages.
    slowest = np.full((problem.workers + 1, layer_count + 1), np.inf)
    slowest[problem.workers, layer_count] = 0
    by_depth: list[_BestStages] = []
    meshes = []
    time_to_beat = np.inf
    for depth, counts in enumerate(allowed_replicas, 1):
        # More stages never make the bubble smaller, so whatever is slower already can be dropped.
        later_stages = np.where(slowest < time_to_beat, slowest, np.inf)
        slowest = np.full_like(later_stages, np.inf)
        best = _BestStages(replicas=np.zeros(slowest.shape, int), end=np.zeros(slowest.shape, int))
        by_depth.append(best)
        next_ranks = np.flatnonzero(np.isfinite(later_stages).any(axis=1))
        for count in counts:
            is_too_large = problem.memory(count, depth) > problem.memory_limit
            penalty = np.where(is_empty | is_too_large, np.inf, 0)
            for rank in next_ranks[next_ranks >= count] - count:
                times = np.maximum(stage_seconds(rank, count), later_stages[rank + count]) + penalty
                ends = times.argmin(axis=1)
                best_times = times[starts, ends]
                is_better = best_times < slowest[rank]
                slowest[rank, is_better] = best_times[is_better]
                best.replicas[rank, is_better] = count
                best.end[rank, is_better] = ends[is_better]
        if slowest[0, 0] < time_to_beat:
            time_to_beat = slowest[0, 0]
            meshes.append(_retrace(by_depth))
    return meshes


def _retrace(by_depth: list[_BestStages]) -> Mesh:
    """Follow the best stages from the first rank and the first layer to the end of the model."""
    replicas: list[int] = []
    edges = [0]
    for best in reversed(by_depth):
        rank, layer = sum(replicas), edges[-1]
        replicas.append(int(best.replicas[rank, layer]))
        edges.append(int(best.end[rank, layer]))
    return Mesh(replicas, edges[1:-1])
