"""From LIBSVM files to the dense arrays that jobs read.

The number of features, and whether they count from 0 or 1, are known only when both files have been
read. Until then the rows wait in a temporary file, so that they never have to be in memory.
"""

import hashlib
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads.sources import splits
from ddlbench.workloads.sources.labels import (
    Labels,
    evident_objective,
    standard_labels,
    with_labels,
)
from ddlbench.workloads.sources.libsvm import parsing
from ddlbench.workloads.sources.tree import Folder

MOST_FEATURES = 100_000
#: The limit of both splits together, as dense floats. epsilon takes 3.7 GiB.
MOST_BYTES = 8 * 2**30
_FLOAT = np.dtype(np.float32)
_BLOCK_VALUES = 2**20
#: The usual learning rates are too high for features that are much larger.
_LARGE_FEATURE = 100


class _ParsedFile:
    """A file's labels, and its rows in a temporary file. It is refused as soon as it is too big."""

    def __init__(self, tree: Folder, name: str, earlier: "list[_ParsedFile]") -> None:
        self.name = name
        self.rows = 0
        self.has_index_0 = False
        self.last_index = -1
        self.largest_value = 0.0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._blocks = 0
        labels = []
        for block in parsing.blocks(tree, name):
            labels.append(block.labels)
            self._measure(block.features)
            _check_size([*earlier, self], tree.describe(name))
            self._keep(block.features)
        if self.last_index < 0:
            raise InputError(f"{tree.describe(name)} has no samples like -1 3:0.5 11:2")
        self.labels = np.concatenate(labels)

    def dense_blocks(self, columns: range) -> Iterator[np.ndarray]:
        """All of its rows, with the features that have these indices."""
        step = max(1, _BLOCK_VALUES // len(columns))
        self._file.seek(0)
        for _ in range(self._blocks):
            block = pickle.load(self._file)
            for first in range(0, block.shape[0], step):
                part = block[first : first + step]
                part = (part.toarray() if sparse.issparse(part) else part)[:, columns.start :]
                yield np.pad(part, [(0, 0), (0, len(columns) - part.shape[1])])

    def _measure(self, features: sparse.csr_array) -> None:
        self.rows += features.shape[0]
        if features.nnz:
            self.has_index_0 |= bool(features.indices.min() == 0)
            self.last_index = max(self.last_index, int(features.indices.max()))
            self.largest_value = max(self.largest_value, float(np.abs(features.data).max()))

    def _keep(self, features: sparse.csr_array) -> None:
        """In whichever form is smaller."""
        dense_bytes = features.shape[0] * features.shape[1] * _FLOAT.itemsize
        is_dense = dense_bytes < features.data.nbytes + features.indices.nbytes
        pickle.dump(features.toarray() if is_dense else features, self._file)
        self._blocks += 1


@dataclass(frozen=True, kw_only=True)
class LabelledRows:
    """It is saved as `LabelledArrays` are, but a block at a time."""

    files: list[_ParsedFile]
    #: For each row of the files, taken one after the other.
    is_held_out: np.ndarray
    labels: Labels
    notes: list[str]

    def describe(self) -> Data:
        digest = hashlib.sha256()
        for held_out, labels in ((False, self.labels.train), (True, self.labels.test)):
            digest.update(str(self._shape(labels)).encode())
            for block in self._split(held_out):
                digest.update(block.tobytes())
            digest.update(str(labels.shape).encode())
            digest.update(labels.tobytes())
        data = Data(
            kind="arrays",
            shape=[len(_columns(self.files))],
            classes=0,
            train=0,
            held_out=0,
            fingerprint=digest.hexdigest()[:12],
            recipe="plain",
            notes=self.notes,
        )
        return with_labels(data, self.labels.train, self.labels.test)

    def save(self, prepared: Path) -> None:
        for split, labels in (("train", self.labels.train), ("test", self.labels.test)):
            np.save(prepared / f"y_{split}.npy", labels)
            header = {"descr": _FLOAT.str, "fortran_order": False, "shape": self._shape(labels)}
            with (prepared / f"x_{split}.npy").open("wb") as file:
                npy.write_array_header_1_0(file, header)
                for block in self._split(held_out=split == "test"):
                    file.write(block.tobytes())

    def _shape(self, labels: np.ndarray) -> tuple[int, int]:
        return len(labels), len(_columns(self.files))

    def _split(self, held_out: bool) -> Iterator[np.ndarray]:
        is_wanted = self.is_held_out == held_out
        for file in self.files:
            in_file, is_wanted = np.split(is_wanted, [file.rows])
            if not in_file.any():
                continue
            for block in file.dense_blocks(_columns(self.files)):
                in_block, in_file = np.split(in_file, [len(block)])
                yield block[in_block]


def read(tree: Folder, names: list[str], objective: str | None) -> LabelledRows:
    """The first file is for training. A second one is held out."""
    where = tree.describe(names[0])
    files: list[_ParsedFile] = []
    for name in names:
        files.append(_ParsedFile(tree, name, earlier=files))
    y = np.concatenate([file.labels for file in files])
    objective = objective or evident_objective(files[0].labels, f"{where}: the label")
    if len(files) == 1:
        is_held_out = splits.draw_held_out(y, objective, where)
        split_note = splits.HELD_OUT_NOTE
        split_names = ("the training set", "the held-out set")
    else:
        is_held_out = np.arange(len(y)) >= files[0].rows
        split_note = f"{names[1]} is held out"
        split_names = (names[0], names[1])
    labels = standard_labels(y[~is_held_out], y[is_held_out], objective, where, split_names)
    notes = [*_feature_notes(files), split_note, *labels.notes]
    if len(files) > 1 and len(np.unique(files[1].labels)) == 1:
        notes.append(f"all labels of {names[1]} are the same, so its score may mean nothing")
    return LabelledRows(files=files, is_held_out=is_held_out, labels=labels, notes=notes)


def _columns(files: list[_ParsedFile]) -> range:
    """The indices of the features. They start from 0 in all files if they do in any."""
    first = 0 if any(file.has_index_0 for file in files) else 1
    return range(first, max(file.last_index for file in files) + 1)


def _check_size(files: list[_ParsedFile], where: str) -> None:
    features = len(_columns(files))
    rows = sum(file.rows for file in files)
    if features > MOST_FEATURES or rows * features * _FLOAT.itemsize > MOST_BYTES:
        raise InputError(
            f"{where} is too large to be stored densely: the dataset has at least {rows:,} samples "
            f"of {features:,} features. The limits are {MOST_FEATURES:,} features, and "
            f"{MOST_BYTES / 2**30:g} GiB at 4 bytes for each value; use a part of it, or a "
            "dataset factory"
        )


def _feature_notes(files: list[_ParsedFile]) -> list[str]:
    columns = _columns(files)
    train, *held_out = files
    notes = [f"LIBSVM features {columns[0]} to {columns[-1]} are used as they are"]
    if (largest := train.largest_value) > _LARGE_FEATURE:
        notes.append(
            f"the features reach {largest:,.0f} and are not scaled; if training is slow or "
            "diverges, scale them first"
        )
    for file in held_out:
        if file.has_index_0 != train.has_index_0:
            name = file.name if file.has_index_0 else train.name
            notes.append(f"only {name} has a feature 0, but both files are taken to count from 0")
        if file.last_index > train.last_index:
            notes.append(f"only {file.name} has features above {train.last_index}")
    return notes
