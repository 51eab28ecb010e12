"""Reading samples inside a job, from each form that a prepared dataset can have.

`dice` holds five uniform numbers for each sample: all the randomness that it may use.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ddlbench.core.data import Code, Data
from ddlbench.core.errors import InputError
from ddlbench.workloads import images, usercode
from ddlbench.workloads.copies import take
from ddlbench.workloads.models import seed_everything

IN_MEMORY_BYTES = 2**30
ON_DEVICE_BYTES = 2**28
NOISE_BYTES = 2**24


@dataclass
class Samples:
    data: Data
    folder: Path
    training: bool
    seed: int

    def is_slow(self, inputs: bool, labels: bool) -> bool:
        """Whether reading this is work for loader processes."""
        return False

    def read(
        self, ids: np.ndarray, dice: np.ndarray, inputs: bool, labels: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        x = self.inputs(ids, dice) if inputs else None
        y = torch.from_numpy(self.labels(ids, dice).astype(np.int64)) if labels else None
        return x.permute(0, 3, 1, 2) if x is not None and self.data.is_pixels else x, y

    def keep_on(self, device: torch.device) -> None:
        """Hold the inputs on the device from now on, if they are few enough."""

    def inputs(self, ids: np.ndarray, dice: np.ndarray) -> Tensor:
        """Each in the data's stored shape."""
        raise NotImplementedError

    def labels(self, ids: np.ndarray, dice: np.ndarray) -> np.ndarray:
        return self._labels[ids]

    def array(self, name: str) -> np.ndarray:
        path = self.folder / f"{name}_{'train' if self.training else 'test'}.npy"
        return np.load(path, mmap_mode="c" if path.stat().st_size > IN_MEMORY_BYTES else None)

    @cached_property
    def _labels(self) -> np.ndarray:
        return self.array("y")


class Arrays(Samples):
    def keep_on(self, device: torch.device) -> None:
        if self._inputs.nbytes <= ON_DEVICE_BYTES:
            self._inputs = self._inputs.to(device)

    def inputs(self, ids: np.ndarray, dice: np.ndarray) -> Tensor:
        return take(self._inputs, ids)

    @cached_property
    def _inputs(self) -> Tensor:
        return torch.from_numpy(self.array("x"))


