"""Lightning's Trainer with its DDP strategy. Lightning runs the loop, and reports each update."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import lightning
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from ddlbench.implementations import ddp
from ddlbench.implementations.base import OnUpdate, set_lr
from ddlbench.implementations.distributed import Distributed
from ddlbench.implementations.normaliser import scale_gradients
from ddlbench.implementations.world import World
from ddlbench.workloads.batches import Batch, Inputs, Labels


@dataclass
class _Pass:
    """One micro-batch, which Lightning calls a batch."""

    inputs: Inputs
    labels: Labels
    is_last: bool
    lr: float
    batch_weight: float

    def to(self, *_: Any, **__: Any) -> "_Pass":
        """It is on its device already. Without this, Lightning would take it apart to move it."""
        return self


class Lightning(Distributed):
    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        config, world = self.setup.config, self.setup.world
        strategy = DDPStrategy(
            cluster_environment=_ExistingRanks(world),
            process_group_backend=world.backend,
            **ddp.options(self.setup),
        )
        trainer = lightning.Trainer(
            accelerator=config.device,
            devices=config.workers_per_node,
            num_nodes=config.nodes,
            strategy=strategy,
            accumulate_grad_batches=self.share.microbatches,
            gradient_clip_val=config.clip,
            max_epochs=1,
            use_distributed_sampler=False,
            # Like every other implementation, it has no logger, progress bar or checkpoints.
            barebones=True,
        )
        world.expect("Lightning", trainer.global_rank, trainer.world_size)
        trainer.fit(_TrainingModule(self, on_update), self._passes(batches))
        self.module.to(world.device)  # Lightning has moved it to the CPU.

    def _passes(self, batches: Iterator[Batch]) -> Iterator[_Pass]:
        for batch in batches:
            for inputs, labels, is_last in self.microbatches(batch):
                yield _Pass(inputs, labels, is_last, batch.lr, batch.weight)


class _TrainingModule(lightning.LightningModule):
    def __init__(self, owner: Lightning, on_update: OnUpdate) -> None:
        super().__init__()
        self.owner = owner
        self.network = owner.network
        self.on_update = on_update
        self.losses: list[Tensor] = []

    def configure_optimizers(self) -> Any:
        return self.owner.optimizer

    def on_train_start(self) -> None:
        ddp.stop_logging_times(self.trainer.strategy.model)

    def training_step(self, microbatch: _Pass, index: int) -> Tensor:
        owner = self.owner
        set_lr(owner.optimizer, microbatch.lr)
        output = owner.forward(self.network, microbatch.inputs)
        loss = owner.normaliser.part(output, microbatch.labels, microbatch.batch_weight)
        self.losses.append(loss.detach())
        # The gradients have to be added up, but Lightning averages over replicas and passes.
        return loss * (owner.share.replicas * owner.share.microbatches)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        """Lightning calls this before it clips."""
        if self.owner.normaliser.is_needed:
            correction = self.owner.agree_on_correction()
            scale_gradients(self.parameters(), correction)
            self.losses = [loss * correction for loss in self.losses]

    def on_train_batch_end(self, outputs: Any, microbatch: _Pass, index: int) -> None:
        if microbatch.is_last:
            loss = sum(self.losses[1:], start=self.losses[0])
            self.losses.clear()
            self.trainer.should_stop = not self.on_update(loss)


class _ExistingRanks(LightningEnvironment):
    """The ranks exist already. Left to itself, Lightning would look at Slurm's variables."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world

    def node_rank(self) -> int:
        return self.world.node

    def teardown(self) -> None:
        """Lightning would remove WORLD_SIZE here, though it did not set it."""
