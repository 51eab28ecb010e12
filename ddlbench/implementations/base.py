"""What the worker hands an implementation, and what it asks of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from ddlbench.core.config import Config
from ddlbench.core.data import Data, Model
from ddlbench.core.mesh import Mesh, Share
from ddlbench.implementations import tuning
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.meter import Meter
from ddlbench.implementations.world import World
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.workload import Workload

#: Called after each update with this rank's part of the batch's mean loss, if it has one. Where the
#: batch was the last before a drain, the worker evaluates before it answers. False means stop.
OnUpdate = Callable[[Tensor | None], bool]


@dataclass(frozen=True)
class Setup:
    config: Config
    data: Data
    model: nn.Module  # whole, on the CPU, and the same on every rank
    layout: Mesh
    world: World
    criterion: Callable[[Tensor, Tensor], Tensor]
    dynamic: bool = False  # a step may leave some parameters without a gradient
    dtype: torch.dtype = torch.float32
    meter: Meter = field(default_factory=Meter)
    channels_last: bool = False
    epsilon: float = 1e-8  # AdamW's

    @classmethod
    def on_one_device(cls, config: Config, workload: Workload, world: World) -> Self:
        """A newly built and tuned model, which this rank trains as if it were the only one."""
        model = workload.build(seed=0)
        channels_last = tuning.tune_model(config, model, workload)
        criterion = workload.objective.criterion
        return cls(
            config,
            workload.data,
            model,
            Mesh([1]),
            world.alone(),
            criterion,
            channels_last=channels_last,
        )

    @property
    def workload(self) -> Workload:
        return Workload(Model(self.config.model), self.data, self.dtype)

    @property
    def mesh(self) -> Mesh:
        return self.layout

    @property
    def is_fused(self) -> bool:
        """Whether the optimiser's step is one pass over the weights."""
        is_sparse = any(getattr(module, "sparse", False) is True for module in self.model.modules())
        config = self.config
        is_able = config.optimizer in IMPLEMENTATIONS[config.implementation].fused and not is_sparse
        return config.tuned and config.phase == "training" and is_able

    def optimizer(self, parameters: Iterable[Tensor], prime: bool = True) -> torch.optim.Optimizer:
        trained = [p for p in parameters if p.requires_grad]
        found = optimizer(self.config, trained, self.is_fused, self.epsilon)
        # The fused step would leave these unset if loss scaling skipped the first update.
        if prime and self.is_fused and self.config.optimizer == "sgd" and self.config.momentum:
            for parameter in trained:
                found.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return found

    def loss(self, output: Tensor, labels: Tensor | None, batch_size: int) -> Tensor:
        """These rows' part of the mean over the global batch, so uneven slices weigh rightly."""
        assert labels is not None
        return self.criterion(output.to(self.dtype), labels).mean() * (len(labels) / batch_size)


def optimizer(
    config: Config, parameters: list[Any], fused: bool, epsilon: float = 1e-8
) -> torch.optim.Optimizer:
    groups = [{"params": parameters}]  # as a group, since a stage may have none
    common: Any = {"lr": config.lr, "weight_decay": config.weight_decay, "fused": fused or None}
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=(config.momentum, 0.999), eps=epsilon, **common)
    return torch.optim.SGD(groups, momentum=config.momentum, **common)


def autocast(config: Config) -> torch.autocast:
    # A cached 16-bit copy of a weight would outlive the version that it was made from.
    dtype = torch.float16 if config.precision == "fp16" else torch.bfloat16
    return torch.autocast(config.device, dtype, config.precision != "fp32", cache_enabled=False)


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def step(
    optimizer: torch.optim.Optimizer, lr: float, scaler: torch.amp.GradScaler | None = None
) -> None:
    set_lr(optimizer, lr)
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()
    optimizer.zero_grad()


class Trainer(ABC):
    """One way of parallelising. The clock, the data and the records are the worker's."""

    setup: Setup
    share: Share  # what this rank needs of each batch
    module: nn.Module  # what this rank holds of the model
    scaler: torch.amp.GradScaler | None = None  # with fp16
    latencies: Sequence[float] = ()  # of each batch, in inference

    @abstractmethod
    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        """Make one update for each batch."""

    @abstractmethod
    def predict(self, batch: Batch) -> Tensor | None:
        """The logits of this rank's rows of a held-out batch, or None if it has none."""

    @abstractmethod
    def share_buffers(self) -> None:
        """Give every replica the first one's BatchNorm statistics."""

    def states(self) -> dict[int, dict[str, Tensor]]:
        """For each stage on this rank, its weights and buffers under the uncut model's names."""
        return {0: self.module.state_dict()}
