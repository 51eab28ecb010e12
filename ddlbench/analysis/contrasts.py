"""Ratios between the configurations of one workload, with intervals that use the whole design.

Two or three launches say little about a configuration's noise. So each configuration borrows from
the variance of the others, as far as its own looks like theirs. And the launches of one repeat
run at about the same time with the same seed, so repeats are blocks wherever they differ.

Everything is computed on logarithms. tests/test_decision.py checks the coverage by simulation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from ddlbench.analysis import statistics
from ddlbench.analysis.statistics import LEVEL, Estimate

#: The other configurations' variance counts for at most this many degrees of freedom.
MOST_BORROWED_FREEDOM = 16
#: A configuration borrows less if an F-test finds it noisier than the others, below this p-value.
NOISIER_P_VALUE = 0.25
#: Below this one it also lends less, so that one erratic configuration does not blur all the rest.
OUTLIER_P_VALUE = 0.002
#: Repeats are taken as blocks if an F-test finds that they differ, below this p-value.
DRIFT_P_VALUE = 0.02
#: Needless blocks cost little if at least this many configurations all ran in every repeat. Weaker
#: evidence is then enough.
MANY_CONFIGURATIONS = 4
DRIFT_P_VALUE_AMONG_MANY = 0.05
#: With fewer degrees of freedom left, the test would often pick blocks that fit only by chance.
LEAST_BLOCKED_FREEDOM = 4
#: Blocks need a matrix of repeats by repeats. With this many, the intervals are narrow anyway.
MOST_BLOCKS = 500
#: Anything smaller is rounding.
_TINY = 1e-12


class Sample(NamedTuple):
    """One configuration's positive figures, and the number of the repeat that gave each."""

    values: Sequence[float]
    repeats: Sequence[int]


class Contrast(NamedTuple):
    """The logarithm of a ratio. Its error is NaN if a side has only one launch."""

    difference: float
    error: float
    freedom: float

    def ratio(self, level: float = LEVEL) -> Estimate:
        return statistics.around(*self, level=level).exp()


@dataclass(frozen=True, kw_only=True)
class _Fit:
    """A least-squares fit. Each array has an entry, or a row, for each configuration."""

    means: np.ndarray
    #: The sum of the squared residuals, and their degrees of freedom.
    squares: np.ndarray
    freedom: np.ndarray
    #: The squared distance between two rows, times the noise's variance, is what estimating the
    #: blocks adds to the variance of their difference. It is 0 if both ran in the same repeats.
    block_loadings: np.ndarray


