"""torchgpipe: one process, and a thread for each device."""

from collections.abc import Iterator
from typing import Any

import torchgpipe
from torch import Tensor, nn

from ddlbench.core.mesh import Share
from ddlbench.implementations.base import OnUpdate, Setup, Trainer, autocast, step
from ddlbench.implementations.meter import mark
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.layers import Layers


class Partition(nn.Module):
    """A stage that times itself, and enters autocast, which torchgpipe's threads do not inherit."""

    def __init__(self, setup: Setup, layers: Layers, index: int) -> None:
        super().__init__()
        self.setup, self.index, self.device = setup, index, setup.world.devices[index]
        self.stage = layers.stage(setup.layout.layers(index, len(layers)))
        self.forwards = self.backwards = 0

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            with autocast(self.setup.config):
                return self.stage(x)
        meter, start = self.setup.meter, mark(self.device)
        with autocast(self.setup.config):
            output = self.stage(x)
        if torchgpipe.is_recomputing():
            meter.add(self.index, "recompute", self._next_backward(), self.device, start)
        else:
            meter.add(self.index, "forward", self.forwards, self.device, start)
            self.forwards += 1
            if self.device.type == "cuda":  # on the CPU, the stages share their memory
                sent = x.nbytes * (self.index > 0)
                meter.sent_bytes[self.index] += sent + output.nbytes * (not self._is_last())
        if output.grad_fn is not None and output is not x:
            self._time_backward(x, output)
        return output

    def _is_last(self) -> bool:
        return self.index == self.setup.layout.stages - 1

    def _next_backward(self) -> int:
        """torchgpipe takes a batch's micro-batches backwards, from its last to its first."""
        return self.forwards - 1 - self.backwards % (self.setup.config.microbatches or 1)

    def _time_backward(self, x: Tensor, output: Tensor) -> None:
        """From the start of the last operation's backward pass to the end of the first one's."""
        starts: list[Any] = []

        def end(*_: Any) -> None:
            self.setup.meter.add(
                self.index, "backward", self._next_backward(), self.device, starts[0]
            )
            self.backwards += 1

        node: Any = output.grad_fn
        node.register_prehook(lambda _: starts.append(mark(self.device)))
        if x.requires_grad:
            x.register_hook(end)
            return
        # The first stage's input gets no gradient, so follow the graph back to where it began.
        while earlier := [n for n, _ in node.next_functions if n and not hasattr(n, "variable")]:
            node = earlier[0]
        node.register_hook(end)


class GPipe(Trainer):
    def __init__(self, setup: Setup) -> None:
        self.setup, self.share = setup, Share()
        layers, stages = Layers(setup.model, setup.data), setup.layout.stages
        self.partitions = [Partition(setup, layers, index) for index in range(stages)]
        self.module = torchgpipe.GPipe(
            nn.Sequential(*self.partitions),
            balance=[1] * stages,
            devices=setup.world.devices,
            chunks=setup.config.microbatches,
            checkpoint=setup.config.checkpoint,
            deferred_batch_norm=setup.config.deferred_batch_norm,
        )
        self.optimizers = [setup.optimizer(part.parameters()) for part in self.partitions]

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        for batch in batches:
            loss = self.setup.loss(self.module(batch.inputs), batch.labels, batch.size)
            loss.backward()
            if clip := self.setup.config.clip:
                nn.utils.clip_grad_norm_(self.module.parameters(), clip)
            for part, optimizer in zip(self.partitions, self.optimizers, strict=True):
                with self.setup.meter.span(part.index, "update", part.forwards - 1, part.device):
                    step(optimizer, batch.lr)
            if not on_update(loss.detach()):
                return

    def predict(self, batch: Batch) -> Tensor | None:
        return self.module(batch.inputs)

    def share_buffers(self) -> None:
        """There is one replica."""

    def states(self) -> dict[int, dict[str, Tensor]]:
        return {part.index: part.stage.state() for part in self.partitions}
