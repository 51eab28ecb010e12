"""A model's blocks: the units that are sharded, or recomputed in the backward pass."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

#: A single layer with more weights than this is sharded on its own.
LARGE_LAYER = 2**20


def blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that are made of layers, and are not just a list of such modules."""
    outermost = []
    for child in model.children():
        is_list = isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        inner_blocks = blocks(child) if is_list else []
        if inner_blocks:
            outermost += inner_blocks
        elif _has_forward(child) and _is_made_of_layers(child):
            outermost.append(child)
    return list(dict.fromkeys(outermost))  # A block that is used twice counts once.


def shards(model: nn.Module, open_blocks: Collection[str] = ()) -> list[nn.Module]:
    """The units to shard: the large layers outside the blocks, and then the blocks.

    A module that shares a weight with another is left out, and is sharded with the whole model.
    So are the `open_blocks`, whose weights are read from outside.
    """
    model_blocks = blocks(model)
    covered = {model, *(module for block in model_blocks for module in block.modules())}
    large_layers = [
        module for module in model.modules() if module not in covered and _is_large_layer(module)
    ]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    left_out = {model.get_submodule(name) for name in open_blocks}
    return [
        unit
        for unit in [*large_layers, *model_blocks]
        if unit not in left_out and all(uses[parameter] == 1 for parameter in unit.parameters())
    ]


def recompute(model: nn.Module, mode: str | None) -> None:
    """Make the blocks keep only their input for the backward pass. `mode` is a `checkpoint` value.

    Each block's forward method is replaced. Wrapping the block would change its weights' names.
    """
    if mode == "always":
        chosen = blocks(model)
    elif mode == "except_last":
        chosen = blocks(model)[:-1]
    else:
        return
    for block in chosen:
        vars(block)["forward"] = partial(
            checkpoint, block.forward, use_reentrant=False, context_fn=partial(_contexts, block)
        )


def keep_weights_in_place(model: nn.Module) -> None:
    """Stop recurrent layers from copying their weights into a cuDNN buffer of their own.

    The shard or the stashed version that a weight came from would no longer reach it there.
    """
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = lambda: None


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _is_made_of_layers(module: nn.Module) -> bool:
    return any(list(child.parameters()) for child in module.children())


def _is_large_layer(module: nn.Module) -> bool:
    weights = sum(parameter.numel() for parameter in module.parameters(recurse=False))
    return weights > LARGE_LAYER and _has_forward(module)


def _contexts(block: nn.Module) -> tuple[AbstractContextManager, AbstractContextManager]:
    """The contexts of a block's first forward pass and of its recomputation."""
    return nullcontext(), _keeping_buffers(block)


@contextmanager
def _keeping_buffers(block: nn.Module) -> Iterator[None]:
    """Without this, BatchNorm would count the batch a second time."""
    before = [buffer.clone() for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, value in zip(block.buffers(), before, strict=True):
            buffer.data.copy_(value)
