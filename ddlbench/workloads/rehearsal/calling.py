"""How a model is called on its inputs, and what its loss is given of its output."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ddlbench.core.behaviour import Calling
from ddlbench.core.errors import Unsupported
from ddlbench.workloads import nested, outputs
from ddlbench.workloads.faults import Fault
from ddlbench.workloads.rehearsal.trial import Trial
from ddlbench.workloads.userdata import LABEL_KEYS
from ddlbench.workloads.workload import Workload


def calling_of(module: nn.Module, inputs: Any) -> Calling:
    parameters = inspect.signature(module.forward).parameters.values()
    if not isinstance(inputs, dict):
        required = sum(
            it.default is it.empty and it.kind is it.POSITIONAL_OR_KEYWORD for it in parameters
        )
        has_columns = (
            isinstance(inputs, Tensor) and required > 1 and inputs.shape[1:] == (required,)
        )
        return Calling(columns=required if has_columns else 0)
    names = {parameter.name for parameter in parameters}
    takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    label_key = next((key for key in LABEL_KEYS if key in inputs), None)
    if not takes_any_name and not names & (inputs.keys() - {label_key}):
        return Calling(by_position=True)
    if label_key is None:
        return Calling()
    named = next((key for key in (label_key, *LABEL_KEYS) if key in names), None)
    return Calling(labels_as=named or (label_key if takes_any_name else None))


def with_forward_settled(trial: Trial) -> Workload:
    """Find out whether the model changes its inputs, and whether evaluation needs gradients."""
    inputs, _ = trial.batch(range(2))
    versions: list[tuple[Tensor, int]] = []

    def note_versions(module: nn.Module, *arguments: Any) -> None:
        versions.extend((tensor, tensor._version) for tensor in nested.tensors(arguments))

    workload = trial.workload
    with trial.module.register_forward_pre_hook(note_versions, prepend=True, with_kwargs=True):
        trial.forward(inputs)
        try:
            trial.forward(inputs, training=False)
        except Fault:
            workload = workload.with_calling(needs_gradients=True)
            replace(trial, workload=workload).forward(inputs, training=False)
    return workload.with_calling(changes_inputs=any(it._version > was for it, was in versions))


def with_loss_settled(trial: Trial) -> Workload:
    """Find out where the loss comes from, and check that it can take what the model returns."""
    inputs, labels = trial.batch(range(trial.size))
    watched = replace(trial, workload=trial.workload.with_scoring(own_loss=True)).forward(inputs)
    output = watched.output
    workload = trial.workload
    if workload.objective.own.loss is not None:
        workload = workload.with_scoring(own_loss=bool(watched.calls))
        return _with_argument_settled(replace(trial, workload=workload), output, labels)
    # A value at one end of a tuple could also be just one term, such as a balancing loss.
    is_ambiguous = isinstance(output, tuple | list) and not hasattr(output, "loss")
    is_whole_loss = watched.calls or workload.model.calling.labels_as or not is_ambiguous
    if outputs.own_loss(output) is not None and (
        is_whole_loss or outputs.is_sum_and_weight(output)
    ):
        return workload.with_scoring(own_loss=True)
    return _with_default_loss(trial, outputs.logits(output), inputs, labels)


def _with_argument_settled(trial: Trial, output: Any, labels: Any) -> Workload:
    """The loss gets the whole output. If it cannot take that, it gets the output's logits."""
    workload = trial.workload
    try:
        with trial.reporting("the loss"):
            workload.objective.value(trial.with_values(output), labels)
    except Fault:
        if outputs.logits(output) is output:
            raise
        workload = workload.with_scoring(loss_takes_logits=True)
        with trial.reporting("the loss"):
            workload.objective.value(trial.with_values(outputs.logits(output)), labels)
    logits = outputs.predictions(output)
    if logits is None or not isinstance(labels, Tensor):
        return workload
    return workload.with_scoring(class_axis=_class_axis(trial, logits, labels))


def _with_default_loss(trial: Trial, logits: Any, inputs: Any, labels: Any) -> Workload:
    workload, data = trial.workload, trial.workload.data
    name = workload.model.name
    if not isinstance(logits, Tensor):
        raise Unsupported(
            f"{name} returns a {type(logits).__name__}, not logits or an object with .logits; "
            "for other outputs, have a dataset factory return a loss"
        )
    if data.kind == "factory" and (not isinstance(labels, Tensor) or labels.is_floating_point()):
        raise Fault(f"the labels are not classes and {name} has no loss of its own; return a loss")
    class_axis = _class_axis(trial, logits, labels)
    if data.kind != "factory" and (expected := _expected_instead(workload, logits, class_axis)):
        raise Unsupported(f"{name} gives {tuple(logits.shape[1:])} for a sample, not {expected}")
    return workload.with_scoring(class_axis=class_axis)


def _expected_instead(workload: Workload, logits: Tensor, class_axis: int) -> str | None:
    """If this output does not fit the data, what the model should give instead."""
    data = workload.data
    shape = list(logits.shape[1:])
    if data.metric == "rmse":
        return None if logits[0].numel() == data.classes else f"{data.classes} values"
    classes = shape.pop(-1 if class_axis == -1 else 0) if shape else 0
    if data.predicts_tokens:
        fits = shape == (data.label_shape or data.shape) and classes >= data.classes
        return None if fits else f"{data.classes} logits for each token"
    if shape == data.label_shape and classes >= data.classes:
        return None
    places = f" for each of {'x'.join(map(str, data.label_shape))} places"
    return f"{data.classes} logits{places if data.label_shape else ''}"


def _class_axis(trial: Trial, logits: Tensor, labels: Tensor) -> int:
    """torch puts the classes second, and models of text put them last."""
    if trial.workload.data.predicts_tokens:
        return -1
    if logits.dim() < 3 or logits.shape[:-1] != labels.shape:
        return 1
    if logits.shape[2:] != labels.shape[1:]:
        return -1
    # There are as many classes as places. With one place less, only the axis of places shrinks.
    inputs, _ = trial.batch(range(trial.size))
    places = labels.shape[1]

    def shortened(tensor: Tensor) -> Tensor:
        return tensor[:, :-1] if tensor.shape[1:2] == (places,) else tensor

    try:
        with torch.no_grad():
            shorter = outputs.predictions(trial.forward(nested.map_tensors(shortened, inputs)))
    except Unsupported:
        return 1
    return -1 if shorter is not None and shorter.shape[1] < places == shorter.shape[-1] else 1
