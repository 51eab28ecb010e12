"""What the worker hands to an implementation (`Setup`), and what it asks of one (`Trainer`)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import torch
from torch import Tensor, nn

from ddlbench.core.config import Config
from ddlbench.core.data import Data
from ddlbench.core.errors import Unavailable, Unsupported, one_line
from ddlbench.core.mesh import Mesh, Position, Share
from ddlbench.core.outcomes import Outcome
from ddlbench.implementations import recurrent, tuning
from ddlbench.implementations.descriptions import IMPLEMENTATIONS, Description
from ddlbench.implementations.meter import Meter
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.implementations.world import World
from ddlbench.workloads import deferred
from ddlbench.workloads.batches import Batch, Labels
from ddlbench.workloads.workload import Output, Workload

#: A trainer calls this after each update, with this rank's part of the batch's mean loss, or with
#: None if the rank computes no loss. If the batch was the last one before a drain, the worker
#: evaluates the model before the call returns. The trainer must stop when it returns False.
OnUpdate = Callable[[Tensor | None], bool]
#: Weights and buffers, by their names in the uncut model.
State = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Everything that a trainer is given."""

    config: Config
    workload: Workload
    #: The whole model, on the CPU. It is the same on every rank. See `takes_deferred_weights`.
    model: nn.Module
    mesh: Mesh
    world: World
    meter: Meter = field(default_factory=Meter)
    #: Whether the weights and the inputs are in the channels-last memory format.
    channels_last: bool = False
    #: AdamW's epsilon.
    epsilon: float = 1e-8
    #: The folder that holds the prepared data. An inference engine calibrates on it.
    study: Path | None = None
    #: Verification turns dropout off. It does so itself for torch's, but not for another engine's.
    has_dropout: bool = True

    def __post_init__(self) -> None:
        # A user's loss is imported now, so that this does not happen while the clock is running.
        self.workload.objective.load()

    @classmethod
    def on_one_device(cls, config: Config, workload: Workload, world: World) -> Self:
        """A newly built and tuned model, which this rank trains as if it were the only one."""
        model = workload.build(seed=0)
        return cls(
            config=config,
            workload=workload,
            model=model,
            mesh=Mesh([1]),
            world=world.alone(),
            channels_last=tuning.tune_model(config, model, workload),
        )

    @property
    def description(self) -> Description:
        return IMPLEMENTATIONS[self.config.implementation]

    @property
    def position(self) -> Position:
        """Where this rank stands in the mesh."""
        return self.mesh.position(self.world.rank)

    @property
    def speaks_for_replica(self) -> bool:
        """The tensor slices of a replica see the same samples, so only the first one reports them.

        That goes for its losses, held-out samples, latencies and weights.
        """
        return self.position.tensor_slice == 0

    @property
    def data(self) -> Data:
        return self.workload.data

    @property
    def dtype(self) -> torch.dtype:
        return self.workload.dtype

    @property
    def dynamic(self) -> bool:
        """Whether a step may leave some parameters without a gradient."""
        return self.workload.model.dynamic

    @property
    def is_fused(self) -> bool:
        """Whether the optimiser's step is a single pass over the weights."""
        config = self.config
        if not config.tuned or config.phase != "training":
            return False
        is_sparse = self.workload.model.traits.sparse_gradients
        is_complex = any(parameter.is_complex() for parameter in self.model.parameters())
        return config.optimizer in self.description.fused and not is_sparse and not is_complex

    def optimizer(self, parameters: Iterable[Tensor], prime: bool = True) -> torch.optim.Optimizer:
        """The study's optimiser, for those of these parameters that are trained.

        `prime` creates SGD's momentum buffers at once. Turn it off if the parameters are sharded.
        """
        config, is_fused = self.config, self.is_fused
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        new_optimizer = optimizer(config, trained, is_fused, self.epsilon)
        # The fused step would leave the buffers unset if loss scaling skipped the first update.
        if prime and is_fused and config.optimizer == "sgd" and config.momentum:
            for parameter in trained:
                new_optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return new_optimizer

    def loss(self, output: Output, labels: Labels | None, batch_size: float) -> Tensor:
        """These samples' part of the mean loss of the global batch. Pass `Batch.weight` as its
        size. The parts of all replicas and micro-batches add up to the serial program's loss, if
        it counts its samples alike. A `Normaliser` also handles padding and class weights.
        """
        assert labels is not None, "only a rank whose Share has labels can compute the loss"
        workload = self.workload
        loss = workload.loss(output, labels)
        if workload.model.scoring.weighting == "sum":
            return loss.mean
        share_of_batch = workload.count(labels) / batch_size
        return loss.mean if share_of_batch == 1 else loss.mean * share_of_batch

    # Plug-ins may use these two under their released names.

    @property
    def layout(self) -> Mesh:
        return self.mesh

    @property
    def criterion(self) -> Callable[[Output, Labels], Tensor]:
        return self.workload.objective.criterion


