"""What forward passes change: the random generators, and a model's buffers and plain attributes.

All of it differs from rank to rank, and none of it depends on the trainer.
"""

import copy
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddlbench.implementations.snapshots import Snapshot

_GENERATORS = "generators"
_EXTRA_STATE = "get_extra_state()"


def take(model: nn.Module, gpus: list[torch.device]) -> Snapshot:
    """A copy, which later passes leave as it is."""
    state: Snapshot = {
        _GENERATORS: {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "cpu": torch.get_rng_state(),
            "gpus": [torch.cuda.get_rng_state(gpu) for gpu in gpus],
        }
    }
    for path, module in model.named_modules():
        for name, value in {**vars(module), **module._buffers}.items():
            if isinstance(value, Tensor) and (name in module._buffers or not value.requires_grad):
                state[f"{path}/{name}"] = value.detach().clone()
            elif type(value) in (bool, int, float):
                state[f"{path}/{name}"] = value
            elif isinstance(value, torch.Generator):
                state[f"{path}/{name}"] = value.get_state()
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            state[f"{path}/{_EXTRA_STATE}"] = copy.deepcopy(module.get_extra_state())
    return state


def restore(saved: Snapshot, model: nn.Module, gpus: list[torch.device]) -> None:
    modules = dict(model.named_modules())
    for key, value in saved.items():
        if key != _GENERATORS:
            path, _, name = key.rpartition("/")
            _put(modules[path], name, value)
    generators = saved[_GENERATORS]
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])
    torch.set_rng_state(generators["cpu"])
    for gpu, state in zip(gpus, generators["gpus"], strict=True):
        torch.cuda.set_rng_state(state, gpu)


def _put(module: nn.Module, name: str, value: Any) -> None:
    current = getattr(module, name, None)
    if name == _EXTRA_STATE:
        module.set_extra_state(value)
    elif isinstance(current, torch.Generator):
        current.set_state(value)
    elif isinstance(current, Tensor) and _can_hold(current, value):
        # Other modules may share this tensor, so it is not replaced.
        current.data.copy_(value)
    else:
        setattr(module, name, value)


def _can_hold(current: Tensor, value: Any) -> bool:
    if not isinstance(value, Tensor) or current.layout != torch.strided:
        return False
    is_expanded = 0 in current.stride()
    return (current.shape, current.dtype) == (value.shape, value.dtype) and not is_expanded
