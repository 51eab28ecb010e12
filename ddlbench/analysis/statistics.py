"""Intervals and tests. A launch is one observation, so all of them are across repeats."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit  # Student's t; scipy.stats takes a second to import

LEVEL = 0.95


class Estimate(NamedTuple):
    """One repeat gives no interval, so its bounds are NaN."""

    value: float
    low: float = math.nan
    high: float = math.nan

    def exp(self) -> "Estimate":
        return Estimate(*map(math.exp, (min(x, 700) for x in self)))

    def times(self, factor: float) -> "Estimate":
        return Estimate(*(x * factor for x in self))


def mean(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(float(np.mean(values)))
    error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return _around(float(np.mean(values)), error, len(values) - 1)


def geometric_mean(values: Sequence[float]) -> Estimate:
    return mean(np.log(values).tolist()).exp()


def ratio(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Of geometric means, with Welch's interval."""
    return _around(*_welch(values, baseline)).exp()


def p_value(values: Sequence[float], others: Sequence[float]) -> float:
    """Of Welch's two-sided test on the logs. It is 1 where there are too few repeats to tell."""
    difference, error, freedom = _welch(values, others)
    return 2 * float(stdtr(freedom, -abs(difference) / error)) if error > 0 else 1.0


def holm(p_values: Sequence[float]) -> list[bool]:
    """Which of several tests stay significant when they are taken together."""
    passed = [False] * len(p_values)
    for rank, index in enumerate(np.argsort(p_values)):
        if p_values[index] > (1 - LEVEL) / (len(p_values) - rank):
            break
        passed[index] = True
    return passed


def inseparable(best: Sequence[float], others: Sequence[Sequence[float]]) -> list[bool]:
    """Which of the others the repeats cannot tell from the best. With none, it is the winner."""
    return [not differs for differs in holm([p_value(best, other) for other in others])]


def repeats_to_settle(values: Sequence[float], others: Sequence[float], bound: float) -> int | None:
    """How many of each would put the interval of their ratio on one side of `bound`, were the
    ratio and the noise to stay as they are. None if over a thousand."""
    gap = abs(_welch(values, others)[0] - math.log(bound))
    variance = sum(float(np.log(x).var(ddof=1)) for x in (values, others))
    counts = np.arange(min(len(values), len(others)) + 1, 1001)
    is_enough = np.sqrt(variance / counts) * stdtrit(2 * counts - 2, (1 + LEVEL) / 2) < gap
    return int(counts[is_enough][0]) if is_enough.any() else None


def _around(centre: float, error: float, freedom: float) -> Estimate:
    half = error * float(stdtrit(freedom, (1 + LEVEL) / 2))
    return Estimate(centre, centre - half, centre + half)


def _welch(a: Sequence[float], b: Sequence[float]) -> tuple[float, float, float]:
    """The difference of the mean logs, its standard error, and the degrees of freedom."""
    logs = np.log(a), np.log(b)
    difference = float(logs[0].mean() - logs[1].mean())
    if min(len(a), len(b)) < 2:
        return difference, math.nan, math.nan
    parts = [float(x.var(ddof=1)) / len(x) for x in logs]
    spread = sum(part**2 / (len(x) - 1) for part, x in zip(parts, logs, strict=True))
    return difference, math.sqrt(sum(parts)), sum(parts) ** 2 / spread if spread else 1.0
