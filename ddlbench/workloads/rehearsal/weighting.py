"""How the losses of the parts of a batch make up the loss of the whole.

Each rule that could apply is tried on unequal parts of one batch. If none gives the loss and the
gradient of the whole batch, then the loss depends on how the batch is split.
"""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ddlbench.core.behaviour import PADDING_LABEL, Weighting
from ddlbench.core.errors import Unsupported
from ddlbench.workloads import nested, outputs
from ddlbench.workloads.faults import Fault
from ddlbench.workloads.outputs import Watched
from ddlbench.workloads.rehearsal.trial import Outputs, Trial, Unknowable
from ddlbench.workloads.torchlosses import LossCall
from ddlbench.workloads.workload import Workload

#: Rounding in fp32 stays well below this.
_TOLERANCE = 1e-4


def with_weighting(trial: Trial) -> Workload:
    inputs, labels = trial.batch(range(trial.size))
    whole = Outputs(trial.with_values(trial.forward(inputs)), labels, trial.size)
    with trial.reporting("the loss"):
        value, calls = trial.workload.objective.value_and_calls(whole.output, labels)
    if not outputs.is_sum_and_weight(value) and not isinstance(value, Tensor):
        raise Fault(f"the loss returned a {type(value).__name__}, not a tensor or (sum, weight)")

    batches = _whole_and_parts(trial, whole)
    _check_shapes(calls)
    if outputs.is_sum_and_weight(value):
        _check_pair(trial, value, batches)
    candidates = _candidates(trial, value, calls, batches or [whole])
    workload = trial.workload.with_scoring(
        weighting=candidates[0], padding_label=_padding_label(value, calls, labels)
    )
    if batches:
        tried = (workload.with_scoring(weighting=candidate) for candidate in candidates)
        fitting = next((it for it in tried if _adds_up(it, batches[0], batches[1:])), None)
        workload = fitting or workload.with_scoring(depends_on_split=True)
    if not workload.model.scoring.is_weighted:
        return workload
    return workload.with_scoring(usual_weight=_usual_weight(trial, workload, whole))


def _check_shapes(calls: list[LossCall]) -> None:
    """torch only warns of this, and then compares every output with every label."""
    for call in calls:
        scores, targets = tuple(call.scores.shape), tuple(call.targets.shape)
        if call.ignore_index is None and (scores == (*targets, 1) or targets == (*scores, 1)):
            raise Fault(
                f"the loss compares outputs of shape {scores} with labels of shape {targets}, "
                "which pairs each with every other; give them the same shape"
            )


def _check_pair(trial: Trial, value: Any, batches: list[Outputs] | None) -> None:
    """People also return a second loss, or an accuracy, to have it logged."""
    is_other_pair = getattr(value[1], "requires_grad", False)
    if batches and not is_other_pair:
        with torch.no_grad(), suppress(Exception):  # `_adds_up` judges a loss that fails here.
            whole, *parts = (trial.workload.objective.value(it.output, it.labels) for it in batches)
            is_other_pair = outputs.is_pair_of_means(whole, parts)
    if is_other_pair:
        raise Fault(
            "the loss is a pair of numbers, but not (sum, weight), where the weight is a count "
            "that has no gradient; return only the loss that is to be minimised"
        )


def with_cautious_weighting(workload: Workload) -> Workload:
    """What is right for most losses, where the rehearsal could not tell."""
    data, calling = workload.data, workload.model.calling
    if calling.labels_as:
        workload = workload.with_scoring(own_loss=True)
    has_many_labels = math.prod(data.label_shape) > 1
    if workload.objective.own.loss or calling.labels_as or data.has_padding or has_many_labels:
        return workload.with_scoring(weighting="torch")
    return workload


def _candidates(
    trial: Trial, value: Any, calls: list[LossCall], batches: list[Outputs]
) -> list[Weighting]:
    """The rules to try. The first is taken if there can be no trial, or if none fits."""
    if outputs.is_sum_and_weight(value):
        return ["pair"]
    if calls and all(call.reduction == "sum" for call in calls) and len(batches) == 1:
        return ["sum"]
    means = [call for call in calls if call.reduction == "mean"]
    if means and _may_weigh_unequally(trial, means[0], batches):
        return ["torch", "samples", "sum"]
    return ["samples", "sum"]


