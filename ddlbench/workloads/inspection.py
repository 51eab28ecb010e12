"""What planning and the models notebook learn about a model without training it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ddlbench.core.config import Config
from ddlbench.core.data import Data, LayerSummary, Model
from ddlbench.core.errors import InputError, Unsupported, one_line
from ddlbench.workloads import flops
from ddlbench.workloads.blocks import blocks
from ddlbench.workloads.layers import Layers, forward_keeping
from ddlbench.workloads.models import device_of
from ddlbench.workloads.tracing import trace
from ddlbench.workloads.workload import Workload

T = TypeVar("T")

#: The size of the trial batch. BatchNorm cannot train on a single sample.
_SAMPLES = 2
_ABOUT_SHAPES = re.compile(r"shape|size|channel|dimension|height|width|\dD", re.IGNORECASE)


@dataclass
class Inspection:
    workload: Workload
    #: The model itself. It is on meta tensors, unless it is tiny or needs real values.
    module: nn.Module
    #: Whether it is a built-in model that is quicker to inspect on the CPU. See flops.py.
    is_tiny: bool = False

    @property
    def model(self) -> Model:
        """The model's record, with all that inspection has found out."""
        return self.workload.model

    @cached_property
    def layers(self) -> Layers | str:
        """The model's layers, or the reason why a pipeline cannot have them."""
        try:
            return Layers(self.module, self.workload, on_meta=not self.is_tiny)
        except Unsupported as reason:
            return str(reason)
        except Exception as error:
            return f"the model cannot be cut into layers: {one_line(error)}"

    def refusal(self, config: Config) -> str | None:
        """Why the model cannot be cut, or recomputed, as this configuration asks."""
        if config.layout:
            return self._refusal_to_cut(config)
        if config.recomputes and not blocks(self.module):
            return f"{config.model} has no blocks of layers to recompute"
        return None

    def summary(self) -> list[LayerSummary]:
        """The figures of each layer. A model that cannot be cut counts as one layer."""
        parts: list[tuple[str, nn.Module]] = [(self.model.name, self.module)]
        if isinstance(self.layers, Layers):
            parts = self.layers.named()
        x = self.workload.example(_SAMPLES, device_of(self.module))
        summaries = []
        for index, (name, part) in enumerate(parts):
            classes = _leaf_classes(part, x)
            forward = partial(forward_keeping, part.train(), x)
            (output, kept_bytes), part_flops = self.count_flops(forward)
            summaries.append(
                LayerSummary(
                    layer=index,
                    name=name,
                    kind=" ".join(classes),
                    output_shape="x".join(map(str, output.shape[1:])),
                    parameters=sum(parameter.numel() for parameter in part.parameters()),
                    flops=part_flops // _SAMPLES,
                    activation_bytes=kept_bytes // _SAMPLES,
                    output_bytes=output.nbytes // _SAMPLES,
                )
            )
            x = output.detach().requires_grad_(output.is_floating_point())
        return summaries

    def count_flops(self, forward: Callable[[], T]) -> tuple[T, int]:
        """The result and the FLOPs of a forward pass through the model, or through a part of it."""
        return flops.count_simple(forward, self.module) if self.is_tiny else flops.count(forward)

    def trial_output(self) -> Any:
        inputs = self.workload.example(_SAMPLES, device_of(self.module))
        return self.workload.forward(self.module, inputs)

    def _refusal_to_cut(self, config: Config) -> str | None:
        if isinstance(self.layers, str):
            return self.layers
        layer_count = len(self.layers)
        stages = len(config.replicas or [])
        if stages > layer_count:
            reason = f"{stages} stages are more than the {layer_count} layers of {config.model}"
            if _has_tied_weights(self.module):
                reason += "; no cut can part its tied weights"
            return reason
        if config.cuts and config.cuts[-1] >= layer_count:
            return f"cut {config.cuts[-1]} is past the {layer_count} layers of {config.model}"
        return None


