"""The models that take a row of features: the linear ones, and the perceptrons.

Any other input, such as an image, is flattened into a row.
"""

import math
from collections import OrderedDict
from functools import partial

import torch
from torch import Tensor, nn

from ddlbench.core.data import Data
from ddlbench.core.errors import Unsupported
from ddlbench.core.options import REGRESSION
from ddlbench.workloads import catalog


def builder(name: str, data: Data) -> partial[nn.Module]:
    """The function that builds this model, with its arguments by name."""
    if data.is_text:
        raise Unsupported(f"{name} takes numbers or images, not text")
    if data.label_shape and data.objective != REGRESSION and not data.code:
        raise Unsupported(f"{name} gives one answer for a sample, not a mask")
    features = math.prod(data.shape)
    if name in catalog.PERCEPTRONS:
        hidden = catalog.PERCEPTRONS[name]
        return partial(_perceptron, features=features, hidden=hidden, outputs=data.classes)
    if name == "linear":
        return partial(_perceptron, features=features, hidden=(), outputs=data.classes)
    if data.objective == REGRESSION or math.prod(data.label_shape) > 1:
        raise Unsupported(f"{name} predicts a class; for other targets, set models: linear")
    has_intercept = name == "logistic-intercept"
    return partial(_logistic, features=features, classes=data.classes, has_intercept=has_intercept)


def _logistic(features: int, classes: int, has_intercept: bool) -> nn.Module:
    """Two classes share one vector of weights. More have a vector each, as in scikit-learn."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    layers["fc"] = nn.Linear(features, 1 if classes == 2 else classes, bias=has_intercept)
    if classes == 2:
        layers["logits"] = _TwoLogits()
    return nn.Sequential(layers)


class _TwoLogits(nn.Module):
    """The softmax of (0, z) gives the second class sigmoid(z).

    So the cross-entropy of these two logits is exactly the binary cross-entropy of z.
    """

    def forward(self, log_odds: Tensor) -> Tensor:
        return torch.cat([log_odds * 0, log_odds], dim=1)


def _perceptron(features: int, hidden: tuple[int, ...], outputs: int) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    for number, width in enumerate(hidden, start=1):
        layer = nn.Linear(features, width)
        # From torch's default weights, the signal fades through five layers, and learning stalls.
        nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        nn.init.zeros_(layer.bias)
        layers[f"fc{number}"] = layer
        layers[f"relu{number}"] = nn.ReLU()
        features = width
    layers["fc"] = nn.Linear(features, outputs)
    return nn.Sequential(layers)
