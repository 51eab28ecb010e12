"""A model as a chain of layers, found without tracing it. A layer is usually one of its blocks.

Every stage runs the model's own forward method on the batch. The units before the stage are stubs,
and an exception ends the pass after its last unit. So masks and position tables are computed again
in each stage, and are not sent. dataflow.py finds the tensors that are.
"""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ddlbench.core.errors import Unsupported
from ddlbench.workloads import blocks, deferred, nested, outputs
from ddlbench.workloads.dataflow import Arguments, Dataflow, Slot, by_slot, intercepting
from ddlbench.workloads.skeletons import Guessing
from ddlbench.workloads.stage import Stage
from ddlbench.workloads.workload import Workload

#: The model is probed with batches of these two sizes, to see how each shape grows with the batch.
_PROBE_SAMPLES = (2, 3)


@dataclass(frozen=True)
class _Form:
    """The type of a tensor, and its shape in a batch of any size."""

    dtype: torch.dtype
    fixed: tuple[int, ...]
    per_sample: tuple[int, ...]

    @classmethod
    def of(cls, smaller: Tensor, larger: Tensor) -> Self:
        growth = tuple(b - a for a, b in zip(smaller.shape, larger.shape, strict=True))
        fixed = (a - _PROBE_SAMPLES[0] * b for a, b in zip(smaller.shape, growth, strict=True))
        return cls(smaller.dtype, tuple(fixed), growth)

    def shape(self, samples: int) -> list[int]:
        return [a + samples * b for a, b in zip(self.fixed, self.per_sample, strict=True)]

    @property
    def sample_axes(self) -> list[int]:
        return [axis for axis, growth in enumerate(self.per_sample) if growth]

    @property
    def can_be_packed(self) -> bool:
        return len(self.sample_axes) <= 1 and not any(self.fixed[it] for it in self.sample_axes)

    def as_rows(self, tensor: Tensor, samples: int) -> Tensor:
        """One row for each sample. A tensor that all the samples share is in every row."""
        if list(tensor.shape) != self.shape(samples):
            raise RuntimeError(f"a tensor of {self.shape(samples)} crosses a cut as {tensor.shape}")
        if not self.sample_axes:
            return tensor.reshape(1, -1).expand(samples, -1)
        return tensor.movedim(self.sample_axes[0], 0).reshape(samples, -1)

    def from_rows(self, rows: Tensor) -> Tensor:
        shape = self.shape(len(rows))
        if not self.sample_axes:
            return rows[0].reshape(shape)
        (axis,) = self.sample_axes
        return rows.reshape(shape.pop(axis), *shape).movedim(0, axis)


