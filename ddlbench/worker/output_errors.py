"""How far an engine's outputs are from torch's, and how far they may be. See docs/inference.md."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

#: Models mask scores with values below this. They say nothing about the size of the others.
_MASKED = -1e4
#: torch is sure of a class if its logit leads by this much, and by half of the logits' deviation.
_SURE_LEAD = 1.0
#: Rounding may change up to this share of the predictions that torch is sure of, or else a few.
_MOST_CHANGED = 0.2
_FEW = 3
_NOISE_MULTIPLE = 5
#: No noise excuses a larger error than this share of an output's size.
_LARGEST_OF_SIZE = 0.5


@dataclass(frozen=True)
class Tolerance:
    """Without `of_spread`, `of_size` limits the largest error. Otherwise the root mean square
    error has to be within one of the two."""

    of_size: float
    #: The spread is the outputs' deviation from sample to sample, which is all that a model says.
    #: With random weights it can be so small that any rounding exceeds it.
    of_spread: float | None = None
    #: The share of the values of an output of whole numbers that may differ.
    of_integers: float = 0.01
    #: About the relative error that this precision gives each term of a product. Random weights can
    #: magnify it, so an error also passes within `_NOISE_MULTIPLE` times what such noise does.
    noise: float | None = None

    @property
    def is_lossy(self) -> bool:
        return self.of_spread is not None


_TEN_BITS = Tolerance(of_size=0.01, of_spread=0.05, of_integers=0.05)
TOLERANCES = {
    "fp32": Tolerance(of_size=1e-4),
    "tf32": _TEN_BITS,
    "fp16": _TEN_BITS,
    "int8": Tolerance(of_size=0.05, of_spread=0.3, of_integers=_MOST_CHANGED, noise=0.01),
}


@dataclass(frozen=True)
class Finding:
    error: float
    limit: float
    #: The error in words.
    text: str

    @property
    def excess(self) -> float:
        """It passes if this is at most 1."""
        return self.error / self.limit


@dataclass
class Errors:
    """Those of one of the model's outputs, over all the batches that are checked."""

    name: str
    count: int = 0
    squared_error: float = 0.0
    squared_size: float = 0.0
    largest_error: float = 0.0
    largest_size: float = 0.0
    is_integer: bool = False
    #: By the length of the last axis: the number of rows, and the sum of each column.
    _columns: dict[int, tuple[int, Tensor]] = field(default_factory=dict)

    def add(self, actual: Tensor, expected: Tensor) -> None:
        """They must have the same shape."""
        self.count += expected.numel()
        if not expected.is_floating_point():
            self.is_integer = True
            self.squared_error += int((actual != expected).sum())
            return
        if not expected.numel():
            return
        is_masked = (actual == expected) & ((expected <= _MASKED) | expected.isinf())
        expected = expected.double().masked_fill(is_masked, 0)
        errors = (actual.double().masked_fill(is_masked, 0) - expected).abs()
        errors = errors.nan_to_num(nan=math.inf, posinf=math.inf)
        expected = expected.nan_to_num(posinf=0, neginf=0)
        self.squared_error += float(errors.square().sum())
        self.squared_size += float(expected.square().sum())
        self.largest_error = max(self.largest_error, float(errors.max()))
        self.largest_size = max(self.largest_size, float(expected.abs().max()))
        rows = expected.flatten(0, -2) if expected.dim() > 1 else expected.reshape(-1, 1)
        earlier_rows, sums = self._columns.get(rows.shape[1], (0, torch.zeros(())))
        self._columns[rows.shape[1]] = earlier_rows + len(rows), sums + rows.sum(0)

    def finding(self, tolerance: Tolerance, of_noise: "Errors | None" = None) -> Finding:
        """`of_noise` has the errors of torch's own model with noise in its weights."""
        if self.is_integer:
            share = _share(self.squared_error, self.count)
            text = f"{self.name} differs from torch's in {share:.0%} of its values"
            return Finding(share, tolerance.of_integers, text)
        if tolerance.of_spread is None:
            error = _share(self.largest_error, self.largest_size)
            return self._off_by(error, tolerance.of_size, "its largest value")
        of_means = sum(float(sums.square().sum()) / rows for rows, sums in self._columns.values())
        of_spread = math.sqrt(_share(self.squared_error, max(self.squared_size - of_means, 0)))
        of_size = math.sqrt(_share(self.squared_error, self.squared_size))
        size_limit = tolerance.of_size
        if of_noise:
            noise = math.sqrt(_share(of_noise.squared_error, of_noise.squared_size))
            size_limit = max(size_limit, min(_NOISE_MULTIPLE * noise, _LARGEST_OF_SIZE))
        return min(
            self._off_by(of_spread, tolerance.of_spread, "its spread between samples"),
            self._off_by(of_size, size_limit, "its size"),
            key=lambda finding: finding.excess,
        )

    def _off_by(self, error: float, limit: float, measure: str) -> Finding:
        if math.isinf(error):
            return Finding(error, limit, f"{self.name} is not finite, or not zero, as torch's is")
        return Finding(error, limit, f"{self.name} is off from torch's by {error:.2g} of {measure}")


@dataclass
class ChangedClasses:
    """An error that is small beside the logits can still be large beside their differences."""

    sure: int = 0
    changed: int = 0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        """These are logits, with the classes along the last axis."""
        best, second = expected.topk(2).values.unbind(-1)
        is_sure = best - second > (expected.std(-1) / 2).clamp(min=_SURE_LEAD)
        self.sure += int(is_sure.sum())
        self.changed += int((is_sure & (actual.argmax(-1) != expected.argmax(-1))).sum())

    def finding(self) -> Finding:
        share = self.changed / self.sure if self.changed > _FEW else 0.0
        text = f"it changes {self.changed} of the {self.sure} predictions that torch is sure of"
        return Finding(share, _MOST_CHANGED, text)


def _share(part: float, whole: float) -> float:
    if not part:
        return 0.0
    return part / whole if whole else math.inf
