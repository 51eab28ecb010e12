"""What the pipelines with a process for each stage have in common."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ddlbench.core.mesh import Share
from ddlbench.implementations.base import Setup, Trainer, autocast
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.layers import Layers, Stage


class Transfer:
    """A tensor on its way to or from another stage. It is kept alive here until it has gone."""

    def __init__(self, tensor: Tensor, requests: list[Any]) -> None:
        self.tensor, self.requests = tensor, requests

    def wait(self) -> Tensor:
        while self.requests:
            self.requests.pop().wait()
        return self.tensor


class Staged(Trainer):
    module: Stage

    def __init__(self, setup: Setup) -> None:
        world, layout = setup.world, setup.layout
        world.start_torch_distributed()
        self.setup, self.device = setup, world.device
        self.stage, replica = layout.place(world.rank)
        self.is_first, self.is_last = self.stage == 0, self.stage == layout.stages - 1
        replicas, microbatches = layout.replicas[self.stage], setup.config.microbatches or 1
        self.share = Share(replica, replicas, microbatches, self.is_first, self.is_last)

        layers = Layers(setup.model, setup.data)
        span = layout.layers(self.stage, len(layers))
        self.module = layers.stage(span).to(self.device)
        # Every rank builds the whole model, to draw the same weights, but keeps only its own.
        others = set(layers.stage(range(len(layers))).parameters()) - set(self.module.parameters())
        for parameter in others:
            parameter.data = torch.empty(0)
        #: By neighbouring stage: the shape of one sample at the cut between us.
        self.shapes = {
            self.stage - 1: layers.boundary(span.start).shape,
            self.stage + 1: layers.boundary(span.stop).shape,
        }
        self.wire = torch.bfloat16 if setup.config.precision == "bf16" else setup.dtype
        self.parameters = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        self.optimizer = setup.optimizer(self.parameters.values())

        self.replicas = world.group([list(layout.ranks(s)) for s in range(layout.stages)])
        # One group for each direction, so that messages match by order alone: NCCL has no tags.
        self.downstream, self.upstream = (world.group([list(range(world.size))]) for _ in range(2))

    def run(self, x: Tensor, weights: dict[str, Tensor] | None = None) -> Tensor:
        """The stage's forward pass, giving what the next stage expects to receive."""
        with autocast(self.setup.config):
            y = torch.func.functional_call(self.module, weights, x) if weights else self.module(x)
        return y.to(self.setup.dtype if self.is_last else self.wire).contiguous()

    def send(self, tensor: Tensor, stage: int, rows: int) -> Transfer:
        """`rows` is the size of the whole micro-batch, of which `tensor` is this rank's piece."""
        group = self.downstream if stage > self.stage else self.upstream
        tensor = tensor.detach().contiguous()
        routes = self.setup.layout.routes(self.setup.world.rank, stage, rows)
        return Transfer(tensor, [dist.isend(tensor[part], peer, group) for peer, part in routes])

    def receive(self, stage: int, rows: int) -> Transfer:
        group = self.upstream if stage > self.stage else self.downstream
        routes = self.setup.layout.routes(self.setup.world.rank, stage, rows)
        own = routes[-1][1].stop if routes else 0
        tensor = torch.empty(own, *self.shapes[stage], dtype=self.wire, device=self.device)
        return Transfer(tensor, [dist.irecv(tensor[part], peer, group) for peer, part in routes])

    def sum_gradients(self) -> None:
        """Each replica's loss is its part of the batch's mean, so their gradients add up."""
        replicas, parameters = self.share.replicas, list(self.parameters.values())
        if replicas == 1 or not parameters:
            return
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat, group=self.replicas)
        parts = flat.split([p.numel() for p in parameters])
        for p, gradient, part in zip(parameters, gradients, parts, strict=True):
            p.grad = gradient.copy_(part.view(p.shape))  # a fused step needs the weight's strides
        self.setup.meter.sent_bytes[self.stage] += 2 * flat.nbytes * (replicas - 1) // replicas

    def predict(self, batch: Batch) -> Tensor | None:
        x = batch.inputs if self.is_first else self.receive(self.stage - 1, batch.size).wait()
        if x is None or not len(x):
            return None
        if self.is_last:
            return self.run(x)
        self.send(self.run(x), self.stage + 1, batch.size).wait()
        return None

    def share_buffers(self) -> None:
        first = self.setup.layout.ranks(self.stage).start
        for buffer in self.module.buffers() if self.share.replicas > 1 else ():
            dist.broadcast(buffer, src=first, group=self.replicas)

    def states(self) -> dict[int, dict[str, Tensor]]:
        return {self.stage: self.module.state()}
