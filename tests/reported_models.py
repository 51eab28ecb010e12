"""Small versions of models with which people have reported trouble under these frameworks."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

TRAIN, HELD_OUT, WIDTH, CLASSES = 12, 7, 6, 3


def samples(count, seed):
    x = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :CLASSES].argmax(1)


def loss(output, labels):
    penalty = getattr(output, "penalty", torch.zeros(1)).mean()
    return functional.cross_entropy(getattr(output, "scores", output), labels) + penalty


def data():
    return TensorDataset(*samples(TRAIN, 1)), TensorDataset(*samples(HELD_OUT, 2)), loss


def block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


class Around(nn.Module):
    """A block, then the part that is of interest, then a head."""

    def __init__(self, shape=None, classes=None):
        super().__init__()
        self.first, self.middle, self.head = block(), self.part(), nn.Linear(WIDTH, CLASSES)

    def part(self):
        return block()

    def forward(self, x):
        return self.head(self.middle(self.first(x)))


class Siamese(Around):
    """BatchNorm is called twice before a backward pass."""

    def part(self):
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh())

    def forward(self, x):
        return self.head(self.middle(self.first(x)) - self.middle(self.first(x.flip(1))))


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.gate = block(), nn.Linear(WIDTH, 2)

    def forward(self, x):
        output = self.layers(x)
        self.penalty = self.gate(x).square().sum(1)
        return output


class KeptPenalty(Around):
    """A block keeps a term of the loss on itself, and the output is an object."""

    def part(self):
        return Router()

    def forward(self, x):
        return SimpleNamespace(scores=super().forward(x), penalty=self.middle.penalty)


class WeightNorm(Around):
    """The older form, which replaces the weight in a hook before each forward pass."""

    def part(self):
        return nn.Sequential(nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH)), nn.Tanh())


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH // 2 + 1, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.weight)


class ComplexWeights(Around):
    """As in a Fourier neural operator."""

    def part(self):
        return Spectral()


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(3), torch.arange(3.0)))
        self.register_buffer("is_kept", torch.arange(WIDTH) > 0)

    def forward(self, x):
        turned = torch.view_as_complex(x.unflatten(1, (3, 2))) * self.turns
        return torch.view_as_real(turned).flatten(1) * self.is_kept


class OddBuffers(Around):
    """Complex and boolean buffers, as rotary embeddings and causal masks have."""

    def part(self):
        return Rotation()


class Forces(Around):
    """The output is the gradient of an energy, in evaluation too."""

    def forward(self, x):
        x.requires_grad_()
        energy = super().forward(x).sum()
        return torch.autograd.grad(energy, x, create_graph=self.training)[0][:, :CLASSES]


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.detach().mean(0), 0.5)
        return x - self.centre


class MovingAverage(Around):
    """A buffer follows the batches, as a VQ-VAE's codebook does. Each replica has its own."""

    def part(self):
        return Codebook()


class Reentrant(Around):
    def forward(self, x):
        return self.head(checkpoint(self.middle, self.first(x), use_reentrant=True))


class Bucketed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, WIDTH, sparse=True)

    def forward(self, x):
        return self.embedding((10 * x[:, 0] + 20).long().clamp(0, 39)) + x


class Sparse(Around):
    def part(self):
        return Bucketed()


class ChangedView(Around):
    """A block returns a view, which is then changed in place."""

    def part(self):
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Unflatten(1, (2, -1)))

    def forward(self, x):
        hidden = self.middle(self.first(x))
        hidden += 1
        return self.head(hidden.flatten(1))
