"""A workload: a model, its batches, how to call one on the other, the loss and the metric.

Trainers, evaluation and the profile ask the workload for all of these. They never look inside a
batch's inputs or a model's output, so only this package has to know what form those take.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ddlbench.core.data import Data, Model
from ddlbench.core.mesh import Share
from ddlbench.workloads import deferred, models, nested, skeletons, userdata
from ddlbench.workloads.batches import Batch, Batches, Inputs, Labels
from ddlbench.workloads.copies import arranged
from ddlbench.workloads.metrics import Metric
from ddlbench.workloads.objectives import Loss, Objective
from ddlbench.workloads.outputs import Exposed, Watched
from ddlbench.workloads.samples import named_inputs
from ddlbench.workloads.torchlosses import TorchLosses
from ddlbench.workloads.userdata import LABEL_KEYS, Parts

#: Whatever the model returns.
Output = Any
_WHOLE_BATCH = Share()


@dataclass(frozen=True)
class Workload:
    model: Model
    data: Data
    #: The type of floating-point inputs and of the loss. Verification raises it to float64.
    dtype: torch.dtype = torch.float32
    #: Whether each of the first training batches has one of the dataset's rare samples.
    with_rare_samples: bool = False

    @cached_property
    def objective(self) -> Objective:
        return Objective(self.data, self.model.scoring, self.dtype)

    @cached_property
    def metric(self) -> Metric:
        return Metric(self.objective)

    def with_dtype(self, dtype: torch.dtype) -> Self:
        """The same workload, with its floating-point inputs and its loss in another type."""
        input_type = self.data.dtype
        if input_type.startswith("float"):
            input_type = str(dtype).removeprefix("torch.")
        return replace(self, data=replace(self.data, dtype=input_type), dtype=dtype)

    def with_model(self, **changes: Any) -> Self:
        """The same workload, with these fields of its model's record changed."""
        return replace(self, model=replace(self.model, **changes))

    def with_calling(self, **changes: Any) -> Self:
        return self.with_model(calling=replace(self.model.calling, **changes))

    def with_traits(self, **changes: Any) -> Self:
        return self.with_model(traits=replace(self.model.traits, **changes))

    def with_scoring(self, **changes: Any) -> Self:
        return self.with_model(scoring=replace(self.model.scoring, **changes))

    # The model.

    def build(self, seed: int) -> nn.Module:
        """The model with its initial weights, which depend on the seed alone."""
        module = self._build(seed)
        deferred.materialise(module.parameters())
        return module

    def build_deferred(self, seed: int) -> nn.Module:
        """The same, but its weights get their values only when they are materialised, if the model
        allows that. See deferred.py."""
        return self._build(seed) if self._is_hugging_face else self.build(seed)

    @property
    def _is_hugging_face(self) -> bool:
        return self.model.library is not None and self.model.library.library == "transformers"

    def _build(self, seed: int) -> nn.Module:
        module = models.build(self.model, self.data, seed)
        if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
            # Lazy layers make their weights in their first forward pass.
            with torch.no_grad():
                module.eval()
                self.forward(module, self.example(2, models.device_of(module)))
        for name, parameter in module.named_parameters():
            # Unused weights are frozen, so that every implementation leaves them alone, as the
            # baseline does. Otherwise Horovod would decay them, and DDP would stop with an error.
            if name in self.model.unused:
                parameter.requires_grad_(False)
        module.train()  # A user's own `train` method may return nothing.
        return module

    def skeleton(self) -> nn.Module:
        """The model on meta tensors, which take no memory, if it can be built that way."""
        models.load(self.model)  # What a file makes as it is imported must be real.
        if self._is_hugging_face:
            with torch.device("meta"):
                return self._build(seed=0)
        module = skeletons.build(lambda: self.build(seed=0))
        if self.model.is_built_in and models.device_of(module).type == "meta":
            # RegNet computes its widths with real tensors, which leaves it with real buffers too.
            module.to("meta")
        return module

    def arguments(self, inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional arguments and the keyword arguments of the model's forward method."""
        inputs = _unwrapped(inputs)
        if columns := self.model.calling.columns:
            return tuple(inputs[:, column] for column in range(columns)), {}
        if type(inputs) is tuple:
            return inputs, {}
        if not isinstance(inputs, dict):
            return (inputs,), {}
        calling = self.model.calling
        named = dict(inputs)
        if label_key := next((key for key in LABEL_KEYS if key in named), None):
            labels = named.pop(label_key)
            if calling.labels_as:
                named[calling.labels_as] = labels
        if calling.by_position:
            return ((*named.values(),) if len(named) == 1 else (named,)), {}
        return (), named

    def forward(self, module: Callable[..., Any], inputs: Inputs) -> Output:
        """Call the model, or a framework's wrapper around it."""
        if not self.model.scoring.own_loss:
            return self._call(module, inputs)
        with TorchLosses() as watch:
            output = self._call(module, inputs)
        return Watched(output, watch.calls)

    def _call(self, module: Callable[..., Any], inputs: Inputs) -> Output:
        if self.model.calling.needs_gradients and not torch.is_grad_enabled():
            with torch.inference_mode(False), torch.enable_grad():
                # A tensor that was made in inference mode can have no gradient, but its copy can.
                output = self._call(module, nested.map_tensors(torch.clone, inputs))
            return nested.map_tensors(Tensor.detach, output)
        if self.model.calling.changes_inputs:
            inputs = nested.map_tensors(torch.clone, _unwrapped(inputs))
        positional, named = self.arguments(inputs)
        output = module(*positional, **named)
        return output.output if isinstance(output, Exposed) else output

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
        batches = Batches(self.data, study, training, size, share, seed)
        if self.with_rare_samples:
            batches.leading_samples = self.data.rare_samples
        return batches

    def example(
        self, samples: int, device: torch.device | str, channels_last: bool = False
    ) -> Inputs:
        """Inputs of the right form for this many samples. Only a dataset factory's are real."""
        if self.data.kind == "factory":
            own = self.objective.own
            with userdata.keeping_random_state(), torch.device("cpu"):
                indices = [index % self.data.train for index in range(samples)]
                inputs, _ = own.batch([userdata.sample(own.train, it, seed=0) for it in indices])
            inputs = nested.floats_as(inputs, self.dtype)
        elif self.data.has_named_inputs:
            ids = torch.ones(samples, *self.data.shape, dtype=torch.int64)
            labels = torch.ones(samples, *self.data.label_shape, dtype=torch.int64)
            inputs = named_inputs(self.data, ids, ids.clone(), torch.zeros_like(ids), labels)
        else:
            dtype = getattr(torch, self.data.dtype)
            make = torch.randn if dtype.is_floating_point else torch.zeros
            inputs = make(samples, *self.data.input_shape, dtype=dtype, device=device)
        return nested.map_tensors(lambda it: arranged(it.to(device), channels_last), inputs)

    def count(self, inputs_or_labels: Inputs | Labels | None) -> int:
        """The number of samples."""
        if isinstance(inputs_or_labels, Parts):
            return sum(inputs_or_labels.sizes)
        return 0 if inputs_or_labels is None else nested.count(inputs_or_labels)

    def split(self, batch: Batch, sizes: Sequence[int]) -> list[Batch]:
        """A rank's samples as consecutive micro-batches of these sizes. Nothing is copied."""
        if len(sizes) == 1:
            return [batch]
        return [
            Batch(inputs, labels, batch.size, batch.lr, batch.until_drain)
            for inputs, labels in zip(
                _split(batch.inputs, sizes), _split(batch.labels, sizes), strict=True
            )
        ]

    # The loss.

    def loss(self, output: Output, labels: Labels) -> Loss:
        return self.objective.loss(output, _unwrapped(labels), self.count(labels))

    def plain_labels(self, labels: Labels) -> Any:
        """One micro-batch's labels as the user's own functions take them."""
        return _unwrapped(labels)


def _unwrapped(value: Any) -> Any:
    if not isinstance(value, Parts):
        return value
    (only,) = value.values
    return only


def _split(value: Any, sizes: Sequence[int]) -> Sequence[Any]:
    if isinstance(value, Tensor):
        return value.split(list(sizes))
    if isinstance(value, Parts):
        assert value.sizes == list(sizes), "these samples were collated as other micro-batches"
        return [Parts([part], [size]) for part, size in zip(value.values, sizes, strict=True)]
    edges = [0, *accumulate(sizes)]
    return [nested.select(value, slice(start, stop)) for start, stop in pairwise(edges)]