def _may_weigh_unequally(trial: Trial, call: LossCall, batches: list[Outputs]) -> bool:
    """Padding may be rare, so that this batch has none. Whatever could have it is weighted."""
    data = trial.workload.data
    if data.kind == "tokens":
        return False
    has_many_labels = math.prod(data.label_shape) > 1
    if call.ignore_index is not None:
        is_unusual = call.class_weights is not None or call.ignore_index != PADDING_LABEL
        if is_unusual or data.has_padding or has_many_labels:
            return True
    if data.is_ragged and data.label_shape:
        return True
    if len(batches) == 1:
        return False
    # The user's function may pick some of the labels before it calls torch's loss.
    by_torch = trial.workload.with_scoring(weighting="torch").objective
    try:
        per_sample = {float(by_torch.loss(*batch).weight) / batch.samples for batch in batches}
    except Exception:
        return False
    return len(per_sample) > 1


def _padding_label(value: Any, calls: list[LossCall], labels: Any) -> int:
    """The label that torch's loss ignores, or that a user's own weight leaves out of its count."""
    for call in calls:
        if call.ignore_index not in (None, PADDING_LABEL):
            assert call.ignore_index is not None
            return call.ignore_index
    are_classes = isinstance(labels, Tensor) and not labels.is_floating_point()
    if not (are_classes and outputs.is_sum_and_weight(value)) or torch.as_tensor(value[1]).is_meta:
        return PADDING_LABEL
    uncounted = labels.numel() - float(value[1])
    distinct, counts = labels.unique(return_counts=True)
    matches = distinct[counts == uncounted].tolist()
    return matches[0] if len(matches) == 1 else PADDING_LABEL


def _whole_and_parts(trial: Trial, whole: Outputs) -> list[Outputs] | None:
    """A whole batch and then its parts, or None if they cannot be had with values."""
    edges = sorted({0, 2, trial.size // 2 - 1, trial.size} - {1, -1})
    parts = [range(start, stop) for start, stop in pairwise(edges)]
    tensors = outputs.tensors_of(whole.output)
    if len(parts) < 2 or any(tensor.is_meta for tensor in tensors):
        return None
    has_samples_first = all(it.dim() == 0 or len(it) == trial.size for it in tensors)
    is_open = not isinstance(whole.output, Watched) and nested.tensors(whole.output)
    if is_open and has_samples_first and trial.workload.objective.own.can_be_sliced:
        return [whole, *(_sliced(whole, slice(part.start, part.stop)) for part in parts)]
    return _by_separate_passes(trial, parts) if trial.is_real else None


def _sliced(whole: Outputs, places: slice) -> Outputs:
    output = nested.map_tensors(lambda it: it[places] if it.dim() else it, whole.output)
    return Outputs(output, nested.select(whole.labels, places), places.stop - places.start)


def _by_separate_passes(trial: Trial, parts: list[range]) -> list[Outputs] | None:
    """Evaluation mode keeps BatchNorm and dropout out of the comparison."""
    if not trial.workload.objective.own.can_be_sliced:
        return None  # Other padding could change the outputs, which says nothing of the loss.
    inputs, labels = trial.batch(range(trial.size))
    batches = []
    try:
        for part in [range(trial.size), range(trial.size), *parts]:
            part_inputs, part_labels = nested.select((inputs, labels), slice(part.start, part.stop))
            batches.append(
                Outputs(trial.forward(part_inputs, training=False), part_labels, len(part))
            )
        with trial.reporting("the loss"):
            first, second = (trial.workload.objective.loss(*it).mean for it in batches[:2])
    except Unsupported:
        return None
    return batches[1:] if first == second else None


def _adds_up(workload: Workload, whole: Outputs, parts: list[Outputs]) -> bool:
    objective = workload.objective
    try:
        expected = objective.criterion(whole.output, whole.labels).mean()
        losses = [objective.loss(*part) for part in parts]
    except Exception:  # A contrastive loss may need more samples than a part has.
        return False
    total = torch.stack([loss.sum for loss in losses]).sum()
    if workload.model.scoring.weighting != "sum":
        total = total / sum(loss.weight for loss in losses)
    if not expected.isfinite():
        return True  # This batch can show nothing, and verification will have the last word.
    leaves = [it for it in outputs.tensors_of(whole.output) if it.requires_grad]
    figures = []
    for loss in (expected, total):
        gradients: Any = []
        if leaves and loss.requires_grad:
            gradients = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
        figures.append([loss.detach(), *gradients])
    return all(
        (actual - wanted).norm() <= _TOLERANCE * wanted.norm()
        for wanted, actual in zip(*figures, strict=False)
    )


def _usual_weight(trial: Trial, workload: Workload, whole: Outputs) -> float:
    try:
        with replace(trial, workload=workload).reporting("the loss"):
            weight = float(workload.objective.loss(*whole).weight)
    except Unknowable:
        weight = sum(tensor.numel() for tensor in nested.tensors(whole.labels)[:1])
    return weight / whole.samples or 1.0
