"""What a model is trained to do: its loss. metrics.py scores it on the held-out set."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from ddlbench.core.behaviour import Scoring
from ddlbench.core.data import Data
from ddlbench.workloads import nested, outputs, userdata
from ddlbench.workloads.outputs import Watched
from ddlbench.workloads.torchlosses import InDoublePrecision, LossCall, TorchLosses, mean_of

#: MLBench's label smoothing.
TRANSLATION_SMOOTHING = 0.1


class Loss(NamedTuple):
    """The loss of some samples, and how much they weigh.

    It keeps the mean, because torch's losses give that, and a detour through the sum would round.
    """

    mean: Tensor
    weight: Tensor | float

    @property
    def sum(self) -> Tensor:
        return self.mean * self.weight


class Objective:
    def __init__(self, data: Data, scoring: Scoring, dtype: torch.dtype) -> None:
        self.data = data
        self.scoring = scoring
        self.dtype = dtype
        self._placed_losses: dict[torch.device, Callable[..., Any]] = {}

    @cached_property
    def own(self) -> userdata.OwnData:
        """The user's loss and metric. Only a dataset factory can give any."""
        if self.data.code is None:
            return userdata.OwnData(train=None, held_out=None)
        return userdata.own_data(self.data.code)

    @property
    def needs_only_logits(self) -> bool:
        """Whether neither the loss nor the metric looks at anything else in the output."""
        scoring = self.scoring
        is_for_loss = scoring.loss_takes_logits if self.own.loss else not scoring.own_loss
        return is_for_loss and (self.own.metric is None or scoring.metric_takes_logits)

    def load(self) -> None:
        """Import whatever the loss and the metric need."""
        _ = self.own

    def value(self, output: Any, labels: Any) -> Any:
        """What the loss returns: one value, a value for each sample, or a sum and a weight."""
        if isinstance(output, Watched):
            output = output.output
        own_loss = outputs.own_loss(output) if self.scoring.own_loss else None
        if self.own.loss is None and own_loss is not None:
            return nested.floats_as(own_loss, self.dtype)
        if self.own.loss is None:
            return self._default_loss(outputs.logits(output).to(self.dtype), labels)
        if self.scoring.loss_takes_logits:
            output = outputs.logits(output)
        with InDoublePrecision() if self.dtype == torch.float64 else nullcontext():
            return self._users_loss(labels)(nested.floats_as(output, self.dtype), labels)

    def criterion(self, output: Any, labels: Any) -> Tensor:
        """The loss as a serial program computes it: one value, or one for each sample."""
        value = self.value(output, labels)
        return value[0] / value[1] if outputs.is_sum_and_weight(value) else value

    def loss(self, output: Any, labels: Any, samples: int) -> Loss:
        """The loss of a part of a batch, with the weight that the rehearsal has found for it."""
        if self.scoring.weighting == "torch":
            return self.loss_and_calls(output, labels, samples)[0]
        return self.weighted(self.value(output, labels), [], samples)

    def loss_and_calls(self, output: Any, labels: Any, samples: int) -> tuple[Loss, list[LossCall]]:
        value, calls = self.value_and_calls(output, labels)
        return self.weighted(value, calls, samples), calls

    def value_and_calls(self, output: Any, labels: Any) -> tuple[Any, list[LossCall]]:
        """Also the calls of torch's losses that led to the value."""
        with TorchLosses() as watch:
            value = self.value(output, labels)
        return value, [*output.calls, *watch.calls] if isinstance(output, Watched) else watch.calls

    def weighted(self, value: Any, calls: list[LossCall], samples: int) -> Loss:
        weighting = self.scoring.weighting
        if outputs.is_sum_and_weight(value):
            total, weight = value
            weight = torch.as_tensor(weight, dtype=total.dtype, device=total.device).detach()
            return Loss(mean_of(total, weight), weight if self.scoring.is_weighted else samples)
        if weighting == "torch":
            mean = value.mean()
            weights = [call.weight for call in calls if call.reduction == "mean"]
            # A loss may return zero at once if it has nothing to compare.
            weight = weights[0] if weights else samples * (mean != 0)
            return Loss(mean, weight.to(mean.dtype))
        # The mean of a single value would only add a node to the backward pass.
        mean = value.mean() if value.dim() else value
        return Loss(mean, 1 if weighting == "sum" else samples)

    def _default_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.data.metric == "rmse":
            return mse_loss(logits.reshape(labels.shape), labels)
        if logits.dim() == 2:
            is_flat = labels.shape == logits.shape[:1]
            return cross_entropy(logits, labels if is_flat else labels.reshape(len(logits)))
        if self.data.is_translation:
            scores, targets = logits.flatten(0, -2), labels.flatten()
            return cross_entropy(scores, targets, label_smoothing=TRANSLATION_SMOOTHING)
        if self.data.metric == "perplexity" or self.scoring.class_axis == -1:
            return cross_entropy(logits.flatten(0, -2), labels.flatten())
        # A mask may have a channel axis of its own.
        return cross_entropy(logits, labels.squeeze(1) if labels.dim() == logits.dim() else labels)

    def _users_loss(self, labels: Any) -> Callable[..., Any]:
        """A loss that is a module may hold class weights, which belong where the labels are."""
        loss = self.own.loss
        assert loss is not None
        if not isinstance(loss, nn.Module):
            return loss
        device = nested.tensors(labels)[0].device
        if device not in self._placed_losses:
            self._placed_losses[device] = copy.deepcopy(loss).to(device, self.dtype)
        return self._placed_losses[device]
