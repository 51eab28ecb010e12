"""How the metric is taken over the whole held-out set, without keeping more than it must."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ddlbench.core.behaviour import Pooling
from ddlbench.workloads import metrics, nested, outputs
from ddlbench.workloads.faults import Fault
from ddlbench.workloads.rehearsal.trial import Outputs, Trial
from ddlbench.workloads.workload import Workload

#: Up to this size, the held-out set's outputs are simply kept. It is always exact.
_FREELY_KEPT_BYTES = 2**25
#: Beyond this size, they are never kept.
MOST_KEPT_BYTES = 2**29
#: A contrastive loss compares every sample with every other, so it is given no more than this.
_MOST_FOR_LOSS = 2**13
_INSTEAD = "have it return a value for each sample, or (sum, weight)"


class Evaluation(NamedTuple):
    workload: Workload
    #: Why the held-out set cannot be scored, if it cannot.
    refusal: str | None = None
    #: Whether the metric of the whole is the mean of those of its parts.
    is_mean: bool = True


def rehearse_evaluation(trial: Trial) -> Evaluation:
    workload = trial.workload
    size = min(trial.size, workload.data.held_out)
    if size == 0:
        return Evaluation(workload)
    whole = _held_out_outputs(trial, range(size))
    try:
        with trial.reporting("the loss"):
            workload.objective.loss(*whole)
    except Fault:
        # A model with auxiliary outputs has only its main one in evaluation mode.
        workload = workload.with_scoring(has_eval_loss=False)
    scoring = workload.model.scoring
    if scoring.depends_on_split and scoring.has_eval_loss and _can_keep_for_loss(workload, whole):
        workload = workload.with_scoring(loss_of_whole=True)
    trial = replace(trial, workload=workload)
    if workload.objective.own.metric is None:
        return _with_default_metric(trial, whole)
    return _with_users_metric(trial, whole)


def cautious_evaluation(workload: Workload) -> Evaluation:
    """Keeping the outputs is right for any metric, where the rehearsal could not tell."""
    if workload.objective.own.metric is not None:
        return Evaluation(workload.with_scoring(pooling="whole"))
    if workload.data.metric == "loss":
        return Evaluation(workload.with_scoring(pooling="loss"))
    return Evaluation(workload)


def _can_keep_for_loss(workload: Workload, whole: Outputs) -> bool:
    data = workload.data
    if data.is_ragged or workload.model.scoring.own_loss or not nested.tensors(whole.output):
        return False
    tensors = nested.tensors((whole.output, whole.labels))
    size = sum(tensor.nbytes for tensor in tensors) / whole.samples * data.held_out
    has_samples_first = all(tensor.shape[:1] == (whole.samples,) for tensor in tensors)
    return has_samples_first and size <= _FREELY_KEPT_BYTES and data.held_out <= _MOST_FOR_LOSS


def _held_out_outputs(trial: Trial, places: range) -> Outputs:
    inputs, labels = trial.batch(places, training=False)
    return Outputs(trial.for_scoring(trial.forward(inputs, training=False)), labels, len(places))


def _with_default_metric(trial: Trial, whole: Outputs) -> Evaluation:
    """Where nothing can be counted as correct, the held-out loss is the score."""
    workload = trial.workload
    if workload.data.is_translation:
        logits = outputs.predictions(workload.metric.argument(whole.output))
        can_decode = logits is not None and logits.shape[:-1] == whole.labels.shape
        return Evaluation(workload, None if can_decode else "BLEU needs logits for each token")
    try:
        if workload.data.metric != "loss":
            with trial.reporting("the metric"):
                workload.metric.tally(*whole)
            return Evaluation(workload)
    except Fault:
        pass
    data = replace(workload.data, metric="loss", higher_is_better=False)
    workload = replace(workload, data=data).with_scoring(pooling="loss")
    if workload.model.scoring.has_eval_loss:
        return Evaluation(workload)
    return Evaluation(
        workload, "in evaluation mode it gives no logits and no loss; return a metric"
    )


def _with_users_metric(trial: Trial, whole: Outputs) -> Evaluation:
    workload = trial.workload
    try:
        value = _value(trial, workload, whole)
    except Fault:
        argument = workload.metric.argument(whole.output)
        if outputs.logits(argument) is argument:
            raise
        workload = workload.with_scoring(metric_takes_logits=True)
        value = _value(trial, workload, whole)

    edge = max(1, whole.samples // 3)
    halves = [range(edge), range(edge, whole.samples)] if whole.samples > 1 else []
    parts = [_held_out_outputs(trial, half) for half in halves]
    if outputs.is_sum_and_weight(value):
        with trial.reporting("the metric"):
            if outputs.is_pair_of_means(value, [_value(trial, workload, it) for it in parts]):
                raise Fault(
                    "the metric is a pair of numbers, but not (sum, weight); return only the one "
                    "that is to be the score"
                )
        return Evaluation(workload)
    count = torch.as_tensor(value).numel()
    if count > 1 and not _has_count(trial, workload, parts[:1], count):
        return Evaluation(workload)  # It has a value for each sample, and not one for each class.

    pooling, is_mean = _pooling(workload, whole)
    workload = workload.with_scoring(pooling=pooling)
    if not workload.metric.keeps_outputs:
        return Evaluation(workload, is_mean=is_mean)
    if (size := _kept_bytes(workload, whole)) > MOST_KEPT_BYTES:
        needs = f"{size / 2**20:,.0f} MiB of outputs, and the limit is {MOST_KEPT_BYTES // 2**20}"
        return Evaluation(workload, f"the metric would need {needs}; {_INSTEAD}")
    if parts and not _can_be_joined(workload, parts):
        reason = "the held-out batches cannot be joined for the metric without changing its value"
        return Evaluation(workload, f"{reason}; {_INSTEAD}")
    return Evaluation(workload, is_mean=is_mean)


def _value(trial: Trial, workload: Workload, part: Outputs) -> Any:
    with trial.reporting("the metric"):
        value = workload.metric.value(workload.metric.argument(part.output), part.labels)
    try:
        metrics.as_number(value)
    except (TypeError, ValueError, RuntimeError):
        if not any(tensor.is_meta for tensor in nested.tensors(value)):
            raise Fault(f"the metric returned a {type(value).__name__}, not a number") from None
    return value


def _has_count(trial: Trial, workload: Workload, parts: list[Outputs], count: int) -> bool:
    try:
        return all(torch.as_tensor(_value(trial, workload, it)).numel() == count for it in parts)
    except Fault:
        return True


def _pooling(workload: Workload, whole: Outputs) -> tuple[Pooling, bool]:
    """The way to take the metric, and whether it is a mean."""
    metric = workload.metric
    # These use made-up outputs, since an untrained model's may all give the same value.
    argument = nested.map_tensors(_varied, metric.argument(whole.output))

    def value_of(places: slice) -> float:
        part, labels = nested.select((argument, whole.labels), places)
        return metrics.as_number(metric.value(part, labels))

    try:
        expected = value_of(slice(None))
    except Exception:
        return "whole", False
    mean = _mean_that_fits(value_of, whole.samples, expected)
    if _kept_bytes(workload.with_scoring(pooling="whole"), whole) <= _FREELY_KEPT_BYTES:
        return "whole", mean == "mean"
    by_argmax = workload.with_scoring(pooling="argmax").metric
    with suppress(Exception):  # It may look at more than the predicted classes.
        if by_argmax.of_whole([by_argmax.kept(argument, whole.labels)]) == expected:
            return "argmax", mean == "mean"
    return mean or "whole", mean == "mean"


def _varied(tensor: torch.Tensor) -> torch.Tensor:
    """Random values, whose size differs from sample to sample."""
    if not tensor.is_floating_point() or tensor.dim() == 0 or tensor.is_meta:
        return tensor
    scales = torch.linspace(0.1, 1, len(tensor)).view(-1, *[1] * (tensor.dim() - 1))
    return torch.rand_like(tensor) * scales


def _mean_that_fits(value_of: Any, samples: int, expected: float) -> Pooling | None:
    """It is no evidence if all the samples have the same value."""
    try:
        values = [value_of(slice(place, place + 1)) for place in range(samples)]
    except Exception:
        return None
    if max(values) - min(values) <= 1e-3 * abs(expected):
        return None
    if math.isclose(sum(values) / samples, expected, rel_tol=1e-5):
        return "mean"
    root_mean_square = math.sqrt(sum(value**2 for value in values) / samples)
    return "rms" if math.isclose(root_mean_square, expected, rel_tol=1e-5) else None


def _kept_bytes(workload: Workload, whole: Outputs) -> float:
    argument = workload.metric.argument(whole.output)
    if workload.model.scoring.pooling == "argmax":
        argument = argument.argmax(workload.model.scoring.class_axis)
    tensors = nested.tensors((argument, whole.labels))
    return sum(tensor.nbytes for tensor in tensors) / whole.samples * workload.data.held_out


def _can_be_joined(workload: Workload, parts: list[Outputs]) -> bool:
    """Batches of different lengths are padded, which the metric has to ignore."""
    metric = workload.metric
    if any(tensor.is_meta for tensor in outputs.tensors_of(parts[0].output)):
        return True
    try:
        kept = [metric.kept(part.output, part.labels) for part in parts]
        if not nested.tensors(kept[0][0]):
            return False  # It is an object whose tensors we cannot reach.
        metric.of_whole(kept)
        for part, other in (kept, kept[::-1]):
            # No sample of the other part is used, but its shape is.
            empty = nested.map_tensors(lambda it: it[:0] if it.dim() else it, other)
            shapes = [[it.shape[1:] for it in nested.tensors(each)] for each in (part, other)]
            if shapes[0] != shapes[1]:
                alone, padded = metric.of_whole([part]), metric.of_whole([part, empty])
                if not math.isclose(alone, padded, rel_tol=1e-5) and math.isfinite(alone):
                    return False
    except Exception:
        return False
    return True
