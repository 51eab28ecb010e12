"""The image classifiers. For images under 224 pixels, the classic families have a smaller form.

torchvision is imported only where it is used, because it would add a second to every lenet run.
"""

import math
from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ddlbench.core.errors import Unsupported
from ddlbench.workloads import catalog

#: The size of image that torchvision's models are designed for.
_FULL_SIDE = 224
#: torchvision's letter for each depth of VGG.
_VGG_PLANS = {"vgg11": "A", "vgg13": "B", "vgg16": "D", "vgg19": "E"}


def build(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    return builder(name, shape, classes)()


def builder(name: str, shape: tuple[int, ...], classes: int) -> partial[nn.Module]:
    """The function that builds this model, with its arguments by name."""
    if len(shape) != 3:
        raise Unsupported(f"{name} takes images (channels, height, width), not shape {shape}")
    channels, height, width = shape
    side = min(height, width)
    sizes: dict[str, Any] = {"channels": channels, "classes": classes}
    if name in catalog.LENETS:
        return partial(_lenet, **sizes, height=height, width=width, hidden=catalog.LENETS[name])
    if name in catalog.CIFAR_RESNETS:
        return partial(_cifar_resnet, depth=int(name.removeprefix("resnet")), **sizes)
    if side < _FULL_SIDE and name in catalog.RESNETS:
        return partial(_small_resnet, name=name, **sizes)
    if side < _FULL_SIDE and name in catalog.VGGS:
        return partial(_small_vgg, name=name, side=side, **sizes)
    if side < _FULL_SIDE and name == "mobilenetv2":
        return partial(_small_mobilenet, **sizes)
    return partial(_torchvision, name=name, classes=classes)


def _torchvision(name: str, classes: int) -> Any:
    from torchvision.models import get_model

    # The loss is taken on the logits alone, so auxiliary heads would never be trained.
    has_auxiliary_heads = name in ("googlenet", "inception_v3")
    options = {"aux_logits": False, "init_weights": True} if has_auxiliary_heads else {}
    return get_model(name.replace("mobilenetv2", "mobilenet_v2"), num_classes=classes, **options)


def _lenet(channels: int, height: int, width: int, classes: int, hidden: int) -> nn.Module:
    # Without padding, little would be left of an image that is smaller than MNIST's.
    padding = 0 if min(height, width) >= 28 else 2

    def after_convolution_and_pooling(side: int) -> int:
        return (side + 2 * padding - 4) // 2

    for _ in range(2):
        height = after_convolution_and_pooling(height)
        width = after_convolution_and_pooling(width)
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(channels, 16, 5, padding=padding),
            pool1=nn.MaxPool2d(2),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(16, 32, 5, padding=padding),
            pool2=nn.MaxPool2d(2),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            fc1=nn.Linear(32 * height * width, hidden),
            relu3=nn.ReLU(),
            fc2=nn.Linear(hidden, classes),
        )
    )


def _small_resnet(name: str, channels: int, classes: int) -> nn.Module:
    """torchvision's ResNet, with a first layer that does not shrink the image."""
    model = _torchvision(name, classes)
    model.conv1 = _he_initialised(nn.Conv2d(channels, 64, 3, padding=1, bias=False))
    model.maxpool = nn.Identity()
    return model


def _cifar_resnet(depth: int, channels: int, classes: int) -> nn.Module:
    """The ResNets that He et al. (2016) trained on CIFAR-10: three groups of two-layer blocks."""
    from torchvision.models.resnet import BasicBlock

    width = 16
    blocks = [_conv_norm(channels, width, 3)]
    for group_width in (16, 32, 64):
        for _ in range((depth - 2) // 6):
            # The block that doubles the width also halves the image.
            stride = group_width // width
            shortcut = None
            if stride > 1:
                shortcut = _conv_norm(width, group_width, 1, stride=stride, activation_layer=None)
            blocks.append(BasicBlock(width, group_width, stride, shortcut))
            width = group_width
    return _classifier(_he_initialised(nn.Sequential(*blocks)), width, classes)


def _small_vgg(name: str, channels: int, side: int, classes: int) -> nn.Module:
    from torchvision.models.vgg import cfgs, make_layers

    plan = cfgs[_VGG_PLANS[name.removesuffix("_bn")]]
    if side < 32:
        plan = plan[:-1]  # The fifth pooling would leave nothing of the image.
    features = make_layers(plan, batch_norm=name.endswith("_bn"))
    features[0] = nn.Conv2d(channels, 64, 3, padding=1)
    return _classifier(_he_initialised(features), 512, classes)


class _MobileGroup(NamedTuple):
    expansion: int
    width: int
    blocks: int
    first_stride: int


_MOBILENET_GROUPS = (
    _MobileGroup(1, 16, 1, 1),
    _MobileGroup(6, 24, 2, 1),
    _MobileGroup(6, 32, 3, 2),
    _MobileGroup(6, 64, 4, 2),
    _MobileGroup(6, 96, 3, 1),
    _MobileGroup(6, 160, 3, 2),
    _MobileGroup(6, 320, 1, 1),
)


def _small_mobilenet(channels: int, classes: int) -> nn.Module:
    width = 32
    blocks = [_conv_norm(channels, width, 3)]
    for group in _MOBILENET_GROUPS:
        for index in range(group.blocks):
            stride = group.first_stride if index == 0 else 1
            blocks.append(_InvertedResidual(width, group.width, group.expansion, stride))
            width = group.width
    return _classifier(nn.Sequential(*blocks, _conv_norm(width, 1280, 1)), 1280, classes)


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


def _classifier(features: nn.Module, width: int, classes: int) -> nn.Module:
    return nn.Sequential(
        OrderedDict(
            features=features,
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(width, classes),
        )
    )


def _conv_norm(inputs: int, outputs: int, kernel: int, **options: Any) -> nn.Module:
    from torchvision.ops import Conv2dNormActivation

    return Conv2dNormActivation(inputs, outputs, kernel, **options)


def _he_initialised(model: nn.Module) -> nn.Module:
    """Initialise the convolutions as torchvision does. Without this, a deep VGG does not learn."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            fan_out = module.weight[:, 0].numel()
            nn.init.normal_(module.weight, std=math.sqrt(2 / fan_out))
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return model
