"""Turning a torch model into programs for training and for evaluation, or saying why not."""

import operator
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, partialmethod
from typing import Any
from unittest import mock

import torch
from torch import fx, nn

from ddlbench.core.errors import Unsupported
from ddlbench.implementations.tensorflow import layers
from ddlbench.implementations.tensorflow.calls import CALLS, Builder, Value, require
from ddlbench.implementations.tensorflow.program import (
    Activation,
    BatchNorm,
    Convolution,
    Dropout,
    Flatten,
    Layout,
    Linear,
    Program,
    Shape,
    Translation,
)
from ddlbench.workloads.tracing import trace
from ddlbench.workloads.workload import Workload

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def translate(model: nn.Module, workload: Workload) -> Translation:
    """Raises `Unsupported` with the name of the first thing that TensorFlow cannot be given."""
    _check_for_hooks(model)
    try:
        with _tracing_assignments():
            traces = trace(model, workload, whole=True)
    except Unsupported as reason:
        raise Unsupported(f"tensorflow needs a trace, but {reason}") from None
    shape = tuple(workload.data.input_shape)
    try:
        programs = [_program(model, traces[mode].graph, mode, shape) for mode in (True, False)]
    finally:
        model.train()

    # A perceptron only flattens its input, which can then stay as torch has it.
    first_operations = [operation for it in programs for _, operation in it.readers(0)]
    takes_nhwc = len(shape) == 3 and not all(isinstance(it, Flatten) for it in first_operations)
    for program in programs if not takes_nhwc else []:
        for result, _ in program.readers(0):
            _spare_transposing(program, result)
    training, evaluation = programs
    return Translation(training, evaluation, _layouts(model, programs), takes_nhwc)


def _check_for_hooks(model: nn.Module) -> None:
    if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS):
        raise Unsupported("tensorflow cannot run torch's global module hooks")
    for name, module in model.named_modules():
        place = name or "the model"
        for hooks in _HOOKS:
            if getattr(module, hooks):
                kind = hooks.strip("_s").replace("_", " ")
                raise Unsupported(f"tensorflow cannot run the {kind} of {place}")
        if "forward" in vars(module):
            raise Unsupported(f"tensorflow cannot run the replaced forward method of {place}")
    for name, weight in model.named_parameters():
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            raise Unsupported(f"tensorflow cannot run the hook on the gradient of {name}")


@contextmanager
def _tracing_assignments() -> Iterator[None]:
    """torch.fx takes `x += y` for `x = x + y`, which differs if `x` has another name too."""

    def record(proxy: fx.Proxy, function: Any, other: Any) -> fx.Proxy:
        return proxy.tracer.create_proxy("call_function", function, (proxy, other), {})

    names = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow")
    methods: dict[str, Any] = {
        f"__{name}__": partialmethod(record, getattr(operator, name)) for name in names
    }
    with mock.patch.multiple(fx.Proxy, create=True, **methods):
        yield


def _program(model: nn.Module, graph: fx.Graph, training: bool, shape: Shape) -> Program:
    model.train(training)
    stored = [*model.named_parameters(), *model.named_buffers()]
    builder = Builder({tensor: name for name, tensor in stored})
    results: dict[fx.Node, Any] = {}

    def result_of(node: fx.Node) -> Any:
        result = results[node]
        is_stale = isinstance(result, Value) and result.is_stale
        require(not is_stale, "of a tensor that was changed in place through a view")
        return result

    for node in graph.nodes:
        try:
            arguments = fx.node.map_arg(node.args, result_of)
            keywords = fx.node.map_arg(node.kwargs, result_of)
            if node.op == "placeholder":
                results[node] = Value(0, shape)
            elif node.op == "get_attr":
                results[node] = operator.attrgetter(node.target)(model)
            elif node.op == "output":
                require(isinstance(arguments[0], Value), "if it is not one tensor")
                builder.program.output = arguments[0].number
                builder.program.output_shape = arguments[0].shape
            else:
                results[node] = _call(model, node, builder, arguments, keywords)
        except Unsupported as obstacle:
            what, place = _described(model, node)
            words = ["tensorflow cannot translate", what, str(obstacle), place]
            raise Unsupported(" ".join(filter(None, words))) from None
    return builder.program


