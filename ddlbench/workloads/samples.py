"""Reading samples inside a job, from each form that a prepared dataset can have.

A reader gets the samples' ids and their `draws`: a row of uniform random numbers for each sample.
Those are all the randomness that it may use.
"""

import math
import os
import struct
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from ddlbench.core.behaviour import PADDING_LABEL
from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads import bitdepth, images
from ddlbench.workloads.copies import take

DRAWS_PER_SAMPLE = 5
#: A larger array is mapped into memory rather than read.
IN_MEMORY_BYTES = 2**30
#: Inputs up to this size are kept on the GPU.
ON_DEVICE_BYTES = 2**28
#: The size of the pool that synthetic samples are cut from.
SYNTHETIC_POOL_BYTES = 2**24
#: Of the header before each member of a zip archive: its method of compression, and the lengths of
#: its name and of its extra field.
_ZIP_HEADER = struct.Struct("<8xH16xHH")


@dataclass
class Samples:
    """The training set or the held-out set of a dataset."""

    data: Data
    folder: Path
    training: bool
    seed: int

    def read(
        self, ids: np.ndarray, draws: np.ndarray, wants_inputs: bool, wants_labels: bool
    ) -> tuple[Any, Tensor | None]:
        """The inputs and the labels of these samples. What is not wanted is not read."""
        inputs: Any = None
        labels = None
        if wants_inputs:
            inputs = self.inputs(ids, draws)
            if self.data.has_named_inputs:
                targets = torch.from_numpy(self.labels(ids, draws).astype(np.int64))
                inputs = named_inputs(self.data, inputs, *self.masks(ids), targets)
            elif self.data.is_pixels:
                inputs = inputs.permute(0, 3, 1, 2)
            elif self.data.channels_moved:
                channels, height, width = self.data.shape
                inputs = inputs.view(len(ids), height, width, channels).permute(0, 3, 1, 2)
        if wants_labels:
            stored = self.labels(ids, draws)
            is_target = stored.dtype.kind == "f"
            labels = torch.from_numpy(stored.astype(np.float32 if is_target else np.int64))
        return inputs, labels

    def resident_bytes(self) -> int:
        """How much `keep_on` holds on the device."""
        return 0

    def keep_on(self, device: torch.device) -> None:
        """Hold the inputs on the device from now on, if they are small enough."""

    def inputs(self, ids: np.ndarray, draws: np.ndarray) -> Tensor:
        """The inputs, each in the data's stored shape."""
        raise NotImplementedError

    def labels(self, ids: np.ndarray, draws: np.ndarray) -> np.ndarray:
        return self._all_labels[ids]

    def masks(self, ids: np.ndarray) -> tuple[Tensor, Tensor]:
        """The attention mask and the token types of these texts."""
        mask = torch.ones(len(ids), *self.data.shape, dtype=torch.int64)
        return mask, torch.zeros_like(mask)

    def tokens(self, ids: np.ndarray) -> int:
        """How many tokens these texts and their target texts have, not counting padding."""
        targets = self.data.label_shape[0] if self.data.has_target_texts else 0
        return len(ids) * (self.data.shape[0] + targets)

    def array(self, name: str) -> np.ndarray:
        split = "train" if self.training else "test"
        path = self.folder / f"{name}_{split}.npy"
        return np.load(path, mmap_mode="c" if path.stat().st_size > IN_MEMORY_BYTES else None)

    @cached_property
    def _all_labels(self) -> np.ndarray:
        return self.array("y")


def named_inputs(
    data: Data, ids: Tensor, mask: Tensor, token_types: Tensor, labels: Tensor
) -> dict[str, Tensor]:
    """Padded texts as Hugging Face's models take them."""
    inputs = {"input_ids": ids, "attention_mask": mask}
    if data.encoding and data.encoding.has_token_types:
        inputs["token_type_ids"] = token_types
    if data.has_target_texts:
        inputs["labels"] = labels  # The model shifts them into its decoder's inputs.
    return inputs


class ArraySamples(Samples):
    def resident_bytes(self) -> int:
        return self._all_inputs.nbytes if self._all_inputs.nbytes <= ON_DEVICE_BYTES else 0

    def keep_on(self, device: torch.device) -> None:
        if self.resident_bytes():
            self._all_inputs = self._all_inputs.to(device)

    def inputs(self, ids: np.ndarray, draws: np.ndarray) -> Tensor:
        return take(self._all_inputs, ids)

    @cached_property
    def _all_inputs(self) -> Tensor:
        return torch.from_numpy(self.array("x"))


