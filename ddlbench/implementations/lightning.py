"""Lightning's Trainer with its DDP strategy. The loop is Lightning's, and reports each update."""

from collections.abc import Iterator
from typing import Any

import lightning
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from ddlbench.implementations import ddp
from ddlbench.implementations.base import OnUpdate, set_lr
from ddlbench.implementations.distributed import Distributed
from ddlbench.implementations.world import World
from ddlbench.workloads.batches import Batch


class _Cluster(LightningEnvironment):
    """The ranks exist already. Lightning's own detection would look at Slurm's variables."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world

    def node_rank(self) -> int:
        return self.world.node

    def teardown(self) -> None:
        """WORLD_SIZE is not Lightning's to remove."""


class _Module(lightning.LightningModule):
    def __init__(self, owner: "Lightning", on_update: OnUpdate) -> None:
        super().__init__()
        self.network, self.owner, self.on_update = owner.network, owner, on_update
        self.losses: list[Tensor] = []

    def configure_optimizers(self) -> Any:
        return self.owner.optimizer

    def training_step(self, piece: tuple[Tensor, Tensor, bool, float], index: int) -> Tensor:
        (x, labels, _, lr), owner = piece, self.owner
        set_lr(owner.optimizer, lr)
        loss = owner.setup.loss(
            owner.forward(self.network, x), labels, owner.setup.config.global_batch
        )
        self.losses.append(loss.detach())
        return loss * (owner.share.replicas * len(owner.rows))  # it takes the mean over both

    def on_train_batch_end(self, outputs: Any, piece: Any, index: int) -> None:
        if piece[2]:
            self.trainer.should_stop = not self.on_update(sum(self.losses[1:], self.losses[0]))
            self.losses.clear()


class Lightning(Distributed):
    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        config, world = self.setup.config, self.setup.world
        strategy = DDPStrategy(
            cluster_environment=_Cluster(world),
            process_group_backend=world.backend,
            **ddp.options(self.setup),
        )
        trainer = lightning.Trainer(
            accelerator=config.device,
            devices=config.workers_per_node,
            num_nodes=config.nodes,
            strategy=strategy,
            accumulate_grad_batches=len(self.rows),
            gradient_clip_val=config.clip,
            max_epochs=1,
            use_distributed_sampler=False,
            barebones=True,  # no logger, progress bar or checkpoints, as for everyone else
        )
        world.expect("Lightning", trainer.global_rank, trainer.world_size)
        pieces = ((*piece, batch.lr) for batch in batches for piece in self.pieces(batch))
        trainer.fit(_Module(self, on_update), pieces)
        self.module.to(world.device)  # it has been moved to the CPU
