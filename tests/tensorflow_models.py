"""Users' models for the tests of `tensorflow`: some that it takes, and some that it must not."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset


class Everything(nn.Module):
    """It has each operation that no built-in model has, and each trap that can be translated."""

    def __init__(self, shape, classes):
        super().__init__()
        self.stem = nn.Conv2d(shape[0], 4, (3, 5), stride=(1, 2), padding=(1, 2))
        self.norm = nn.BatchNorm2d(4, momentum=0.3, eps=1e-6)
        self.frozen_norm = nn.BatchNorm2d(4).requires_grad_(False)
        self.frozen_norm.running_mean.normal_()
        self.grouped = nn.Conv2d(4, 4, 3, padding="same", groups=2)
        self.doubling = nn.Conv2d(4, 8, 3, stride=2, padding=1, groups=4, bias=False)
        self.gate = nn.Conv2d(8, 8, 1)
        self.first = nn.Linear(16 * 3 * 2, 6)
        self.flat_norm = nn.BatchNorm1d(6, affine=False)
        self.second, self.tied = nn.Linear(6, 6), nn.Linear(6, 6)
        self.tied.weight = self.second.weight
        self.second.bias.requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.last = nn.Linear(6 + 16 + 16 * 3 * 2, classes)

    def train(self, mode=True):
        super().train(mode)
        self.frozen_norm.eval()
        return self

    def forward(self, x):
        x = self.norm(self.stem(x / 2 - 0.1))
        same = x = self.frozen_norm(F.dropout2d(x, 0.2, self.training))
        x += self.grouped(torch.tanh(x))
        F.relu(x, inplace=True)
        x = self.doubling(self.norm(F.max_pool2d(same, 3, 2, 1, ceil_mode=True)))
        x = x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()
        x = torch.cat([F.silu(x), F.avg_pool2d(x, 3, 1, 1)], dim=1)
        x = F.adaptive_avg_pool2d(x, (3, 2))
        hidden = self.first(F.dropout(x.reshape(x.size(0), -1), training=self.training))
        hidden = self.tied(F.gelu(self.second(self.flat_norm(hidden))))
        output = self.last(torch.cat([hidden, x.mean([-1, -2]), x.flatten(1)], 1))
        return F.log_softmax(output, dim=1) if self.training else 1 - output


def everything(shape, classes):
    return Everything(shape, classes)


class Excited(nn.Module):
    """It has squeeze-and-excitation as it is usually written, and the rarer activations."""

    def __init__(self, shape, classes):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(shape[0], 4, 3), nn.LeakyReLU(0.1, inplace=True))
        self.gate = nn.Sequential(nn.Linear(4, 3), nn.ELU(), nn.Linear(3, 4), nn.Sigmoid())
        self.swish = nn.Hardswish()
        self.last = nn.Linear(4 * (shape[1] - 2) * (shape[2] - 2), classes)

    def forward(self, x):
        x = self.stem(x)
        samples, channels, _, _ = x.size()
        gate = self.gate(x.mean((2, 3))).view(samples, channels, 1, 1)
        x = self.swish(9 * x * gate.expand_as(x) - 2) + F.leaky_relu(x, 1.5) * gate
        return self.last(torch.div(x, 3).flatten(1))


def excited(shape, classes):
    return Excited(shape, classes)


def without_statistics(shape, classes):
    return nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), *perceptron(shape, classes))


def small(shape, classes):
    return nn.Sequential(
        nn.Conv2d(shape[0], 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(4 * (shape[1] // 2) * (shape[2] // 2), classes),
    )


def perceptron(shape, classes):
    layers = [nn.Linear(torch.Size(shape).numel(), 8), nn.ReLU(), nn.Linear(8, classes)]
    return nn.Sequential(nn.Flatten(), *layers)


def _with(layer):
    """A model that would be fine without this layer, which keeps three channels."""
    return lambda shape, classes: nn.Sequential(
        nn.Conv2d(shape[0], 3, 1),
        layer(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(3, classes),
    )


class _Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _hooked(register):
    layer = nn.Conv2d(3, 3, 1)
    register(layer)
    return layer


def _changed_through_a_view(x):
    x.flatten(1).relu_()
    return x


group_norm = _with(lambda: nn.GroupNorm(1, 3))
dilated = _with(lambda: nn.Conv2d(3, 3, 3, dilation=2))
reflecting = _with(lambda: nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"))
ceiling = _with(lambda: nn.AvgPool2d(2, ceil_mode=True))
cumulative = _with(lambda: nn.BatchNorm2d(3, momentum=None))
weight_norm = _with(lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 3, 1)))
forward_hook = _with(lambda: _hooked(lambda it: it.register_forward_hook(lambda m, x, y: 2 * y)))
gradient_hook = _with(lambda: _hooked(lambda it: it.weight.register_hook(torch.neg)))
scaled_elu = _with(lambda: nn.ELU(0.5))
rounded = _with(lambda: _Calls(lambda x: x.div(2, rounding_mode="floor")))
sine = _with(lambda: _Calls(torch.sin))
scaled_sum = _with(lambda: _Calls(lambda x: torch.add(x, x, alpha=2)))
detached = _with(lambda: _Calls(lambda x: x + x.detach()))
branching = _with(lambda: _Calls(lambda x: x if x.sum() > 0 else -x))
through_view = _with(lambda: _Calls(_changed_through_a_view))


def _images(loss=None, ignored=0):
    def dataset():
        generator = torch.Generator().manual_seed(0)
        images = torch.randn(53, 3, 6, 6, generator=generator)
        labels = torch.arange(53) % 4
        labels[3 : 3 + ignored] = -100
        samples = TensorDataset(images, labels)
        return {"train": samples, "held_out": samples} | ({"loss": loss} if loss else {})

    return dataset


def focal(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none").square().mean()


partly_labelled = _images(nn.CrossEntropyLoss(), ignored=20)
smoothed = _images(nn.CrossEntropyLoss(label_smoothing=0.1))
weighted = _images(nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4])))
ignoring = _images(nn.CrossEntropyLoss(ignore_index=0))
own_loss = _images(focal)
