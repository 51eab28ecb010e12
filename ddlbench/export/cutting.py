"""A pipeline's stages as source code: a function for each if traced, and otherwise tables.

The study's own cutter finds them, so they are the stages that were benchmarked.
"""

import dataclasses
import keyword
import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn

from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.export.literals import LINE_LENGTH, Source, constant, literal
from ddlbench.workloads.block_layers import BlockLayers, BlockStage
from ddlbench.workloads.dataflow import Slot
from ddlbench.workloads.layers import Layers
from ddlbench.workloads.stage import parted_weights
from ddlbench.workloads.workload import Workload

#: A constant tensor of a trace is written out if it has at most this many values.
_LARGEST_CONSTANT = 4096
#: The stages' file can name the functions of these.
_IMPORTED_MODULES = (operator, math, torch, nn.functional, torch.fft, torch.linalg, torch.special)
_OPERATORS: dict[Any, str] = {
    operator.add: " + ",
    operator.sub: " - ",
    operator.mul: " * ",
    operator.truediv: " / ",
    operator.matmul: " @ ",
}
_PLAIN_TYPES = (type(None), bool, int, float, str, torch.dtype)


@dataclass
class CutModel:
    #: For each stage, the modules that it holds, and the weights and buffers outside those.
    modules: list[list[str]] = field(default_factory=list)
    tensors: list[list[str]] = field(default_factory=list)
    #: The shape of one sample at each cut.
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    reads_inputs: list[bool] = field(default_factory=list)
    #: For each trained weight that several stages hold, its name in each of those.
    ties: list[dict[int, str]] = field(default_factory=list)
    #: The entries of the whole model's state dict.
    entries: int = 0
    #: The statements that define the stages, in the order in which they have to be run.
    definitions: list[str] = field(default_factory=list)


def cut(
    model: nn.Module, workload: Workload, mesh: Mesh, device: str, renamed: dict[str, str]
) -> CutModel:
    """`renamed` has the name under which the script imports each of the user's files."""
    layers = (BlockLayers if workload.model.is_cut_by_blocks else Layers)(model, workload)
    spans = [mesh.layers(number, len(layers)) for number in range(mesh.stages * mesh.chunks)]
    stages = [layers.stage(span) for span in spans]
    writer = _Writer(model, device, renamed)
    if isinstance(layers, BlockLayers):
        held = [_held_by(stage, model) for stage in stages if isinstance(stage, BlockStage)]
        writer.write_tables(layers, spans)
    else:
        held = [writer.write_stage(layers, span, number) for number, span in enumerate(spans)]
    return CutModel(
        modules=[modules for modules, _ in held],
        tensors=[tensors for _, tensors in held],
        shapes=[tuple(layers.boundary(span.start).shape) for span in spans[1:]],
        reads_inputs=[stage is stages[0] or stage.reads_inputs for stage in stages],
        ties=[
            {number: _name_in(stages[number], weight, model) for number in holders}
            for weight, holders in parted_weights(stages).items()
        ],
        entries=len(model.state_dict()),
        definitions=[
            *(constant(name, Source(value)) for value, name in writer.constants.items()),
            *writer.statements,
        ],
    )


def _held_by(stage: BlockStage, model: nn.Module) -> tuple[list[str], list[str]]:
    names = {module: name for name, module in model.named_modules()}
    parts = list(stage.parts.children())
    outside = nn.ModuleList(part for part in parts if part not in names)
    loose = {*outside.parameters(), *outside.buffers()}
    tensors = [name for name, it in _named_tensors(model).items() if it in loose]
    return [names[part] for part in parts if part in names], tensors


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    weights = model.named_parameters(remove_duplicate=False)
    return dict([*weights, *model.named_buffers(remove_duplicate=False)])


def _name_in(stage: nn.Module, weight: nn.Parameter, model: nn.Module) -> str:
    names = [name for name, it in _named_tensors(model).items() if it is weight]
    held = set(stage.modules())
    return next(
        (it for it in names if model.get_submodule(it.rpartition(".")[0]) in held), names[0]
    )


