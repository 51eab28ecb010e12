"""The datasets, recipes and models that ddlbench knows by name. No torch."""

import math
from dataclasses import dataclass, replace

from ddlbench.core.config import Config
from ddlbench.core.data import Data


@dataclass(frozen=True)
class Recipe:
    """The optimiser's settings, and how long and how well a convergence run trains by default."""

    batch_size: int
    lr: float
    momentum: float
    weight_decay: float
    schedule: str
    epochs: int
    target: float | None = None
    lr_batch: int | None = None  # if set, lr is for this batch and scales with the global one
    optimizer: str = "sgd"

    def under(self, optimizer: str) -> "Recipe":
        """One optimiser's settings do not suit the other."""
        if optimizer == self.optimizer:
            return self
        lr, decay = (0.001, 0.01) if optimizer == "adamw" else (0.1, 0.0)
        return replace(
            self, optimizer=optimizer, lr=lr, momentum=0.9, weight_decay=decay, lr_batch=None
        )


RECIPES = {
    "plain": Recipe(64, 0.01, 0.9, 0.0, "constant", epochs=10),
    "mnist-5k": Recipe(64, 0.015, 0.9, 0.0, "cosine", epochs=4, target=0.93),
    "mnist": Recipe(128, 0.01, 0.5, 0.0, "constant", epochs=10, target=0.98),
    "fashion-mnist": Recipe(64, 0.02, 0.9, 5e-4, "cosine", epochs=4, target=0.89),
    "cifar10": Recipe(64, 0.1, 0.9, 5e-4, "cosine", epochs=30, target=0.8),
    "imagenet": Recipe(32, 0.1, 0.9, 1e-4, "step", epochs=90, target=0.7, lr_batch=256),
    "highres": Recipe(32, 0.1, 0.9, 1e-4, "step", epochs=3, lr_batch=256),
    "text": Recipe(16, 0.001, 0.9, 0.01, "cosine", epochs=3, optimizer="adamw"),
    "wikitext2": Recipe(32, 0.001, 0.9, 0.01, "cosine", epochs=10, target=200, optimizer="adamw"),
}

_MNIST = Data("arrays", [1, 28, 28], 10, 60_000, 10_000, "", "mnist", "none", [0.1307], [0.3081])
_IMAGENET = Data(
    "files", [3, 224, 224], 1000, 1_281_167, 50_000, "", "imagenet", "resized_crop",
    [0.485, 0.456, 0.406], [0.229, 0.224, 0.225],
)  # fmt: skip
#: As it is stored, a text's samples are its tokens; `Data.in_sequences` makes them sequences.
TEXT = Data(
    "tokens", [1], 0, 0, 0, "", "text", dtype="int64", metric="perplexity", higher_is_better=False
)
SEQUENCE_LENGTH = 70
#: As published. What is found on disk is compared with these.
DATASETS = {
    "mnist-5k": replace(_MNIST, train=4000, held_out=1000, recipe="mnist-5k"),
    "mnist": _MNIST,
    "fashion-mnist": replace(_MNIST, recipe="fashion-mnist", mean=[0.2860], std=[0.3530]),
    "cifar10": Data(
        "arrays", [3, 32, 32], 10, 50_000, 10_000, "", "cifar10", "crop",
        [0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010],
    ),
    "imagenet": _IMAGENET,
    "highres": replace(
        _IMAGENET, kind="noise", shape=[3, 512, 512], train=50_000, held_out=10_000,
        recipe="highres", augment="none",
    ),
    "wikitext2": replace(
        TEXT, classes=33_278, train=2_088_627, held_out=217_645, recipe="wikitext2"
    ),
    "tokens": replace(TEXT, classes=50_257, train=10**7, held_out=10**5),
}  # fmt: skip
ONLY_NOISE = ("highres", "tokens")
#: What `datasets: all` means.
IMAGE_DATASETS = tuple(name for name, data in DATASETS.items() if data.kind != "tokens")

#: What `models: all` means.
MODELS = ("lenet", "resnet20", "resnet18", "resnet50", "resnet152", "vgg11", "vgg16", "mobilenetv2")
CIFAR_RESNETS = tuple(f"resnet{depth}" for depth in (20, 32, 44, 56, 110))
RESNETS = tuple(f"resnet{depth}" for depth in (18, 34, 50, 101, 152))
VGGS = tuple(f"vgg{depth}{norm}" for depth in (11, 13, 16, 19) for norm in ("", "_bn"))
LANGUAGE_MODELS = ("lstm", "gpt-tiny", "gpt2")
BUILT_IN_MODELS = tuple(dict.fromkeys(MODELS + CIFAR_RESNETS + RESNETS + VGGS + LANGUAGE_MODELS))


def learning_rate(config: Config, step: int, steps_per_epoch: int, total_steps: int) -> float:
    peak = config.peak_lr
    if config.schedule == "cosine":
        return peak * (1 + math.cos(math.pi * step / total_steps)) / 2
    if config.schedule == "step":  # Goyal et al. 2017
        epoch = step / steps_per_epoch
        start = min(config.lr, peak)
        ramp = start + (peak - start) * min(epoch / 5, 1)
        return ramp / 10 ** sum(epoch >= drop for drop in (30, 60, 80))
    return peak
