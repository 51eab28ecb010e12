"""Counting the FLOPs of a forward pass.

torch's counter works for any model, and on meta tensors. But its first use imports torch's
compiler, and so does the first operation on a meta tensor. That takes about as long as importing
torch itself. A small model of the simplest layers can do without both.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

T = TypeVar("T")

_SIMPLE_MODULES = (nn.Sequential, nn.Conv2d, nn.Linear, nn.ReLU, nn.MaxPool2d, nn.Flatten)
_MOST_WEIGHTS = 2**20
_MOST_INPUTS = 2**14


def _attention(query: list[int], key: list[int], value: list[int], *_: Any, **__: Any) -> int:
    """The arguments are shapes. Each query meets each key, and then each value."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(gradient: list[int], *shapes: Any, **_: Any) -> int:
    return 2 * _attention(*shapes)


#: torch's counter takes these for free. With them, real tensors give what meta tensors do.
_ATTENTION_ON_CPU = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
}


def is_small_and_simple(module: nn.Module, input_shape: list[int]) -> bool:
    """Whether running it on the CPU costs next to nothing, and `count_simple` can count it."""
    is_simple = all(type(part) in _SIMPLE_MODULES for part in module.modules())
    weights = sum(parameter.numel() for parameter in module.parameters())
    return is_simple and weights <= _MOST_WEIGHTS and math.prod(input_shape) <= _MOST_INPUTS


def count(forward: Callable[[], T]) -> tuple[T, int]:
    """The result of a forward pass, and its FLOPs."""
    with FlopCounterMode(display=False, custom_mapping=_ATTENTION_ON_CPU) as counter:
        result = forward()
    return result, counter.get_total_flops()


def count_simple(forward: Callable[[], T], module: nn.Module) -> tuple[T, int]:
    """The same as `count`, where all the work is in this module's Conv2d and Linear layers."""
    flops = []

    def add(layer: Any, inputs: Any, output: Tensor) -> None:
        # Each output value takes a multiplication and an addition for each weight of its filter.
        flops.append(2 * output.numel() * layer.weight[0].numel())

    layers = [part for part in module.modules() if isinstance(part, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_hook(add) for layer in layers]
    try:
        result = forward()
    finally:
        for hook in hooks:
            hook.remove()
    return result, sum(flops)
