"""torchgpipe: one process drives every stage, with a thread for each device."""

from collections.abc import Iterator
from typing import Any

import torch
import torchgpipe
from torch import Tensor, nn

from ddlbench.core.mesh import Share
from ddlbench.implementations import gpipe_threads, snapshots
from ddlbench.implementations.base import OnUpdate, Setup, State, Trainer, autocast, step
from ddlbench.implementations.meter import Mark, mark
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.workloads import nested
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.layers import Layers
from ddlbench.workloads.workload import Output

_Tensors = Tensor | tuple[Tensor, ...]


class GPipe(Trainer):
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.share = Share()
        gpipe_threads.keep_alive()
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
            loss = setup.loss(self.predict(batch), batch.labels, batch.weight)
            loss.backward()
            if max_norm := setup.config.clip:
                nn.utils.clip_grad_norm_(self.module.parameters(), max_norm)
            for stage, optimizer in zip(self.stages, self.optimizers, strict=True):
                with setup.meter.span(stage.index, "update", stage.forwards - 1, stage.device):
                    step(optimizer, batch.lr)
            if not on_update(loss.detach()):
                return

    def predict(self, batch: Batch) -> Output | None:
        """torchgpipe passes on only tensors, so their structure goes round it."""
        first, last = self.stages[0], self.stages[-1]
        first.input_template = batch.inputs
        results = self.module(_packed(batch.inputs))
        return _unpacked(last.output_template, results)

    def share_buffers(self) -> None:
        """There is nothing to do, as there is one replica."""

    def states(self) -> dict[int, State]:
        return {stage.index: stage.layers.state() for stage in self.stages}

    def snapshot(self) -> Snapshot:
        return snapshots.take(self.module.parameters(), *self.optimizers)

    def restore(self, saved: Snapshot) -> None:
        snapshots.restore(saved, self.module.parameters(), *self.optimizers)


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
        #: These have the structure of the model's inputs and of its output.
        self.input_template: Any = None
        self.output_template: Any = None

    def forward(self, tensors: _Tensors) -> _Tensors:
        if not self.training:
            return self._run(tensors)
        start = mark(self.device)
        results = self._run(tensors)
        x, output = nested.tensors(tensors)[0], nested.tensors(results)[0]
        if torchgpipe.is_recomputing():
            self._count("recompute", self._next_backward(), start)
        else:
            self._count("forward", self.forwards, start)
            self.forwards += 1
            self._count_traffic(x, output)
        if output.grad_fn is not None and output is not x:
            self._time_backward(x, output)
        return results

    def _run(self, tensors: _Tensors) -> _Tensors:
        with autocast(self.setup.config):
            output = self.layers(_unpacked(self.input_template, tensors))
        if not isinstance(output, Tensor):
            self.output_template = nested.map_tensors(lambda _: torch.empty(0), output)
        else:
            self.output_template = None
        return _packed(output)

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


def _packed(value: Any) -> _Tensors:
    return value if isinstance(value, Tensor) else tuple(nested.tensors(value))


def _unpacked(template: Any, tensors: _Tensors) -> Any:
    return tensors if isinstance(tensors, Tensor) else nested.with_tensors(template, list(tensors))


def _first_operation(node: Any) -> Any:
    """Follow an autograd graph back to its beginning. The nodes with a `variable` are weights."""
    while True:
        inputs = [earlier for earlier, _ in node.next_functions if earlier is not None]
        operations = [earlier for earlier in inputs if not hasattr(earlier, "variable")]
        if not operations:
            return node
        node = operations[0]
