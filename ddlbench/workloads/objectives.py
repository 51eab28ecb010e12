"""What a model is trained to do: its loss, and how it is scored on the held-out set."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ddlbench.core.data import Data
from ddlbench.core.outcomes import CurvePoint
from ddlbench.workloads import samples

#: math.exp overflows a little above this.
_LARGEST_EXPONENT = 700


class Loss(NamedTuple):
    """The loss of some samples, and how much they weigh. Their weight is their number.

    It keeps the mean, because torch's losses give that, and a detour through the sum would round.
    """

    mean: Tensor
    weight: float

    @property
    def sum(self) -> Tensor:
        return self.mean * self.weight

    def part_of(self, total_weight: float) -> Tensor:
        """Its part of the mean over a larger batch. The parts add up however unequal they are."""
        return self.mean * (self.weight / total_weight)


class Tally(NamedTuple):
    """Sums over some of the held-out samples. It is small enough to send between ranks as JSON."""

    samples: int = 0
    loss: float = 0.0
    metric: float = 0.0

    @classmethod
    def total(cls, tallies: Sequence["Tally"]) -> "Tally":
        return cls(
            samples=sum(tally.samples for tally in tallies),
            loss=sum(tally.loss for tally in tallies),
            metric=sum(tally.metric for tally in tallies),
        )


class Objective(ABC):
    #: Only text has tokens.
    tokens_per_sample: int | None = None

    def __init__(self, data: Data) -> None:
        self.data = data

    def load(self) -> None:  # noqa: B027 (most objectives have nothing to load)
        """Import whatever the loss and the metric need."""

    @abstractmethod
    def criterion(self, output: Tensor, labels: Tensor) -> Tensor:
        """The loss as a serial program computes it: a mean, or one value per sample."""

    @abstractmethod
    def metric(self, output: Tensor, labels: Tensor) -> Any:
        """The mean of the metric, or one value per sample."""

    @abstractmethod
    def output_mismatch(self, shape: tuple[int, ...]) -> str | None:
        """If one sample's output cannot have this shape, what the model should give instead."""

    def loss(self, output: Tensor, labels: Tensor) -> Loss:
        return Loss(self.criterion(output, labels).mean(), len(labels))

    def tally(self, output: Tensor, labels: Tensor) -> Tally:
        count = len(labels)
        values = torch.as_tensor(self.metric(output, labels)).double()
        # A plain sum is used where there is one, so that 930 correct of 1,000 is exactly 0.93.
        metric = values.sum() if values.shape == (count,) else values.mean() * count
        return Tally(count, float(self.loss(output, labels).sum), float(metric))

    def scores(self, tally: Tally) -> CurvePoint:
        """The figures of an evaluation, from the tally of the whole held-out set."""
        score = tally.metric / tally.samples
        point = CurvePoint(
            eval_samples=tally.samples, eval_loss=tally.loss / tally.samples, score=score
        )
        if self.data.metric == "accuracy":
            point["accuracy"] = score
        return point


class Classification(Objective):
    def criterion(self, output: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(output, labels)

    def metric(self, output: Tensor, labels: Tensor) -> Tensor:
        return samples.accuracy(output, labels)

    def output_mismatch(self, shape: tuple[int, ...]) -> str | None:
        fits = len(shape) == 1 and shape[0] >= self.data.classes
        return None if fits else f"{self.data.classes} logits"


class NextToken(Objective):
    """Language modelling. The score is the perplexity."""

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self.tokens_per_sample = data.shape[0]

    def criterion(self, output: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(output.flatten(0, 1), labels.flatten())

    metric = criterion

    def output_mismatch(self, shape: tuple[int, ...]) -> str | None:
        fits = shape[:-1] == (self.tokens_per_sample,) and shape[-1] >= self.data.classes
        return None if fits else f"{self.data.classes} logits for each token"

    def scores(self, tally: Tally) -> CurvePoint:
        point = super().scores(tally)
        point["score"] = point["perplexity"] = math.exp(min(point["score"], _LARGEST_EXPONENT))
        return point


class UserDefined(Objective):
    """The loss and the metric that a user's dataset factory returns."""

    _factory_result: samples.OwnData | None = None

    def load(self) -> None:
        if self._factory_result is None:
            self._factory_result = samples.own_data(self.data.code)

    def criterion(self, output: Tensor, labels: Tensor) -> Tensor:
        return self._functions().loss(output, labels)

    def metric(self, output: Tensor, labels: Tensor) -> Any:
        return self._functions().metric(output, labels)

    def output_mismatch(self, shape: tuple[int, ...]) -> str | None:
        """Only the user's loss knows what it can take."""
        return None

    def _functions(self) -> samples.OwnData:
        self.load()
        assert self._factory_result is not None
        return self._factory_result


def objective_of(data: Data) -> Objective:
    if data.kind == "tokens":
        return NextToken(data)
    if data.kind == "factory":
        return UserDefined(data)
    return Classification(data)
