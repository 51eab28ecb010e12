"""PipeDream and PipeDream-2BW: asynchronous 1F1B over versioned weights.

Version v is a stage's weights after v updates. Batch t runs both its passes on version t - delay,
or on the version of the last drain if that is newer, and its gradient is applied to version t.
The two differ only in `delay`, and in that 2BW splits its batches into micro-batches.
"""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate, chain

import torch
from torch import Tensor

from ddlbench.core.mesh import split
from ddlbench.core.schedules import Op, one_f_one_b
from ddlbench.implementations.base import OnUpdate, Setup, step
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.staged import Staged, Transfer
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.blocks import keep_weights_in_place


class Stash:
    """A ring of delay + 1 copies of the weights. The module's own parameters are the newest.

    Each copy is a leaf of its own for autograd. Putting old values back into one set of
    parameters would instead trip its check on tensors changed in place.
    """

    def __init__(self, parameters: dict[str, torch.nn.Parameter], delay: int) -> None:
        self.parameters, self.newest = parameters, 0
        self.ring = [
            {
                name: (p.data.clone() if i else p.data).requires_grad_()
                for name, p in parameters.items()
            }
            for i in range(delay + 1)
        ]

    def __getitem__(self, version: int) -> dict[str, Tensor]:
        return self.ring[version % len(self.ring)]

    def take_gradients(self, version: int) -> None:
        for name, weight in self[version].items():
            self.parameters[name].grad, weight.grad = weight.grad, None

    def advance(self) -> None:
        """Before an update: move the parameters into the oldest copy, whose last batch is done."""
        self.newest += 1
        if len(self.ring) > 1:
            for name, weight in self[self.newest].items():
                self.parameters[name].data = weight.data.copy_(self.parameters[name].data)


class PipeDream(Staged):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.depth = setup.layout.stages - self.stage
        self.delay = IMPLEMENTATIONS[setup.config.implementation].rule.delay(self.depth)
        self.strict = self.device.type == "cuda"  # NCCL's transfers can block the whole device
        keep_weights_in_place(self.module)
        self.stash = Stash(self.parameters, self.delay)
        batch = setup.config.global_batch
        self.rows = [len(piece) for piece in split(range(batch), self.share.microbatches)]
        self.edges = [0, *accumulate(len(piece) for piece in self.share.pieces(batch))]

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        for batch in batches:
            if not self._until_drain(chain([batch], batches), batch.until_drain, on_update):
                return

    def _until_drain(self, batches: Iterator[Batch], count: int, on_update: OnUpdate) -> bool:
        setup, stage, meter, pieces = self.setup, self.stage, self.setup.meter, len(self.rows)
        start = self.stash.newest
        open_batches: deque[Batch] = deque()
        activations: deque[Transfer] = deque()
        gradients: deque[Transfer] = deque()
        passes: deque[tuple[Tensor, Tensor]] = deque()  # input and output, awaiting their backward
        sent: dict[int, deque[Transfer]] = {stage - 1: deque(), stage + 1: deque()}
        losses: list[Tensor] = []
        going = True

        for op, index in one_f_one_b(stage, setup.layout.stages, count, pieces, self.strict):
            number, piece = divmod(index, pieces)
            version = start + max(number - self.delay, 0)
            rows, own = self.rows[piece], slice(*self.edges[piece : piece + 2])
            label = start * pieces + index

            if op is Op.RECEIVE_ACTIVATION:
                activations.append(self.receive(stage - 1, rows))
            elif op is Op.RECEIVE_GRADIENT:
                gradients.append(self.receive(stage + 1, rows))
            elif op is Op.FORWARD:
                if piece == 0:
                    open_batches.append(next(batches))
                batch = open_batches[-1]
                if batch.inputs is None:
                    x = activations.popleft().wait().requires_grad_()
                else:
                    x = batch.inputs[own]
                with meter.span(stage, "forward", label, self.device):
                    y = self.run(x, self.stash[version])
                    if batch.labels is not None:
                        y = setup.loss(y, batch.labels[own], batch.size)
                        losses.append(y.detach())
                passes.append((x, y))
            elif op is Op.SEND_ACTIVATION:
                self._post(sent[stage + 1], passes[-1][1], stage + 1, rows)
            elif op is Op.BACKWARD:
                x, y = passes.popleft()
                gradient = None if self.is_last else gradients.popleft().wait()
                with meter.span(stage, "backward", label, self.device):
                    if y.requires_grad:
                        y.backward(gradient)
            elif op is Op.SEND_GRADIENT:
                gradient = torch.zeros_like(x) if x.grad is None else x.grad
                self._post(sent[stage - 1], gradient, stage - 1, rows)
            else:
                self.stash.take_gradients(version)
                self.sum_gradients()
                with meter.span(stage, "update", label, self.device):
                    self.stash.advance()
                    step(self.optimizer, open_batches.popleft().lr)
                if number == count - 1:
                    for transfer in chain(*sent.values()):
                        transfer.wait()
                going = on_update(torch.stack(losses).sum() if losses else None)
                losses.clear()
        return going

    def _post(self, earlier: deque[Transfer], tensor: Tensor, stage: int, rows: int) -> None:
        """Start a send, and let go of one so old that the schedule says it has been received."""
        earlier.append(self.send(tensor, stage, rows))
        self.setup.meter.sent_bytes[self.stage] += tensor.nbytes
        if len(earlier) > self.depth + 1:
            earlier.popleft().wait()
