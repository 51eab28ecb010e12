"""A workload: a model, its batches, how to call one on the other, the loss and the metric.

Trainers, evaluation and the profile ask the workload for all of these. They never look inside a
batch's inputs or a model's output, so only this package has to know what form those take.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ddlbench.core.data import Data, Model
from ddlbench.core.errors import InputError, Unsupported
from ddlbench.core.mesh import Share
from ddlbench.core.outcomes import CurvePoint
from ddlbench.workloads import models
from ddlbench.workloads.batches import Batch, Batches, Inputs, Labels
from ddlbench.workloads.copies import arranged
from ddlbench.workloads.objectives import Loss, Objective, Tally, objective_of

#: What the loss and the metric are given of a model's result.
Output = Tensor
_WHOLE_BATCH = Share()


@dataclass(frozen=True)
class Workload:
    model: Model
    data: Data
    #: The type in which the loss is computed. Verification raises it to float64.
    dtype: torch.dtype = torch.float32

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.data)

    @property
    def tokens_per_sample(self) -> int | None:
        """None, unless the data is text."""
        return self.objective.tokens_per_sample

    def with_dtype(self, dtype: torch.dtype) -> Self:
        """The same workload, with its floating-point inputs and its loss in another type."""
        input_type = self.data.dtype.replace("float32", str(dtype).removeprefix("torch."))
        return replace(self, data=replace(self.data, dtype=input_type), dtype=dtype)

    # The model.

    def build(self, seed: int) -> nn.Module:
        """The model with its initial weights, which depend on the seed alone."""
        return models.build(self.model, self.data, seed)

    def skeleton(self) -> nn.Module:
        """The model on meta tensors, which take no memory, if it can be built that way."""
        try:
            with torch.device("meta"):
                return self.build(seed=0)
        except (InputError, Unsupported):
            raise
        except Exception:
            return self.build(seed=0)

    def forward(self, module: Callable[..., Any], inputs: Inputs) -> Output:
        """Call the model, or a framework's wrapper around it."""
        return models.logits(module(inputs))

    # The batches.

    def batches(
        self,
        study: Path,
        size: int,
        share: Share = _WHOLE_BATCH,
        *,
        seed: int = 0,
        training: bool = True,
    ) -> Batches:
        """One rank's share of each global batch of this size, for training or for evaluation."""
        return Batches(self.data, study, training, size, share, seed)

    def example(
        self, samples: int, device: torch.device | str, channels_last: bool = False
    ) -> Inputs:
        """Inputs of the right form for this many samples. Their values mean nothing."""
        return arranged(models.example(self.data, samples, device), channels_last)

    def count(self, inputs: Inputs | None) -> int:
        """The number of samples."""
        return 0 if inputs is None else len(inputs)

    def split(self, batch: Batch, sizes: Sequence[int]) -> list[Batch]:
        """A rank's samples as consecutive micro-batches of these sizes. Nothing is copied."""
        if len(sizes) == 1:
            return [batch]
        absent = [None] * len(sizes)
        inputs = absent if batch.inputs is None else batch.inputs.split(list(sizes))
        labels = absent if batch.labels is None else batch.labels.split(list(sizes))
        return [
            Batch(part_inputs, part_labels, batch.size, batch.lr, batch.until_drain)
            for part_inputs, part_labels in zip(inputs, labels, strict=True)
        ]

    def placeholder(self, inputs: Inputs) -> Inputs:
        """One blank sample of the same form, for a rank that has none but must call the model."""
        return inputs.new_zeros(1, *inputs.shape[1:])

    # The loss and the metric.

    def loss(self, output: Output, labels: Labels) -> Loss:
        return self.objective.loss(output.to(self.dtype), labels)

    def tally(self, output: Output, labels: Labels) -> Tally:
        """What these held-out samples contribute to an evaluation."""
        return self.objective.tally(output.to(self.dtype), labels)

    def scores(self, tally: Tally) -> CurvePoint:
        """The figures of an evaluation, from the tally of the whole held-out set."""
        return self.objective.scores(tally)
