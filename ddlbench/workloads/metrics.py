"""Scoring a model on the whole held-out set, one micro-batch at a time.

Most metrics are sums, and a `Tally` is all that they need. Others, such as F1, are called once on
what has been kept of every micro-batch. `behaviour.Pooling` lists the ways.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ddlbench.core.outcomes import CurvePoint
from ddlbench.workloads import nested, outputs
from ddlbench.workloads.objectives import Objective
from ddlbench.workloads.outputs import Watched
from ddlbench.workloads.torchlosses import LossCall

#: math.exp overflows a little above this.
_LARGEST_EXPONENT = 700


class Tally(NamedTuple):
    """Sums over some of the held-out samples. It is small enough to send between ranks as JSON."""

    samples: int = 0
    loss: float = 0.0
    loss_weight: float = 0.0
    metric: float = 0.0
    metric_weight: float = 0.0

    @classmethod
    def total(cls, tallies: Sequence[Self]) -> Self:
        return cls(*(sum(column) for column in zip(*tallies, strict=True)))


class Metric:
    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.scoring = objective.scoring

    @property
    def keeps_outputs(self) -> bool:
        return self.scoring.pooling in ("whole", "argmax")

    def tally(self, output: Any, labels: Any, samples: int, with_metric: bool = True) -> Tally:
        """What these held-out samples contribute to an evaluation."""
        tally = Tally(samples)
        calls: list[LossCall] = []
        if self.scoring.has_eval_loss:
            loss, calls = self.objective.loss_and_calls(output, labels, samples)
            tally = tally._replace(loss=float(loss.sum), loss_weight=float(loss.weight))
        if with_metric and not self.keeps_outputs and self.scoring.pooling != "loss":
            total, weight = self._sum_and_weight(output, labels, samples, calls)
            tally = tally._replace(metric=float(total), metric_weight=float(weight))
        return tally

    def scores(
        self, tally: Tally, whole_score: float | None = None, whole_loss: float | None = None
    ) -> CurvePoint:
        """The figures of an evaluation. The last two are for what is no sum over its parts."""
        point = CurvePoint(eval_samples=tally.samples)
        if whole_loss is not None:
            point["eval_loss"] = whole_loss
        elif self.scoring.has_eval_loss:
            is_sum = self.scoring.weighting == "sum"
            point["eval_loss"] = tally.loss if is_sum else _ratio(tally.loss, tally.loss_weight)
        data = self.objective.data
        if data.is_translation:
            return point  # Its score needs decoding, which worker/bleu.py does.
        if whole_score is not None:
            score = whole_score
        elif data.metric == "perplexity" and data.kind != "factory":
            score = point["perplexity"] = math.exp(min(point["eval_loss"], _LARGEST_EXPONENT))
        elif self.scoring.pooling == "loss":
            score = point.get("eval_loss", math.nan)
        else:
            score = _ratio(tally.metric, tally.metric_weight)
            is_built_in_rmse = self.objective.own.metric is None and data.metric == "rmse"
            if self.scoring.pooling == "rms" or is_built_in_rmse:
                score = math.sqrt(score)
        point["score"] = score
        if data.metric == "accuracy":
            point["accuracy"] = score
        return point

    # A user's metric.

    def argument(self, output: Any) -> Any:
        """What a user's metric is given of the model's output."""
        if isinstance(output, Watched):
            output = output.output
        if self.scoring.metric_takes_logits:
            output = outputs.logits(output)
        return nested.floats_as(output, self.objective.dtype)

    def value(self, argument: Any, labels: Any) -> Any:
        metric = self.objective.own.metric
        assert metric is not None
        return metric(argument, labels)

    def kept(self, output: Any, labels: Any) -> tuple[Any, Any]:
        """What `of_whole` needs of one micro-batch, on the CPU."""
        argument = self.argument(output)
        if self.scoring.pooling == "argmax":
            argument = argument.argmax(self.scoring.class_axis)
        return copied_to_cpu((argument, labels))

    def of_whole(self, kept: Sequence[tuple[Any, Any]]) -> float:
        arguments, labels = zip(*kept, strict=True)
        argument = joined(arguments, padding=0)
        if self.scoring.pooling == "argmax":
            argument = _OnlyArgmax(argument, self.scoring.class_axis)
        return as_number(self.value(argument, joined(labels, self.scoring.padding_label)))

    def loss_of_whole(self, kept: Sequence[tuple[Any, Any]], device: torch.device) -> float:
        """`kept` has each micro-batch's whole output, and its labels."""
        whole = nested.map_tensors(lambda it: it.to(device), joined(kept, padding=0))
        return float(self.objective.criterion(*whole).mean())

    # Sums.

    def _sum_and_weight(
        self, output: Any, labels: Any, samples: int, calls: list[LossCall]
    ) -> tuple[Any, Any]:
        data = self.objective.data
        if self.objective.own.metric is not None:
            return self._users_sum_and_weight(
                self.value(self.argument(output), labels), labels, samples
            )
        if data.predicts_tokens:
            return 0, 0  # Perplexity comes from the loss, and BLEU from decoding.
        predictions = outputs.predictions(self.argument(output))
        if data.metric == "rmse":
            assert predictions is not None
            errors = predictions.reshape(labels.shape).double() - labels
            return errors.square().sum(), errors.numel()
        return self._correct_and_counted(predictions, labels, calls)

    def _users_sum_and_weight(self, value: Any, labels: Any, samples: int) -> tuple[Any, Any]:
        if outputs.is_sum_and_weight(value):
            return value[0], value[1]
        if self.scoring.pooling in ("mean", "rms"):
            power = 2 if self.scoring.pooling == "rms" else 1
            return as_number(value) ** power * samples, samples
        values = torch.as_tensor(value).double()
        are_classes = isinstance(labels, Tensor) and not labels.is_floating_point()
        if are_classes and values.shape == labels.shape:
            values = values[self._is_counted(labels).to(values.device)]
        return values.sum(), values.numel()

    def _correct_and_counted(
        self, logits: Tensor | None, labels: Any, calls: list[LossCall]
    ) -> tuple[Tensor, Tensor]:
        """A loss that calls torch's cross-entropy once shows which scores go with which labels.

        It may have shifted, transposed or renumbered them.
        """
        with_classes = [call for call in calls if call.ignore_index is not None]
        if len(with_classes) == 1:
            (call,) = with_classes
            predicted = call.scores.argmax(min(1, call.scores.dim() - 1))
            labels = call.targets
        elif len(calls) == 1 and calls[0].threshold is not None and _is_binary(calls[0], labels):
            predicted = (calls[0].scores > calls[0].threshold).reshape(labels.shape)
        elif logits is None or not isinstance(labels, Tensor):
            raise ValueError("there are no logits to compare with the labels")
        else:
            predicted = _predicted_classes(logits, labels, self.scoring.class_axis)
        is_counted = self._is_counted(labels)
        return ((predicted == labels) & is_counted).sum(), is_counted.sum()

    def _is_counted(self, labels: Tensor) -> Tensor:
        """Only a loss that takes class numbers tells us that a negative label is padding."""
        is_counted = labels != self.scoring.padding_label
        return is_counted & (labels >= 0) if self.objective.own.metric is None else is_counted


