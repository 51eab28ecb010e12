"""What `tuned: true` changes. The same rules hold for every implementation."""

import ctypes
import platform

import torch
from torch import nn

from ddlbench.core.config import Config
from ddlbench.core.data import Data
from ddlbench.implementations import gpu_tuning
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
#: Channels-last breaks even on a CPU when the activations of a pass take about this share of the
#: bytes of the convolutions' weights. It was measured on VGGs and ResNets.
_BREAK_EVEN_SHARE = 2 / 3


def tune_process(config: Config, is_for_memory: bool = False) -> list[str]:
    """Set up the allocator and the GPU's libraries. Returns what it tuned, for the record."""
    if config.device == "cuda":
        return gpu_tuning.tune_libraries(config)
    if platform.libc_ver()[0] != "glibc":
        return []
    if is_for_memory:
        _configure_malloc(_RETURN_FREED_MEMORY)
    elif config.tuned:
        _configure_malloc(_KEEP_FREED_MEMORY)
        return ["allocator tuning"]
    return []


def tune_model(
    config: Config, model: nn.Module, workload: Workload, samples_per_pass: int | None = None
) -> bool:
    """Make the model channels-last where that helps and works. Returns whether it did."""
    if not suits_channels_last(config, model, workload.data):
        return False
    if samples_per_pass and is_too_few_for_channels_last(samples_per_pass, config, model, workload):
        return False
    arrange(model, channels_last=True)
    if config.model in BUILT_IN_MODELS or _takes_channels_last(model, workload):
        return True
    arrange(model, channels_last=False)
    return False


def suits_channels_last(config: Config, model: nn.Module, data: Data) -> bool:
    if config.device == "cuda" and not gpu_tuning.keeps_channels_last():
        return False
    is_supported = IMPLEMENTATIONS[config.implementation].channels_last
    has_convolutions = any(isinstance(module, nn.Conv2d) for module in model.modules())
    return config.tuned and is_supported and len(data.shape) == 3 and has_convolutions


def is_too_few_for_channels_last(
    samples: int, config: Config, model: nn.Module, workload: Workload
) -> bool:
    """Whether passes of this many samples are faster in the usual format.

    On a CPU, channels-last saves time in proportion to the activations, which need no reordering.
    But in fp32 training it costs time in proportion to the convolutions' weights, in every pass.
    """
    sample_bytes = workload.model.activation_bytes
    is_affected = (config.device, config.phase, config.precision) == ("cpu", "training", "fp32")
    if not is_affected or sample_bytes is None:
        return False
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    # Frozen layers are left out, as they may keep no activations to be set against their weights.
    weights = nn.ModuleList(convolutions).parameters()
    weight_bytes = sum(weight.nbytes for weight in weights if weight.requires_grad)
    return samples * sample_bytes < _BREAK_EVEN_SHARE * weight_bytes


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
