"""The baseline: one device and a plain loop. The data-parallel trainers keep the same loop."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from ddlbench.core.mesh import Share
from ddlbench.implementations.base import OnUpdate, Setup, Trainer, autocast, step
from ddlbench.implementations.meter import now
from ddlbench.workloads import blocks
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.models import logits


class PyTorch(Trainer):
    def __init__(self, setup: Setup) -> None:
        config = setup.config
        self.setup, self.module = setup, setup.model
        self.share = Share(setup.world.rank, setup.world.size, config.pieces)
        self.rows = [len(piece) for piece in self.share.pieces(config.global_batch)]
        blocks.recompute(self.module, config.checkpoint)
        if config.precision == "fp16" and config.phase == "training":
            self.scaler = torch.amp.GradScaler(config.device)
        self.network = self.wrap()
        if config.compile:
            self.network.compile()

    def wrap(self) -> nn.Module:
        """Place the model and make the optimiser. Gives the module that training calls."""
        self.module.to(self.setup.world.device)
        self.optimizer = self.setup.optimizer(self.module.parameters())
        return self.module

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        if self.setup.config.phase == "inference":
            return self._infer(batches, on_update)
        for batch in batches:
            losses = []
            for x, labels, is_last in self.pieces(batch):
                with nullcontext() if is_last else self.accumulating():
                    loss = self.setup.loss(self.forward(self.network, x), labels, batch.size)
                    # The frameworks average the ranks' gradients, but their parts must add up.
                    self.backward(loss * self.share.replicas, is_last)
                losses.append(loss.detach())
            self.update(batch.lr)
            if not on_update(sum(losses[1:], losses[0])):
                break
        return None

    def pieces(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor, bool]]:
        """The inputs and labels of each pass, and whether it is the batch's last."""
        assert batch.inputs is not None and batch.labels is not None
        is_last = [False] * (len(self.rows) - 1) + [True]
        return zip(
            batch.inputs.split(self.rows), batch.labels.split(self.rows), is_last, strict=True
        )

    def accumulating(self) -> AbstractContextManager:
        """Around a pass whose gradients need not be sent yet."""
        return nullcontext()

    def forward(self, network: nn.Module, x: Tensor) -> Tensor:
        with autocast(self.setup.config):
            return logits(network(x))

    def backward(self, loss: Tensor, is_last: bool) -> None:
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def update(self, lr: float) -> None:
        """The gradients are the same on every rank by now, so all of them skip an overflow."""
        if clip := self.setup.config.clip:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.module.parameters(), clip)
        step(self.optimizer, lr, self.scaler)

    def predict(self, batch: Batch) -> Tensor | None:
        if batch.inputs is None or not len(batch.inputs):
            return None
        return self.forward(self.module, batch.inputs)

    def share_buffers(self) -> None:
        """There is one replica, or they are independent."""

    @torch.inference_mode()
    def _infer(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        """A batch's latency runs from its being on the device to its output's being there."""
        device = self.setup.world.device
        self.module.eval()
        self.latencies = latencies = list[float]()
        for batch in batches:
            began = now(device)
            self.predict(batch)
            latencies.append(now(device) - began)
            if not on_update(None):
                return
