"""The settings of a GPU's libraries, which differ between NVIDIA's CUDA and AMD's ROCm.

torch calls the devices of both `cuda`, and controls ROCm's MIOpen through `torch.backends.cudnn`.
"""

import os

import torch

from ddlbench.core.config import Config


def tune_libraries(config: Config) -> list[str]:
    """Set them up for a run on GPUs. Returns what it tuned, for the record."""
    if config.tf32 is not None:
        allow_tf32(config.tf32 and not _is_amd_without_tf32())
    if not config.tuned:
        return []
    applied = []
    # On ROCm, this flag starts MIOpen's exhaustive search, which can take longer than the job.
    # Without the flag, MIOpen still chooses its kernels by a quick search.
    if not torch.version.hip:
        torch.backends.cudnn.benchmark = True
        applied.append("cuDNN autotuning")
    return [*applied, "resident or pinned data"]


def keeps_channels_last() -> bool:
    """Whether convolutions use that format. Otherwise each one converts its tensors back.

    On ROCm, they do so only on request. That is left to the user, as torch leaves it, because the
    format is slower there for some GPUs and for depthwise convolutions.
    """
    # torch ignores any value but "0" and "1".
    return not torch.version.hip or os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1"


def allow_tf32(is_allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = is_allowed
    torch.backends.cudnn.allow_tf32 = is_allowed


def tf32_in_effect(device: torch.device) -> bool | None:
    """Whether this rank's fp32 arithmetic may use TF32, whatever the study asked for.

    It is None on a CPU, and where only some operations do, as by torch's default on NVIDIA's GPUs.
    On AMD's GPUs it is about matrix products, as the flag for convolutions does not reach MIOpen.
    """
    if device.type != "cuda":
        return None
    # This asks about the current device, which is the rank's own.
    if not torch.cuda.is_tf32_supported():
        return False
    # The settings are read back, as a user's code may change them, and some builds for ROCm ignore
    # a request. Reading `allow_tf32` would raise if that code had set `fp32_precision`.
    in_matrix_products = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if torch.version.hip:
        return in_matrix_products
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    in_convolutions = convolutions.fp32_precision == "tf32"
    return in_matrix_products if in_matrix_products == in_convolutions else None


def _is_amd_without_tf32() -> bool:
    """NVIDIA's older GPUs ignore a request for TF32, but hipBLASLt may then find no kernel."""
    is_amd = bool(torch.version.hip) and torch.cuda.is_available()
    return is_amd and not torch.cuda.is_tf32_supported()
