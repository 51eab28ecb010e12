"""Taking randomness out of a model while it is verified, and noticing what is still inexact."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ddlbench.workloads import nested

#: Every form of dropout in torch.nn ends in one of these, or in the same name with an underscore.
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
#: Attention and recurrent layers keep their rate in the first, and timm's DropPath in the second.
_RATE_ATTRIBUTES = ("dropout", "drop_prob")


@contextmanager
def without_dropout() -> Iterator[None]:
    """This holds in every thread and in the backward pass, where layers may be recomputed."""
    attention = functional.scaled_dot_product_attention

    def keep_all(x: Tensor, *_: Any, **__: Any) -> Tensor:
        return x

    def attend_to_all(query: Any, key: Any, value: Any, *more: Any, **options: Any) -> Any:
        named = dict(zip(("attn_mask", "dropout_p", "is_causal"), more, strict=False)) | options
        return attention(query, key, value, **{**named, "dropout_p": 0.0})

    with ExitStack() as patches:
        for name in (*_DROPOUTS, *(f"{name}_" for name in _DROPOUTS)):
            patches.enter_context(mock.patch.object(torch._VF, name, keep_all))
        patches.enter_context(
            mock.patch.object(functional, "scaled_dot_product_attention", attend_to_all)
        )
        yield


def zero_drop_rates(model: nn.Module) -> None:
    """For the layers that drop something without calling torch's dropout functions."""
    for module in model.modules():
        if "StochasticDepth" in type(module).__name__:
            vars(module)["p"] = 0.0
        for name in _RATE_ATTRIBUTES:
            if isinstance(vars(module).get(name), float):
                vars(module)[name] = 0.0


class WatchingForFp32(TorchFunctionMode):
    """Notices code that rounds a value of the model to a type below fp64."""

    has_seen_any = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in nested.tensors(result):
            if tensor.requires_grad and tensor.dtype not in (torch.float64, torch.complex128):
                self.has_seen_any = True
        return result
