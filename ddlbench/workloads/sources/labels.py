"""Labels in their three standard forms. Their type and shape say which form they have.

classes   whole numbers from 0, of shape (n,)
masks     whole numbers from 0, or `IGNORED`, of shape (n, height, width) or the like
targets   float32 of shape (n, k), for regression
"""

from dataclasses import dataclass, field, replace

import numpy as np

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.core.options import CLASSIFICATION, REGRESSION

#: The class of a pixel that the loss and the metric leave out. It is torch's default.
IGNORED = -100
#: PASCAL VOC and Cityscapes mark such pixels with this value.
_VOID = 255
#: More whole numbers than this are not evidently classes, unless they count from 0 or 1.
_FEW_CLASSES = 20
#: Among classes of this size, one that has a single sample may be a typing mistake.
_USUAL_CLASS_SIZE = 10
_MOST_MASK_CLASSES = 2**15
#: At the usual learning rates, SGD often diverges on the squared error of larger targets.
_LARGE_TARGET = 100


@dataclass(frozen=True)
class Labels:
    train: np.ndarray
    test: np.ndarray
    notes: list[str] = field(default_factory=list)


def with_labels(data: Data, train: np.ndarray, test: np.ndarray) -> Data:
    """The description, completed with what these standard labels say."""
    data = replace(data, train=len(train), held_out=len(test), label_shape=list(train.shape[1:]))
    if train.dtype.kind == "f":
        data = replace(data, classes=train.shape[1], metric="rmse", higher_is_better=False)
    else:
        data = replace(data, classes=int(max(train.max(), test.max())) + 1)
    if data.label_shape:
        # A crop or a flip would misalign a mask, and would change targets such as positions.
        return replace(data, augment="none", recipe="plain")
    return data


def standard_labels(
    train: np.ndarray,
    test: np.ndarray,
    objective: str | None,
    where: str,
    names: tuple[str, str] = ("the training set", "the held-out set"),
    input_shape: tuple[int, ...] | None = None,
) -> Labels:
    """Numbers with fractions are targets, and other labels are classes, unless `objective` differs.

    `names` are what messages call the two arrays. Masks are allowed if `input_shape` is given.
    """
    for name, y in zip(names, (train, test), strict=True):
        if y.dtype.kind not in "biufSU" or y.ndim == 0 or y.size == 0:
            raise InputError(f"{where}: {name} is {y.dtype} of shape {y.shape}, not labels")
        if y.dtype.kind == "f" and not np.isfinite(y).all():
            raise InputError(f"{where}: {name} holds NaN or infinite values")
    is_whole = not (has_fractions(train) or has_fractions(test))
    if objective == CLASSIFICATION and not is_whole:
        raise InputError(f"{where}: its labels hold fractions, so they are not classes")
    if objective == REGRESSION or not is_whole:
        return _targets(_as_rows(train, where), _as_rows(test, where), where)

    train, test = _one_per_sample(train), _one_per_sample(test)
    _check_shapes_agree(train, test, where)
    if train.ndim == 1:
        return _classes(train, test, objective, where, names)
    # A mask has the shape of its input, apart from the channels.
    mask = train.shape[1:]
    fits = input_shape is not None and mask in (input_shape, input_shape[1:], input_shape[:-1])
    if input_shape and len(mask) > 1 and not fits:
        raise InputError(
            f"{where}: masks of shape {mask} do not fit inputs of shape {input_shape}; "
            "a mask has one class number for each pixel"
        )
    if not fits or train.dtype.kind in "SU" or (len(mask) == 1 and objective is None):
        other_way = (
            "For a class at each position, set objective: classification. Several classes at "
            "once need a dataset factory"
            if fits
            else "Several classes at once need a dataset factory with its own loss"
        )
        raise InputError(
            f"{where}: the labels of {names[0]} have shape {train.shape}; it needs one label per "
            f"sample, or one-hot rows. For several targets, set objective: regression. {other_way}"
        )
    return _masks(train, test, where)


def has_fractions(y: np.ndarray) -> bool:
    return y.dtype.kind == "f" and bool((y != y.round()).any())


def evident_objective(y: np.ndarray, where: str) -> str | None:
    """Whole numbers such as prices or ages may be meant as classes or as targets.

    The answer is None where `standard_labels` will decide correctly.
    """
    if are_quantities(y):
        return REGRESSION
    if _is_one_whole_number_each(y) and not _are_evidently_classes(values := np.unique(y)):
        raise InputError(
            f"{where} has {len(values):,} different whole numbers, from {values[0]:.0f} to "
            f"{values[-1]:.0f}; set objective to classification or regression"
        )
    return None


def are_quantities(y: np.ndarray) -> bool:
    """Whole numbers cannot be classes if most of them occur only once."""
    if not _is_one_whole_number_each(y):
        return False
    values, counts = np.unique(y, return_counts=True)
    return len(values) > _FEW_CLASSES and bool((counts == 1).mean() > 0.5)


def _is_one_whole_number_each(y: np.ndarray) -> bool:
    return y.dtype.kind in "iuf" and y.ndim > 0 and y.size == len(y) and not has_fractions(y)


def _are_evidently_classes(values: np.ndarray) -> bool:
    counts_up = values[:1].tolist() in ([0], [1]) and values[-1] - values[0] == len(values) - 1
    return len(values) <= _FEW_CLASSES or counts_up


