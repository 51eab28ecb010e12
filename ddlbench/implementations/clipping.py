"""Clipping a gradient whose parts are spread over the ranks."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import nn

from ddlbench.implementations.base import Setup
from ddlbench.implementations.ties import local_gradient


def clip_together(copies: dict[nn.Parameter, int], max_norm: float, setup: Setup) -> None:
    """For each of this rank's weights, `copies` says how often all ranks together hold its values.

    Each value counts once in the norm. All ranks must call this together.
    """
    by_copies = defaultdict(list)
    for weight, count in copies.items():
        if weight.grad is not None:
            by_copies[count].append(local_gradient(weight))
    squared_norm = torch.zeros((), dtype=setup.dtype, device=setup.world.device)
    for count, gradients in by_copies.items():
        squared_norm += nn.utils.get_total_norm(gradients).square() / count
    dist.all_reduce(squared_norm)
    # This is the rule of torch's `clip_grad_norm_`.
    factor = (max_norm / (squared_norm.sqrt() + 1e-6)).clamp(max=1)
    for gradients in by_copies.values():
        torch._foreach_mul_(gradients, factor)