@dataclass(frozen=True)
class Boundary:
    """A cut. All that crosses it travels as one tensor, which has the samples first."""

    #: The first call after it.
    call: int
    #: What crosses it, by the value of `model.training`.
    crossing: dict[bool, dict[Slot, _Form]]
    reads_batch: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one sample. A single tensor keeps its own, and several are flattened."""
        forms = list(self.crossing[True].values())
        if len(forms) == 1 and forms[0].per_sample[:1] == (1,):
            return tuple(forms[0].shape(1)[1:])
        return (sum(math.prod(form.shape(1)) for form in forms),)

    def packed(self, tensors: dict[Slot, Tensor], samples: int, training: bool) -> Tensor:
        rows = [form.as_rows(tensors[it], samples) for it, form in self.crossing[training].items()]
        return (rows[0] if len(rows) == 1 else torch.cat(rows, 1)).reshape(samples, *self.shape)

    def unpacked(self, packed: Tensor, training: bool) -> dict[Slot, Tensor]:
        forms = self.crossing[training]
        widths = [math.prod(form.shape(1)) for form in forms.values()]
        parts = packed.reshape(len(packed), -1).split(widths, 1)
        return {it: forms[it].from_rows(part) for it, part in zip(forms, parts, strict=True)}


class _Stub(NamedTuple):
    """What takes the place of one call in a later stage."""

    unit: nn.Module
    #: The structure of its result.
    template: Any
    #: For each tensor in that, its form, or else the argument that it is.
    tensors: list[_Form | Slot]


class BlockLayers:
    def __init__(self, model: nn.Module, workload: Workload) -> None:
        """Raises `Unsupported` if the model cannot be cut this way."""
        self.model = model
        self.workload = workload
        self.units = blocks.units(model)
        flows = {
            mode: [self._probe(mode, size) for size in _PROBE_SAMPLES] for mode in (True, False)
        }
        orders = {tuple(call.unit for call in it.calls) for pair in flows.values() for it in pair}
        if len(orders) > 1:
            raise Unsupported("it calls other layers in evaluation than in training")
        self.stubs = {mode: _stubs(*pair) for mode, pair in flows.items()}
        calls = len(self.stubs[True])
        nothing: dict[bool, dict[Slot, _Form]] = {True: {}, False: {}}
        inner = filter(None, (_boundary(call, flows) for call in range(1, calls)))
        self.boundaries = [Boundary(0, nothing), *inner, Boundary(max(calls, 1), nothing)]
        #: The calls during or after which each weight and buffer is used, by its first name.
        self._uses: dict[str, set[int]] = defaultdict(set)
        for flow, _ in flows.values():
            for name, times in flow.uses.items():
                self._uses[name] |= times

    def __len__(self) -> int:
        return len(self.boundaries) - 1

    def boundary(self, index: int) -> Boundary:
        """The cut before layer `index`. The one at `len(self)` is the model's output."""
        return self.boundaries[index]

    def name(self, index: int) -> str:
        """That of the layer's first unit."""
        names = {module: name for name, module in self.model.named_modules()}
        units = self._units_of(self._calls(range(index, index + 1)))
        return names[units[0]] if units else type(self.model).__name__

    def stage(self, layers: range) -> "BlockStage":
        calls = self._calls(layers)
        units = self._units_of(calls)
        in_units = {id(it) for unit in units for it in (*unit.parameters(), *unit.buffers())}
        outside_units = {
            identity
            for identity, times in self._holders.items()
            if identity not in in_units and times.intersection(calls)
        }
        shared = [
            _Shared(module, outside_units) for module in self.model.modules() if outside_units
        ]
        parts = [*units, *(it for it in shared if it._parameters or it._buffers)]
        return BlockStage(self, parts, self.boundary(layers.start), self.boundary(layers.stop))

    def named(self) -> list[tuple[str, nn.Module]]:
        """Each layer as a stage of its own, with its name."""
        return [(self.name(i), self.stage(range(i, i + 1))) for i in range(len(self))]

    def keep_only(self, stages: Sequence[nn.Module], device: torch.device) -> None:
        """Free the weights of all other stages. The model's own code runs on this device."""
        held = {weight for stage in stages for weight in stage.parameters()}
        for weight in set(self.model.parameters()) - held:
            deferred.hollow(weight, device)
        for module in self.model.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, buffer.to(device))

    def _calls(self, layers: range) -> range:
        return range(self.boundary(layers.start).call, self.boundary(layers.stop).call)

    def _units_of(self, calls: range) -> list[nn.Module]:
        return list(dict.fromkeys(stub.unit for stub in self.stubs[True][calls.start : calls.stop]))

    @cached_property
    def _holders(self) -> dict[int, set[int]]:
        """By its identity, the calls whose stages hold each weight and buffer.

        Every stage can read a buffer, but only the last to use it keeps its state. What no call
        uses goes with the first.
        """
        called = self._units_of(range(len(self.stubs[True])))
        in_units = {id(it) for unit in called for it in (*unit.parameters(), *unit.buffers())}
        holders = {id(it): self._uses[name] for name, it in self.model.named_parameters()}
        for name, buffer in self.model.named_buffers():
            holders[id(buffer)] = set(sorted(self._uses[name])[-1:])
        return {it: times or (set() if it in in_units else {0}) for it, times in holders.items()}

    def _probe(self, training: bool, samples: int) -> Dataflow:
        """Run the model once, on meta tensors if it allows that. It stays as it was."""
        model = self.model
        model.train(training)
        try:
            with contextlib.suppress(Exception), Guessing():
                return self._follow(lambda it: torch.empty_like(it, device="meta"), samples, "meta")
            deferred.materialise(model.parameters())
            return self._follow(lambda it: it.detach().clone(), samples, "cpu")
        finally:
            model.train()

    def _follow(self, copy: Callable[[Tensor], Tensor], samples: int, device: str) -> Dataflow:
        workload = self.workload
        weights = {name: copy(it) for name, it in self.model.named_parameters()}
        buffers = {name: copy(it) for name, it in self.model.named_buffers()}

        def call(*positional: Any, **named: Any) -> Any:
            return torch.func.functional_call(self.model, (weights, buffers), positional, named)

        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            inputs = workload.example(samples, device)
            flow = Dataflow(weights, buffers, inputs)
            with intercepting(self.units, flow.handle), flow:
                output = workload.forward(call, inputs)
        flow.note_output(scored_tensors(workload, output))
        return flow


