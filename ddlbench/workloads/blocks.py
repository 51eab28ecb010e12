"""A model's blocks: the units that are sharded, or recomputed in the backward pass."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

#: A single layer with more weights than this is sharded on its own.
LARGE_LAYER = 2**20
_LISTS = nn.Sequential | nn.ModuleList | nn.ModuleDict


def blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that are made of layers, and do not just hold other such modules.

    A list only holds blocks. So does a backbone, which has a stack of them or most of the model.
    """
    # A Hugging Face model names the classes of its blocks.
    named = {
        name for it in model.modules() for name in getattr(it, "_no_split_modules", None) or ()
    }
    all_tensors = len(list(model.parameters()))

    def only_holds_blocks(module: nn.Module, is_repeated: bool) -> bool:
        if type(module).__name__ in named:
            return False
        if isinstance(module, _LISTS):
            return True
        if any(type(part).__name__ in named for part in module.modules()):
            return True
        stacks = [part for part in module.modules() if _is_stack(part)]
        if is_repeated:
            # A stage of a Swin has a Sequential of blocks. A block's list of experts is not one.
            return any(isinstance(stack, nn.Sequential) for stack in stacks)
        is_most = len(list(module.parameters())) > all_tensors / 2
        return bool(stacks) or (is_most and len(within(module)) > 1)

    def within(parent: nn.Module) -> list[nn.Module]:
        outermost = []
        is_repeated = _is_stack(parent)
        for child in parent.children():
            inner_blocks = within(child) if only_holds_blocks(child, is_repeated) else []
            if inner_blocks:
                outermost += inner_blocks
            elif _has_forward(child) and _is_made_of_layers(child):
                outermost.append(child)
        return outermost

    return list(dict.fromkeys(within(model)))  # A block that is used twice counts once.


def units(model: nn.Module) -> list[nn.Module]:
    """What a model can be cut between: its blocks, and the layers with weights outside them."""
    model_blocks = blocks(model)
    covered = {model, *(module for block in model_blocks for module in block.modules())}
    layers = [
        module
        for module in model.modules()
        if module not in covered
        and _has_forward(module)
        and list(module.parameters(recurse=False))
        and not _is_made_of_layers(module)
    ]
    return [*model_blocks, *layers]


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


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a list of several blocks of one class."""
    if not isinstance(module, _LISTS):
        return False
    members = list(module.children())
    are_alike = len(members) > 1 and len(set(map(type, members))) == 1
    return are_alike and not isinstance(members[0], _LISTS) and _is_made_of_layers(members[0])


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