class SyntheticSamples(ArraySamples):
    """Each sample is a window, at a random place, on one pool of random values."""

    def inputs(self, ids: np.ndarray, draws: np.ndarray) -> Tensor:
        windows = self._all_inputs.unfold(0, math.prod(self.data.shape), 1)
        starts = (draws[:, 0] * len(windows)).astype(int)
        return take(windows, starts).view(len(ids), *self.data.stored_shape)

    def labels(self, ids: np.ndarray, draws: np.ndarray) -> np.ndarray:
        if not self.data.label_shape:
            return (draws[:, 1] * self.data.classes).astype(np.int64)
        size = math.prod(self.data.label_shape)
        windows = np.lib.stride_tricks.sliding_window_view(self._all_labels, size)
        starts = (draws[:, 1] * len(windows)).astype(int)
        return windows[starts].reshape(len(ids), *self.data.label_shape)

    @cached_property
    def _all_labels(self) -> np.ndarray:
        """The pool that masks, or targets for regression, are cut from."""
        size = math.prod(self.data.label_shape) + SYNTHETIC_POOL_BYTES // 16
        generator = np.random.default_rng([self.seed, 1])
        if self.data.metric == "rmse":
            return generator.standard_normal(size, dtype=np.float32)
        return generator.integers(self.data.classes, size=size, dtype=np.int32)

    @cached_property
    def _all_inputs(self) -> Tensor:
        """Data that is normalised is stored as bytes, words as ids, and other data as floats."""
        sample_size = math.prod(self.data.shape)
        generator = np.random.default_rng(self.seed)
        if self.data.vocabulary:
            size = sample_size + SYNTHETIC_POOL_BYTES // 8
            ids = generator.integers(1, self.data.vocabulary, size=size)
            if self.data.encoding:
                ids[ids == self.data.encoding.padding_id] = 0  # None of them is to be padding.
            return torch.from_numpy(ids)
        if self.data.mean is None:
            size = sample_size + SYNTHETIC_POOL_BYTES // 4
            return torch.from_numpy(generator.standard_normal(size, dtype=np.float32))
        size = sample_size + SYNTHETIC_POOL_BYTES
        return torch.from_numpy(generator.integers(256, size=size, dtype=np.uint8))