def scored_tensors(workload: Workload, output: Any) -> list[Tensor]:
    """Those of a model's output that its loss or its metric may look at."""
    output = output.output if isinstance(output, outputs.Watched) else output
    own = workload.objective.own
    if workload.objective.needs_only_logits:
        return nested.tensors(outputs.logits(output))
    if own.loss is None and own.metric is None:
        return nested.tensors([outputs.predictions(output), outputs.own_loss(output)])
    return nested.tensors(output) or outputs.tensors_of(output)


def _stubs(smaller: Dataflow, larger: Dataflow) -> list[_Stub]:
    stubs = []
    for call, other in zip(smaller.calls, larger.calls, strict=True):
        pairs = zip(nested.tensors(call.result), nested.tensors(other.result), strict=True)
        tensors: list[_Form | Slot] = [
            call.passed_through.get(place) or _Form.of(*pair) for place, pair in enumerate(pairs)
        ]
        template = nested.map_tensors(lambda _: torch.empty(0), call.result)
        stubs.append(_Stub(call.unit, template, tensors))
    return stubs


def _boundary(call: int, flows: dict[bool, list[Dataflow]]) -> Boundary | None:
    """None, unless the model can be cut before this call in both modes, with one size of tensor."""
    forms = {}
    reads_batch = False
    for training, (smaller, larger) in flows.items():
        crossing = smaller.crossing(call)
        if crossing is None or not crossing.slots:
            return None
        forms[training] = {
            slot: _Form.of(smaller.tensors[slot], larger.tensors[slot]) for slot in crossing.slots
        }
        reads_batch = reads_batch or crossing.reads_batch
    if not all(form.can_be_packed for by_slot in forms.values() for form in by_slot.values()):
        return None
    widths = {sum(math.prod(it.shape(1)) for it in by_slot.values()) for by_slot in forms.values()}
    return Boundary(call, forms, reads_batch) if len(widths) == 1 else None


class _EndOfStage(BaseException):
    """It is no Exception, so that the model's own code does not catch it."""


class BlockStage(Stage):
    def __init__(
        self, layers: BlockLayers, parts: list[nn.Module], start: Boundary, end: Boundary
    ) -> None:
        super().__init__(layers.model, nn.ModuleList(parts))
        self.layers = layers
        self.start = start
        self.end = end
        # Without this, every stage of a pipeline would decode every image.
        data = layers.workload.data
        needs_only_shapes = not start.reads_batch and data.kind != "factory" and not data.is_text
        self.reads_inputs = not needs_only_shapes

    def train(self, mode: bool = True) -> Self:
        """The code between the units belongs to the whole model."""
        super().train(mode)
        self.layers.model.train(mode)
        return self

    def forward(self, x: Any, inputs: Any = None) -> Any:
        layers, workload, training = self.layers, self.layers.workload, self.training
        samples = workload.count(x)
        if self.start.call == 0:
            inputs = x
        elif inputs is None:
            zero = x.new_zeros((), dtype=workload.dtype)
            inputs = zero.expand(samples, *workload.data.input_shape)
        forward = partial(workload.forward, layers.model, inputs)
        cuts = self.start, self.end
        return run_between(cuts, forward, layers.units, layers.stubs, x, samples, training)


