"""The samples and the model of a rehearsal."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ddlbench.core.errors import InputError, Unsupported
from ddlbench.workloads import faults, nested, skeletons, userdata
from ddlbench.workloads.models import device_of
from ddlbench.workloads.outputs import Watched
from ddlbench.workloads.workload import Output, Workload

#: Outputs of a model on meta tensors are given random values up to this size, so that a user's loss
#: and metric can be tried. Where there are none, a small share of it is enough.
_MOST_MADE_UP_BYTES = 2**27


class Unknowable(Unsupported):
    """Meta tensors are not enough for this step, and real ones would be too large."""


class Outputs(NamedTuple):
    """What the model returned for a batch or a part of one. These are the arguments of a loss."""

    output: Any
    labels: Any
    samples: int


@dataclass(frozen=True)
class Trial:
    workload: Workload
    #: It is on meta tensors if it is large.
    module: nn.Module
    #: The study folder that holds the prepared data. Without one, arrays are made up.
    study: Path | None
    #: How many samples make a whole batch.
    size: int
    #: The samples that have been read from the study folder, by whether they are for training.
    stored: dict[bool, tuple[Any, Tensor]] = field(default_factory=dict)

    @property
    def is_real(self) -> bool:
        return device_of(self.module).type != "meta"

    def batch(self, places: Sequence[int], training: bool = True) -> tuple[Any, Any]:
        """The inputs and labels at these places among `size` samples from all over the dataset."""
        workload, data = self.workload, self.workload.data
        count = data.train if training else data.held_out
        if data.kind == "factory":
            own = workload.objective.own
            dataset = own.train if training else own.held_out
            # The rare ones are at odd places, so that each part of the batch has another mixture.
            rare = dict(zip(range(1, self.size, 2), data.rare_samples, strict=False))
            indices = [
                rare[place] if training and place in rare else self._index(place, count)
                for place in places
            ]
            with faults.reporting("reading a batch"), userdata.keeping_random_state():
                batch = own.batch([userdata.sample(dataset, index, index) for index in indices])
            return nested.floats_as(batch, workload.dtype)
        if training not in self.stored:
            self.stored[training] = self._stored_batch(training)
        inputs, labels = self.stored[training]
        rows = [place % len(labels) for place in places]
        return nested.select(inputs, rows), labels[rows]

    def forward(self, inputs: Any, training: bool = True) -> Output:
        self.module.train(training)
        # A model may change its inputs in place.
        inputs = nested.map_tensors(lambda it: it.to(device_of(self.module), copy=True), inputs)
        with (
            self.reporting(self.workload.model.name),
            torch.set_grad_enabled(training),
            warnings.catch_warnings(action="ignore"),
        ):
            return self.workload.forward(self.module, inputs)

    def with_values(self, output: Output) -> Output:
        """The output, cut off from the model. Meta tensors get random values, if they are small."""
        if isinstance(output, Watched):
            return output
        has_users_code = self.workload.model.code or self.workload.data.code
        most_bytes = _MOST_MADE_UP_BYTES if has_users_code else _MOST_MADE_UP_BYTES // 16
        if sum(tensor.nbytes for tensor in nested.tensors(output)) > most_bytes:
            return output

        def as_leaf(tensor: Tensor) -> Tensor:
            leaf = tensor.detach()
            if tensor.is_meta:
                # These suit a loss that expects probabilities, as well as one that expects logits.
                leaf = torch.zeros(tensor.shape, dtype=tensor.dtype)
                if leaf.is_floating_point():
                    leaf.uniform_()
            return leaf.requires_grad_(tensor.requires_grad)

        return nested.map_tensors(as_leaf, output)

    def for_scoring(self, output: Output) -> Output:
        """`with_values`, which here also covers a loss that the model has computed itself."""
        if not isinstance(output, Watched):
            return self.with_values(output)
        calls = []
        for call in output.calls:
            scores, targets, weight = self.with_values((call.scores, call.targets, call.weight))
            calls.append(replace(call, scores=scores, targets=targets, weight=weight))
        return Watched(self.with_values(output.output), calls)

    @contextmanager
    def reporting(self, subject: str) -> Iterator[None]:
        """An error becomes a `Fault`, unless it may only come from the lack of values."""
        on_meta = skeletons.Guessing()
        with faults.reporting(subject), nullcontext() if self.is_real else on_meta:
            try:
                yield
            except (InputError, Unsupported):
                raise
            except Exception as error:
                if not self.is_real and (on_meta.guesses or skeletons.needs_values(error)):
                    raise Unknowable from error
                raise

    def _index(self, place: int, count: int) -> int:
        """The stride shares no factor with the count, so sorted or repeating labels all appear."""
        stride = max(1, count // self.size)
        while math.gcd(stride, count) != 1:
            stride += 1
        return place * stride % count

    def _stored_batch(self, training: bool) -> tuple[Any, Any]:
        workload, data = self.workload, self.workload.data
        is_stored = self.study is not None and data.location is not None
        if not is_stored or not self.is_real:
            shape = data.shape if data.kind == "tokens" else data.label_shape
            dtype = workload.dtype if data.metric == "rmse" else torch.int64
            return workload.example(self.size, "cpu"), torch.zeros(self.size, *shape, dtype=dtype)
        assert self.study is not None
        size = min(self.size, data.train if training else data.held_out)
        batches = workload.batches(self.study, size, training=training)
        batch = next(batches.stream(1, [torch.device("cpu")], loaders=0, dtype=workload.dtype))
        return batch.inputs, batch.labels
