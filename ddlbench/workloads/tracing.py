"""Tracing a model with torch.fx, and refusing where the trace would not behave as the model."""

import contextlib
import linecache
import random
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.fx.proxy import TraceError

from ddlbench.core.errors import Unsupported, one_line


def trace(model: nn.Module, whole: bool = False) -> dict[bool, fx.Graph]:
    """The model's graphs, by the value of `model.training`. A trace freezes that flag.

    If a Sequential cannot be traced, each of its children is taken as one operation, unless
    `whole` forbids that.
    """
    try:
        return _trace_both_modes(model, stop_at_children=False)
    except Exception as error:
        reason = f"the model cannot be traced{_place_in_model(error)}: {one_line(error)}"
    if isinstance(model, nn.Sequential) and not whole:
        # This fails too if the fault is in its own forward method, and not in a child's.
        with contextlib.suppress(Exception):
            return _trace_both_modes(model, stop_at_children=True)
    raise Unsupported(reason)


class _Tracer(fx.Tracer):
    # Otherwise a change to a buffer would happen only once, during tracing.
    proxy_buffer_attributes = True

    def __init__(self, stop_at_children: bool) -> None:
        super().__init__()
        self.stop_at_children = stop_at_children

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return self.stop_at_children or super().is_leaf_module(m, module_qualified_name)

    def create_node(self, kind: str, target: Any, args: Any, *more: Any, **options: Any) -> fx.Node:
        # Gradients are off under no_grad, and also inside an autograd.Function.
        if not torch.is_grad_enabled():
            raise TraceError("a trace would lose this no_grad or custom backward pass")
        return super().create_node(kind, target, args, *more, **options)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        """Call the model as `Workload.forward` does: with one input, and for its logits."""

        def forward(root: nn.Module, x: Any) -> Any:
            output = root_fn(root, x)
            return output if isinstance(output, fx.Proxy) else output.logits

        return super().create_args_for_root(forward, is_module)


def _trace_both_modes(model: nn.Module, stop_at_children: bool) -> dict[bool, fx.Graph]:
    graphs = {}
    try:
        for training in (True, False):
            model.train(training)
            with torch.enable_grad(), _forbidding_side_effects(model):
                graphs[training] = _Tracer(stop_at_children).trace(model)
    finally:
        model.train()
    return graphs


@contextlib.contextmanager
def _forbidding_side_effects(model: nn.Module) -> Iterator[None]:
    """Whatever a forward pass does besides arithmetic would happen only once, during tracing.

    This undoes assignments to the modules' attributes, and raises if there were any, or if random
    numbers were drawn.
    """
    namespaces = [vars(module) for module in model.modules()]
    namespaces += [module._buffers for module in model.modules()]
    copies = [dict(namespace) for namespace in namespaces]
    random_state = _random_state()
    try:
        yield
    finally:
        assigned = []
        for namespace, before in zip(namespaces, copies, strict=True):
            assigned += [name for name, value in before.items() if namespace.get(name) is not value]
            namespace.update(before)
    if assigned:
        raise TraceError(f"forward assigns self.{assigned[0]}, which a trace would freeze")
    if _random_state() != random_state:
        raise TraceError("forward draws random numbers that a trace would freeze")


def _random_state() -> tuple[Any, ...]:
    """The state of Python's, NumPy's and torch's generators, in a form that can be compared."""
    numpy_state: Any = np.random.get_state()
    _, numpy_keys, numpy_position, *_ = numpy_state
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy_keys.tobytes(), numpy_position, torch_state


def _place_in_model(error: Exception) -> str:
    """The innermost line of the model's own code in the traceback, as the end of a sentence."""
    libraries = (f"{Path(torch.__file__).parent}/", __file__, contextlib.__file__)
    for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if not file.startswith(libraries):
            linecache.checkcache(file)
            line = linecache.getline(file, line_number).strip()
            return f" at {Path(file).name}:{line_number} `{line}`"
    return ""
