"""What `tuned: true` changes. It is the same for every implementation."""

import ctypes
import platform

import torch
from torch import nn

from ddlbench.core.config import Config
from ddlbench.core.data import Data
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.workloads import models
from ddlbench.workloads.catalog import BUILT_IN_MODELS
from ddlbench.workloads.copies import arranged
from ddlbench.workloads.workload import Workload

# The settings of glibc's mallopt.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -2, -3, -4, -8


def tune_process(config: Config, is_for_memory: bool = False) -> list[str]:
    """Gives the names of what it did, for the record."""
    done = []
    if config.device == "cpu" and platform.libc_ver()[0] == "glibc":
        settings = {}
        if is_for_memory:  # freed tensors go back to the system, so resident memory is what is used
            settings = {_MMAP_THRESHOLD: 2**17}
        elif config.tuned:  # otherwise every step faults its large tensors in anew
            settings = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 2**26, _ARENA_MAX: 1}
            done.append("kept heap")
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)
    if config.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
    if config.device == "cuda" and config.tuned:
        torch.backends.cudnn.benchmark = True
        done += ["cuDNN autotuning", "resident or pinned data"]
    return done


def suits_channels_last(config: Config, model: nn.Module, data: Data) -> bool:
    has_convolutions = any(isinstance(module, nn.Conv2d) for module in model.modules())
    is_able = IMPLEMENTATIONS[config.implementation].channels_last
    return config.tuned and is_able and len(data.shape) == 3 and has_convolutions


def arrange(model: nn.Module, channels_last: bool) -> None:
    for parameter in model.parameters():
        parameter.data = arranged(parameter.data, channels_last)


def tune_model(config: Config, model: nn.Module, workload: Workload | Data) -> bool:
    """Put its channels last where that helps, and say whether it was done. A user's model is tried
    first: a forward pass that calls .view on a convolution's output cannot have it."""
    data = workload if isinstance(workload, Data) else workload.data
    if not suits_channels_last(config, model, data):
        return False
    arrange(model, True)
    if config.model in BUILT_IN_MODELS:
        return True
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()(arranged(models.example(data, 2, "cpu"), True))
    except Exception:
        arrange(model, False)
        return False
    finally:
        model.train()
    return True