class TokenSamples(Samples):
    """Sequences from one stream of token ids. Data that has no location is synthetic."""

    def read(
        self, ids: np.ndarray, draws: np.ndarray, wants_inputs: bool, wants_labels: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        (length,) = self.data.shape
        # Each token's label is the next token, so a window has one token more than a sequence.
        windows = np.lib.stride_tricks.sliding_window_view(self._stream, length + 1)
        starts = ids * length if self.data.location else (draws[:, 0] * len(windows)).astype(int)
        tokens = torch.from_numpy(windows[starts].astype(np.int64))
        inputs = tokens[:, :-1] if wants_inputs else None
        labels = tokens[:, 1:] if wants_labels else None
        return inputs, labels

    @cached_property
    def _stream(self) -> np.ndarray:
        if self.data.location:
            return self.array("x")
        size = self.data.shape[0] + SYNTHETIC_POOL_BYTES // 4
        generator = np.random.default_rng(self.seed)
        return generator.integers(self.data.classes, size=size, dtype=np.int32)


class TextSamples(Samples):
    """Texts that have labels. Each is cut to the sequence length, or padded to it at its end.

    All texts are stored in one array. Text i lies from edge i to edge i + 1.
    """

    def inputs(self, ids: np.ndarray, draws: np.ndarray) -> Tensor:
        padding_id = self.data.encoding.padding_id if self.data.encoding else 0
        (length,) = self.data.shape
        return torch.from_numpy(self._padded("x", "edges", ids, length, padding_id))

    def labels(self, ids: np.ndarray, draws: np.ndarray) -> np.ndarray:
        if not self.data.has_target_texts:
            return super().labels(ids, draws)
        (length,) = self.data.label_shape
        return self._padded("y", "y_edges", ids, length, PADDING_LABEL)

    def masks(self, ids: np.ndarray) -> tuple[Tensor, Tensor]:
        (length,) = self.data.shape
        mask = torch.from_numpy(np.arange(length) < self._lengths("edges", ids)[:, None]).long()
        if not (self.data.encoding and self.data.encoding.has_token_types):
            return mask, torch.zeros_like(mask)
        return mask, torch.from_numpy(self._padded("types", "edges", ids, length, 0))

    def tokens(self, ids: np.ndarray) -> int:
        count = self._lengths("edges", ids).clip(max=self.data.shape[0]).sum()
        if self.data.has_target_texts:
            count += self._lengths("y_edges", ids).clip(max=self.data.label_shape[0]).sum()
        return int(count)

    def _padded(
        self, name: str, edges: str, ids: np.ndarray, length: int, padding: int
    ) -> np.ndarray:
        starts, stops = self._stored(edges)[ids], self._stored(edges)[ids + 1]
        places = starts[:, np.newaxis] + np.arange(length)
        is_token = places < stops[:, np.newaxis]
        if self.data.encoding and self.data.encoding.keeps_last_token:
            places[:, -1] = stops - 1
        batch = np.full(places.shape, padding, dtype=np.int64)
        batch[is_token] = self._stored(name)[places[is_token]]
        return batch

    def _lengths(self, edges: str, ids: np.ndarray) -> np.ndarray:
        return self._stored(edges)[ids + 1] - self._stored(edges)[ids]

    def _stored(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            self._arrays[name] = self.array(name)
        return self._arrays[name]

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {}


class FileSamples(Samples):
    """Image files in a folder or an archive, which are decoded when they are needed.

    Their names are kept in one array of bytes. A million Python strings would take far more memory.
    """

    def inputs(self, ids: np.ndarray, draws: np.ndarray) -> Tensor:
        batch = np.empty((len(ids), *self.data.stored_shape), dtype=np.uint8)
        scale = bitdepth.Scale(self.data.bit_depth, self.data.black_level)
        for place, sample_id in enumerate(ids):
            name, content = self._file(sample_id)
            augmentation = draws[place] if self.training else None
            planes = images.pixels(
                content, name, self.data.shape, self.data.augment, augmentation, scale
            )
            batch[place] = planes.transpose(1, 2, 0)
        return torch.from_numpy(batch)

    def _file(self, sample_id: int) -> tuple[str, bytes]:
        """A file's name for messages, and its content."""
        root = self.folder / (self.data.source or "")
        # A synthetic dataset has fewer files than samples, so its files repeat.
        name_start, name_stop, offset, size, *packing = self._index[sample_id % len(self._index)]
        # sources/tree.py explains these fields. An index that version 0.1.0 wrote lacks them.
        archive_length, zipped_size = packing or (0, 0)
        path = self._names[name_start:name_stop].tobytes()
        name = os.fsdecode(path)
        if offset < 0:  # It is not in an archive.
            return f"{root}/{name}", (root / name).read_bytes()
        where = f"{name} in {root}"
        with (root / os.fsdecode(path[:archive_length])).open("rb") as archive:
            archive.seek(offset)
            return where, _unzip(archive, zipped_size, where) if zipped_size else archive.read(size)

    @cached_property
    def _names(self) -> np.ndarray:
        return self.array("names")

    @cached_property
    def _index(self) -> np.ndarray:
        return self.array("index")


def _unzip(archive: IO[bytes], zipped_size: int, where: str) -> bytes:
    """The member that starts here. zipfile would keep the whole directory in every process."""
    try:
        method, name_length, extra_length = _ZIP_HEADER.unpack(archive.read(_ZIP_HEADER.size))
        archive.seek(name_length + extra_length, os.SEEK_CUR)
        content = archive.read(zipped_size)
        return zlib.decompress(content, wbits=-zlib.MAX_WBITS) if method else content
    except (struct.error, zlib.error) as error:
        raise InputError(f"{where} cannot be unpacked ({error})") from None


#: The reader for each `Data.kind`. userdata.py reads the samples of a dataset factory.
_READERS: dict[str, type[Samples]] = {
    "arrays": ArraySamples,
    "noise": SyntheticSamples,
    "tokens": TokenSamples,
    "texts": TextSamples,
    "files": FileSamples,
}


def open_split(data: Data, study: Path, training: bool, seed: int) -> Samples:
    return _READERS[data.kind](data, study / (data.location or ""), training, seed)
