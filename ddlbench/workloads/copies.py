"""Copying samples without leaving the host or a GPU idle."""

from functools import cache

import numpy as np
import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of the GPU, so a copy on a side stream overlaps the previous step."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    side_stream = _side_stream(device)
    with torch.cuda.stream(side_stream):
        copy = tensor.pin_memory().to(device, non_blocking=True)
    compute_stream = torch.cuda.current_stream(device)
    compute_stream.wait_stream(side_stream)
    # Otherwise its memory could be reused while the compute stream is still reading it.
    copy.record_stream(compute_stream)
    return copy


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def take(tensor: Tensor, *indices: np.ndarray) -> Tensor:
    """`tensor[indices]`. On the CPU, NumPy copies whole samples ten times as fast as torch does."""
    if tensor.device.type == "cpu":
        return torch.from_numpy(tensor.numpy()[indices])
    device_indices = upload(torch.from_numpy(np.stack(indices)), tensor.device)
    return tensor[tuple(device_indices)]


def arranged(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor in the channels-last memory format if it has four axes, or else contiguous."""
    if tensor.layout != torch.strided:
        return tensor
    is_channels_last = channels_last and tensor.dim() == 4
    memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
    # With one channel, both formats are the same bytes. Only `to` then sets the strides.
    return tensor.contiguous(memory_format=memory_format).to(memory_format=memory_format)
