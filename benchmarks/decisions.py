"""Seeded simulations of the intervals and of `repeats: auto`. Nothing is launched.

python benchmarks/decisions.py [STUDIES]
"""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ddlbench.analysis.contrasts import Contrasts, Sample
from ddlbench.analysis.decision import FASTER, Decision

MARGIN = 0.05
NOISE = 0.06


@dataclass(frozen=True)
class Truth:
    """Noise and drift are standard deviations of the logarithm. Drift is common to a repeat."""

    rates: Sequence[float]
    noise: Sequence[float] | float = NOISE
    drift: float = 0


ONE_LEADER = Truth([1.15] + [1] * 7)
EQUALS = {
    "2 equals": Truth([1, 1]),
    "3 equals": Truth([1, 1, 1]),
    "8 equals": Truth([1] * 8),
    "2 equals, and 6 far behind": Truth([1, 1] + [0.6] * 6),
    "2 equals, and 6 close behind": Truth([1.15, 1.15] + [1] * 6),
    "2 equals, and 6 far behind, with drift": Truth([1, 1] + [0.6] * 6, drift=0.06),
    "2 equals, one three times as noisy, and 6 far behind": Truth(
        [1, 1] + [0.6] * 6, noise=[0.09] + [0.03] * 7
    ),
}
KINDS_OF_NOISE = {
    "8 alike": Truth([1] * 8),
    "8 from 3% to 12%": Truth([1] * 8, noise=np.geomspace(0.03, 0.12, 8).tolist()),
    "8, one three times as noisy": Truth([1] * 8, noise=[0.18] + [0.06] * 7),
    "5 from 3% to 12%, with drift": Truth([1] * 5, np.geomspace(0.03, 0.12, 5).tolist(), 0.15),
    "2, one three times as noisy": Truth([1, 1], noise=[0.18, 0.06]),
}


class _Launches:
    def __init__(self, truth: Truth, generator: np.random.Generator) -> None:
        self._truth = truth
        self._generator = generator
        self._noise = np.broadcast_to(truth.noise, len(truth.rates))
        self._repeat = 0
        self.samples = [Sample([], []) for _ in truth.rates]

    def add(self, members: Iterable[int], times: int) -> None:
        for _ in range(times):
            drift = self._generator.normal(0, self._truth.drift)
            for index in members:
                luck = self._generator.normal(drift, self._noise[index])
                values, repeats = self.samples[index]
                rate = self._truth.rates[index] * math.exp(luck)
                self.samples[index] = Sample([*values, rate], [*repeats, self._repeat])
            self._repeat += 1


def studies(truth: Truth, repeats: int | None, count: int) -> list[Decision]:
    """How each of so many studies ends. Without `repeats`, they go on until they are decided."""
    generator = np.random.default_rng(0)
    ends = []
    for _ in range(count):
        launches = _Launches(truth, generator)
        launches.add(range(len(truth.rates)), repeats or 2)
        decision = Decision(launches.samples, MARGIN, is_sequential=repeats is None)
        while repeats is None and (next_round := decision.next_round())[0]:
            launches.add(*next_round)
            decision = Decision(launches.samples, MARGIN, is_sequential=True)
        ends.append(decision)
    return ends


def share_won(ends: Sequence[Decision], by: int | None = None) -> float:
    winners = [end.leader for end in ends if end.verdict == FASTER]
    return (len(winners) if by is None else winners.count(by)) / len(ends)


def mean_launches(ends: Sequence[Decision]) -> float:
    return float(np.mean([sum(end.contrasts.counts) for end in ends]))


def fixed_repeats_needed(truth: Truth, count: int, start: int = 2) -> int:
    """The fewest with which the first configuration wins 95% of the time."""
    repeats = start
    while share_won(studies(truth, repeats, count), by=0) < 0.95:
        repeats += 1
    return repeats


def coverage(truth: Truth, repeats: int, count: int) -> tuple[float, float]:
    """How often a ratio's interval holds the truth: over all pairs, and for the noisiest member."""
    generator = np.random.default_rng(0)
    members = range(len(truth.rates))
    pairs = list(combinations(members, 2))
    hits = np.zeros(len(pairs))
    for _ in range(count):
        launches = _Launches(truth, generator)
        launches.add(members, repeats)
        contrasts = Contrasts(launches.samples)
        for index, (first, second) in enumerate(pairs):
            ratio = contrasts.between(first, second).ratio()
            hits[index] += ratio.low <= truth.rates[first] / truth.rates[second] <= ratio.high
    has_noisiest = [np.argmax(truth.noise) in pair for pair in pairs]
    return float(hits.mean() / count), float(hits[has_noisiest].mean() / count)


def main(count: int) -> None:
    ends = studies(ONE_LEADER, None, count)
    fixed = len(ONE_LEADER.rates) * fixed_repeats_needed(ONE_LEADER, count)
    print(f"a 15% lead among 8: the right winner {share_won(ends, by=0):.1%}; target 95%")
    print(f"  from {mean_launches(ends):.1f} launches, where fixed repeats need {fixed}")
    for name, truth in EQUALS.items():
        ends = studies(truth, None, count)
        launches = f"from {mean_launches(ends):.0f} launches"
        print(f"{name}: a false winner {share_won(ends):.1%}, {launches}; target 5%", flush=True)
    for name, truth in KINDS_OF_NOISE.items():
        for repeats in (2, 3, 5):
            overall, noisiest = coverage(truth, repeats, count)
            print(f"{name}, {repeats} repeats: covered {overall:.1%}, the noisiest {noisiest:.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
