"""Moving samples about without making the host or a GPU stand idle."""

from functools import cache

import numpy as np
import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of the GPU, so a copy on a side stream overlaps the step before."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    with torch.cuda.stream(side := _side_stream(device)):
        copy = tensor.pin_memory().to(device, non_blocking=True)
    compute = torch.cuda.current_stream(device)
    compute.wait_stream(side)
    copy.record_stream(compute)  # or its memory could be reused while it is still being read
    return copy


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def take(tensor: Tensor, *indices: np.ndarray) -> Tensor:
    """`tensor[indices]`. On the CPU, NumPy copies whole rows, ten times as fast as torch."""
    if tensor.device.type == "cpu":
        return torch.from_numpy(tensor.numpy()[indices])
    return tensor[tuple(upload(torch.from_numpy(np.stack(indices)), tensor.device))]


def arranged(tensor: Tensor, channels_last: bool) -> Tensor:
    """With one channel both forms are the same bytes, and only `to` restates the strides."""
    form = torch.channels_last if channels_last and tensor.dim() == 4 else torch.contiguous_format
    return tensor.contiguous(memory_format=form).to(memory_format=form)
