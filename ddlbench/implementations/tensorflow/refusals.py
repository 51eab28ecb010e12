"""Why planning cannot give a model, its data or its loss to TensorFlow."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional

from ddlbench.core.behaviour import PADDING_LABEL, Calling
from ddlbench.core.config import Config
from ddlbench.core.errors import Unsupported
from ddlbench.core.options import CLASSIFICATION, LR_WARMUP, PRETRAINED, REGRESSION
from ddlbench.implementations.tensorflow.program import Shape
from ddlbench.implementations.tensorflow.translation import translate
from ddlbench.workloads.inspected import Inspection
from ddlbench.workloads.userdata import keeping_random_state, sample
from ddlbench.workloads.workload import Workload

#: Of the keys that have no field in `Config`, these are the ones that TensorFlow's runs honour.
_KNOWN_EXTRAS = (PRETRAINED.name, LR_WARMUP.name)
_USUAL_SETTINGS = {
    "weight": None,
    "label_smoothing": 0.0,
    "ignore_index": PADDING_LABEL,
    "reduction": "mean",
}
#: A large model takes seconds to trace, so the answer is kept for its other configurations.
_reasons: dict[str, str | None] = {}


def refusal(inspection: Inspection, config: Config) -> str | None:
    workload = inspection.workload
    for name, value in config.extra.items():
        if name not in _KNOWN_EXTRAS:
            return f"tensorflow cannot train with {name}: {value}"
    if inspection.module is None:
        return "tensorflow needs a trace, but the model is too large to build here"
    key = repr([workload.model, workload.data])
    if key not in _reasons:
        with keeping_random_state():
            _reasons[key] = _of_data(workload) or _of_users_loss(workload) or _of_model(workload)
    return _reasons[key]


def _of_model(workload: Workload) -> str | None:
    try:
        # It is built afresh, since the rehearsal may have left values in its attributes.
        translation = translate(workload.skeleton(), workload)
    except Unsupported as error:
        return str(error)
    shape = translation.training.output_shape
    if len(shape) != 1 or translation.evaluation.output_shape != shape:
        size = "x".join(map(str, shape))
        return f"tensorflow needs one flat output for each sample, not {size} values"
    return _of_default_loss(workload, shape)


def _of_data(workload: Workload) -> str | None:
    data, model = workload.data, workload.model
    if data.objective not in (CLASSIFICATION, REGRESSION):
        return f"tensorflow has no {data.objective} objective"
    if data.is_text or not data.dtype.startswith("float"):
        return "tensorflow cannot translate an Embedding, or any model whose inputs are ids"
    if model.scoring.own_loss:
        return "tensorflow cannot translate a loss that is computed inside the model"
    if data.is_ragged:
        return "tensorflow needs batches of one shape, and so cannot use `collate`"
    is_plainly_called = replace(model.calling, changes_inputs=False) == Calling()
    example = workload.example(2, "cpu")
    if not (is_plainly_called and isinstance(example, torch.Tensor) and example.dim() > 1):
        return "tensorflow needs a model whose input is one tensor"
    return None


def _of_users_loss(workload: Workload) -> str | None:
    loss = workload.objective.own.loss
    if loss is None:
        return None
    is_regression = workload.data.objective == REGRESSION
    if loss is (functional.mse_loss if is_regression else functional.cross_entropy):
        return None
    name = getattr(loss, "__name__", type(loss).__name__)
    if type(loss) is not (nn.MSELoss if is_regression else nn.CrossEntropyLoss):
        return f"tensorflow cannot translate a loss of your own ({name})"
    for setting, usual in _USUAL_SETTINGS.items():
        value = getattr(loss, setting, usual)
        if isinstance(value, torch.Tensor) or value != usual:
            return f"tensorflow cannot translate the loss {name} with its own {setting}"
    return None


def _of_default_loss(workload: Workload, shape: Shape) -> str | None:
    """The trainer has two losses. This tries whether the workload's really is one of them."""
    data = workload.data
    outputs = torch.randn(3, *shape)
    if data.objective == REGRESSION:
        labels = torch.randn(3, *data.label_shape)
        is_same_size = labels.numel() == outputs.numel()
        expected = (
            functional.mse_loss(outputs.flatten(), labels.flatten()) if is_same_size else None
        )
    elif data.label_shape in ([], [1]) and _has_class_numbers(workload):
        labels = torch.arange(3) % shape[0]
        expected = functional.cross_entropy(outputs, labels)
    else:
        expected = None
    if expected is not None and workload.objective.criterion(outputs, labels).allclose(expected):
        return None
    return "tensorflow has no loss but cross-entropy of class numbers, and mean squared error"


def _has_class_numbers(workload: Workload) -> bool:
    if workload.data.code is None:
        return True
    own = workload.objective.own
    _, labels = own.batch([sample(own.train, 0, seed=0)])
    return isinstance(labels, torch.Tensor) and not labels.is_floating_point()
