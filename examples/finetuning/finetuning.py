"""Fine-tuning on rare classes: a frozen backbone, an overridden `train` and class weights."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

FREQUENCIES = torch.tensor([0.8, 0.15, 0.05])


class FineTuned(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        # A real one would load its weights here.
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AvgPool2d(6), nn.Flatten()
        ).requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, classes))

    def train(self, mode: bool = True) -> Self:
        """The backbone's BatchNorm keeps the statistics that it came with."""
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))


def model(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return FineTuned(num_classes)


def images(count: int) -> TensorDataset:
    """The class is the channel that is brightest."""
    labels = torch.multinomial(FREQUENCIES, count, replacement=True)
    return TensorDataset(
        torch.randn(count, 3, 8, 8) + 2 * torch.eye(3)[labels, :, None, None], labels
    )


def data() -> dict[str, object]:
    loss = nn.CrossEntropyLoss(weight=1 / FREQUENCIES)
    return {"train": images(256), "held_out": images(75), "loss": loss}
