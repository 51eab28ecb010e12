"""A dataset that fits in memory, as four arrays. Most formats are read into this form."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ddlbench.core.data import MOST_CHANNELS, Data
from ddlbench.core.errors import InputError
from ddlbench.core.options import REGRESSION
from ddlbench.workloads import bitdepth
from ddlbench.workloads.sources.labels import are_quantities, standard_labels, with_labels

#: The arrays' names. Fingerprints depend on their order.
ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test")
#: The mean and the deviation are estimated from at most about this many values.
_STATISTICS_VALUES = 2**24


@dataclass(frozen=True, kw_only=True)
class LabelledArrays:
    """Inputs are float32, or else bytes with their channels first. labels.py describes labels."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    notes: list[str] = field(default_factory=list)

    def describe(self) -> Data:
        shape = list(self.x_train.shape[1:])
        is_bytes = self.x_train.dtype == np.uint8
        mean, std = _channel_statistics(self.x_train) if is_bytes else (None, None)
        is_colour_image = is_bytes and len(shape) == 3 and shape[0] == 3
        data = Data(
            kind="arrays",
            shape=shape,
            classes=0,
            train=0,
            held_out=0,
            fingerprint=self._fingerprint(),
            recipe="cifar10" if is_colour_image else "plain",
            augment="crop" if is_colour_image else "none",
            mean=mean,
            std=std,
            notes=self.notes,
        )
        return with_labels(data, self.y_train, self.y_test)

    def save(self, prepared: Path) -> None:
        for name in ARRAY_NAMES:
            array = getattr(self, name)
            if array.dtype == np.uint8 and array.ndim == 4:
                # Images are stored channels-last, as `Data.stored_shape` says.
                array = array.transpose(0, 2, 3, 1)
            np.save(prepared / f"{name}.npy", np.ascontiguousarray(array))

    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name in ARRAY_NAMES:
            array = getattr(self, name)
            digest.update(str(array.shape).encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:12]


def checked_arrays(
    path: Path,
    *,
    x_train: np.ndarray,
    y_train: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    objective: str | None = None,
    notes: Sequence[str] = (),
) -> LabelledArrays:
    """Check the arrays that were read from `path`, and bring them to the standard form."""
    notes = list(notes)
    if all(x.dtype == np.uint16 and x.ndim > 2 and x.size for x in (x_train, x_test)):
        counts = sum(bitdepth.histogram(image) for x in (x_train, x_test) for image in x)
        scale = bitdepth.scale_of(np.asarray(counts))
        x_train, x_test = (
            np.stack([scale.as_bytes(image) for image in x]) for x in (x_train, x_test)
        )
        notes.append(scale.note)
    x_train = _standard_inputs(x_train, f"{path}: x_train")
    x_test = _standard_inputs(x_test, f"{path}: x_test")
    for split, x, y in (("train", x_train, y_train), ("test", x_test, y_test)):
        if y.ndim and len(x) != len(y):
            raise InputError(f"{path}: x_{split} has {len(x)} samples but y_{split} has {len(y)}")
    if _sample_type(x_train) != _sample_type(x_test):
        raise InputError(
            f"{path}: x_train is {_sample_type(x_train)} but x_test is {_sample_type(x_test)}"
        )

    # Labels that could be classes are read as classes, as they have been since version 0.1.0.
    if objective is None and are_quantities(y_train) and not np.isin(y_test, y_train).all():
        objective = REGRESSION
    labels = standard_labels(
        y_train, y_test, objective, str(path), ("y_train", "y_test"), x_train.shape[1:]
    )
    return LabelledArrays(
        x_train=x_train,
        y_train=labels.train,
        x_test=x_test,
        y_test=labels.test,
        notes=notes + labels.notes,
    )


def _sample_type(x: np.ndarray) -> str:
    return f"{x.dtype} of shape {x.shape[1:]}"


def _standard_inputs(x: np.ndarray, where: str) -> np.ndarray:
    """Floats and booleans are used as they are. Integers are taken to be pixels."""
    if x.ndim < 2 or x.size == 0:
        raise InputError(f"{where} has shape {x.shape}; it needs one row for each sample")
    if x.dtype.kind in "fb":
        x = x.astype(np.float32, copy=False)
        if not np.isfinite(x).all():
            raise InputError(f"{where} holds NaN or infinite values")
        return x
    if x.dtype.kind not in "ui" or x.min() < 0 or x.max() > 255:
        raise InputError(f"{where} is {x.dtype}; save pixels as 0 to 255, and other data as floats")
    return _channels_first(x.astype(np.uint8, copy=False), where)


def _channels_first(pixels: np.ndarray, where: str) -> np.ndarray:
    is_cube = pixels.ndim == 4 and MOST_CHANNELS < min(pixels.shape[1:]) == max(pixels.shape[1:])
    if pixels.ndim == 3 or is_cube:
        # Grey images and volumes get a channel axis.
        return pixels[:, np.newaxis]
    if pixels.ndim != 4:
        return pixels
    may_be_first = pixels.shape[1] <= MOST_CHANNELS
    may_be_last = pixels.shape[3] <= MOST_CHANNELS
    if may_be_first == may_be_last:
        raise InputError(f"{where}: which axis of {pixels.shape} is colour? Save it as floats")
    return pixels if may_be_first else pixels.transpose(0, 3, 1, 2)


def _channel_statistics(x: np.ndarray) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation, for pixels scaled to [0, 1]."""
    stride = math.ceil(x.size / _STATISTICS_VALUES)
    subset = x[::stride]
    channels = subset.swapaxes(0, 1) if x.ndim == 4 else [subset]
    means = [round(float(channel.mean()) / 255, 4) for channel in channels]
    deviations = [round(float(channel.std()) / 255, 4) for channel in channels]
    # Normalising divides by the deviation, so that of a constant channel must not be 0.
    return means, [deviation or 1.0 for deviation in deviations]
