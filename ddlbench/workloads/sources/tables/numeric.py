"""Columns of numbers as arrays. These are in temporary files, so they need not fit in memory."""

import math
import re
import tempfile
from collections.abc import Iterator

import numpy as np

from ddlbench.core.data import MOST_CHANNELS
from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.arrays import LabelledArrays
from ddlbench.workloads.sources.labels import Labels
from ddlbench.workloads.sources.tables import categories
from ddlbench.workloads.sources.tables.kinds import NUMERIC
from ddlbench.workloads.sources.tables.roles import Roles, listed
from ddlbench.workloads.sources.tables.rows import BATCH_CELLS, Rows
from ddlbench.workloads.sources.tables.selection import HELD_OUT, TRAIN, Selection
from ddlbench.workloads.sources.tree import last_part

#: The usual learning rates diverge on a column whose root mean square is much above this.
_LARGEST_SCALE = 10
#: As in pixel17, and in 3x28 for a row and a column.
_PIXEL_NAME = re.compile(r"(pixel|pix|px)[_ ]?\d+(_\d+)?|\d+x\d+", re.IGNORECASE)
_MNIST_PIXELS = 28 * 28
_MOST_NAMES_NOTED = 6


def read(selection: Selection, roles: Roles, labels: Labels) -> LabelledArrays:
    columns = roles.inputs
    with_names = [name for name in columns if roles.kinds[name] not in NUMERIC]
    known = categories.of_training_set(selection, with_names)
    train, test = _inputs(selection, columns, known, counts=(len(labels.train), len(labels.test)))
    shape = None if known else _image_shape(columns, train.shape[1:])
    has_pixel_names = all(_PIXEL_NAME.fullmatch(name) for name in columns)
    notes = []
    if known:
        widths = [f"{name} ({len(names)})" for name, names in known.items()]
        notes.append(f"one-hot, with an input for each category: {listed(widths)}")
    if shape and _are_bytes(train) and _are_bytes(test):
        is_transposed = last_part(selection.tables[0].name).lower().startswith("emnist")
        train, test = (_as_images(x, shape, is_transposed) for x in (train, test))
        notes.append(f"each row is an image of {'x'.join(map(str, train.shape[1:]))}")
    elif shape and has_pixel_names:
        train, test = (x.reshape(len(x), 1, *shape) for x in (train, test))
        notes.append(f"each row is an image of {'x'.join(map(str, train.shape[1:]))}")
    elif train.ndim == 2:
        name_of_each_input = [name for name in columns for _ in known.get(name, [name])]
        notes += _standardise_large_columns(train, test, name_of_each_input)
    return LabelledArrays(
        x_train=train,
        y_train=labels.train,
        x_test=test,
        y_test=labels.test,
        notes=labels.notes + notes,
    )


def _on_disk(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        # The mapping outlives the file's handle.
        return np.memmap(file, dtype, mode="w+", shape=shape)


def _inputs(
    selection: Selection, columns: list[str], known: dict[str, list[str]], counts: tuple[int, int]
) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    filled = [0, 0]
    for table, rows, row_splits in selection.batches(columns):
        values = _values(rows, columns, known)
        if not arrays:
            arrays = [_on_disk((count, *values.shape[1:]), np.float32) for count in counts]
        if values.shape[1:] != arrays[TRAIN].shape[1:]:
            raise InputError(f"{table.where} has lists that differ in length; pad them to one")
        for split in (TRAIN, HELD_OUT):
            part = values[row_splits == split]
            arrays[split][filled[split] : filled[split] + len(part)] = part
            filled[split] += len(part)
    return arrays


def _values(rows: Rows, columns: list[str], known: dict[str, list[str]]) -> np.ndarray:
    """A single column of nested lists keeps its shape."""
    parts = [
        categories.one_hot(rows, name, known[name]) if name in known else rows.as_numbers(name)
        for name in columns
    ]
    if len(parts) == 1 and parts[0].ndim > 1:
        return parts[0]
    return np.hstack([part.reshape(len(rows), -1) for part in parts])


def _chunks(x: np.ndarray) -> Iterator[slice]:
    step = max(1, BATCH_CELLS // x[0].size)
    return (slice(start, start + step) for start in range(0, len(x), step))


def _image_shape(columns: list[str], sample: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of an image as it is stored, if these columns could be its pixels."""
    if len(sample) == 3 and min(sample[0], sample[2]) <= MOST_CHANNELS:
        return sample
    if len(sample) == 2:
        return sample if min(sample) > MOST_CHANNELS else None
    side = math.isqrt(sample[0])
    has_pixel_names = all(_PIXEL_NAME.fullmatch(name) for name in columns)
    is_square = len(sample) == 1 and side * side == sample[0] and side > MOST_CHANNELS
    return (side, side) if is_square and (has_pixel_names or sample[0] == _MNIST_PIXELS) else None


def _are_bytes(x: np.ndarray) -> bool:
    return all((x[chunk] == x[chunk].clip(0, 255).round()).all() for chunk in _chunks(x))


def _as_images(x: np.ndarray, shape: tuple[int, ...], is_transposed: bool) -> np.ndarray:
    """Bytes with their channels first."""
    pixels = x.reshape(len(x), *shape)
    if len(shape) == 2:
        pixels = (pixels.swapaxes(1, 2) if is_transposed else pixels)[:, np.newaxis]
    elif shape[0] > MOST_CHANNELS:
        pixels = pixels.transpose(0, 3, 1, 2)
    images = _on_disk(pixels.shape, np.uint8)
    for chunk in _chunks(pixels):
        images[chunk] = pixels[chunk]
    return images


def _standardise_large_columns(train: np.ndarray, test: np.ndarray, names: list[str]) -> list[str]:
    """Give them the training set's mean 0 and deviation 1, in place. Return a note that says so."""
    mean = train.mean(axis=0, dtype=np.float64)
    squares = sum(((train[chunk] - mean) ** 2).sum(axis=0) for chunk in _chunks(train))
    deviation = np.sqrt(squares / len(train))
    is_large = np.hypot(mean, deviation) > _LARGEST_SCALE
    if not is_large.any():
        return []
    shift = np.where(is_large, mean, 0)
    scale = np.where(is_large & (deviation > 0), deviation, 1)
    for x in (train, test):
        for chunk in _chunks(x):
            x[chunk] = (x[chunk] - shift) / scale
    which = f"{is_large.sum():,} columns"
    if len(names) == len(is_large) and is_large.sum() <= _MOST_NAMES_NOTED:
        which = ", ".join(np.array(names)[is_large])
    return [f"standardised to mean 0 and deviation 1, because of their large values: {which}"]
