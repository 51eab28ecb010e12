"""What the trainers that use torch.distributed.pipelining hand to it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage

from ddlbench.implementations.world import World


class StageModule(nn.Module):
    """What the library calls for a forward pass. It has the stage's weights."""

    def __init__(self, module: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.module = module
        self.run = run

    def forward(self, x: Tensor) -> Any:
        output = self.run(x)
        if not torch.is_grad_enabled() or output.requires_grad:
            return output
        # The library starts a backward pass at every stage, even one with nothing to train.
        return output.detach().requires_grad_()


class MeteredStage(PipelineStage):
    #: Gives the context that times a pass of this kind on this micro-batch.
    timed: Callable[[str, int], AbstractContextManager]

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self.timed("forward", fwd_chunk_id):
            return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self.timed("backward", bwd_chunk_id):
            return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """torch 2.9 greets a neighbour with an int64 but expects a float32, which Gloo refuses."""
        greetings = super()._get_init_p2p_neighbors_ops()
        for greeting in greetings:
            greeting.tensor = greeting.tensor.float()
        return greetings


def as_computed(loss: Tensor, target: Tensor) -> Tensor:
    """The library's loss function. The last stage has computed the loss already."""
    return loss.sum()


def connect(world: World, peers: Sequence[int], group: dist.ProcessGroup) -> None:
    """Use the routes to these neighbours once, with single transfers and with a batch of them.

    NCCL has separate communicators for the two. All ranks must list their pairs in one order.
    """
    for peer in peers:
        world.greet(peer, group, group)
    if both_ways := [
        dist.P2POp(transfer, torch.zeros(1, device=world.device), peer, group)
        for peer in peers
        for transfer in (dist.isend, dist.irecv)
    ]:
        for request in dist.batch_isend_irecv(both_ways):
            request.wait()
