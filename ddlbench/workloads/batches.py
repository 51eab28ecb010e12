"""The stream of batches.

Order and augmentation are drawn for the whole global batch from (seed, epoch, step) and only then
sliced, so a sample looks the same whichever rank gets it, at any number of workers.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import DataLoader, Dataset

from ddlbench.core.data import Data
from ddlbench.core.mesh import Share
from ddlbench.workloads.copies import arranged, take, upload
from ddlbench.workloads.samples import open_split

PADDING = 4
#: What the model is called on, and what its output is compared with.
Inputs = Tensor
Labels = Tensor


@dataclass(frozen=True)
class Batch:
    """One rank's rows of a global batch. It has no tensors that the rank does not need."""

    inputs: Tensor | None
    labels: Tensor | None
    size: int  # of the global batch
    lr: float = 0.0
    until_drain: int = 0  # batches, this one included, before the next evaluation or the end

    @property
    def weight(self) -> float:
        """The weight of the whole global batch in the loss. See `objectives.Loss`."""
        return self.size


class Batches(Dataset):
    """A rank's share of every batch of one split, by step."""

    def __init__(
        self, data: Data, study: Path, training: bool, size: int, share: Share, seed: int
    ) -> None:
        self.data, self.training, self.size = data, training, size
        self.share, self.seed = share, seed
        self.samples = open_split(data, study, training, seed)
        self.count = data.train if training else data.held_out
        # Training drops the last partial batch; evaluation must not.
        self.per_epoch = self.count // size if training else -(-self.count // size)
        self._order: tuple[int, np.ndarray] = (-1, np.empty(0))
        self._rows = self._rows_of(size)

    def __getitem__(self, step: int) -> tuple[Tensor | None, Tensor | None, int]:
        epoch, index = divmod(step, self.per_epoch)
        ids = self._epoch_order(epoch)[index * self.size : (index + 1) * self.size]
        rows = self._rows if len(ids) == self.size else self._rows_of(len(ids))
        dice = np.random.default_rng([self.seed, epoch, index, 1]).random((len(ids), 5))[rows]
        inputs, labels = self.samples.read(ids[rows], dice, self.share.inputs, self.share.labels)
        if inputs is not None and self.training and self.data.augment == "crop":
            inputs = crop_and_flip(inputs, dice)
        return inputs, labels, len(ids)

    def stream(
        self,
        steps: int,
        devices: list[torch.device],
        loaders: int,
        dtype: torch.dtype,
        tuned: bool = False,
        channels_last: bool = False,
    ) -> Iterator[Batch]:
        """Inputs go to the first device and labels to the last. Pixels travel as bytes."""
        move: Callable[[Tensor, torch.device], Tensor] = upload if tuned else Tensor.to
        if tuned and devices[0].type != "cpu" and self.share.inputs:
            self.samples.keep_on(devices[0])
        source: Iterator = map(self.__getitem__, range(steps))
        if self.samples.is_slow(self.share.inputs, self.share.labels):
            loader = DataLoader(
                self,
                batch_size=None,
                sampler=range(steps),
                num_workers=loaders,
                pin_memory=tuned and devices[0].type == "cuda",
                multiprocessing_context="fork" if sys.platform == "linux" else None,
                generator=torch.Generator(),  # or it would draw from the model's random stream
            )
            source = iter(loader)
        if self.data.mean is not None and self.data.std is not None:
            # For every pixel, not every channel: a short innermost axis is slow to broadcast over.
            shape = self.data.shape
            mean, std = (
                torch.tensor(values).view(-1, *[1] * (len(shape) - 1)).expand(1, *shape)
                for values in (self.data.mean, self.data.std)
            )
            stored = torch.channels_last if self.data.is_pixels else torch.contiguous_format
            scale, shift = (
                move(values.to(dtype, memory_format=stored), devices[0])
                for values in (1 / (255 * std), mean / std)
            )
        for inputs, labels, size in source:
            if inputs is not None:
                inputs = move(inputs, devices[0])
                if self.data.mean is not None:
                    inputs = inputs.to(dtype).mul_(scale).sub_(shift)
                inputs = arranged(inputs, channels_last)
            if labels is not None:
                labels = move(labels, devices[-1])
            yield Batch(_floats_as(inputs, dtype), _floats_as(labels, dtype), size)

    def _rows_of(self, size: int) -> np.ndarray:
        return np.array([row for piece in self.share.pieces(size) for row in piece], dtype=int)

    def _epoch_order(self, epoch: int) -> np.ndarray:
        if self._order[0] != epoch:
            generator = np.random.default_rng([self.seed, epoch])
            order = generator.permutation(self.count) if self.training else np.arange(self.count)
            self._order = epoch, order
        return self._order[1]


def crop_and_flip(images: Tensor, dice: np.ndarray) -> Tensor:
    """Pad with black, crop at random and mirror half, for a whole batch of bytes at once."""
    count, _, height, width = images.shape
    each, (top, left) = np.arange(count), (dice[:, :2] * (2 * PADDING + 1)).astype(int).T
    padded = pad(images.permute(0, 2, 3, 1), [0, 0, *[PADDING] * 4])
    windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    crops = take(windows, each, top, left)
    mirrored = crops.permute(0, 3, 1, 2).flip(3).permute(0, 2, 3, 1)
    chosen = take(torch.cat([crops, mirrored]), each + count * (dice[:, 4] < 0.5))
    return chosen.permute(0, 3, 1, 2)


def _floats_as(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return tensor.to(dtype) if tensor is not None and tensor.is_floating_point() else tensor
