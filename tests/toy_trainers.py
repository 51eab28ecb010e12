"""Tensor parallelism at its smallest: the model's last layer is sliced along its inputs.

These trainers show that the worker does not take every rank for a replica.
"""

import torch
import torch.distributed as dist
from torch import nn

from ddlbench.core.mesh import Mesh
from ddlbench.implementations.ddp import DDP
from ddlbench.implementations.descriptions import Description
from ddlbench.implementations.fsdp import FSDP


def two_slices(config):
    return Mesh([config.workers // 2], tensor=2)


def two_slices_sharded(config):
    return Mesh([config.workers // 2], shards=config.workers // 2, tensor=2)


DESCRIPTIONS = [
    Description("sliced", "DDP over two slices", "toy_trainers:SlicedDDP", mesh=two_slices),
    Description(
        "sliced-fsdp",
        "FSDP over two slices",
        "toy_trainers:SlicedFSDP",
        mesh=two_slices_sharded,
        channels_last=False,
        fused=(),
    ),
]


class SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        x = x.clone()
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous().clone()
        dist.all_reduce(gradient, group=ctx.group)
        return gradient, None


class SlicedLinear(nn.Module):
    def __init__(self, whole, group):
        super().__init__()
        self.group = group
        self.weight = nn.Parameter(self.local_part(whole.weight.detach()).clone())
        self.bias = whole.bias

    def local_part(self, tensor):
        return tensor.chunk(self.group.size(), dim=1)[self.group.rank()]

    def forward(self, x):
        x = self.local_part(SumInBackward.apply(x, self.group))
        return SumInForward.apply(x @ self.weight.T, self.group) + self.bias


class Sliced:
    def wrap(self):
        self.tensor_group = self.setup.world.group(self.setup.mesh.tensor_groups())
        self.module[-1] = SlicedLinear(self.module[-1], self.tensor_group)
        return super().wrap()

    def states(self):
        """Only the first slice ends up with the whole weight, which is all that is asked."""
        state = super().states()[0]
        name = f"{len(self.module) - 1}.weight"
        slices = [torch.empty_like(state[name]) for _ in range(self.tensor_group.size())]
        dist.all_gather(slices, state[name], group=self.tensor_group)
        if self.tensor_group.rank() == 0:
            state[name] = torch.cat(slices, dim=1)
        return {0: state}


class SlicedDDP(Sliced, DDP):
    pass


class SlicedFSDP(Sliced, FSDP):
    pass
