"""Regression on a table: two inputs, a loss that returns (sum, weight), and RMSE."""

import torch
from torch import Tensor, nn

REGIONS = 5


class Prices(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.region = nn.Embedding(REGIONS, 4)
        self.layers = nn.Sequential(nn.Linear(3 + 4, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, numbers: Tensor, region: Tensor) -> Tensor:
        return self.layers(torch.cat([numbers, self.region(region)], dim=1)).squeeze(1)


def model(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return Prices()


def row(index: int) -> tuple[tuple[Tensor, int], Tensor]:
    """Inputs that are a tuple are passed as `model(*inputs)`."""
    numbers, region = torch.randn(3), index % REGIONS
    return (numbers, region), numbers.sum() / 2 + region / 4


def loss(predicted: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """A weighted mean. Returning its two halves lets them be added up over the global batch."""
    weights = 1 + wanted.abs()
    return (weights * (predicted - wanted).square()).sum(), weights.sum()


def rmse(predicted: Tensor, wanted: Tensor) -> Tensor:
    return (predicted - wanted).square().mean().sqrt()


rmse.higher_is_better = False


def data() -> dict[str, object]:
    rows = [row(index) for index in range(331)]
    return {"train": rows[:256], "held_out": rows[256:], "loss": loss, "metric": rmse}
