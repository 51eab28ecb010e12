"""The datasets, recipes and models that ddlbench knows by name. It does not import torch."""

import math
from dataclasses import dataclass, replace

from ddlbench.core.config import Config
from ddlbench.core.data import BLEU, Data, Encoding, Model
from ddlbench.core.options import INVERSE_SQRT, LR_WARMUP


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A dataset's default settings for the optimiser, and for a run that trains to convergence."""

    optimizer: str = "sgd"
    batch_size: int
    lr: float
    #: If this is set, `lr` is meant for this batch size, and scales with the global batch.
    lr_batch: int | None = None
    momentum: float = 0.9
    weight_decay: float = 0.0
    schedule: str
    #: The steps of warm-up, if the schedule is inverse-sqrt.
    lr_warmup: int = 1000
    epochs: int
    #: The score that such a run should reach.
    target: float | None = None
    #: If this is set, the optimiser's settings suit only these models. Others get those of `plain`.
    models: tuple[str, ...] = ()

    def under(self, optimizer: str) -> "Recipe":
        """This recipe for the given optimiser. One optimiser's settings do not suit the other."""
        if optimizer == self.optimizer:
            return self
        recipe = replace(self, optimizer=optimizer, momentum=0.9, lr_batch=None)
        if optimizer == "adamw":
            return replace(recipe, lr=0.001, weight_decay=0.01)
        return replace(recipe, lr=0.1, weight_decay=0.0)


LINEAR_MODELS = ("logistic", "logistic-intercept", "linear")
_IMAGENET_RECIPE = Recipe(
    batch_size=32, lr=0.1, lr_batch=256, weight_decay=1e-4, schedule="step", epochs=90, target=0.7
)
_TEXT_RECIPE = Recipe(
    optimizer="adamw", batch_size=16, lr=0.001, weight_decay=0.01, schedule="cosine", epochs=3
)
RECIPES = {
    "plain": Recipe(batch_size=64, lr=0.01, schedule="constant", epochs=10),
    "mnist-5k": Recipe(batch_size=64, lr=0.015, schedule="cosine", epochs=4, target=0.93),
    "mnist": Recipe(
        batch_size=128, lr=0.01, momentum=0.5, schedule="constant", epochs=10, target=0.98
    ),
    "fashion-mnist": Recipe(
        batch_size=64, lr=0.02, weight_decay=5e-4, schedule="cosine", epochs=4, target=0.89
    ),
    "cifar10": Recipe(
        batch_size=64, lr=0.1, weight_decay=5e-4, schedule="cosine", epochs=30, target=0.8
    ),
    "imagenet": _IMAGENET_RECIPE,
    "highres": replace(_IMAGENET_RECIPE, epochs=3, target=None),
    "epsilon": Recipe(
        batch_size=100,
        lr=4,
        lr_batch=100,
        momentum=0,
        weight_decay=2.5e-6,
        schedule="cosine",
        epochs=20,
        target=0.89,
        models=LINEAR_MODELS,
    ),
    "text": _TEXT_RECIPE,
    "wikitext2": replace(_TEXT_RECIPE, batch_size=32, epochs=10, target=200),
}


_TRANSFORMER_RECIPE = Recipe(
    optimizer="adamw", batch_size=128, lr=0.0005, schedule=INVERSE_SQRT, epochs=10
)
_TINY_RECIPE = replace(_TRANSFORMER_RECIPE, batch_size=64, lr=0.004, lr_warmup=150, epochs=5)
#: Each translation model has a recipe of its own, and a number of subwords.
TRANSLATORS = {
    "transformer": (_TRANSFORMER_RECIPE, 32_000),
    "transformer-tiny": (_TINY_RECIPE, 4000),
    "gnmt": (replace(_TRANSFORMER_RECIPE, lr=0.002, lr_warmup=200, epochs=8), 32_000),
    "gnmt-tiny": (replace(_TINY_RECIPE, lr=0.01, lr_warmup=50), 4000),
}


