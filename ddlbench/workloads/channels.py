"""Giving an image model its channels first, when an array of floats was saved the Keras way.

Floats are otherwise used as they are, because a user's model may expect exactly what was saved.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ddlbench.core import records
from ddlbench.core.data import MOST_CHANNELS, Data, Model


def arranged_for(model: Model, data: Data) -> Data:
    """The data as this model is given it."""
    shape = _channels_first(data)
    if shape is None or (model.code and not _convolves_its_input(model, data)):
        return data
    before, after = ("x".join(map(str, sizes)) for sizes in (data.shape, shape))
    return replace(
        data,
        shape=shape,
        channels_moved=True,
        fingerprint=records.digest([data.fingerprint, shape]),
        notes=[*data.notes, f"floats of {before} are given to image models as {after}"],
    )


def _channels_first(data: Data) -> list[int] | None:
    """None, unless these could be images with their channels last, or with no axis for them."""
    if data.kind not in ("arrays", "noise") or data.mean is not None:
        return None
    if len(data.shape) not in (2, 3):
        return None
    height, width, channels = [*data.shape, 1][:3]
    return [channels, height, width] if channels <= MOST_CHANNELS < min(height, width) else None


def _convolves_its_input(model: Model, data: Data) -> bool:
    """Whether a user's model passes the axes to a 2-D convolution in the order that it got them.

    A model that was written for channels-last inputs moves them first.
    """
    # These import torch, which most data does not need until a model is inspected.
    import torch

    from ddlbench.workloads import models

    shapes = []

    class Convolutions(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function is torch.conv2d:
                shapes.append(args[0].shape)
            return function(*args, **(kwargs or {}))

    # A model that is given the wrong axes may fail in any way. Inspection reports real faults.
    with suppress(Exception), torch.device("meta"), torch.no_grad():
        module = models.build(model, data, seed=0).eval()
        with Convolutions():
            module(torch.empty(2, *data.shape))
    # If nothing has moved the axes, the image's rows are where a convolution expects channels.
    return bool(shapes) and len(shapes[0]) == 1 + len(data.shape) and shapes[0][1] == data.shape[0]
