"""The torch Datasets that a user's factory returns. Nothing is stored: jobs call it themselves."""

import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError, one_line
from ddlbench.core.records import digest
from ddlbench.workloads import samples, usercode

#: The fingerprint covers at most this many samples of each split.
_SAMPLES_EXAMINED = 16


def describe(reference: str) -> Data:
    code = usercode.locate(reference)
    # The user's code runs throughout this block, and can raise anything.
    try:
        returned = samples.own_data(code)
        train_count = len(returned.train)
        held_out_count = len(returned.held_out)
        if train_count == 0 or held_out_count == 0:
            raise InputError(f"{reference} returned an empty dataset")
        content = hashlib.sha256()
        for dataset in (returned.held_out, returned.train):
            for inputs, label in _spread_samples(dataset):
                content.update(inputs.double().numpy().tobytes() + label.numpy().tobytes())
        # The last of those samples stands for them all, in its shape and its types.
        has_classes = not label.is_floating_point()
        if has_classes:
            outputs = max(_count_classes(returned.train), _count_classes(returned.held_out))
        else:
            outputs = label.numel()
    except InputError:
        raise
    except Exception as error:
        expected = "Datasets with a length, whose items are (tensor, label)"
        raise InputError(f"{reference} must give {expected}: {one_line(error)}") from None

    if not has_classes and returned.metric is samples.accuracy:
        raise InputError(f"{reference} has labels that are not classes; return a loss and a metric")
    return Data(
        kind="factory",
        shape=list(inputs.shape),
        classes=outputs,
        train=train_count,
        held_out=held_out_count,
        fingerprint=digest([code.fingerprint, [train_count, held_out_count], content.hexdigest()]),
        recipe="plain",
        dtype="float32" if inputs.is_floating_point() else str(inputs.dtype).removeprefix("torch."),
        code=code,
        metric=_metric_name(returned.metric),
        higher_is_better=bool(getattr(returned.metric, "higher_is_better", True)),
    )


def _spread_samples(dataset: Any) -> Iterator[tuple[Tensor, Tensor]]:
    stride = math.ceil(len(dataset) / _SAMPLES_EXAMINED)
    for index in range(0, len(dataset), stride):
        yield samples.sample(dataset, index, seed=0)


def _count_classes(dataset: Any) -> int:
    """Use the dataset's own list of classes if it has one, and otherwise read every label."""
    if isinstance(dataset, torch.utils.data.Subset):
        return _count_classes(dataset.dataset)
    if hasattr(dataset, "classes") and getattr(dataset, "target_transform", None) is None:
        return len(dataset.classes)
    labels = (dataset[index][1] for index in range(len(dataset)))
    return 1 + max(int(torch.as_tensor(label).max()) for label in labels)


def _metric_name(metric: Callable[..., Any]) -> str:
    # A metric may be an object that can be called, which has no name of its own.
    name = getattr(metric, "__name__", type(metric).__name__).strip("<>")
    return "metric" if name == "lambda" else name