class Trainer(ABC):
    """One way of parallelising. The worker looks after the clock, the data and the records."""

    setup: Setup
    #: What this rank needs of each batch.
    share: Share
    #: What this rank holds of the model.
    module: nn.Module
    #: The loss scaler, if it trains in fp16.
    scaler: torch.amp.GradScaler | None = None
    #: The seconds that each batch took, if it runs inference.
    latencies: Sequence[float] = ()
    #: Whether it materialises the weights that it needs by itself. See workloads/deferred.py.
    takes_deferred_weights = False
    #: Whether it wants its batches on the CPU, because it moves them to its device by itself.
    takes_batches_on_host = False

    @abstractmethod
    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        """Make one update for each batch, and call `on_update` after each."""

    @abstractmethod
    def predict(self, batch: Batch) -> Output | None:
        """The output for this rank's samples of a held-out batch, or None if it has none."""

    @abstractmethod
    def share_buffers(self) -> None:
        """Give every replica the first replica's BatchNorm statistics."""

    def states(self) -> dict[int, State]:
        """The state of each stage on this rank, in whole tensors rather than shards or slices.

        All ranks call this together, so it may communicate. Only the first tensor slice's answer
        is used.
        """
        return {0: self.module.state_dict()}

    def states_to_save(self, is_wanted: bool) -> dict[int, State]:
        """The same as `states`. A rank whose answer is not wanted need not keep what it gathers."""
        return self.states()

    def engine_figures(self) -> Outcome:
        """What an inference engine adds to the result, such as its version."""
        return Outcome()

    def snapshot(self) -> Snapshot:
        """What the updates have changed on this rank, such as weights and the optimiser's state.

        Only `save_every` needs this. All ranks call it together, from within `on_update`. The
        worker itself keeps the module's buffers and the random generators.
        """
        raise NotImplementedError(f"{type(self).__name__} has no `snapshot`, so it cannot resume")

    def restore(self, saved: Snapshot) -> None:
        """Go back to this rank's snapshot. It is called at a drain, after at least one update."""
        raise NotImplementedError(f"{type(self).__name__} has no `restore`, so it cannot resume")


def trainer_class(implementation: str) -> Any:
    """Import an implementation's trainer. Raises `Unavailable` if its package is missing."""
    description = IMPLEMENTATIONS.get(implementation)
    if description is None:
        raise Unavailable(f"the package that adds {implementation} is not installed there")
    try:
        return resolve_name(description.trainer)
    except ImportError as error:
        package = description.package or implementation
        raise Unavailable(f"{package} is not installed there ({one_line(error)})") from None


def model_for(config: Config, workload: Workload, seed: int) -> nn.Module:
    """The initial model, in the form that this configuration's trainer takes."""
    model = workload.build_deferred(seed)
    can_wait = getattr(trainer_class(config.implementation), "takes_deferred_weights", False)
    # Channels-last has to be tried on real weights.
    if not can_wait or tuning.suits_channels_last(config, model, workload.data):
        deferred.materialise(model.parameters())
    return model


def optimizer(
    config: Config, parameters: list[Any], fused: bool, epsilon: float = 1e-8
) -> torch.optim.Optimizer:
    # A stage may have no parameters. torch refuses an empty list, but accepts an empty group.
    groups = [{"params": parameters}]
    common: dict[str, Any] = {
        "lr": config.lr,
        "weight_decay": config.weight_decay,
        # False would also rule out the multi-tensor step, which is torch's default on a GPU.
        "fused": True if fused else None,
    }
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=(config.momentum, 0.999), eps=epsilon, **common)
    return torch.optim.SGD(groups, momentum=config.momentum, **common)


def autocast(config: Config) -> AbstractContextManager:
    """The context of a forward pass. It does nothing in fp32."""
    if config.precision == "fp32":
        return nullcontext()
    if config.precision not in ("bf16", "fp16"):
        raise Unsupported(f"torch's autocast has no {config.precision}")
    if config.device == "cuda" and config.precision == "bf16":
        recurrent.keep_in_bf16()
    return torch.autocast(
        config.device,
        dtype=torch.float16 if config.precision == "fp16" else torch.bfloat16,
        # A cached 16-bit copy of a weight would outlive the version that it was made from.
        cache_enabled=False,
    )


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def step(
    optimizer: torch.optim.Optimizer, lr: float, scaler: torch.amp.GradScaler | None = None
) -> None:
    """Update the weights at this learning rate, and clear their gradients."""
    set_lr(optimizer, lr)
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()
    optimizer.zero_grad()
