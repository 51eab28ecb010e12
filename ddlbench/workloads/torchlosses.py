"""Recognising torch's own losses, wherever a user's code calls them.

Their mean divides by something that depends on the labels: the tokens that are not padding, or the
sum of the class weights. That is the weight of a part of a batch.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ddlbench.workloads import nested

_OF_CLASSES = (functional.cross_entropy, functional.nll_loss)
_OF_ELEMENTS = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
)
_THRESHOLDS: dict[Callable[..., Any], float] = {
    functional.binary_cross_entropy: 0.5,
    functional.binary_cross_entropy_with_logits: 0.0,
}
_signature = cache(inspect.signature)


@dataclass(frozen=True)
class LossCall:
    scores: Tensor
    targets: Tensor
    reduction: str
    #: What its mean divides by.
    weight: Tensor
    #: These two are for a loss that compares scores with class numbers. Otherwise they are None.
    ignore_index: int | None
    class_weights: Tensor | None
    #: For a binary cross-entropy, the score above which the class is 1.
    threshold: float | None


class TorchLosses(TorchFunctionMode):
    """Notes each call of a loss. The mean of nothing becomes zero, where torch would give NaN."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[LossCall] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _OF_CLASSES and func not in _OF_ELEMENTS:
            return func(*args, **(kwargs or {}))
        bound = _signature(func).bind(*args, **(kwargs or {}))
        bound.apply_defaults()
        arguments = bound.arguments
        scores, targets = arguments["input"], arguments["target"]
        if arguments.get("size_average") is not None or arguments.get("reduce") is not None:
            return func(**arguments)  # These long-deprecated arguments overrule `reduction`.
        if isinstance(arguments.get("weight"), Tensor):
            # A user's function may keep its class weights on the CPU.
            arguments["weight"] = arguments["weight"].to(scores.device, scores.dtype)

        has_class_numbers = func in _OF_CLASSES and not targets.is_floating_point()
        call = LossCall(
            scores=scores,
            targets=targets,
            reduction=arguments["reduction"],
            weight=_denominator(func, arguments),
            ignore_index=arguments["ignore_index"] if has_class_numbers else None,
            class_weights=arguments["weight"] if has_class_numbers else None,
            threshold=_THRESHOLDS.get(func),
        )
        self.calls.append(call)
        if call.reduction != "mean":
            return func(**arguments)
        return mean_of(func(**{**arguments, "reduction": "sum"}), call.weight)


def mean_of(total: Tensor, weight: Tensor) -> Tensor:
    return total / torch.where(weight == 0, 1, weight).to(total.dtype)


def _denominator(func: Callable[..., Any], arguments: dict[str, Any]) -> Tensor:
    scores, targets, weights = arguments["input"], arguments["target"], arguments.get("weight")
    if func in _OF_CLASSES and not targets.is_floating_point():
        is_counted = targets != arguments["ignore_index"]
        if weights is None:
            return is_counted.sum()
        # An ignored label is no valid index. Selecting the others would wait for the device.
        classes = torch.where(is_counted, targets.long(), 0)
        return torch.where(is_counted, weights[classes], 0).sum().detach()
    if func in (functional.mse_loss, functional.l1_loss) and weights is not None:
        return weights.sum().detach()
    count = torch.broadcast_shapes(scores.shape, targets.shape).numel()
    if func in _OF_CLASSES:  # The targets are probabilities.
        count //= scores.shape[min(1, scores.dim() - 1)]
    return scores.new_full((), count, dtype=torch.int64)


class InDoublePrecision(TorchFunctionMode):
    """Lets a loss that was written for fp32 run in fp64, with its constants and its `.float()`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.float:
            return args[0].double()
        arguments = (args, kwargs or {})
        doubles = [it for it in nested.tensors(arguments) if it.dtype == torch.float64]
        name = getattr(func, "__name__", "")
        changes_in_place = name.endswith("_") and not name.endswith("__")
        if doubles and not changes_in_place and not name.startswith(("__i", "__set")):
            arguments = nested.map_tensors(
                lambda it: it.to(doubles[0]) if it.dtype == torch.float32 else it, arguments
            )
        return func(*arguments[0], **arguments[1])