def recipe_for(data: Data, model: Model, optimizer: str | None) -> Recipe:
    """The dataset's recipe, unless the model is a library's or has adapters.

    A rate that suits new weights would wreck pretrained ones, and few of today's architectures
    train well with SGD.
    """
    recipe = RECIPES[data.recipe]
    if recipe.models and model.name not in recipe.models:
        recipe = replace(
            RECIPES["plain"],
            batch_size=recipe.batch_size,
            epochs=recipe.epochs,
            target=recipe.target,
        )
    if model.is_built_in and model.name in TRANSLATORS:
        recipe, _ = TRANSLATORS[model.name]
    if model.library is None and not model.lora:
        return recipe.under(optimizer or recipe.optimizer)
    lr = 5e-5 if model.is_pretrained and not model.lora else 3e-4
    recipe = Recipe(
        optimizer="adamw",
        batch_size=8 if data.predicts_tokens else 32,
        lr=lr,
        weight_decay=0.01,
        schedule="cosine",
        epochs=3 if model.is_pretrained else recipe.epochs,
        target=recipe.target,
    )
    if optimizer == "sgd" and model.is_pretrained:
        return replace(recipe.under(optimizer), lr=20 * lr)
    return recipe.under(optimizer or recipe.optimizer)


_MNIST = Data(
    kind="arrays",
    shape=[1, 28, 28],
    classes=10,
    train=60_000,
    held_out=10_000,
    fingerprint="",
    recipe="mnist",
    mean=[0.1307],
    std=[0.3081],
)
_CIFAR10 = Data(
    kind="arrays",
    shape=[3, 32, 32],
    classes=10,
    train=50_000,
    held_out=10_000,
    fingerprint="",
    recipe="cifar10",
    augment="crop",
    mean=[0.4914, 0.4822, 0.4465],
    std=[0.2023, 0.1994, 0.2010],
)
_IMAGENET = Data(
    kind="files",
    shape=[3, 224, 224],
    classes=1000,
    train=1_281_167,
    held_out=50_000,
    fingerprint="",
    recipe="imagenet",
    augment="resized_crop",
    mean=[0.485, 0.456, 0.406],
    std=[0.229, 0.224, 0.225],
)
_EPSILON = Data(
    kind="arrays",
    shape=[2000],
    classes=2,
    train=400_000,
    held_out=100_000,
    fingerprint="",
    recipe="epsilon",
)
#: What all texts have in common. As a text is stored, each token is a sample.
#: `Data.in_sequences` groups them into sequences.
TEXT = Data(
    kind="tokens",
    shape=[1],
    classes=0,
    train=0,
    held_out=0,
    fingerprint="",
    recipe="text",
    dtype="int64",
    metric="perplexity",
    higher_is_better=False,
)
#: The default number of tokens in a sequence.
SEQUENCE_LENGTH = 70
HUGGING_FACE_SEQUENCE_LENGTH = 128
#: Unless the study sets `sequence_length`, longer texts with labels are cut to this many tokens.
LONGEST_DEFAULT_TEXT = 256
#: The tokens in a synthetic sentence, and the most that decoding reads or writes of one.
SYNTHETIC_SENTENCE_LENGTH = 32
LONGEST_TRANSLATION = 1024
TOY_TRANSLATION = "toy-translation"

