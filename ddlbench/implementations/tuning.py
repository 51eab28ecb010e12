"""What `tuned: true` changes. It is the same for every implementation."""

import ctypes
import platform

import torch
from torch import nn

from ddlbench.core.config import Config
from ddlbench.core.data import Data
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.workloads.catalog import BUILT_IN_MODELS
from ddlbench.workloads.copies import arranged
from ddlbench.workloads.workload import Workload

# These are the numbers that glibc's mallopt gives to its settings.
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_ARENA_MAX = -8
#: The process keeps the memory that it frees. Otherwise every step has to fault in the pages of
#: its large tensors again.
_KEEP_FREED_MEMORY = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 2**26, _ARENA_MAX: 1}
#: Freed tensors go back to the system, so that resident memory shows what is really in use.
_RETURN_FREED_MEMORY = {_MMAP_THRESHOLD: 2**17}


def tune_process(config: Config, is_for_memory: bool = False) -> list[str]:
    """Set up the allocator and the GPU's libraries. Returns what it tuned, for the record."""
    applied = []
    if config.device == "cpu" and platform.libc_ver()[0] == "glibc":
        if is_for_memory:
            _configure_malloc(_RETURN_FREED_MEMORY)
        elif config.tuned:
            _configure_malloc(_KEEP_FREED_MEMORY)
            applied.append("allocator tuning")
    if config.tf32 is not None:
        allow_tf32(config.tf32)
    if config.device == "cuda" and config.tuned:
        torch.backends.cudnn.benchmark = True
        applied += ["cuDNN autotuning", "resident or pinned data"]
    return applied


def allow_tf32(is_allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = is_allowed
    torch.backends.cudnn.allow_tf32 = is_allowed


def tune_model(config: Config, model: nn.Module, workload: Workload) -> bool:
    """Make the model channels-last where that helps and works. Returns whether it did."""
    if not suits_channels_last(config, model, workload.data):
        return False
    arrange(model, channels_last=True)
    if config.model in BUILT_IN_MODELS or _takes_channels_last(model, workload):
        return True
    arrange(model, channels_last=False)
    return False


def suits_channels_last(config: Config, model: nn.Module, data: Data) -> bool:
    is_supported = IMPLEMENTATIONS[config.implementation].channels_last
    has_convolutions = any(isinstance(module, nn.Conv2d) for module in model.modules())
    return config.tuned and is_supported and len(data.shape) == 3 and has_convolutions


def arrange(model: nn.Module, channels_last: bool) -> None:
    """Put the weights into the channels-last memory format, or back into the usual one."""
    for parameter in model.parameters():
        parameter.data = arranged(parameter.data, channels_last)


def _takes_channels_last(model: nn.Module, workload: Workload) -> bool:
    """A user's model has to be tried, as it fails if it calls .view on a convolution's output."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()
            workload.forward(model, workload.example(2, "cpu", channels_last=True))
    except Exception:
        return False
    finally:
        model.train()
    return True


def _configure_malloc(settings: dict[int, int]) -> None:
    for setting, value in settings.items():
        ctypes.CDLL(None).mallopt(setting, value)
