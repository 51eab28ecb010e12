"""Following the tensors of one forward pass, to see which of them would cross a cut.

The pass is a series of calls of the model's units (see blocks.py), with the model's own code in
between. Cut k lies just before call k. A stage after it runs the code in between again, but not the
earlier units. So whatever it needs has to be sent, or computed again from the batch and from what
is sent. A tensor can be sent only if it has a `Slot`, at which both stages can get hold of it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ddlbench.workloads import nested

#: A unit's positional and keyword arguments.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_NOT_READ = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")


class Slot(NamedTuple):
    """Where a tensor passes into a unit, or out of one."""

    call: int
    #: The argument's position or name. It is None for the unit's result.
    argument: int | str | None
    #: The tensor's place among those of that argument or result.
    place: int


def by_slot(call: int, arguments: Arguments) -> dict[Slot, Tensor]:
    positional, named = arguments
    given: list[tuple[int | str, Any]] = [*enumerate(positional), *named.items()]
    return {
        Slot(call, argument, place): tensor
        for argument, value in given
        for place, tensor in enumerate(nested.tensors(value))
    }


@contextmanager
def intercepting(
    units: Iterable[nn.Module], handle: Callable[[nn.Module, Callable[[], Any], Arguments], Any]
) -> Iterator[None]:
    """`handle` takes each outermost call of a unit, with a function that really makes that call.

    Replacing `forward` would not do, as a unit that is skipped has to skip its hooks too.
    """
    is_inside = False

    def intercept(unit: nn.Module, *positional: Any, **named: Any) -> Any:
        nonlocal is_inside
        run = partial(unit._call_impl, *positional, **named)
        if is_inside:
            return run()
        is_inside = True
        try:
            return handle(unit, run, (positional, named))
        finally:
            is_inside = False

    # A module that has this attribute calls it in place of its hooks and its forward method.
    namespaces = {unit: vars(unit) for unit in units}
    for unit, namespace in namespaces.items():
        namespace["_compiled_call_impl"] = partial(intercept, unit)
    try:
        yield
    finally:
        for namespace in namespaces.values():
            del namespace["_compiled_call_impl"]


@dataclass(eq=False)
class _Value:
    """One version of one tensor."""

    #: The last call that had begun when it was made. It is -1 before the first.
    time: int
    parents: list["_Value"] = field(default_factory=list)
    #: Whether a later stage would get the same value by running the same code on its parents.
    is_repeatable: bool = True
    #: Whether every stage can compute it from the batch alone.
    is_free: bool = True
    depends_on_batch: bool = False
    depends_on_weights: bool = False
    is_weight: bool = False
    slot: Slot | None = None
    #: The time at which it was changed in place.
    overwritten: float = float("inf")


class Call(NamedTuple):
    unit: nn.Module
    #: What it returned.
    result: Any
    #: For each tensor of the result that is one of its own arguments, where that came in.
    passed_through: dict[int, Slot]


class Crossing(NamedTuple):
    slots: list[Slot]
    #: Whether the stages after the cut need the values of the batch, and not only its shapes.
    reads_batch: bool


class Dataflow(TorchDispatchMode):
    """Records one forward pass. Pass its `handle` to `intercepting`."""

    def __init__(self, weights: dict[str, Tensor], buffers: dict[str, Tensor], inputs: Any) -> None:
        super().__init__()
        self.calls: list[Call] = []
        #: The tensor at every slot.
        self.tensors: dict[Slot, Tensor] = {}
        #: The times at which each weight and buffer is used, by its name.
        self.uses: dict[str, set[int]] = defaultdict(set)
        self._time = -1
        self._is_in_unit = False
        #: The first time at which the code between the units asks for a value that a stage with
        #: stubs in place of those units would not have.
        self._last_cut = float("inf")
        self._last_reads: dict[_Value, int] = {}
        self._names = {tensor._cdata: name for name, tensor in (weights | buffers).items()}
        #: By its identity, each tensor with its newest version. This also keeps it alive.
        self._values: dict[int, tuple[Tensor, _Value]] = {}
        self._aliases: dict[int, set[int]] = defaultdict(set)
        for weight in weights.values():
            self._set(weight, _Value(-1, is_free=False, depends_on_weights=True, is_weight=True))
        for tensor in nested.tensors(inputs):
            self._set(tensor, _Value(-1, depends_on_batch=True))

    def handle(self, unit: nn.Module, run: Callable[[], Any], arguments: Arguments) -> Any:
        self._time = call = len(self.calls)
        given = by_slot(call, arguments)
        for slot, tensor in given.items():
            # A stage writes a received tensor into the argument, which would also change a base.
            if not tensor._is_view():
                self._offer(slot, tensor)
        versions = {slot: self._value_of(tensor) for slot, tensor in given.items()}
        self._is_in_unit = True
        result = run()
        self._is_in_unit = False
        passed_through = {}
        for place, tensor in enumerate(nested.tensors(result)):
            value = self._value_of(tensor)
            if origin := next((slot for slot, it in versions.items() if it is value), None):
                passed_through[place] = origin
            else:
                # What a stub returns is right only if it is sent, even if the unit merely keeps it.
                made = _Value(call, is_repeatable=False, is_free=False, depends_on_weights=True)
                self._set(tensor, made)
                self._offer(Slot(call, None, place), tensor)
        self.calls.append(Call(unit, result, passed_through))
        return result

    def note_output(self, tensors: Iterable[Tensor]) -> None:
        """The loss and the metric read these."""
        for tensor in tensors:
            self._read(tensor)

    def crossing(self, cut: int) -> Crossing | None:
        """What has to be sent across this cut. It is None if the model cannot be cut there."""
        if cut > self._last_cut:
            return None
        slots = set()
        reads_batch = False
        # Each value comes with the last call at which it may arrive.
        needed = {
            (value, cut)
            for value, last_read in self._last_reads.items()
            if value.time < cut <= last_read and not value.is_weight
        }
        waiting = list(needed)
        while waiting:
            value, deadline = waiting.pop()
            if value.is_free:
                reads_batch = reads_batch or value.depends_on_batch
            elif value.slot and value.slot.call <= deadline and value.overwritten >= cut:
                slots.add(value.slot)
            elif value.is_weight or not value.is_repeatable:
                return None
            else:
                parents = {(parent, value.time) for parent in value.parents} - needed
                needed |= parents
                waiting += parents
        return Crossing(sorted(slots, key=str), reads_batch)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        takes_only_shapes = name in _NOT_READ or name.startswith("new_")
        parents = [] if takes_only_shapes else list(map(self._read, nested.tensors((args, kwargs))))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        is_repeatable = not self._is_in_unit and not is_random
        made = partial(
            _Value,
            time=self._time,
            is_repeatable=is_repeatable,
            is_free=is_repeatable and all(parent.is_free for parent in parents),
            depends_on_batch=any(parent.depends_on_batch for parent in parents),
            depends_on_weights=self._is_in_unit or any(it.depends_on_weights for it in parents),
        )
        if not self._is_in_unit and _asks_for_values(func, args) and made().depends_on_weights:
            self._last_cut = min(self._last_cut, self._time)

        changed = _changed_in_place(func, args, kwargs)
        for tensor in changed:
            for identity in self._aliases[_storage(tensor)]:
                alias, old = self._values[identity]
                old.overwritten = self._time
                new = made(parents=[old, *parents])
                new.is_free = new.is_free and old.is_free
                self._values[identity] = alias, new
        for tensor in nested.tensors(result):
            if tensor._cdata not in self._values:
                self._set(tensor, made(parents=parents))
        return result

    def _read(self, tensor: Tensor) -> _Value:
        value = self._value_of(tensor)
        self._last_reads[value] = self._time
        if name := self._names.get(tensor._cdata):
            self.uses[name].add(max(self._time, 0))
        return value

    def _value_of(self, tensor: Tensor) -> _Value:
        """A tensor that was there before the pass, such as a buffer, is there in every stage."""
        if tensor._cdata not in self._values:
            self._set(tensor, _Value(-1))
        return self._values[tensor._cdata][1]

    def _set(self, tensor: Tensor, value: _Value) -> None:
        self._values[tensor._cdata] = tensor, value
        self._aliases[_storage(tensor)].add(tensor._cdata)

    def _offer(self, slot: Slot, tensor: Tensor) -> None:
        """Only floating-point tensors can travel in the type of the activations."""
        self.tensors[slot] = tensor
        value = self._value_of(tensor)
        if value.slot is None and tensor.is_floating_point() and tensor.layout == torch.strided:
            value.slot = slot


def _asks_for_values(func: Any, args: Any) -> bool:
    """Whether the values of its arguments decide a number in Python, or a shape."""
    if func.overloadpacket is torch.ops.aten.index:
        return any(index.dtype == torch.bool for index in nested.tensors(args[1]))
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(tags.intersection(func.tags))


def _changed_in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    declared = func._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = [it.name for it in declared if it.alias_info and it.alias_info.is_write]
    return nested.tensors([given.get(name) for name in written])


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else tensor._cdata
