"""Weights that get their values only when a rank asks for them, so that none builds a whole model.

Such a weight is a meta tensor that knows how to make its initial value. That value depends on
nothing but the seed and the weight's name, so it is the same in every layout.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

_MAKER = "ddlbench_initial_value"


def defer(weight: nn.Parameter, make: Callable[[], Tensor]) -> None:
    """`make` is called at most once."""
    _become(weight, torch.empty_like(weight, device="meta"))
    setattr(weight, _MAKER, make)


def is_deferred(weight: Tensor) -> bool:
    return hasattr(weight, _MAKER)


def materialise(weights: Iterable[nn.Parameter]) -> None:
    """Give those that are deferred their initial values, on the CPU."""
    for weight in filter(is_deferred, list(weights)):
        _become(weight, getattr(weight, _MAKER)().to(weight.dtype))


def hollow(weight: nn.Parameter, device: torch.device) -> None:
    """Free a weight that this rank does not hold. Code may still ask for its shape and device."""
    zero = torch.zeros((), dtype=weight.dtype, device=device)
    if weight.is_meta:
        _become(weight, zero.expand(weight.shape))
    else:
        weight.data = zero.expand(weight.shape)


def is_hollow(weight: Tensor) -> bool:
    return weight.dim() > 0 and not any(weight.stride())


def _become(weight: nn.Parameter, value: Tensor) -> None:
    """It stays the same object, so tied weights stay tied. Assigning `data` cannot leave meta."""
    torch.utils.swap_tensors(weight, nn.Parameter(value, weight.requires_grad))
