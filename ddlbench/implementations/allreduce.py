"""MLBench's reference: after the backward pass, each gradient is all-reduced. Nothing overlaps."""

import torch
import torch.distributed as dist

from ddlbench.implementations.distributed import Distributed


class AllReduce(Distributed):
    def update(self, lr: float) -> None:
        unused = set(self.unused_by_all())
        for parameter in self.module.parameters():
            if not parameter.requires_grad or parameter in unused:
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradient = parameter.grad
            if not gradient.is_sparse:
                # This view is in memory order, so that a channels-last gradient is not copied.
                gradient = gradient.as_strided([parameter.numel()], [1])
            dist.all_reduce(gradient, group=self.replica_group)
            parameter.grad /= self.share.replicas
        super().update(lr)
