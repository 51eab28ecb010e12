"""A dataset that fits in memory, as four arrays. Most formats are read into this form."""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError

#: The arrays' names. Fingerprints depend on their order.
ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test")
#: The mean and the deviation are estimated from at most about this many values.
_STATISTICS_VALUES = 2**24
_MOST_CHANNELS = 4


@dataclass(frozen=True, kw_only=True)
class LabelledArrays:
    """Inputs are float32, or else bytes with their channels first. Labels count from 0."""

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
        return Data(
            kind="arrays",
            shape=shape,
            classes=int(self.y_train.max()) + 1,
            train=len(self.y_train),
            held_out=len(self.y_test),
            fingerprint=self._fingerprint(),
            recipe="cifar10" if is_colour_image else "plain",
            augment="crop" if is_colour_image else "none",
            mean=mean,
            std=std,
            notes=self.notes,
        )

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
    path: Path, *, x_train: np.ndarray, y_train: np.ndarray, x_test: np.ndarray, y_test: np.ndarray
) -> LabelledArrays:
    """Check the arrays that were read from `path`, and bring them to the standard form."""
    x_train = _standard_inputs(x_train, f"{path}: x_train")
    x_test = _standard_inputs(x_test, f"{path}: x_test")
    y_train = _standard_labels(y_train, f"{path}: y_train")
    y_test = _standard_labels(y_test, f"{path}: y_test")

    for split, x, y in (("train", x_train, y_train), ("test", x_test, y_test)):
        if len(x) != len(y):
            raise InputError(f"{path}: x_{split} has {len(x)} samples but y_{split} has {len(y)}")
    if _sample_type(x_train) != _sample_type(x_test):
        raise InputError(
            f"{path}: x_train is {_sample_type(x_train)} but x_test is {_sample_type(x_test)}"
        )

    classes = np.unique(y_train)
    if unseen := sorted(set(y_test.tolist()) - set(classes.tolist())):
        raise InputError(f"{path}: classes differ; y_test has {unseen[:5]}, y_train does not")
    if len(classes) < 2:
        raise InputError(f"{path}: y_train has only one class")
    return LabelledArrays(
        x_train=x_train,
        y_train=np.searchsorted(classes, y_train).astype(np.int64),
        x_test=x_test,
        y_test=np.searchsorted(classes, y_test).astype(np.int64),
        notes=_renumbering_notes(classes),
    )


def _sample_type(x: np.ndarray) -> str:
    return f"{x.dtype} of shape {x.shape[1:]}"


def _renumbering_notes(classes: np.ndarray) -> list[str]:
    if classes.tolist() == list(range(len(classes))):
        return []
    shown = [str(label) for label in classes[:5]]
    if len(classes) > 5:
        shown.append("...")
    return [f"labels {', '.join(shown)} are numbered from 0 in that order"]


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
    if pixels.ndim == 3:
        # Grey images get a channel axis.
        return pixels[:, np.newaxis]
    if pixels.ndim != 4:
        return pixels
    may_be_first = pixels.shape[1] <= _MOST_CHANNELS
    may_be_last = pixels.shape[3] <= _MOST_CHANNELS
    if may_be_first == may_be_last:
        raise InputError(f"{where}: which axis of {pixels.shape} is colour? Save it as floats")
    return pixels if may_be_first else pixels.transpose(0, 3, 1, 2)


def _standard_labels(y: np.ndarray, where: str) -> np.ndarray:
    """One integer or string for each sample."""
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif _is_one_hot(y):
        y = y.argmax(axis=1)
    if y.ndim != 1:
        raise InputError(
            f"{where} has shape {y.shape}; it needs one label per sample, or one-hot rows"
        )
    if y.dtype.kind == "f" and not (np.isfinite(y) & (y == y.round())).all():
        raise InputError(f"{where} holds fractions or NaN, not classes; use a dataset factory")
    is_text = y.dtype.kind in "SU"
    return y.astype(str) if is_text else y.astype(np.int64)


def _is_one_hot(y: np.ndarray) -> bool:
    return bool(y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def _channel_statistics(x: np.ndarray) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation, for pixels scaled to [0, 1]."""
    stride = math.ceil(x.size / _STATISTICS_VALUES)
    subset = x[::stride]
    channels = subset.swapaxes(0, 1) if x.ndim == 4 else [subset]
    means = [round(float(channel.mean()) / 255, 4) for channel in channels]
    deviations = [round(float(channel.std()) / 255, 4) for channel in channels]
    # Normalising divides by the deviation, so that of a constant channel must not be 0.
    return means, [deviation or 1.0 for deviation in deviations]
