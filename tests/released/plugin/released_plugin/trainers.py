"""Two trainers written for ddlbench 0.1.0. Their imports and calls must not be updated."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddlbench.errors import Unsupported
from ddlbench.implementations.base import OnUpdate, Setup, Trainer, autocast, step
from ddlbench.implementations.distributed import Distributed
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.planning.layout import Share
from ddlbench.spec import Config
from ddlbench.workloads.batches import Batch


class Subclass(Distributed):
    """Sums the gradients after the last pass, and averages them before the update.

    Each override does a part of that, so verification fails if any of them is no longer called.
    """

    def wrap(self) -> nn.Module:
        assert isinstance(self, PyTorch)
        network = super().wrap()
        self.trained = [p for group in self.optimizer.param_groups for p in group["params"]]
        return network

    def backward(self, loss: Tensor, is_last: bool) -> None:
        super().backward(loss, is_last)
        if is_last:
            for parameter in self.trained:
                sum_over_ranks(parameter.grad)

    def update(self, lr: float) -> None:
        for parameter in self.module.parameters():
            parameter.grad /= self.share.replicas
        super().update(lr)


class Scratch(Trainer):
    """Data parallelism with a training loop of its own."""

    def __init__(self, setup: Setup) -> None:
        config, world = setup.config, setup.world
        assert isinstance(config, Config)
        if config.optimizer != "sgd":
            raise Unsupported("scratch has only SGD")
        assert (setup.layout.stages, setup.layout.replicas) == (1, [config.workers])
        world.start_torch_distributed()
        self.setup = setup
        self.share = Share(world.rank, world.size)
        self.module = setup.model.to(world.device, setup.dtype)
        self.optimizer = setup.optimizer(self.module.parameters())

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        setup = self.setup
        for batch in batches:
            assert isinstance(batch, Batch) and batch.until_drain >= 1
            assert list(batch.inputs.shape[1:]) == setup.data.shape
            assert batch.size == setup.config.global_batch
            output = self.predict(batch)
            assert output.shape[1] == setup.data.classes
            loss = setup.loss(output, batch.labels, batch.size)
            mean = setup.criterion(output, batch.labels).mean()
            torch.testing.assert_close(loss, mean * len(batch.labels) / batch.size)
            loss.backward()
            for parameter in self.module.parameters():
                sum_over_ranks(parameter.grad)
            step(self.optimizer, batch.lr)
            if not on_update(loss.detach()):
                return

    def predict(self, batch: Batch) -> Tensor | None:
        if not len(batch.inputs):
            return None
        with autocast(self.setup.config):
            return self.module(batch.inputs)

    def share_buffers(self) -> None:
        for buffer in self.module.buffers():
            dist.broadcast(buffer, src=0)


def sum_over_ranks(gradient: Tensor) -> None:
    total = gradient.contiguous()
    dist.all_reduce(total)
    gradient.copy_(total)
