"""Copies to a GPU that make neither the host nor the compute stream stand idle."""

from functools import cache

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
