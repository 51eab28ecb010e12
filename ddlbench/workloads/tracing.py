"""Tracing a model with torch.fx, and refusing where the trace would not behave as the model."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import TraceError

from ddlbench.core.errors import Unsupported, one_line
from ddlbench.workloads import faults, nested, outputs
from ddlbench.workloads.batches import Inputs
from ddlbench.workloads.userdata import random_state
from ddlbench.workloads.workload import Workload


class Trace(NamedTuple):
    graph: fx.Graph
    #: If the graph returns several tensors, the model's output with a stand-in for each of them.
    output_template: Any


def trace(model: nn.Module, workload: Workload, whole: bool = False) -> dict[bool, Trace]:
    """The model's traces, by the value of `model.training`. A trace freezes that flag.

    If a Sequential cannot be traced, each of its children is taken as one operation, unless
    `whole` forbids that.
    """
    try:
        return _trace_both_modes(model, workload, stop_at_children=False)
    except Exception as error:
        reason = f"the model cannot be traced{faults.place_of(error)}: {one_line(error)}"
    if isinstance(model, nn.Sequential) and not whole:
        # This fails too if the fault is in its own forward method, and not in a child's.
        with contextlib.suppress(Exception):
            return _trace_both_modes(model, workload, stop_at_children=True)
    raise Unsupported(reason)


class _Tracer(fx.Tracer):
    # Otherwise a change to a buffer would happen only once, during tracing.
    proxy_buffer_attributes = True

    def __init__(self, workload: Workload, inputs: Inputs, stop_at_children: bool) -> None:
        super().__init__()
        self.workload = workload
        self.inputs = inputs
        self.output_template: Any = None
        self.stop_at_children = stop_at_children

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_whole = self.stop_at_children or _has_backward_hooks(m)
        return is_whole or super().is_leaf_module(m, module_qualified_name)

    def create_node(self, kind: str, target: Any, args: Any, *more: Any, **options: Any) -> fx.Node:
        # Gradients are off under no_grad, and also inside an autograd.Function.
        if not torch.is_grad_enabled():
            raise TraceError("a trace would lose this no_grad or custom backward pass")
        return super().create_node(kind, target, args, *more, **options)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        """The graph has one input, which holds all that a batch has for the model."""

        def forward(root: nn.Module, x: Any) -> Any:
            if _has_backward_hooks(root):
                raise TraceError("a trace would lose the model's backward hook")
            positional, named = self.workload.arguments(self._fields_of(x, self.inputs))
            # This runs the model's own hooks, which calling its forward method would skip.
            return self._flattened(root._call_impl(*positional, **named))

        return super().create_args_for_root(forward, is_module)

    def _fields_of(self, proxy: Any, example: Any) -> Any:
        """The example's structure, with a part of the proxy for each of its fields."""
        if isinstance(example, dict):
            return {key: self._fields_of(proxy[key], field) for key, field in example.items()}
        if type(example) is tuple:
            return tuple(self._fields_of(proxy[index], it) for index, it in enumerate(example))
        if isinstance(example, Tensor) and self.workload.model.calling.changes_inputs:
            return proxy.clone()
        return None if example is None else proxy

    def _flattened(self, output: Any) -> Any:
        if isinstance(output, fx.Proxy):
            return output
        if self.workload.objective.needs_only_logits:
            return outputs.logits(output)
        proxies = []

        def stand_in(value: Any) -> Any:
            if isinstance(value, fx.Proxy | Tensor):
                proxies.append(value)
                return torch.empty(0)
            return nested.map_fields(stand_in, value)

        self.output_template = stand_in(output)
        if not proxies:
            raise TraceError(f"a trace cannot return a {type(output).__name__}")
        return tuple(proxies)


def _has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def _trace_both_modes(
    model: nn.Module, workload: Workload, stop_at_children: bool
) -> dict[bool, Trace]:
    has_structure = workload.data.code or workload.data.has_named_inputs
    inputs = workload.example(2, "cpu") if has_structure else torch.empty(0)
    traces = {}
    try:
        for training in (True, False):
            model.train(training)
            tracer = _Tracer(workload, inputs, stop_at_children)
            with torch.enable_grad(), _forbidding_side_effects(model):
                graph = tracer.trace(model)
            traces[training] = Trace(graph, tracer.output_template)
    finally:
        model.train()
    return traces


@contextlib.contextmanager
def _forbidding_side_effects(model: nn.Module) -> Iterator[None]:
    """Whatever a forward pass does besides arithmetic would happen only once, during tracing.

    This undoes assignments to the modules' attributes, and raises if there were any, or if random
    numbers were drawn.
    """
    namespaces = [vars(module) for module in model.modules()]
    namespaces += [module._buffers for module in model.modules()]
    copies = [dict(namespace) for namespace in namespaces]
    state_before = random_state()
    try:
        yield
    finally:
        assigned = []
        for namespace, before in zip(namespaces, copies, strict=True):
            assigned += [name for name, value in before.items() if namespace.get(name) is not value]
            namespace.update(before)
    if assigned:
        raise TraceError(f"forward assigns self.{assigned[0]}, which a trace would freeze")
    if random_state() != state_before:
        raise TraceError("forward draws random numbers that a trace would freeze")