class _Writer:
    def __init__(self, model: nn.Module, device: str, renamed: dict[str, str]) -> None:
        self.model = model
        self.device = device
        self.renamed = renamed
        #: The name of each expression that the statements refer to.
        self.constants: dict[str, str] = {}
        self.statements: list[str] = []

    def write_tables(self, layers: BlockLayers, spans: list[range]) -> None:
        """What `run_between` needs to know of a model that is cut by blocks."""
        names = {module: name for name, module in self.model.named_modules()}
        calls = [
            (names[stub.unit], self._value(stub.template), [self._form(it) for it in stub.tensors])
            for stub in layers.stubs[True]
        ]
        cuts = []
        for index in [0, *(span.stop for span in spans)]:
            boundary = layers.boundary(index)
            crossing = boundary.crossing[True]
            forms = {self._form(slot): self._form(form) for slot, form in crossing.items()}
            cuts.append((boundary.call, forms))
        self.statements += [
            "# Each call of a block: its name, the form of its result, and the tensors in it.\n"
            + constant("CALLS", calls),
            "# Each end of a stage: the first call after it, and the tensors that cross it.\n"
            + constant("CUTS", cuts),
        ]

    def write_stage(self, layers: Layers, span: range, number: int) -> tuple[list[str], list[str]]:
        """A traced stage as a function. Returns the modules and the tensors that it holds."""
        graph = layers.subgraph(True, span)
        lines = [f"def stage_{number}(model, x):"]
        names: dict[fx.Node, str] = {}
        for node in graph.nodes:
            if node.op == "placeholder":
                names[node] = "x"
            elif node.op == "output":
                results = fx.map_arg(node.args[0], lambda it: Source(names[it]))
                template = layers.traces[True].output_template if span.stop == len(layers) else None
                if template is not None:
                    results = self._value(template, list(results))
                returned = literal(results, column=11, indent=4)
                if lines[-1].startswith(assignment := f"    {returned} = "):
                    returned = lines.pop().removeprefix(assignment)
                lines.append(f"    return {returned}")
            elif node.op == "get_attr":
                names[node] = self._attribute(str(node.target))
            else:
                lines.append(self._line(node, names))
        self.statements.append("\n".join(lines))
        targets = {
            kind: list(dict.fromkeys(node.target for node in graph.nodes if node.op == kind))
            for kind in ("call_module", "get_attr")
        }
        own = _named_tensors(self.model)
        return targets["call_module"], [name for name in targets["get_attr"] if name in own]

    def _line(self, node: fx.Node, names: dict[fx.Node, str]) -> str:
        """`names` holds the values that are still needed. A variable is reused once it is free."""
        positional, named = fx.map_arg((node.args, node.kwargs), lambda it: Source(names[it]))
        arguments = [literal(self._value(it)) for it in positional]
        arguments += [f"{key}={literal(self._value(it))}" for key, it in named.items()]
        for used in node.all_input_nodes:
            if max(used.users) is node:
                del names[used]
        start = "    "
        if node.users:
            choices = ["x", *(f"x{it}" for it in range(2, len(names) + 2))]
            names[node] = next(it for it in choices if it not in names.values())
            start += f"{names[node]} = "

        if node.users and node.target in _OPERATORS:
            return start + _OPERATORS[node.target].join(arguments)
        if node.users and node.target is operator.getitem:
            return f"{start}{arguments[0]}[{self._index(positional[1])}]"
        if node.op == "call_module":
            function = self._path(str(node.target))
        elif node.op == "call_method":
            function = f"{arguments.pop(0)}.{node.target}"
        elif node.target is getattr and node.users:
            return f"{start}{arguments[0]}.{node.args[1]}"
        else:
            function = self._reference(node.target)
        line = f"{start}{function}({', '.join(arguments)})"
        if len(line) <= LINE_LENGTH - len("return"):
            return line
        return "\n".join([f"{start}{function}(", *(f"        {it}," for it in arguments), "    )"])

    def _index(self, index: Any) -> str:
        """As in `:, 1:3`."""
        if isinstance(index, tuple) and len(index) > 1:
            return ", ".join(map(self._index, index))
        if isinstance(index, slice):
            ends = [index.start, index.stop, *([] if index.step is None else [index.step])]
            return ":".join("" if it is None else literal(it) for it in ends)
        return literal(self._value(index))

    def _path(self, target: str) -> str:
        """As in model.features[0].conv."""
        path: str = "model"
        owner: Any = self.model
        for name in target.split("."):
            is_list = isinstance(owner, nn.Sequential | nn.ModuleList)
            if name.isidentifier() and not keyword.iskeyword(name):
                path += f".{name}"
            elif is_list and str(list(owner._modules).index(name)) == name:
                path += f"[{name}]"
            else:
                path = f"getattr({path}, {literal(name)})"
            owner = getattr(owner, name)
        return path

    def _attribute(self, target: str) -> str:
        """Tracing has given the model an attribute for each tensor that its code makes."""
        if not target.startswith("_tensor_constant"):
            return self._path(target)
        tensor = reduce(getattr, target.split("."), self.model)
        assert isinstance(tensor, Tensor)
        if tensor.numel() > _LARGEST_CONSTANT or tensor.is_complex():
            raise Unsupported(
                f"its forward method makes a constant of {tensor.numel():,} values, which cannot "
                "be written out; make that a buffer, or set cutter: blocks"
            )
        values = literal(tensor.tolist(), column=4, indent=4)
        expression = f"torch.tensor(\n    {values},\n    dtype={tensor.dtype},\n)"
        name = self._constant("CONSTANT", expression)
        return f"{name}.cuda()" if self.device == "cuda" else name

    def _form(self, form: Any) -> Source:
        if isinstance(form, Slot):
            return Source(f"Slot{literal(tuple(form))}")
        shapes = f"fixed={form.fixed}, per_sample={form.per_sample}"
        return self._constant("FORM", f"Form({form.dtype}, {shapes})")

    def _constant(self, kind: str, expression: str) -> Source:
        number = 1 + sum(name.startswith(kind) for name in self.constants.values())
        return Source(self.constants.setdefault(expression, f"{kind}_{number}"))

    def _reference(self, target: Any) -> Source:
        """An expression for a function or a class."""
        name = getattr(target, "__name__", "")
        for module in _IMPORTED_MODULES:
            if getattr(module, name, None) is target:
                return Source(f"{module.__name__}.{name}")
        qualified = getattr(target, "__qualname__", "<unnamed>")
        if "<" in qualified:
            raise Unsupported(f"it uses {qualified}, which cannot be imported by name")
        module_name = self.renamed.get(target.__module__, target.__module__)
        expression = f"resolve_name({literal(f'{module_name}:{qualified}', column=45)})"
        return self._constant(re.sub(r"\W", "_", name).upper(), expression)

    def _value(self, value: Any, tensors: list[Source] | None = None) -> Any:
        """A structure that `literal` can write. Each tensor in it becomes the next of `tensors`."""
        if isinstance(value, Tensor):
            return tensors.pop(0) if tensors else self._constant("TENSOR", "torch.empty(0)")
        if isinstance(value, (*_PLAIN_TYPES, Source)):
            return value
        if value is Ellipsis:
            return Source("...")
        if isinstance(value, torch.device):
            return Source(f"torch.device({literal(str(value))})")
        if isinstance(value, torch.memory_format | torch.layout):
            return Source(value)
        if isinstance(value, slice):
            return Source(f"slice{literal(self._value((value.start, value.stop, value.step)))}")
        if fields := _fields_of(value):
            written = (f"{key}={literal(self._value(it, tensors))}" for key, it in fields.items())
            return Source(f"{self._reference(type(value))}({', '.join(written)})")
        if isinstance(value, Mapping):
            return {key: self._value(item, tensors) for key, item in value.items()}
        if isinstance(value, tuple | list):
            items = [self._value(item, tensors) for item in value]
            return items if isinstance(value, list) else tuple(items)
        raise Unsupported(f"a stage uses a {type(value).__name__}, which cannot be written out")


def _fields_of(value: Any) -> dict[str, Any]:
    """Those of a named tuple, a dataclass or a namespace. Anything else has none."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {it.name: getattr(value, it.name) for it in dataclasses.fields(value) if it.init}
    return {}
