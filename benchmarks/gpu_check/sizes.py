"""How much work the parts do. The time that this takes is added up in __main__.py."""

import os
from dataclasses import dataclass, replace
from typing import Any

from ddlbench.core.data import Data
from ddlbench.workloads.catalog import DATASETS
from gpu_check.part import Settings

#: As in a study, a worker gets at most this many cores to feed its GPU.
_MOST_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class Size:
    model: str
    #: The dataset whose shape the samples have.
    like: str = "imagenet"
    precision: str = "bf16"
    batch_size: int = 64
    warmup_steps: int
    steps: int
    #: How often a ratio is measured, or how many runs are compared with their predictions.
    rounds: int = 2

    @property
    def noise(self) -> Data:
        return replace(DATASETS[self.like], kind="noise", augment="none")

    @property
    def keys(self) -> dict[str, Any]:
        """For `task_of`. A study allows TF32 too."""
        return {
            "precision": self.precision,
            "tf32": True,
            "batch_size": self.batch_size,
            "warmup_steps": self.warmup_steps,
            "steps": self.steps,
        }

    def __str__(self) -> str:
        return f"{self.model} in {self.precision}"


def of_bare_loop(settings: Settings) -> Size:
    """It needs about 3 GB. Its 392 steps would fit into its share even at 0.15 s each."""
    return _adapted(Size(model="resnet50", warmup_steps=3, steps=25, rounds=6), settings)


def of_tutorial(settings: Settings) -> Size:
    """The tutorial script always has this precision and batch size. It stays within one epoch."""
    size = Size(model="resnet18", like="cifar10", precision="fp32", warmup_steps=20, steps=500)
    return replace(_adapted(size, settings), batch_size=size.batch_size)


def of_predictions(settings: Settings) -> Size:
    """cuDNN searches again at each of a profile's five batch sizes, so the model has few shapes."""
    return _adapted(Size(model="resnet18", batch_size=128, warmup_steps=10, steps=100), settings)


def threads(workers: int) -> int:
    """A rank is pinned to this many cores. On one, its backward thread would have to share it."""
    return max(1, min(len(os.sched_getaffinity(0)) // workers, _MOST_THREADS))


def _adapted(size: Size, settings: Settings) -> Size:
    if size.precision == "bf16" and not settings.has_bf16:
        # The bare loop has no loss scaling for fp16. In fp32, such a GPU is many times slower.
        size = replace(
            size, precision="fp32", batch_size=size.batch_size // 2, steps=size.steps // 3
        )
    if settings.is_small:
        size = replace(
            size, model="lenet", like="cifar10", batch_size=4, warmup_steps=1, steps=3, rounds=1
        )
    return size
