"""Describing the torch Datasets that a user's factory returns."""

import hashlib
from typing import Any

import torch

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError, one_line
from ddlbench.core.records import digest
from ddlbench.workloads import samples, usercode


def describe(reference: str) -> Data:
    code = usercode.locate(reference)
    try:
        own = samples.own_data(code)
        counts = len(own.train), len(own.held_out)
        if not all(counts):
            raise InputError(f"{reference} returned an empty dataset")
        content = hashlib.sha256()
        for dataset, count in zip((own.held_out, own.train), counts[::-1], strict=True):
            for index in range(0, count, -(-count // 16)):
                inputs, label = samples.sample(dataset, index, seed=0)
                content.update(inputs.double().numpy().tobytes() + label.numpy().tobytes())
        is_class = not label.is_floating_point()
        classes = max(map(_classes, (own.train, own.held_out))) if is_class else label.numel()
    except InputError:
        raise
    except Exception as error:
        expected = "Datasets with a length, whose items are (tensor, label)"
        raise InputError(f"{reference} must give {expected}: {one_line(error)}") from None
    has_metric = own.metric is not samples.accuracy
    if not (is_class or has_metric):
        raise InputError(f"{reference} has labels that are not classes; return a loss and a metric")
    name = getattr(own.metric, "__name__", type(own.metric).__name__).strip("<>")
    return Data(
        kind="factory",
        shape=list(inputs.shape),
        classes=classes,
        train=counts[0],
        held_out=counts[1],
        fingerprint=digest([code.fingerprint, counts, content.hexdigest()]),
        recipe="plain",
        dtype="float32" if inputs.is_floating_point() else str(inputs.dtype).split(".")[1],
        code=code,
        metric="metric" if name == "lambda" else name,
        higher_is_better=bool(getattr(own.metric, "higher_is_better", True)),
    )


def _classes(dataset: Any) -> int:
    """From what the dataset says of itself, or else by reading every label."""
    if isinstance(dataset, torch.utils.data.Subset):
        return _classes(dataset.dataset)
    if hasattr(dataset, "classes") and getattr(dataset, "target_transform", None) is None:
        return len(dataset.classes)
    return 1 + max(int(torch.as_tensor(dataset[i][1]).max()) for i in range(len(dataset)))