#: The datasets as they are published. What is found on disk is compared with these.
DATASETS = {
    "mnist-5k": replace(_MNIST, train=4000, held_out=1000, recipe="mnist-5k"),
    "mnist": _MNIST,
    "fashion-mnist": replace(_MNIST, recipe="fashion-mnist", mean=[0.2860], std=[0.3530]),
    "cifar10": _CIFAR10,
    "imagenet": _IMAGENET,
    "highres": replace(
        _IMAGENET,
        kind="noise",
        shape=[3, 512, 512],
        train=50_000,
        held_out=10_000,
        recipe="highres",
        augment="none",
    ),
    "epsilon": _EPSILON,
    "acoustic-frames": replace(_EPSILON, kind="noise", shape=[540], classes=8192, recipe="plain"),
    "wikitext2": replace(
        TEXT, classes=33_278, train=2_088_627, held_out=217_645, recipe="wikitext2"
    ),
    "tokens": replace(TEXT, classes=50_257, train=10**7, held_out=10**5),
    TOY_TRANSLATION: replace(
        TEXT,
        kind="texts",
        shape=[10],
        label_shape=[10],
        classes=198,
        vocabulary=198,
        encoding=Encoding(),
        train=8000,
        held_out=200,
        metric=BLEU,
        higher_is_better=True,
    ),
}
#: The datasets that exist only as synthetic data.
ONLY_SYNTHETIC = ("highres", "acoustic-frames", "tokens")
#: What `datasets: all` means.
IMAGE_DATASETS = tuple(name for name, data in DATASETS.items() if data.is_pixels)

#: What `models: all` means.
MODELS = ("lenet", "resnet20", "resnet18", "resnet50", "resnet152", "vgg11", "vgg16", "mobilenetv2")
#: The width of each one's hidden layer. The wide one is heavy in weights, as AlexNet and VGG are.
LENETS = {"lenet": 128, "lenet-wide": 2560}
#: The widths of the hidden layers of DLBS's perceptrons.
PERCEPTRONS = {"deep-mnist": (2500, 2000, 1500, 1000, 500), "acoustic-model": (2048,) * 5}
#: These take a row of features.
ROW_MODELS = (*LINEAR_MODELS, *PERCEPTRONS)
#: The dataset for which a model was published, where that decides its size.
USUAL_DATASETS = {
    **dict.fromkeys(LINEAR_MODELS, "epsilon"),
    "deep-mnist": "mnist",
    "acoustic-model": "acoustic-frames",
}
#: What a plan says about a model.
MODEL_NOTES = {"logistic": ("It has no intercept, as in MLBench; logistic-intercept has one.",)}
OTHER_MODEL_NAMES = {
    "logistic-regression": "logistic",
    "logreg": "logistic",
    "linear-regression": "linear",
}
CIFAR_RESNETS = ("resnet20", "resnet32", "resnet44", "resnet56", "resnet110")
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
VGGS = ("vgg11", "vgg11_bn", "vgg13", "vgg13_bn", "vgg16", "vgg16_bn", "vgg19", "vgg19_bn")
LANGUAGE_MODELS = ("lstm", "gpt-tiny", "gpt2")
BUILT_IN_MODELS = tuple(
    dict.fromkeys(
        [
            *MODELS,
            *LENETS,
            *CIFAR_RESNETS,
            *RESNETS,
            *VGGS,
            *LANGUAGE_MODELS,
            *TRANSLATORS,
            *ROW_MODELS,
        ]
    )
)
HUB_PREFIX, TIMM_PREFIX = "hf://", "timm://"

# The `step` schedule is that of Goyal et al. (2017).
WARMUP_EPOCHS = 5
DROP_EPOCHS = (30, 60, 80)


def learning_rate(config: Config, step: int, steps_per_epoch: int, total_steps: int) -> float:
    peak = config.peak_lr
    if config.schedule == "cosine":
        return peak * (1 + math.cos(math.pi * step / total_steps)) / 2
    if config.schedule == INVERSE_SQRT:
        progress = (step + 1) / (config.value_of(LR_WARMUP) or Recipe.lr_warmup)
        return peak * min(progress, progress**-0.5)
    if config.schedule == "step":
        epoch = step / steps_per_epoch
        start = min(config.lr, peak)
        warmed_up = start + (peak - start) * min(epoch / WARMUP_EPOCHS, 1)
        drops = sum(epoch >= drop for drop in DROP_EPOCHS)
        return warmed_up / 10**drops
    return peak
