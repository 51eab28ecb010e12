"""A user's own models and datasets, for the tests of `ddlbench export`."""

from collections import namedtuple

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

WORDS, TAGS = 23, 4
Heads = namedtuple("Heads", ["first", "second"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.linear = nn.Linear(8, 8)
        self.dropout = nn.Dropout(0.2)

    def forward(self, x):
        return x + self.dropout(self.linear(self.norm(x)).tanh())


class Tied(nn.Module):
    """Its head is its embedding, and it has a weight outside its layers and one that is unused."""

    def __init__(self, shape, classes):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 8)
        self.offset = nn.Parameter(torch.randn(8))
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(8, WORDS)
        self.head.weight = self.embedding.weight

    def forward(self, words):
        return self.head(self.blocks(self.embedding(words) + self.offset))


class TwoHeads(nn.Module):
    """It can be traced, and takes two inputs."""

    def __init__(self, shape, classes):
        super().__init__()
        self.first = nn.Linear(6, 8)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.scale = nn.Parameter(torch.ones(8))
        self.head = nn.LazyLinear(4)

    def forward(self, a, b):
        x = self.first(torch.cat([a, b * torch.tensor([1.0, 2.0])], dim=1))
        for block in self.blocks:
            x = block(x)
        x = self.head(x * self.scale)
        return Heads(x[:, :3], x[..., 3].view(x.shape[0]))


def _sentences(lengths):
    return [torch.randint(WORDS, (length,)) for length in lengths]


def padded():
    """Samples that are dicts, with padding, and a loss that has class weights."""
    samples = []
    for number, words in enumerate(_sentences([6] * 60)):
        labels = words.roll(1)
        labels[1 + number % 5 :] = -100
        samples.append({"words": words, "labels": labels})
    weights = torch.rand(WORDS) + 0.5

    def loss(output, labels):
        return nn.functional.cross_entropy(output.transpose(1, 2), labels, weight=weights)

    return {"train": samples[:50], "held_out": samples[50:], "loss": loss}


def ragged():
    """Samples that need a `collate`, and a loss that returns a sum and a weight."""
    samples = [(words, words % TAGS) for words in _sentences([2, 5, 3, 7] * 15)]

    def collate(samples):
        words, tags = zip(*samples, strict=True)
        return pad_sequence(words, True), pad_sequence(tags, True, padding_value=-1)

    def loss(output, tags):
        is_real = tags >= 0
        return -output.log_softmax(-1)[is_real, tags[is_real]].sum(), is_real.sum()

    return {"train": samples[:50], "held_out": samples[50:], "loss": loss, "collate": collate}


class _Noisy:
    def __init__(self, count):
        self.points = torch.randn(count, 6)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index] + 0.1 * torch.randn(6)
        return (point[:4], point[4:]), int(point[:3].argmax())


def augmented():
    """Samples that are drawn at random, and a loss that takes the whole output."""

    def loss(output, labels):
        return nn.functional.cross_entropy(output.first, labels) + output.second.square().mean()

    def metric(output, labels):
        return (output.first.argmax(1) == labels).float()

    return _Noisy(50), _Noisy(10), loss, metric
