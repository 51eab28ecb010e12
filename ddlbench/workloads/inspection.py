"""What planning and the models notebook learn about a model without training it."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ddlbench.core.config import Config
from ddlbench.core.data import Data, LayerSummary, Model
from ddlbench.core.errors import InputError, Unsupported, one_line
from ddlbench.workloads import models
from ddlbench.workloads.blocks import blocks
from ddlbench.workloads.layers import Layers, forward_keeping
from ddlbench.workloads.tracing import trace

_ABOUT_SHAPES = re.compile(r"shape|size|channel|dimension|height|width|\dD", re.IGNORECASE)


@dataclass
class Inspection:
    model: Model
    data: Data
    module: nn.Module  # on meta tensors, where the model allows

    @cached_property
    def layers(self) -> Layers | str:
        """The model's layers, or why a pipeline cannot have them."""
        try:
            return Layers(self.module, self.data)
        except Unsupported as reason:
            return str(reason)
        except Exception as error:
            return f"the model cannot be cut into layers: {one_line(error)}"

    def refusal(self, config: Config) -> str | None:
        """Why the model cannot be cut, or recomputed, as this configuration asks."""
        if not config.layout:
            has_nothing = config.recomputes and not blocks(self.module)
            return f"{config.model} has no blocks of layers to recompute" if has_nothing else None
        if isinstance(layers := self.layers, str):
            return layers
        if (stages := len(config.replicas or [])) > len(layers):
            named = list(self.module.named_parameters(remove_duplicate=False))
            is_tied = len({id(parameter) for _, parameter in named}) < len(named)
            why = "; no cut can part its tied weights" * is_tied
            return f"{stages} stages are more than the {len(layers)} layers of {config.model}{why}"
        if config.cuts and config.cuts[-1] >= len(layers):
            return f"cut {config.cuts[-1]} is past the {len(layers)} layers of {config.model}"
        return None

    def summary(self) -> list[LayerSummary]:
        """A row for each layer, with figures for one sample's forward pass."""
        import torchinfo

        if isinstance(layers := self.layers, str):
            parts: list[tuple[str, nn.Module]] = [(self.model.name, self.module)]
        else:
            parts = layers.named()
        x, rows = models.example(self.data, 2, _device(self.module)), []
        for index, (name, part) in enumerate(parts):
            info = torchinfo.summary(part, input_data=[x], verbose=0, device=x.device)
            with FlopCounterMode(display=False) as counter:
                x, kept = forward_keeping(part.train(), x)
            kinds = [layer.class_name for layer in info.summary_list if layer.is_leaf_layer]
            rows.append(
                LayerSummary(
                    layer=index,
                    name=name,
                    kind=" ".join(dict.fromkeys(k for k in kinds if "Graph" not in k)),
                    output_shape="x".join(map(str, x.shape[1:])),
                    parameters=sum(parameter.numel() for parameter in part.parameters()),
                    flops=counter.get_total_flops() // 2,
                    activation_bytes=kept // 2,
                    output_bytes=x.nbytes // 2,
                )
            )
            x = x.detach().requires_grad_(x.is_floating_point())
        return rows


def inspect(model: Model, data: Data) -> Inspection:
    """Raises `Unsupported` if the model cannot take this data."""
    try:
        module = models.skeleton(model, data)
    except (InputError, Unsupported):
        raise
    except Exception as error:
        call = f"{model.name}({tuple(data.shape)}, {data.classes})"
        raise InputError(f"{call} failed: {one_line(error)}") from None
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise Unsupported(f"{model.name} has no parameters to train")
    try:
        with FlopCounterMode(display=False) as counter:
            output = _forward(module, data)
        model = replace(model, flops=counter.get_total_flops() // 2 or None)
    except Exception as error:
        if model.code is None:
            raise _cannot_take(model, data, error) from None
        # Meta tensors have no values, which a user's forward pass may need.
        model, module = replace(model, dynamic=True), models.build(model, data, seed=0)
        try:
            output = _forward(module, data)
        except Exception as error:
            if _ABOUT_SHAPES.search(str(error)):
                raise _cannot_take(model, data, error) from None
            return Inspection(model, data, module)  # a fault of its own, which its runs will report
    _check_output(model, data, output)
    if model.code and not model.dynamic:
        model = _with_unused(model, module, output)
    return Inspection(model, data, module)


def _device(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def _forward(module: nn.Module, data: Data) -> Any:
    return models.logits(module(models.example(data, 2, _device(module))))


def _cannot_take(model: Model, data: Data, error: Exception) -> Unsupported:
    shape = "x".join(map(str, data.shape))
    return Unsupported(f"{model.name} cannot take {shape} inputs: {one_line(error)}")


def _check_output(model: Model, data: Data, output: Any) -> None:
    if not isinstance(output, Tensor):
        kind = type(output).__name__
        raise Unsupported(f"{model.name} returns a {kind}, not logits or an object with .logits")
    shape, places = tuple(output.shape[1:]), tuple(data.shape) if data.kind == "tokens" else ()
    if data.kind != "factory" and (not shape or shape[:-1] != places or shape[-1] < data.classes):
        each = " for each token" * bool(places)
        raise Unsupported(
            f"{model.name} gives {shape} for a sample, not {data.classes} logits{each}"
        )


def _with_unused(model: Model, module: nn.Module, output: Tensor) -> Model:
    reached, seen, waiting = set(), set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            reached.add(id(getattr(node, "variable", None)))
            waiting.extend(following for following, _ in node.next_functions)
    unused = [n for n, p in module.named_parameters() if p.requires_grad and id(p) not in reached]
    try:  # a model that traces whole has one path; any other may reach these weights later
        trace(module, whole=True)
    except Unsupported:
        return replace(model, dynamic=True)
    return replace(model, unused=unused)