class Noise(Arrays):
    """Each sample is a window, at a random place, on one bounded pool of noise."""

    def inputs(self, ids: np.ndarray, dice: np.ndarray) -> Tensor:
        windows = self._inputs.unfold(0, math.prod(self.data.shape), 1)
        starts = (dice[:, 0] * len(windows)).astype(int)
        return take(windows, starts).view(len(ids), *self.data.stored_shape)

    def labels(self, ids: np.ndarray, dice: np.ndarray) -> np.ndarray:
        return dice[:, 1] * self.data.classes

    @cached_property
    def _inputs(self) -> Tensor:
        size, generator = math.prod(self.data.shape), np.random.default_rng(self.seed)
        if self.data.mean is None:
            return torch.from_numpy(generator.standard_normal(size + NOISE_BYTES // 4, dtype="f4"))
        return torch.from_numpy(generator.integers(256, size=size + NOISE_BYTES, dtype=np.uint8))


class Tokens(Samples):
    """Stretches of one stream of token numbers: a text's, or with no location, noise."""

    def read(
        self, ids: np.ndarray, dice: np.ndarray, inputs: bool, labels: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        (length,) = self.data.shape
        windows = np.lib.stride_tricks.sliding_window_view(self._stream, length + 1)
        starts = ids * length if self.data.location else (dice[:, 0] * len(windows)).astype(int)
        rows = torch.from_numpy(windows[starts].astype(np.int64))
        return rows[:, :-1] if inputs else None, rows[:, 1:] if labels else None

    @cached_property
    def _stream(self) -> np.ndarray:
        if self.data.location:
            return self.array("x")
        size = self.data.shape[0] + NOISE_BYTES // 4
        return np.random.default_rng(self.seed).integers(self.data.classes, size=size, dtype="i4")


class Files(Samples):
    """Image files, decoded on demand. The index is arrays: Python strings would cost far more."""

    def is_slow(self, inputs: bool, labels: bool) -> bool:
        return inputs

    def inputs(self, ids: np.ndarray, dice: np.ndarray) -> Tensor:
        batch = np.empty((len(ids), *self.data.stored_shape), dtype=np.uint8)
        for row, sample in enumerate(ids):
            name, content = self._file(sample)
            throw = dice[row] if self.training else None
            planes = images.pixels(content, name, self.data.shape, self.data.augment, throw)
            batch[row] = planes.transpose(1, 2, 0)
        return torch.from_numpy(batch)

    def _file(self, sample: int) -> tuple[str, bytes]:
        names, index, root = self._index
        start, stop, offset, size = index[sample % len(index)]  # a pool of noise files repeats
        name = os.fsdecode(names[start:stop].tobytes())
        if offset < 0:
            return f"{root}/{name}", (root / name).read_bytes()
        with root.open("rb") as archive:
            archive.seek(offset)
            return f"{name} in {root}", archive.read(size)

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray, Path]:
        return self.array("names"), self.array("index"), self.folder / (self.data.source or "")


class Factory(Samples):
    """A user's own torch Dataset."""

    def __init__(self, data: Data, folder: Path, training: bool, seed: int) -> None:
        super().__init__(data, folder, training, seed)
        own = own_data(data.code)
        self.dataset = own.train if training else own.held_out

    def is_slow(self, inputs: bool, labels: bool) -> bool:
        return inputs or labels  # also keeps the seeding below away from the model's dropout

    def read(
        self, ids: np.ndarray, dice: np.ndarray, inputs: bool, labels: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        if not (inputs or labels):
            return None, None
        seeds = dice[:, 0] * 2**32 if self.training else ids
        # A rank with no rows in the last held-out batch reads one, for the shapes.
        wanted = list(zip(ids, seeds, strict=True)) or [(0, 0)]
        pairs = [sample(self.dataset, int(index), int(seed)) for index, seed in wanted]
        x, y = (torch.stack(column)[: len(ids)] for column in zip(*pairs, strict=True))
        return x if inputs else None, y if labels else None


def open_split(data: Data, study: Path, training: bool, seed: int) -> Samples:
    kinds = {"arrays": Arrays, "noise": Noise, "tokens": Tokens, "files": Files, "factory": Factory}
    return kinds[data.kind](data, study / (data.location or ""), training, seed)


def criterion(data: Data) -> Callable[[Tensor, Tensor], Tensor]:
    if data.kind == "tokens":
        return lambda output, labels: cross_entropy(output.flatten(0, 1), labels.flatten())
    return own_data(data.code).loss


def accuracy(output: Tensor, labels: Tensor) -> Tensor:
    return output.argmax(1) == labels


@dataclass(frozen=True)
class OwnData:
    """What a dataset factory returns. Loss and metric give a batch's mean, or a value a sample."""

    train: Any
    held_out: Any
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    metric: Callable[[Tensor, Tensor], Any] = accuracy


def own_data(code: Code | None) -> OwnData:
    """With no code of the user's, there is only the default loss and metric."""
    return _call(usercode.load(code), code.reference) if code else OwnData(None, None)


@cache
def _call(factory: Callable[[], Any], reference: str) -> OwnData:
    seed_everything(0)  # a random split must be the same split on every rank
    parts = factory()
    if not isinstance(parts, tuple | list) or not 2 <= len(parts) <= 4:
        raise InputError(
            f"{reference} must return (train, held_out), then a loss and a metric if any"
        )
    given = dict(zip(OwnData.__dataclass_fields__, parts, strict=False))
    return OwnData(**{name: part for name, part in given.items() if part is not None})


def sample(dataset: Any, index: int, seed: int) -> tuple[Tensor, Tensor]:
    """Seeded, so that a user's random transforms do not depend on which rank runs them."""
    seed_everything(seed)
    inputs, label = dataset[index]
    label = torch.as_tensor(label)
    return torch.as_tensor(inputs), label if label.is_floating_point() else label.long()
