"""torchgpipe: one process drives every stage, with a thread for each device."""

from collections.abc import Iterator
from typing import Any

import torchgpipe
from torch import Tensor, nn

from ddlbench.core.mesh import Share
from ddlbench.implementations.base import OnUpdate, Setup, State, Trainer, autocast, step
from ddlbench.implementations.meter import Mark, mark
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.layers import Layers
from ddlbench.workloads.workload import Output


class GPipe(Trainer):
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.share = Share()
        layers = Layers(setup.model, setup.workload)
        self.stages = [_TimedStage(setup, layers, index) for index in range(setup.mesh.stages)]
        self.module = torchgpipe.GPipe(
            nn.Sequential(*self.stages),
            balance=[1] * len(self.stages),
            devices=setup.world.devices,
            chunks=setup.config.microbatches,
            checkpoint=setup.config.checkpoint,
            deferred_batch_norm=setup.config.deferred_batch_norm,
        )
        self.optimizers = [setup.optimizer(stage.parameters()) for stage in self.stages]

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        setup = self.setup
        for batch in batches:
            loss = setup.loss(self.module(batch.inputs), batch.labels, batch.weight)
            loss.backward()
            if max_norm := setup.config.clip:
                nn.utils.clip_grad_norm_(self.module.parameters(), max_norm)
            for stage, optimizer in zip(self.stages, self.optimizers, strict=True):
                with setup.meter.span(stage.index, "update", stage.forwards - 1, stage.device):
                    step(optimizer, batch.lr)
            if not on_update(loss.detach()):
                return

    def predict(self, batch: Batch) -> Output | None:
        return self.module(batch.inputs)

    def share_buffers(self) -> None:
        """There is nothing to do, as there is one replica."""

    def states(self) -> dict[int, State]:
        return {stage.index: stage.layers.state() for stage in self.stages}


class _TimedStage(nn.Module):
    """A stage that times itself. It also enters autocast, as torchgpipe's threads start without."""

    def __init__(self, setup: Setup, layers: Layers, index: int) -> None:
        super().__init__()
        self.setup = setup
        self.index = index
        self.device = setup.world.devices[index]
        self.layers = layers.stage(setup.mesh.layers(index, len(layers)))
        #: How many passes of each kind it has run.
        self.forwards = 0
        self.backwards = 0

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self._run(x)
        start = mark(self.device)
        output = self._run(x)
        if torchgpipe.is_recomputing():
            self._count("recompute", self._next_backward(), start)
        else:
            self._count("forward", self.forwards, start)
            self.forwards += 1
            self._count_traffic(x, output)
        if output.grad_fn is not None and output is not x:
            self._time_backward(x, output)
        return output

    def _run(self, x: Tensor) -> Tensor:
        with autocast(self.setup.config):
            return self.layers(x)

    def _count(self, kind: str, microbatch: int, start: Mark) -> None:
        self.setup.meter.add(self.index, kind, microbatch, self.device, start)

    def _count_traffic(self, x: Tensor, output: Tensor) -> None:
        """A stage sends its output onwards, and its input's gradient back."""
        if self.device.type != "cuda":
            return  # On the CPU, the stages share their memory.
        sent_bytes = self.setup.meter.sent_bytes
        if self.index > 0:
            sent_bytes[self.index] += x.nbytes
        if self.index < self.setup.mesh.stages - 1:
            sent_bytes[self.index] += output.nbytes

    def _next_backward(self) -> int:
        """torchgpipe runs a batch's backward passes from its last micro-batch to its first."""
        done_in_this_batch = self.backwards % (self.setup.config.microbatches or 1)
        return self.forwards - 1 - done_in_this_batch

    def _time_backward(self, x: Tensor, output: Tensor) -> None:
        """The backward pass starts at the stage's last operation, and ends after its first."""
        starts: list[Mark] = []

        def on_start(*_: Any) -> None:
            starts.append(mark(self.device))

        def on_end(*_: Any) -> None:
            self._count("backward", self._next_backward(), starts[0])
            self.backwards += 1

        last_operation: Any = output.grad_fn
        last_operation.register_prehook(on_start)
        if x.requires_grad:
            x.register_hook(on_end)
        else:  # The first stage's input gets no gradient.
            _first_operation(last_operation).register_hook(on_end)


def _first_operation(node: Any) -> Any:
    """Follow an autograd graph back to its beginning. The nodes with a `variable` are weights."""
    while True:
        inputs = [earlier for earlier, _ in node.next_functions if earlier is not None]
        operations = [earlier for earlier in inputs if not hasattr(earlier, "variable")]
        if not operations:
            return node
        node = operations[0]
