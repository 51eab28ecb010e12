"""The models, each written once. Below 224 pixels the classic families get a small-image form."""

import math
import random
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddlbench.core.data import Data, Model
from ddlbench.core.errors import InputError, Unsupported
from ddlbench.workloads import catalog, language, usercode

# torchvision is imported where it is used: it would add a second to every lenet run.


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # the CPU's alone, which is far cheaper


def torchvision_names() -> list[str]:
    from torchvision import models

    return models.list_models(models)


def build(model: Model, data: Data, seed: int) -> nn.Module:
    """The model with its initial weights, which depend on the seed alone."""
    factory = model.code and usercode.load(model.code)
    seed_everything(seed)
    shape = tuple(data.shape)
    if not factory and model.name in catalog.LANGUAGE_MODELS and data.kind != "tokens":
        raise Unsupported(f"{model.name} takes text")
    module = factory(shape, data.classes) if factory else _built_in(model.name, shape, data.classes)
    if not isinstance(module, nn.Module):
        raise InputError(f"{model.name} returned {type(module).__name__}, not a torch.nn.Module")
    if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
        with torch.no_grad():
            module.eval()(example(data, 2, next(module.parameters()).device))
    for name, parameter in module.named_parameters():
        # Horovod would decay unused weights, DDP would stop at them, and the baseline skips them.
        if name in model.unused:
            parameter.requires_grad_(False)
    return module.train()


def skeleton(model: Model, data: Data) -> nn.Module:
    """The model on meta tensors, which take no memory, if it can be built that way."""
    try:
        with torch.device("meta"):
            return build(model, data, seed=0)
    except (InputError, Unsupported):
        raise
    except Exception:
        return build(model, data, seed=0)


def example(data: Data, rows: int, device: torch.device | str) -> Tensor:
    dtype = getattr(torch, data.dtype)
    make = torch.randn if dtype.is_floating_point else torch.zeros
    return make(rows, *data.shape, dtype=dtype, device=device)


def logits(output: Any) -> Tensor:
    return getattr(output, "logits", output)


def _built_in(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    if name in catalog.LANGUAGE_MODELS:
        return language.build(name, shape[0], classes)
    if len(shape) != 3:
        raise Unsupported(f"{name} takes images (channels, height, width), not shape {shape}")
    channels, side = shape[0], min(shape[1:])
    if name == "lenet":
        return _lenet(shape, classes)
    if name in catalog.CIFAR_RESNETS:
        return _cifar_resnet(int(name.removeprefix("resnet")), channels, classes)
    if side < 224 and name in catalog.RESNETS:
        return _small_resnet(name, channels, classes)
    if side < 224 and name in catalog.VGGS:
        return _small_vgg(name, channels, side, classes)
    if side < 224 and name == "mobilenetv2":
        return _small_mobilenet(channels, classes)
    return _torchvision(name, classes)


def _torchvision(name: str, classes: int) -> Any:
    from torchvision.models import get_model

    # The loss is taken on the logits alone, so auxiliary heads would be dead weight.
    has_aux = name in ("googlenet", "inception_v3")
    options = {"aux_logits": False, "init_weights": True} if has_aux else {}
    return get_model(name.replace("mobilenetv2", "mobilenet_v2"), num_classes=classes, **options)


def _lenet(shape: tuple[int, ...], classes: int) -> nn.Module:
    channels, *sides = shape
    padding = 0 if min(sides) >= 28 else 2  # or little would be left of a smaller image
    height, width = (((side + 2 * padding - 4) // 2 + 2 * padding - 4) // 2 for side in sides)
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(channels, 16, 5, padding=padding),
            pool1=nn.MaxPool2d(2),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(16, 32, 5, padding=padding),
            pool2=nn.MaxPool2d(2),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            fc1=nn.Linear(32 * height * width, 128),
            relu3=nn.ReLU(),
            fc2=nn.Linear(128, classes),
        )
    )


def _classifier(features: nn.Module, width: int, classes: int) -> nn.Module:
    pool, linear = nn.AdaptiveAvgPool2d(1), nn.Linear(width, classes)
    return nn.Sequential(OrderedDict(features=features, pool=pool, flatten=nn.Flatten(), fc=linear))


def _he_initialised(module: nn.Module) -> nn.Module:
    """As torchvision initialises its convolutions. A deep VGG does not learn without it."""
    for conv in module.modules():
        if isinstance(conv, nn.Conv2d):
            nn.init.normal_(conv.weight, std=math.sqrt(2 / conv.weight[:, 0].numel()))
            if conv.bias is not None:
                nn.init.zeros_(conv.bias)
    return module


def _conv_norm(inputs: int, outputs: int, kernel: int, **options: Any) -> nn.Module:
    from torchvision.ops import Conv2dNormActivation

    return Conv2dNormActivation(inputs, outputs, kernel, **options)


def _small_resnet(name: str, channels: int, classes: int) -> nn.Module:
    model = _torchvision(name, classes)
    model.conv1 = _he_initialised(nn.Conv2d(channels, 64, 3, padding=1, bias=False))
    model.maxpool = nn.Identity()
    return model


def _cifar_resnet(depth: int, channels: int, classes: int) -> nn.Module:
    from torchvision.models.resnet import BasicBlock

    blocks, width = [_conv_norm(channels, 16, 3)], 16
    for planes in (16, 32, 64):
        for _ in range((depth - 2) // 6):
            stride = planes // width
            shortcut = None
            if stride > 1:
                shortcut = _conv_norm(width, planes, 1, stride=stride, activation_layer=None)
            blocks.append(BasicBlock(width, planes, stride, shortcut))
            width = planes
    return _classifier(_he_initialised(nn.Sequential(*blocks)), width, classes)


def _small_vgg(name: str, channels: int, side: int, classes: int) -> nn.Module:
    from torchvision.models.vgg import cfgs, make_layers

    plan = cfgs[{"11": "A", "13": "B", "16": "D", "19": "E"}[name[3:5]]]
    features = make_layers(plan if side >= 32 else plan[:-1], batch_norm=name.endswith("_bn"))
    features[0] = nn.Conv2d(channels, 64, 3, padding=1)
    return _classifier(_he_initialised(features), 512, classes)


class _InvertedResidual(nn.Module):
    """Unlike torchvision's block, it always expands, and is residual whenever its stride is 1."""

    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.conv = nn.Sequential(
            _conv_norm(inputs, hidden, 1),
            _conv_norm(hidden, hidden, 3, stride=stride, groups=hidden),
            _conv_norm(hidden, outputs, 1, activation_layer=None),
        )
        self.shortcut: nn.Module | None = nn.Identity() if stride == 1 else None
        if stride == 1 and inputs != outputs:
            self.shortcut = _conv_norm(inputs, outputs, 1, activation_layer=None)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) if self.shortcut is None else self.conv(x) + self.shortcut(x)


def _small_mobilenet(channels: int, classes: int) -> nn.Module:
    # Expansion, output channels, blocks, and the first block's stride.
    groups = [(1, 16, 1, 1), (6, 24, 2, 1), (6, 32, 3, 2), (6, 64, 4, 2)]
    groups += [(6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    blocks, width = [_conv_norm(channels, 32, 3)], 32
    for expansion, outputs, count, stride in groups:
        for index in range(count):
            blocks.append(_InvertedResidual(width, outputs, expansion, 1 if index else stride))
            width = outputs
    return _classifier(nn.Sequential(*blocks, _conv_norm(width, 1280, 1)), 1280, classes)
