"""A tiny generated workload. It checks an implementation where the study's model is too large."""

from dataclasses import dataclass, replace

from torch import nn

from ddlbench.core.data import Data, Model
from ddlbench.implementations.base import Setup
from ddlbench.workloads.userdata import seed_everything
from ddlbench.workloads.workload import Workload

_LAYERS_PER_BLOCK = 3


@dataclass(frozen=True)
class _Tiny(Workload):
    blocks: int = 2

    def build(self, seed: int) -> nn.Module:
        seed_everything(seed)
        blocks = [
            nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh())
            for _ in range(self.blocks)
        ]
        return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(4 * 3 * 3, 5))


def tiny(setup: Setup) -> Setup:
    """The same implementation and mesh, on a model that has a block for each stage."""
    config, mesh = setup.config, setup.mesh
    batch_size = few_samples(setup)
    data = Data(
        kind="noise",
        shape=[4, 3, 3],
        classes=5,
        train=batch_size * 1000,
        held_out=batch_size,
        fingerprint="tiny",
        recipe="plain",
    )
    workload = _Tiny(Model("tiny"), data, blocks=max(mesh.stages, 2))
    return replace(
        setup,
        config=replace(config, scaling="strong", batch_size=batch_size, sequence_length=None),
        workload=workload,
        model=workload.build(seed=0),
        mesh=replace(mesh, cuts=[_LAYERS_PER_BLOCK * stage for stage in range(1, mesh.stages)]),
        channels_last=config.tuned and setup.description.channels_last,
    )


def few_samples(setup: Setup) -> int:
    """A small batch that does not divide evenly, so that a wrongly weighted loss shows."""
    passes = setup.config.passes
    batch_size = passes * (2 * max(setup.mesh.replicas) + 1)
    if setup.description.rule.is_asynchronous and passes > 1:
        batch_size += 1  # These pipelines also take micro-batches of unequal sizes.
    return batch_size
