"""A tiny generated workload. It checks an implementation where the study's model is too large."""

from dataclasses import dataclass, replace

from torch import nn

from ddlbench.core.data import Data, Model
from ddlbench.core.options import BY_TRACE, TENSOR_PARALLEL
from ddlbench.implementations.base import Setup
from ddlbench.workloads import language
from ddlbench.workloads.catalog import TEXT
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


@dataclass(frozen=True)
class _TinyGPT(Workload):
    """Tensor parallelism needs a model that has a plan for it."""

    blocks: int = 2
    heads: int = 2

    def build(self, seed: int) -> nn.Module:
        seed_everything(seed)
        (length,) = self.data.shape
        size = language.DecoderSize(self.blocks, 4 * self.heads, self.heads, length)
        return language.decoder(size, length, self.data.classes)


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
    stages = mesh.stages * mesh.chunks
    by_blocks = BY_TRACE not in setup.description.cutters
    model = Model("tiny", is_cut_by_blocks=by_blocks)
    workload: Workload = _Tiny(model, data, blocks=max(stages, 2))
    if (config.value_of(TENSOR_PARALLEL) or 1) > 1:
        text = replace(TEXT, shape=[5], classes=11, train=data.train, held_out=data.held_out)
        workload = _TinyGPT(model, text, blocks=stages, heads=mesh.tensor)
    layers_per_block = 1 if by_blocks else _LAYERS_PER_BLOCK
    return replace(
        setup,
        config=replace(config, scaling="strong", batch_size=batch_size, sequence_length=None),
        workload=workload,
        model=workload.build(seed=0),
        mesh=replace(mesh, cuts=[layers_per_block * stage for stage in range(1, stages)]),
        channels_last=config.tuned and setup.description.channels_last,
    )


def few_samples(setup: Setup) -> int:
    """A small batch that does not divide evenly, so that a wrongly weighted loss shows."""
    passes = setup.config.passes
    batch_size = passes * (2 * max(setup.mesh.replicas) + 1)
    if setup.description.rule.is_asynchronous and passes > 1:
        batch_size += 1  # These pipelines also take micro-batches of unequal sizes.
    return batch_size