def inspect(model: Model, data: Data) -> Inspection:
    """Try the model on a batch of this data's shape. Raises `Unsupported` if it cannot take it."""
    inspection = _built(Workload(model, data))
    try:
        output, batch_flops = inspection.count_flops(inspection.trial_output)
    except Exception as error:
        if model.code is None:
            raise _cannot_take(inspection.workload, error) from None
        # Meta tensors have no values, which a user's forward pass may need.
        return _inspect_with_values(Workload(replace(model, dynamic=True), data))
    _check_output(inspection.workload, output)
    model = replace(model, flops=batch_flops // _SAMPLES or None)
    if model.code and not model.dynamic:
        model = _with_unused_weights(model, inspection.module, output)
    return replace(inspection, workload=Workload(model, data))


def _built(workload: Workload) -> Inspection:
    model, data = workload.model, workload.data
    try:
        module = workload.skeleton()
    except (InputError, Unsupported):
        raise
    except Exception as error:
        call = f"{model.name}({tuple(data.shape)}, {data.classes})"
        raise InputError(f"{call} failed: {one_line(error)}") from None
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise Unsupported(f"{model.name} has no parameters to train")
    if model.code is None and flops.is_small_and_simple(module, data.shape):
        return Inspection(workload, workload.build(seed=0), is_tiny=True)
    return Inspection(workload, module)


def _inspect_with_values(workload: Workload) -> Inspection:
    inspection = Inspection(workload, workload.build(seed=0))
    try:
        output = inspection.trial_output()
    except Exception as error:
        if _ABOUT_SHAPES.search(str(error)):
            raise _cannot_take(workload, error) from None
        return inspection  # The fault is in the model itself, and its runs will report it.
    _check_output(workload, output)
    return inspection


def _cannot_take(workload: Workload, error: Exception) -> Unsupported:
    shape = "x".join(map(str, workload.data.shape))
    return Unsupported(f"{workload.model.name} cannot take {shape} inputs: {one_line(error)}")


def _check_output(workload: Workload, output: Any) -> None:
    name = workload.model.name
    if not isinstance(output, Tensor):
        kind = type(output).__name__
        raise Unsupported(f"{name} returns a {kind}, not logits or an object with .logits")
    shape = tuple(output.shape[1:])
    if expected := workload.objective.output_mismatch(shape):
        raise Unsupported(f"{name} gives {shape} for a sample, not {expected}")


def _with_unused_weights(model: Model, module: nn.Module, output: Tensor) -> Model:
    """Only a model that can be traced whole is sure to use the same weights for every batch."""
    reached = _weights_behind(output)
    try:
        trace(module, whole=True)
    except Unsupported:
        return replace(model, dynamic=True)
    unused = [
        name
        for name, parameter in module.named_parameters()
        if parameter.requires_grad and id(parameter) not in reached
    ]
    return replace(model, unused=unused)


def _weights_behind(output: Tensor) -> set[int]:
    """The ids of the weights that a backward pass from this output would reach."""
    visited = set()
    waiting = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in visited:
            visited.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return {id(node.variable) for node in visited if hasattr(node, "variable")}


def _has_tied_weights(module: nn.Module) -> bool:
    with_repeats = list(module.named_parameters(remove_duplicate=False))
    return len(with_repeats) > len(list(module.parameters()))


def _leaf_classes(part: nn.Module, x: Tensor) -> list[str]:
    """The classes of the childless modules that evaluation calls, in the order of first use."""
    classes = []

    def note(module: nn.Module, inputs: Any) -> None:
        classes.append(type(module).__name__)

    leaves = [module for module in part.modules() if not list(module.children())]
    hooks = [leaf.register_forward_pre_hook(note) for leaf in leaves]
    try:
        with torch.no_grad():
            part.eval()(x)
    finally:
        for hook in hooks:
            hook.remove()
    return list(dict.fromkeys(classes))
