"""Small models and losses that are put together from the features of real ones.

A generated file calls `model` and `data` with its own choice of features.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

TRAIN, HELD_OUT, WIDTH, CLASSES = 12, 7, 6, 3

MODEL_FEATURES = [
    "input hook",
    "output hook",
    "gradient mask",
    "backward hook",
    "frozen batch norm",
    "in-place view",
    "in-place input",
    "shared weight",
    "weight read elsewhere",
    "frozen layer",
    "unused layer",
    "routing",
    "scalar weight",
    "weight norm",
    "checkpoint",
    "second output",
]
LOSSES = ["default", "class weights", "padding", "smoothed padding", "sum and weight", "sum"]
#: With any of these, splitting the batch changes the update.
SPLIT_DEPENDENT = ["clamped gradient", "branch on the batch", "dice"]


class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = features
        self.first, self.second, self.third = (
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, CLASSES)
        if "frozen batch norm" in features:
            self.norm = nn.BatchNorm1d(WIDTH)
        if "routing" in features:
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(WIDTH))
        if "unused layer" in features:
            self.spare = nn.Linear(WIDTH, WIDTH)
        if "scalar weight" in features:
            self.temperature = nn.Parameter(torch.tensor(0.7))
        if "second output" in features:
            self.side = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        features = self.features
        if "in-place input" in features:
            x.mul_(0.5)
        hidden = early = self.first(x)
        if "frozen batch norm" in features:
            hidden = self.norm(hidden)
        if "checkpoint" in features:
            hidden = checkpoint(self.second, hidden, use_reentrant=False)
        else:
            hidden = self.second(hidden)
        if "in-place view" in features:
            hidden = hidden + 1
            hidden[:, :2].mul_(3)
        if "routing" in features:
            hidden = self.route(hidden, x.argmax(1))
        if "branch on the batch" in features and x[:, 0].mean() > 0:
            hidden = -hidden
        if "weight read elsewhere" in features:
            hidden = hidden @ self.second[0].weight
        logits = self.head(self.third(hidden))
        if "scalar weight" in features:
            logits = logits * self.temperature
        return (logits, self.side(early)) if "second output" in features else logits

    def route(self, hidden, chosen):
        """An expert that gets no samples is not called."""
        for expert in chosen.unique().tolist():
            rows = (chosen == expert).nonzero()[:, 0]
            hidden = hidden.index_add(0, rows, self.experts[expert](hidden[rows]))
        return hidden


class WithFrozenNorm(Net):
    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self


def model(features):
    net = WithFrozenNorm(features) if "frozen batch norm" in features else Net(features)
    if "shared weight" in features:
        net.third[0].weight = net.second[0].weight
    if "weight norm" in features:
        nn.utils.parametrizations.weight_norm(net.head)
    if "input hook" in features:
        net.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2 - 0.3,))
    if "output hook" in features:
        net.first.register_forward_hook(lambda _, inputs, output: output * 1.5)
    if "backward hook" in features:
        net.third.register_full_backward_hook(lambda _, incoming, outgoing: (incoming[0] / 2,))
    if "gradient mask" in features:
        net.first[0].weight.register_hook(lambda gradient: gradient.tril())
    if "clamped gradient" in features:
        net.head.bias.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    if "frozen layer" in features:
        net.second[0].bias.requires_grad_(False)
        net.first[0].bias.requires_grad_(False)
    return net


def samples(count, seed, features):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, WIDTH, generator=generator)
    labels = x[:, :CLASSES].argmax(1)
    if "padding" in features or "smoothed padding" in features:
        labels[torch.rand(count, generator=generator) < 0.5] = -100
    return x, labels


def loss_of_logits(features, logits, labels):
    if "class weights" in features:
        return functional.cross_entropy(logits, labels, weight=torch.tensor([1.0, 9.0, 0.2]))
    if "smoothed padding" in features:
        return functional.cross_entropy(logits, labels, label_smoothing=0.2)
    if "sum" in features:
        return functional.cross_entropy(logits, labels, reduction="sum") / TRAIN
    if "dice" in features:
        chances, wanted = logits.softmax(1), functional.one_hot(labels, CLASSES)
        return 1 - (2 * (chances * wanted).sum(0) / (chances + wanted).sum(0)).mean()
    return functional.cross_entropy(logits, labels)


def loss(features, output, labels):
    heads = output if "second output" in features else [output]
    if "sum and weight" in features:
        weights = 1 + 4 * labels
        losses = sum(functional.cross_entropy(it, labels, reduction="none") for it in heads)
        return (losses * weights).sum(), weights.sum()
    return sum(loss_of_logits(features, it, labels) / (1 + n) for n, it in enumerate(heads))


def data(features):
    train, held_out = samples(TRAIN, 1, features), samples(HELD_OUT, 2, features)
    sets = {"train": TensorDataset(*train), "held_out": TensorDataset(*held_out)}
    has_default_loss = "default" in features or "padding" in features
    if has_default_loss and "second output" not in features:
        return sets
    return sets | {"loss": lambda output, labels: loss(features, output, labels)}