def _as_rows(y: np.ndarray, where: str) -> np.ndarray:
    if y.dtype.kind in "SU":
        raise InputError(f'{where}: regression needs numbers, not labels such as "{y.flat[0]}"')
    if sum(size > 1 for size in y.shape[1:]) > 1:
        raise InputError(
            f"{where}: its targets have shape {y.shape}; save a row of targets for each sample, "
            "or masks as whole numbers"
        )
    return y.reshape(len(y), -1).astype(np.float32)


def _targets(train: np.ndarray, test: np.ndarray, where: str) -> Labels:
    _check_shapes_agree(train, test, where)
    count = "1 target" if train.shape[1] == 1 else f"{train.shape[1]} targets"
    notes = [f"regression on {count}, scored by RMSE in the targets' units"]
    if (largest := np.abs(train).max()) > _LARGE_TARGET:
        notes.append(
            f"the targets reach {largest:,.0f} and are not scaled; if training diverges, "
            "lower lr or set optimizer: adamw"
        )
    return Labels(train, test, notes)


def _check_shapes_agree(train: np.ndarray, test: np.ndarray, where: str) -> None:
    if train.shape[1:] != test.shape[1:]:
        raise InputError(
            f"{where}: the training labels have shape {train.shape}, "
            f"but the held-out labels have {test.shape}"
        )


def _one_per_sample(y: np.ndarray) -> np.ndarray:
    """Remove the axis of a single column or channel, or of one-hot rows or masks."""
    class_axes = {2: [1], 3: [], 4: [3, 1], 5: [4, 1]}.get(y.ndim, [])
    for axis in class_axes:
        if y.shape[axis] == 1:
            return y.squeeze(axis)
    for axis in class_axes:
        if np.isin(y, (0, 1)).all() and (y.sum(axis=axis) == 1).all():
            return y.argmax(axis=axis)
    return y.reshape(len(y)) if y.size == len(y) else y


def _classes(
    train: np.ndarray, test: np.ndarray, objective: str | None, where: str, names: tuple[str, str]
) -> Labels:
    train, test = (y.astype(str if y.dtype.kind in "SU" else np.int64) for y in (train, test))
    classes, counts = np.unique(train, return_counts=True)
    if unseen := sorted(set(np.unique(test).tolist()) - set(classes.tolist())):
        hint = ". If they are quantities, set objective: regression"
        raise InputError(
            f"{where}: classes differ; {names[1]} has {unseen[:5]}, {names[0]} does not"
            + (hint if train.dtype.kind == "i" else "")
        )
    if len(classes) < 2:
        raise InputError(f"{where}: {names[0]} has only one class")
    notes = _renumbering_notes(classes)
    if counts.min() == 1 and np.median(counts) >= _USUAL_CLASS_SIZE:
        notes.append(f'only one training sample has the label "{classes[counts.argmin()]}"')
    if objective is None and train.dtype.kind == "i" and not _are_evidently_classes(classes):
        notes.append(
            f"its labels are read as {len(classes):,} classes; "
            "if they are quantities, set objective: regression"
        )
    return Labels(
        np.searchsorted(classes, train).astype(np.int64),
        np.searchsorted(classes, test).astype(np.int64),
        notes,
    )


def _masks(train: np.ndarray, test: np.ndarray, where: str) -> Labels:
    values = np.union1d(np.unique(train), np.unique(test))
    is_ignored = _are_ignored(values.astype(np.int64))
    classes = values[~is_ignored].astype(np.int64)
    if len(classes) < 2:
        raise InputError(f"{where}: its masks have only one class")
    if len(classes) > _MOST_MASK_CLASSES:
        raise InputError(f"{where}: its masks have {len(classes):,} values, which are not classes")
    # Masks are as large as images, so they are stored in two bytes and renumbered one at a time.
    numbers = np.where(is_ignored, IGNORED, np.cumsum(~is_ignored) - 1).astype(np.int16)
    train, test = (
        np.stack([numbers[np.searchsorted(values, mask)] for mask in y]) for y in (train, test)
    )
    notes = [f"the labels are masks of {'x'.join(map(str, train.shape[1:]))}"]
    notes += [f"pixels labelled {int(value)} are ignored" for value in values[is_ignored]]
    return Labels(train, test, notes + _renumbering_notes(classes))


def _are_ignored(values: np.ndarray) -> np.ndarray:
    """Which of a mask's sorted values mark pixels that have no class."""
    if values.tolist() == [-1, 1]:
        return np.zeros(2, dtype=bool)
    steps = np.diff(values[values >= 0])
    # Masks that were saved as pictures spread their classes evenly, as in 0, 128 and 255.
    is_grey_scale = len(steps) > 0 and steps.max() - steps.min() <= 1
    has_void = values[-1] == _VOID and not is_grey_scale
    return (values < 0) | (has_void & (values == _VOID))


def _renumbering_notes(classes: np.ndarray) -> list[str]:
    if classes.tolist() == list(range(len(classes))):
        return []
    shown = [str(label) for label in classes[:5]]
    if len(classes) > 5:
        shown.append("...")
    return [f"labels {', '.join(shown)} are numbered from 0 in that order"]
