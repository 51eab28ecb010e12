"""Segmentation: a dict of two outputs, a void label, and mean IoU."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

CLASSES = 3
VOID = 255


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU())
        self.auxiliary = nn.Conv2d(8, CLASSES, 1)
        self.head = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, CLASSES, 1))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.stem(images)
        return {"out": self.head(features), "aux": self.auxiliary(features)}


def model(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return Segmenter()


def scenes(count: int) -> TensorDataset:
    """A pixel's class is its brightest channel. Some rows of each scene have no label."""
    images = torch.randn(count, 3, 8, 8)
    is_void = torch.arange(8)[:, None] < torch.randint(8, (count, 1, 1))
    return TensorDataset(images, images.argmax(1).masked_fill(is_void, VOID))


def loss(output: dict[str, Tensor], masks: Tensor) -> Tensor:
    main = cross_entropy(output["out"], masks, ignore_index=VOID)
    return main + 0.4 * cross_entropy(output["aux"], masks, ignore_index=VOID)


def mean_iou(output: dict[str, Tensor], masks: Tensor) -> Tensor:
    is_labelled = masks != VOID
    predicted, wanted = output["out"].argmax(1)[is_labelled], masks[is_labelled]
    matrix = torch.bincount(wanted * CLASSES + predicted, minlength=CLASSES**2).view(CLASSES, -1)
    return (matrix.diag() / (matrix.sum(0) + matrix.sum(1) - matrix.diag())).mean()


def data() -> dict[str, object]:
    return {"train": scenes(256), "held_out": scenes(75), "loss": loss, "metric": mean_iou}
