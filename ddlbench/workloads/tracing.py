"""Tracing a model with torch.fx, and refusing where the trace would not be the model."""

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

from ddlbench.core.errors import Unsupported, one_line


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # or updates of buffers would happen once, while tracing

    def __init__(self, at_children: bool) -> None:
        super().__init__()
        self.at_children = at_children

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return self.at_children or super().is_leaf_module(m, module_qualified_name)

    def create_node(self, kind: str, target: Any, args: Any, *more: Any, **options: Any) -> fx.Node:
        if not torch.is_grad_enabled():  # as it also is inside an autograd.Function
            raise fx.proxy.TraceError("a trace would lose this no_grad or custom backward pass")
        return super().create_node(kind, target, args, *more, **options)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        """Call the model as the worker does: with one input, and its logits as the output."""

        def forward(root: nn.Module, x: Any) -> Any:
            output = root_fn(root, x)
            return output if isinstance(output, fx.Proxy) else output.logits

        return super().create_args_for_root(forward, is_module)


def trace(model: nn.Module, whole: bool = False) -> dict[bool, fx.Graph]:
    """A graph for training (True) and one for evaluation, since a trace freezes `self.training`.

    Unless `whole` is asked for, a Sequential that cannot be traced is taken child by child.
    """
    try:
        return _both_modes(model, at_children=False)
    except Exception as error:
        reason = f"the model cannot be traced{_where(error)}: {one_line(error)}"
    if isinstance(model, nn.Sequential) and not whole:
        try:
            return _both_modes(model, at_children=True)
        except Exception:  # its own forward, not a child's, is what cannot be traced
            pass
    raise Unsupported(reason)


def _both_modes(model: nn.Module, at_children: bool) -> dict[bool, fx.Graph]:
    graphs = {}
    try:
        for training in (True, False):
            model.train(training)
            with torch.enable_grad(), _no_side_effects(model):
                graphs[training] = _Tracer(at_children).trace(model)
    finally:
        model.train()
    return graphs


@contextlib.contextmanager
def _no_side_effects(model: nn.Module) -> Iterator[None]:
    """What a forward pass does besides arithmetic would happen only once. Undo it, and object."""
    tables = [t for module in model.modules() for t in (vars(module), module._buffers)]
    before = [dict(table) for table in tables]
    randomness = _random_state()
    try:
        yield
    finally:
        changed = []
        for table, old in zip(tables, before, strict=True):
            changed += [name for name, value in old.items() if table.get(name) is not value]
            table.update(old)
    if changed:
        raise fx.proxy.TraceError(f"forward assigns self.{changed[0]}, which a trace would freeze")
    if _random_state() != randomness:
        raise fx.proxy.TraceError("forward draws random numbers that a trace would freeze")


def _random_state() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch_state


def _where(error: Exception) -> str:
    """The innermost line of the model's own code."""
    ours = (f"{Path(torch.__file__).parent}/", __file__, contextlib.__file__)
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if not file.startswith(ours):
            linecache.checkcache(file)
            return f" at {Path(file).name}:{number} `{linecache.getline(file, number).strip()}`"
    return ""
