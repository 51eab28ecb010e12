"""A model whose forward pass takes a known time for each sample, in each of its two halves."""

import time

from torch import Tensor, nn

SECONDS = 0.0025


class Spin(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        samples = len(x)  # This cannot be traced, so the layer stays whole.
        until = time.perf_counter() + SECONDS * samples
        while time.perf_counter() < until and x.device.type != "meta":
            pass
        return x


def make(shape: tuple[int, ...], classes: int) -> nn.Module:
    first = nn.Linear(shape[0], 4), nn.Tanh(), Spin()
    return nn.Sequential(*first, nn.Linear(4, classes), Spin())
