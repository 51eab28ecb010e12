"""A model's blocks: the units that are sharded, or recomputed in the backward pass."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

#: A single layer with more weights than this is sharded on its own.
LARGE = 2**20


def blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that are made of layers, and are more than a list of such modules."""
    found = []
    for child in model.children():
        is_list = isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        if is_list and (inner := blocks(child)):
            found += inner
        elif _is_callable(child) and any(list(part.parameters()) for part in child.children()):
            found.append(child)
    return list(dict.fromkeys(found))


def shards(model: nn.Module) -> list[nn.Module]:
    """The large layers outside the blocks, and the blocks; but none that shares its weights."""
    whole = blocks(model)
    within = {module for block in whole for module in block.modules()}
    large = [
        module
        for module in model.modules()
        if module not in within and module is not model and _is_callable(module)
        if sum(parameter.numel() for parameter in module.parameters(recurse=False)) > LARGE
    ]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return [unit for unit in [*large, *whole] if all(uses[p] == 1 for p in unit.parameters())]


def recompute(model: nn.Module, mode: str | None) -> None:
    """Keep only each block's input for the backward pass. The names of the weights stay."""
    chosen = blocks(model) if mode in ("always", "except_last") else []
    for block in chosen[: len(chosen) - (mode == "except_last")]:
        contexts = partial(_contexts, block)
        vars(block)["forward"] = partial(
            checkpoint, block.forward, use_reentrant=False, context_fn=contexts
        )


def keep_weights_in_place(model: nn.Module) -> None:
    """Under cuDNN, a recurrent layer moves weights that were swapped in to a buffer of its own,
    where the shard or version that they came from would no longer reach them."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = lambda: None


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _contexts(block: nn.Module) -> tuple[Any, Any]:
    return nullcontext(), _keeping_buffers(block)


@contextmanager
def _keeping_buffers(block: nn.Module) -> Iterator[None]:
    """Or BatchNorm would count the batch a second time."""
    before = [buffer.clone() for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, value in zip(block.buffers(), before, strict=True):
            buffer.data.copy_(value)
