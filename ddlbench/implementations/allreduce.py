"""MLBench's reference: after the backward pass, each gradient is all-reduced. Nothing overlaps."""

import torch
import torch.distributed as dist

from ddlbench.implementations.distributed import Distributed


class AllReduce(Distributed):
    def update(self, lr: float) -> None:
        for parameter in self.module.parameters():
            if not parameter.requires_grad:
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            # This view is in memory order, so that a channels-last gradient is not copied.
            flat = parameter.grad.as_strided([parameter.numel()], [1])
            dist.all_reduce(flat, group=self.replica_group)
            parameter.grad /= self.share.replicas
        super().update(lr)
