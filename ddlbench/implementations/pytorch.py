"""The baseline: one device and a plain loop. The data-parallel trainers keep the same loop."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ddlbench.implementations.base import OnUpdate, Setup, Trainer, autocast, step
from ddlbench.planning.layout import Share
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.models import logits


class PyTorch(Trainer):
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.share = Share(setup.world.rank, setup.world.size)
        self.module = setup.model.to(setup.world.device)
        self.optimizer = setup.optimizer(self.module.parameters())
        if setup.config.precision == "fp16":
            self.scaler = torch.amp.GradScaler(setup.config.device)
        self.network = self.wrap()
        if setup.config.compile:
            self.network.compile()

    def wrap(self) -> nn.Module:
        """The module that training calls."""
        return self.module

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        for batch in batches:
            with autocast(self.setup.config):
                output = logits(self.network(batch.inputs))
            loss = self.setup.loss(output, batch.labels, batch.size)
            # The frameworks average the ranks' gradients, but their parts must add up.
            whole = loss * self.share.replicas
            (self.scaler.scale(whole) if self.scaler else whole).backward()
            self.update(batch.lr)
            if not on_update(loss.detach()):
                return

    def update(self, lr: float) -> None:
        """The gradients are the same on every rank by now, so all of them skip an overflow."""
        step(self.optimizer, lr, self.scaler)

    def predict(self, batch: Batch) -> Tensor | None:
        if batch.inputs is None or not len(batch.inputs):
            return None
        with autocast(self.setup.config):
            return logits(self.module(batch.inputs))

    def share_buffers(self) -> None:
        """There is one replica."""
