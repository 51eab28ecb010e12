"""MLBench's reference: after the backward pass, each gradient is all-reduced. Nothing overlaps."""

import torch
import torch.distributed as dist

from ddlbench.implementations.distributed import Distributed


class AllReduce(Distributed):
    def update(self, lr: float) -> None:
        for parameter in (p for p in self.module.parameters() if p.requires_grad):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            # In memory order, so that a channels-last gradient is not copied.
            dist.all_reduce(parameter.grad.as_strided([parameter.numel()], [1]))
            parameter.grad /= self.share.replicas
        super().update(lr)