class Contrasts:
    """Configurations are known by their positions in `samples`."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.counts = [len(sample.values) for sample in samples]
        logs = np.log(np.concatenate([sample.values for sample in samples]))
        owners = np.repeat(np.arange(len(samples)), self.counts)
        repeats = np.concatenate([sample.repeats for sample in samples])
        blocks = np.unique(repeats, return_inverse=True)[1]

        plain = self._fit = _fit_without_blocks(logs, owners)
        if 0 < blocks.max() < MOST_BLOCKS:
            blocked = _fit_with_blocks(logs, owners, blocks, plain)
            if _explains_more(blocked, plain):
                self._fit = blocked
        self._variances, self._borrowed = _shared_variances(self._fit)
        #: Whether a drift between the repeats has moved any mean. That needs unequal repeats.
        self.is_adjusted = not np.allclose(self._fit.means, plain.means, rtol=0, atol=1e-4)

    @property
    def means(self) -> list[float]:
        """The geometric means, as if all the configurations had run in the same repeats."""
        return np.exp(self._fit.means).tolist()

    def between(self, first: int, second: int) -> Contrast:
        """The first configuration over the second."""
        fit = self._fit
        difference = float(fit.means[first] - fit.means[second])
        pair = [first, second]
        own_freedom = fit.freedom[pair]
        if min(self.counts[first], self.counts[second]) < 2:
            return Contrast(difference, math.nan, math.nan)

        distance = np.square(fit.block_loadings[first] - fit.block_loadings[second]).sum()
        shares = np.array([1 / self.counts[index] + distance / 2 for index in pair])
        parts = np.maximum(self._variances[pair] * shares, _TINY**2)
        freedom = np.maximum(own_freedom + self._borrowed[pair], _TINY)
        # The Welch-Satterthwaite equation would count twice what both sides have borrowed.
        combined = parts.sum() ** 2 / (parts**2 / freedom).sum()
        most = min(own_freedom.sum() + self._borrowed[pair].max(), fit.freedom.sum())
        return Contrast(difference, math.sqrt(parts.sum()), float(min(combined, most)))


def _fit_without_blocks(logs: np.ndarray, owners: np.ndarray) -> _Fit:
    counts = np.bincount(owners)
    means = np.bincount(owners, logs) / counts
    return _Fit(
        means=means,
        squares=np.bincount(owners, (logs - means[owners]) ** 2),
        freedom=counts - 1.0,
        block_loadings=np.zeros((len(counts), 0)),
    )


def _fit_with_blocks(logs: np.ndarray, owners: np.ndarray, blocks: np.ndarray, plain: _Fit) -> _Fit:
    """The intra-block analysis of an incomplete block design."""
    incidence = np.zeros((len(plain.means), blocks.max() + 1))
    np.add.at(incidence, (owners, blocks), 1)
    counts = incidence.sum(axis=1)
    shares = incidence / counts[:, None]
    information = np.diag(incidence.sum(axis=0)) - incidence.T @ shares
    # The pseudo-inverse of the information matrix is `root @ root.T`.
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    is_estimable = eigenvalues > 1e-8
    root = eigenvectors[:, is_estimable] / np.sqrt(eigenvalues[is_estimable])

    effects = root @ (root.T @ np.bincount(blocks, logs - plain.means[owners]))
    means = plain.means - shares @ effects
    loadings = shares @ root
    leverage = incidence @ np.square(root).sum(axis=1) - counts * np.square(loadings).sum(axis=1)
    return _Fit(
        means=means,
        squares=np.bincount(owners, (logs - means[owners] - effects[blocks]) ** 2),
        freedom=np.maximum(plain.freedom - leverage, 0),
        block_loadings=loadings,
    )


def _explains_more(blocked: _Fit, plain: _Fit) -> bool:
    freedom = round(blocked.freedom.sum())
    spent = round(plain.freedom.sum()) - freedom
    if freedom < LEAST_BLOCKED_FREEDOM or spent < 1:
        return False
    explained = max(plain.squares.sum() - blocked.squares.sum(), 0) / spent
    remaining = max(blocked.squares.sum() / freedom, _TINY**2)
    is_complete = np.allclose(blocked.block_loadings, 0)
    is_cheap = is_complete and len(plain.means) >= MANY_CONFIGURATIONS
    threshold = DRIFT_P_VALUE_AMONG_MANY if is_cheap else DRIFT_P_VALUE
    return bool(fdtrc(spent, freedom, explained / remaining) < threshold)


def _shared_variances(fit: _Fit) -> tuple[np.ndarray, np.ndarray]:
    """Each configuration's variance, and the degrees of freedom that it has borrowed for it."""
    freedom = np.maximum(fit.freedom, _TINY)
    own = np.where(fit.freedom > 1e-8, fit.squares / freedom, 0)

    def of_the_others(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lent_freedom, lent_squares = weights * fit.freedom, weights * fit.squares
        others_freedom = np.maximum(lent_freedom.sum() - lent_freedom, _TINY)
        others = (lent_squares.sum() - lent_squares) / others_freedom
        return np.maximum(others, _TINY**2), others_freedom

    others, others_freedom = of_the_others(np.ones_like(own))
    p_values = fdtrc(freedom, others_freedom, own / others)
    others, others_freedom = of_the_others(np.minimum(p_values / OUTLIER_P_VALUE, 1))
    likeness = np.minimum(p_values / NOISIER_P_VALUE, 1)
    borrowed = np.minimum(others_freedom, MOST_BORROWED_FREEDOM) * likeness
    shared = (fit.squares + borrowed * others) / (freedom + borrowed)
    # Quiet neighbours must not talk a noisy configuration's variance down.
    return np.maximum(shared, own), borrowed
