"""Intervals and tests. A launch is one observation, so all of them are taken across repeats."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# These are Student's t distribution and its inverse. scipy.stats takes a second to import.
from scipy.special import stdtr, stdtrit

from ddlbench.core.data import BLEU

LEVEL = 0.95
#: The exponential of anything much larger overflows a float.
_LARGEST_EXPONENT = 700


class Estimate(NamedTuple):
    """A value and its interval. One repeat gives no interval, so the bounds are then NaN."""

    value: float
    low: float = math.nan
    high: float = math.nan

    def exp(self) -> "Estimate":
        return Estimate(*(math.exp(min(number, _LARGEST_EXPONENT)) for number in self))

    def times(self, factor: float) -> "Estimate":
        return Estimate(*(number * factor for number in self))


def mean(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(float(np.mean(values)))
    error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return around(float(np.mean(values)), error, len(values) - 1)


def mean_score(scores: Sequence[float], metric: str | None) -> Estimate:
    """The interval is clipped to what can be: an accuracy of 0 to 1, a perplexity of 1 or more."""
    estimate = mean(scores)
    if metric == "accuracy":
        return Estimate(*(min(max(number, 0), 1) for number in estimate))
    if metric == BLEU:
        return Estimate(*(min(max(number, 0), 100) for number in estimate))
    if metric == "perplexity":
        return Estimate(*(max(number, 1) for number in estimate))
    return estimate


def geometric_mean(values: Sequence[float]) -> Estimate:
    return mean(np.log(values).tolist()).exp()


def ratio(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """The ratio of the geometric means, with Welch's interval."""
    return around(*_welch(np.log(values), np.log(baseline))).exp()


def welch_difference(
    values: Sequence[float], baseline: Sequence[float], level: float = LEVEL
) -> Estimate:
    """The difference of the means. It has no interval if either sample has only one value."""
    return around(*_welch(np.array(values), np.array(baseline)), level=level)


def p_value(values: Sequence[float], others: Sequence[float]) -> float:
    """Welch's two-sided test on the logs. It gives 1 if there are too few repeats to tell."""
    difference, error, freedom = _welch(np.log(values), np.log(others))
    return two_sided(difference / error, freedom) if error > 0 else 1.0


def two_sided(t: float, freedom: float) -> float:
    """The p-value of a t statistic."""
    return 2 * float(stdtr(freedom, -abs(t)))


def holm(p_values: Sequence[float]) -> list[bool]:
    """Which of several tests stay significant when they are taken together."""
    passed = [False] * len(p_values)
    for rank, index in enumerate(np.argsort(p_values)):
        if p_values[index] > (1 - LEVEL) / (len(p_values) - rank):
            break
        passed[index] = True
    return passed


def repeats_to_settle(values: Sequence[float], others: Sequence[float], bound: float) -> int | None:
    """How many repeats of each would put the interval of their ratio on one side of `bound`.

    This assumes that the ratio and the variation stay as they are. None means over a thousand.
    """
    difference, _, _ = _welch(np.log(values), np.log(others))
    gap = abs(difference - math.log(bound))
    variance = sum(float(np.log(sample).var(ddof=1)) for sample in (values, others))
    counts = np.arange(min(len(values), len(others)) + 1, 1001)
    is_enough = np.sqrt(variance / counts) * stdtrit(2 * counts - 2, (1 + LEVEL) / 2) < gap
    return int(counts[is_enough][0]) if is_enough.any() else None


def around(centre: float, error: float, freedom: float, level: float = LEVEL) -> Estimate:
    """The t interval for this standard error."""
    half_width = error * float(stdtrit(freedom, (1 + level) / 2))
    return Estimate(centre, centre - half_width, centre + half_width)


def _welch(values: np.ndarray, others: np.ndarray) -> tuple[float, float, float]:
    """The difference of the means, its standard error, and the degrees of freedom."""
    difference = float(values.mean() - others.mean())
    if min(len(values), len(others)) < 2:
        return difference, math.nan, math.nan
    # These are the variances of the two means. The Welch-Satterthwaite equation combines them.
    first = float(values.var(ddof=1)) / len(values)
    second = float(others.var(ddof=1)) / len(others)
    spread = first**2 / (len(values) - 1) + second**2 / (len(others) - 1)
    freedom = (first + second) ** 2 / spread if spread else 1.0
    return difference, math.sqrt(first + second), freedom