def run_between(
    cuts: tuple[Boundary, Boundary],
    forward: Callable[[], Any],
    units: list[nn.Module],
    stubs_by_mode: dict[bool, list[_Stub]],
    x: Any,
    samples: int,
    training: bool,
) -> Any:
    """Make the whole model's `forward` pass do only the work that lies between two cuts.

    `x` is what has crossed the first. The result is what crosses the second, or the model's output.
    """
    start, end = cuts
    stubs = stubs_by_mode[training]
    received = {} if start.call == 0 else start.unpacked(x, training)
    to_send = end.crossing[training]
    kept: dict[Slot, Tensor] = {}
    numbers = count()

    def handle(unit: nn.Module, run: Callable[[], Any], arguments: Arguments) -> Any:
        call = next(numbers)
        if call >= len(stubs) or stubs[call].unit is not unit:
            raise RuntimeError("the model calls other layers now than when it was cut")
        given = by_slot(call, arguments)
        for slot in given.keys() & received.keys():
            # It is written in place, because the model's own code may still hold that tensor.
            given[slot].detach_().copy_(received[slot])
        kept.update({slot: given[slot] for slot in given.keys() & to_send.keys()})
        if call == end.call:
            raise _EndOfStage
        result = run() if call >= start.call else _stand_in(stubs[call], call, given, received, x)
        for place, tensor in enumerate(nested.tensors(result)):
            if Slot(call, None, place) in to_send:
                kept[Slot(call, None, place)] = tensor
        return result

    with contextlib.suppress(_EndOfStage), intercepting(units, handle):
        return forward()
    return end.packed(kept, samples, training)


def _stand_in(
    stub: _Stub, call: int, given: dict[Slot, Tensor], received: dict[Slot, Tensor], packed: Tensor
) -> Any:
    """The result of a call that an earlier stage has made. What was not sent is of no account."""
    tensors = []
    for place, form in enumerate(stub.tensors):
        if isinstance(form, Slot):
            tensors.append(given.get(form))
        elif (slot := Slot(call, None, place)) in received:
            # The model may change its copy in place.
            tensors.append(received[slot].to(form.dtype, copy=True))
        else:
            tensors.append(packed.new_zeros(form.shape(len(packed)), dtype=form.dtype))
    return nested.with_tensors(stub.template, tensors)


def share_a_layer(stages: Sequence[nn.Module]) -> bool:
    """Whether two of these hold a weight through the same module, and not just a tied one."""
    places = Counter(
        (id(getattr(module._parameters, "entries", module._parameters)), name)
        for stage in stages
        for module in stage.modules()
        for name, _ in module.named_parameters(recurse=False)
    )
    return max(places.values(), default=0) > 1


class _Shared(nn.Module):
    """Holds some of another module's own weights and buffers, such as a ViT's class token.

    Whatever replaces one of them here, as FSDP and PipeDream's versions do, replaces it there.
    """

    def __init__(self, owner: nn.Module, identities: set[int]) -> None:
        super().__init__()
        for kind in ("_parameters", "_buffers"):
            entries = vars(owner)[kind]
            names = [name for name, tensor in entries.items() if id(tensor) in identities]
            vars(self)[kind] = _SomeEntries(entries, names)
        self._non_persistent_buffers_set = owner._non_persistent_buffers_set


class _SomeEntries(MutableMapping[str, Any]):
    def __init__(self, entries: dict[str, Any], names: list[str]) -> None:
        self.entries = entries
        self.names = names

    def __getitem__(self, name: str) -> Any:
        if name not in self.names:
            raise KeyError(name)
        return self.entries[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.entries[name] = value

    def __delitem__(self, name: str) -> None:
        del self.entries[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.names if name in self.entries)

    def __len__(self) -> int:
        return len(list(iter(self)))
