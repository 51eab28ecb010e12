"""GPipe's schedule and PipeDream-Flush across processes, run by torch.distributed.pipelining."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from ddlbench.core.schedules import Rule
from ddlbench.implementations.base import OnUpdate, Setup, step
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.staged import Staged
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.copies import arranged


class _Body(nn.Module):
    def __init__(self, trainer: Staged) -> None:
        super().__init__()
        self.module, self.run = trainer.module, trainer.run

    def forward(self, x: Tensor) -> Tensor:
        y = self.run(x)
        # The library starts a backward pass at every stage, even one with nothing to train.
        return y if y.requires_grad else y.detach().requires_grad_()


class _MeteredStage(PipelineStage):
    trainer: "Pipelining"

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """torch 2.9 greets a neighbour with an int64 and expects a float32, which Gloo refuses."""
        greetings = super()._get_init_p2p_neighbors_ops()
        for greeting in greetings:
            greeting.tensor = greeting.tensor.float()
        return greetings

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self.trainer.span("forward", fwd_chunk_id):
            return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self.trainer.span("backward", bwd_chunk_id):
            return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)


class Pipelining(Staged):
    """A layout of r replicas a stage is r separate pipelines, which add up their gradients."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config, world, share = setup.config, setup.world, self.share
        rows = len(share.pieces(config.global_batch)[0])
        # Without examples, the library would run the stage to find shapes, and BatchNorm see that.
        x, y = (
            torch.empty(rows, *shape, dtype=self.wire, device=self.device, requires_grad=True)
            for shape in self.shapes.values()
        )
        self.bytes_a_pass = x.nbytes * (not self.is_first) + y.nbytes * (not self.is_last)
        if self.is_first:
            x = arranged(x.detach().to(getattr(torch, setup.data.dtype)), setup.channels_last)
        if self.is_last:
            y = y.detach().to(setup.dtype).requires_grad_()
        copies = [list(range(r, world.size, share.replicas)) for r in range(share.replicas)]
        stage = _MeteredStage(
            _Body(self),
            self.stage,
            setup.layout.stages,
            self.device,
            x,
            y,
            group=world.group(copies),
        )
        stage.trainer, self.updates = self, 0
        is_gpipe = IMPLEMENTATIONS[config.implementation].rule is Rule.GPIPE
        self.schedule = (ScheduleGPipe if is_gpipe else Schedule1F1B)(
            stage,
            share.microbatches,
            loss_fn=lambda output, labels: setup.loss(output, labels, config.global_batch),
            scale_grads=False,  # the loss is weighted already
        )

    def span(self, kind: str, piece: int) -> Any:
        index = self.updates * self.share.microbatches + piece
        return self.setup.meter.span(self.stage, kind, index, self.device)

    def _clip(self, most: float) -> None:
        """By the norm over all stages, each of which is counted once for all its replicas."""
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients).to(self.device, self.setup.dtype)
        dist.all_reduce(squares := norm.square() / self.share.replicas)
        nn.utils.clip_grads_with_norm_(self.parameters.values(), most, squares.sqrt())

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        for batch in batches:
            losses: list[Tensor] = []
            inputs = [batch.inputs] if self.is_first else []
            self.schedule.step(*inputs, target=batch.labels, losses=losses)
            self.setup.meter.sent_bytes[self.stage] += self.bytes_a_pass * self.share.microbatches
            self.sum_gradients()
            if self.setup.config.clip:
                self._clip(self.setup.config.clip)
            with self.span("update", self.share.microbatches - 1):
                step(self.optimizer, batch.lr)
            self.updates += 1
            if not on_update(torch.stack(losses).detach().sum() if losses else None):
                return