def copied_to_cpu(value: Any) -> Any:
    """A copy also lets go of any larger tensor that one of these is a view of."""
    return nested.map_tensors(lambda it: it.to("cpu", copy=True), value)


def as_number(value: Any) -> float:
    if outputs.is_sum_and_weight(value):
        return _ratio(float(value[0]), float(value[1]))
    return float(torch.as_tensor(value, dtype=torch.float64).mean())


def _ratio(total: float, weight: float) -> float:
    return total / weight if weight else math.nan


def _is_binary(call: LossCall, labels: Any) -> bool:
    return isinstance(labels, Tensor) and call.scores.numel() == labels.numel()


def _predicted_classes(logits: Tensor, labels: Tensor, class_axis: int) -> Tensor:
    if logits.dim() < 2 or logits.shape[class_axis] < 2:
        raise ValueError("there is only one output for each label")
    predicted = logits.argmax(class_axis)
    if predicted.squeeze().shape != labels.squeeze().shape:
        raise ValueError(f"{tuple(logits.shape)} logits do not fit {tuple(labels.shape)} labels")
    return predicted.reshape(labels.shape)


def joined(parts: Sequence[Any], padding: int) -> Any:
    """Micro-batches as one batch. Shorter sequences are padded at their ends."""
    first = parts[0]
    if isinstance(first, list) and not nested.tensors(first):
        return [item for part in parts for item in part]
    wholes = []
    for tensors in zip(*map(nested.tensors, parts), strict=True):
        tensors = tuple(map(torch.atleast_1d, tensors))
        longest = [max(sizes) for sizes in zip(*(it.shape[1:] for it in tensors), strict=True)]
        wholes.append(torch.cat([_padded(tensor, longest, padding) for tensor in tensors]))
    return nested.with_tensors(first, wholes)


def _padded(tensor: Tensor, shape: list[int], padding: int) -> Tensor:
    if list(tensor.shape[1:]) == shape:
        return tensor
    ends = []
    for wanted, size in zip(reversed(shape), reversed(tensor.shape), strict=False):
        ends += [0, wanted - size]
    return pad(tensor, ends, value=0 if tensor.is_floating_point() else padding)


class _OnlyArgmax:
    """Stands in for logits that are too large to keep. Any use but their argmax is an error."""

    def __init__(self, classes: Tensor, axis: int) -> None:
        self._classes = classes
        self._axes = classes.dim() + 1
        self._axis = axis % self._axes

    def argmax(self, dim: int | None = None, keepdim: bool = False, axis: int | None = None) -> Any:
        asked = axis if dim is None else dim
        if asked is None or asked % self._axes != self._axis:
            raise ValueError("this is not the axis of the classes")
        return self._classes.unsqueeze(self._axis) if keepdim else self._classes

    def detach(self) -> Self:
        return self

    cpu = float = double = detach

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls.argmax(*args, **(kwargs or {})) if func is torch.argmax else NotImplemented
