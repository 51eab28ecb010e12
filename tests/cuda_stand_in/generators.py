"""Random numbers. As on a GPU, they follow from each device's own generator, and move it on."""

import torch


def with_generator(operator, call):
    """The operator, with the CPU generator that this call has to use if it draws anything."""
    if operator is torch.ops.aten.native_dropout.default:
        return lambda *args: _dropout(*args, generator=_next_generator(call))
    if any(it.name == "generator" and it.kwarg_only for it in operator._schema.arguments):
        call.kwargs["generator"] = _next_generator(call)
    return operator


def _next_generator(call):
    """A CUDA generator's state is a seed and an offset, which has to be a multiple of four."""
    index = torch.cuda.current_device() if call.device.index is None else call.device.index
    on_device = call.kwargs.get("generator") or torch.cuda.default_generators[index]
    offset = on_device.get_offset()
    on_device.set_offset(offset + 4)
    return torch.Generator().manual_seed(hash((on_device.initial_seed(), offset)))


def _dropout(values, share, is_training, generator):
    """The CPU's kernel takes no generator."""
    if is_training is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    is_kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - share, generator=generator)
    return values * is_kept / (1 - share), is_kept
