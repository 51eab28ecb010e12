"""Weights that several pipeline stages share, such as an embedding and the head that is tied to it.

Each of those stages has a copy. The copies stay equal, because all get the sum of their gradients.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class Tie:
    #: This rank's copies. It has several if it has several of the stages.
    copies: list[nn.Parameter]
    #: The ranks whose gradients are added up. It is None if this rank is the only one.
    group: dist.ProcessGroup | None
    #: The number of copies in all those ranks.
    count: int

    def sum_gradients(self) -> int:
        """Returns how many bytes this rank has sent."""
        for copy in self.copies:
            if copy.grad is None:
                copy.grad = torch.zeros_like(copy)
        first, *others = (local_gradient(copy) for copy in self.copies)
        total = sum(others, start=first).contiguous()
        ranks = 1 if self.group is None else self.group.size()
        if ranks > 1:
            dist.all_reduce(total, group=self.group)
        for gradient in (first, *others):
            if gradient is not total:
                gradient.copy_(total)
        return 2 * total.nbytes * (ranks - 1) // ranks


def local_gradient(weight: Tensor) -> Tensor:
    """The part of its gradient that this rank holds."""
    assert weight.grad is not None
    return getattr(weight.grad, "_local_tensor", weight.grad)