def _call(model: nn.Module, node: fx.Node, builder: Builder, arguments: Any, keywords: Any) -> Any:
    if node.op == "call_module":
        handler: Any = partial(layers.call, model.get_submodule(str(node.target)))
    else:
        require(node.target in CALLS, "")
        handler = CALLS[node.target]
    try:
        return handler(builder, *arguments, **keywords)
    except (TypeError, ValueError, AttributeError, IndexError):
        # The handler does not know one of the arguments, or it expects another kind.
        raise Unsupported(f"with {', '.join(keywords) or 'these arguments'}") from None


def _described(model: nn.Module, node: fx.Node) -> tuple[str, str]:
    """The operation's name, and where in the model it is."""
    if node.op == "output":
        return "the model's output", ""
    if node.op == "call_module":
        return type(model.get_submodule(str(node.target))).__name__, f"(at {node.target})"
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    name = getattr(node.target, "__name__", str(node.target))
    return name, f"(in {paths[-1]})" if paths and paths[-1] else ""


def _spare_transposing(program: Program, result: int) -> None:
    step = program.steps[result - 1]
    if isinstance(step.operation, Flatten):
        flatten = replace(step.operation, transposes=False)
        program.steps[result - 1] = replace(step, operation=flatten)


def _layouts(model: nn.Module, programs: list[Program]) -> dict[str, Layout]:
    """This also takes the transposing out of those `Flatten`s that can do without it."""
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    images = _images_read_by_weights(programs)
    layouts: dict[str, Layout] = {}

    def keep(name: str | None, order: tuple[int, ...] = (0,), shape: Shape = ()) -> None:
        if name is None:
            return
        if tensors[name].dtype not in (torch.float32, torch.float64):
            raise Unsupported(f"tensorflow needs weights in fp32, but {name} has another type")
        layout = Layout(shape or tuple(tensors[name].shape), order)
        if layouts.setdefault(name, layout) != layout:
            raise Unsupported(f"tensorflow cannot use {name} in two kinds of layer")

    for operation in (step.operation for program in programs for step in program.steps):
        if isinstance(operation, Convolution):
            keep(operation.weight, (2, 3, 0, 1) if operation.is_depthwise else (2, 3, 1, 0))
            keep(operation.bias)
        elif isinstance(operation, Linear):
            if image := images.get(operation.weight):
                keep(operation.weight, (2, 3, 1, 0), (len(tensors[operation.weight]), *image))
            else:
                keep(operation.weight, (1, 0))
            keep(operation.bias)
        elif isinstance(operation, BatchNorm):
            for name in (operation.weight, operation.bias, operation.mean, operation.variance):
                keep(name)
    return layouts


def _images_read_by_weights(programs: list[Program]) -> dict[str, Shape]:
    """The weights that read only flattened NHWC images, which are then no longer transposed."""
    uses: Counter[str] = Counter()
    flattenings = []
    for program in programs:
        for result, step in enumerate(program.steps, start=1):
            operation = step.operation
            if isinstance(operation, Linear):
                uses[operation.weight] += 1
            elif isinstance(operation, Flatten) and operation.transposes:
                weights = _weights_that_read(program, result)
                if weights is not None:
                    flattenings.append((program, result, operation.image, weights))
    readings = Counter((name, image) for _, _, image, weights in flattenings for name in weights)
    if any(count != uses[name] for (name, _), count in readings.items()):
        return {}
    for program, result, _, _ in flattenings:
        _spare_transposing(program, result)
    return dict(readings.keys())


def _weights_that_read(program: Program, value: int) -> list[str] | None:
    """It is None if the order of the value's features matters to anything but linear layers."""
    weights = []
    for result, operation in program.readers(value):
        if isinstance(operation, Linear):
            weights.append(operation.weight)
            continue
        keeps_order = isinstance(operation, Activation | Dropout)
        further = _weights_that_read(program, result) if keeps_order else None
        if further is None:
            return None
        weights += further
    return None if value == program.output else weights
