"""The difference of two means, at any level of confidence."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from ddlbench.analysis.statistics import LEVEL, Estimate


def welch_difference(
    values: Sequence[float], baseline: Sequence[float], level: float = LEVEL
) -> Estimate:
    """It has no interval if either sample has only one value."""
    samples = (values, baseline)
    difference = float(np.mean(values) - np.mean(baseline))
    counts = np.array([len(sample) for sample in samples])
    if counts.min() < 2:
        return Estimate(difference)
    variances_of_means = np.array([np.var(sample, ddof=1) for sample in samples]) / counts
    variance = float(variances_of_means.sum())
    if variance == 0:
        return Estimate(difference, difference, difference)
    freedom = 1 / ((variances_of_means / variance) ** 2 / (counts - 1)).sum()
    half_width = math.sqrt(variance) * float(stdtrit(freedom, (1 + level) / 2))
    return Estimate(difference, difference - half_width, difference + half_width)
