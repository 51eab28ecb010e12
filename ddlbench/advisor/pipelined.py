"""A step of a pipeline: its slowest stage, and what the schedule and the cuts add to that."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from ddlbench.advisor.profile import Layers, Profile, Transfer
from ddlbench.advisor.replicated import GRADIENTS
from ddlbench.core.config import Config
from ddlbench.core.mesh import Mesh
from ddlbench.core.schedules import Rule
from ddlbench.implementations.descriptions import IMPLEMENTATIONS


def seconds(
    profile: Profile, config: Config, layout: Mesh, stages: list[Layers], reading: float
) -> dict[str, float]:
    """Ever fuller accounts of the step, each named for what it adds to the one before.

    `stages` are one replica's, for its rows of one micro-batch. The first reads each batch.
    """
    rule, count = IMPLEMENTATIONS[config.implementation].rule, config.pieces
    sums = Layers(*np.array([[column.sum() for column in stage] for stage in stages]).T)
    forward, backward, update, weights = sums.forward, sums.backward, sums.update, sums.trained
    stashed = [rule.delay(depth) > 0 for depth in range(layout.stages, 0, -1)]
    update += profile.copying(weights * stashed)
    busy = count * (forward + backward) + update
    summing = np.array(
        [
            profile.transfer("all_reduce", size, layout.ranks(stage), config).seconds
            + profile.copying(2 * size) * (layout.replicas[stage] > 1)
            for stage, size in enumerate(weights)
        ]
    )
    cuts = [_cut(profile, config, layout, stage, stages) for stage in range(layout.stages - 1)]
    wire = np.array([cut.seconds for cut in cuts])
    cpu = np.array([a + b for a, b in pairwise([0, *(cut.cpu_seconds for cut in cuts), 0])])
    read = reading * (np.arange(layout.stages) == 0)
    step, still = _SCHEDULES[rule], np.zeros_like(wire)
    sending = forward + cpu / 2, backward + cpu / 2
    return {
        "uneven stages": busy.max(),
        "filling and draining" if rule.stretch(2, 1) > 1 else "waiting on other stages": step(
            count, forward, backward, update, still
        ),
        GRADIENTS: step(count, forward, backward, update + summing, still),
        "activation traffic": step(count, *sending, update + summing, wire),
        "reading the data": step(count, *sending, update + summing + read, wire),
    }


def _cut(
    profile: Profile, config: Config, layout: Mesh, stage: int, stages: list[Layers]
) -> Transfer:
    """One micro-batch's activations one way, and its gradients the other."""
    own, following = layout.ranks(stage), layout.ranks(stage + 1)
    per_node, both = config.workers_per_node, range(own.start, following.stop)
    lanes = min(len(own), len(following))
    if both[0] // per_node != both[-1] // per_node:  # a node's workers share its link
        lanes = -(-lanes // per_node)
    return profile.transfer("exchange", stages[stage].output[-1] * len(own) / lanes, both, config)


def _gpipe(
    count: int, forward: np.ndarray, backward: np.ndarray, update: np.ndarray, wire: np.ndarray
) -> float:
    """Each way, one micro-batch crosses the whole pipeline and the rest follow at its slowest."""
    ways = (
        passes.sum() + wire.sum() + (count - 1) * max([*passes, *wire])
        for passes in (forward, backward)
    )
    return max(sum(ways) + update[0], (count * (forward + backward) + update).max())


def _pace(work: np.ndarray, wire: np.ndarray) -> float:
    """Of 1F1B, a micro-batch. Any k stages in a row have only k of them between them, each on a
    round trip through their passes and the cuts between."""
    worked, crossed = np.cumsum([0, *work]), 2 * np.cumsum([0, *wire])
    first, last = np.triu_indices(len(work))
    round_trips = worked[last + 1] - worked[first] + crossed[last] - crossed[first]
    return max([*wire, (round_trips / (last - first + 1)).max()])


def _flush(
    count: int, forward: np.ndarray, backward: np.ndarray, update: np.ndarray, wire: np.ndarray
) -> float:
    work = forward + backward
    through = work.sum() + 2 * wire.sum() + (count - 1) * _pace(work, wire) + update[0]
    return max(through, (count * work + update).max())


def _never_drained(
    count: int, forward: np.ndarray, backward: np.ndarray, update: np.ndarray, wire: np.ndarray
) -> float:
    return count * _pace(forward + backward + update / count, wire)


_SCHEDULES: dict[Rule, Callable[..., float]] = {
    Rule.GPIPE: _gpipe,
    Rule.FLUSH: _flush,
    Rule.STASH: _never_drained,
    Rule.DOUBLE_BUFFERED: _never_drained,
}
