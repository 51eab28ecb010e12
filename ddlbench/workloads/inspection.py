"""What planning and the models notebook learn about a model without training it.

Only planning imports this. It runs the steps of rehearsal/ in their order.
"""

import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from ddlbench.core.data import Data, Model
from ddlbench.core.errors import InputError, Unsupported, one_line
from ddlbench.workloads import (
    catalog,
    faults,
    flops,
    models,
    skeletons,
    trained,
    usercode,
    userdata,
    word_ids,
)
from ddlbench.workloads.faults import Fault
from ddlbench.workloads.inspected import MEASURED_SAMPLES, Inspection
from ddlbench.workloads.layers import forward_keeping
from ddlbench.workloads.models import device_of
from ddlbench.workloads.rehearsal import calling, pooling, traits, weighting
from ddlbench.workloads.rehearsal.trial import Trial, Unknowable
from ddlbench.workloads.tracing import trace
from ddlbench.workloads.workload import Workload

#: A rehearsal's batch has the first of these sizes that stays within both limits.
_TRIAL_SIZES = (13, 5)
_MOST_TRIAL_FLOPS = 2e10
_MOST_TRIAL_BYTES = 2**29


def inspect(
    model: Model,
    data: Data,
    study: Path | None = None,
    is_trained: bool = True,
    guards_word_ids: bool = False,
) -> Inspection:
    """Try the model on this data. Raises `Unsupported` if they do not fit, or a `Fault` if the
    user's code fails. `study` is the folder that holds the prepared data.

    With `guards_word_ids`, a factory that loads a pretrained model is an `InputError`.
    """
    guard = word_ids.refusing_pretrained(model.name) if guards_word_ids else nullcontext()
    with userdata.keeping_random_state(), warnings.catch_warnings(action="ignore"):
        userdata.seed_everything(0)
        with guard:
            inspection = _built(Workload(model, data), is_trained)
        if inspection.module is None:
            return inspection
        if model.weights:
            trained.check(model.weights, inspection.module, model.name)
        if guards_word_ids:
            word_ids.check(inspection.module, model.name)
        with inspection.known_shapes:
            _measure(inspection)
            try:
                _rehearse(inspection, study)
            except Fault as fault:
                if is_trained or not _can_infer(inspection):
                    raise _as_reported(fault, inspection) from None
                _rehearse_only_evaluation(inspection)
            if refusal := inspection.evaluation_refusal:
                inspection.workload = inspection.workload.with_scoring(refusal=refusal)
            inspection.module.train()
            if inspection.cutters.prefers_blocks:
                inspection.workload = inspection.workload.with_model(is_cut_by_blocks=True)
        inspection.notes += _notes_on_origin(inspection.workload)
    return inspection


def _notes_on_origin(workload: Workload) -> list[str]:
    library = workload.model.library
    if weights := workload.model.weights:
        return [f"It has the weights of {weights.file}."]
    if library is None:
        return list(catalog.MODEL_NOTES.get(workload.model.name, ()))
    origin = library.name + (f" at revision {library.revision}" if library.revision else "")
    if not library.pretrained:
        return [f"It is {origin}, with new random weights."]
    notes = [f"It starts from the weights of {origin}."]
    if library.library == "transformers" and library.has_weight_files:
        from ddlbench.workloads import huggingface

        if new := huggingface.new_weights(library, workload.data):
            names = ", ".join(new if len(new) <= 6 else [*new[:5], f"{len(new) - 5} more"])
            notes.append(f"These are not among them, and are new: {names}.")
    return notes


def _can_infer(inspection: Inspection) -> bool:
    assert inspection.trial is not None
    trial = replace(inspection.trial, workload=inspection.workload)
    try:
        with suppress(Unknowable):
            trial.forward(trial.batch(range(MEASURED_SAMPLES))[0], training=False)
    except Fault:
        return False
    return True


def _rehearse_only_evaluation(inspection: Inspection) -> None:
    """A model that cannot be trained may still be scored in inference."""
    assert inspection.trial is not None
    workload = inspection.workload
    try:
        evaluation = pooling.rehearse_evaluation(replace(inspection.trial, workload=workload))
    except Unknowable:
        evaluation = pooling.cautious_evaluation(workload)
    except Fault as fault:
        evaluation = pooling.Evaluation(workload, str(fault))
    inspection.workload, inspection.evaluation_refusal, inspection.has_mean_metric = evaluation


def _as_reported(fault: Fault, inspection: Inspection) -> Unsupported:
    """If torch's own layers fail on the inputs, the model was made for other data."""
    cause = fault.__context__
    if cause is None or faults.place_of(cause) or _can_infer(inspection):
        return fault
    return _misfit(inspection.workload, cause)


def _misfit(workload: Workload, error: BaseException) -> Unsupported:
    shape = "x".join(map(str, workload.data.input_shape))
    return Unsupported(f"{workload.model.name} cannot take {shape} inputs: {one_line(error)}")


def _built(workload: Workload, is_trained: bool) -> Inspection:
    model, data = workload.model, workload.data
    call = f"{model.name}({tuple(data.shape)}, {data.classes})"
    if model.library:
        call = f"building {model.name}"
    workload.objective.load()
    observing = usercode.observing(model.code) if model.code else nullcontext()
    with observing, faults.reporting(call, InputError):
        try:
            module = workload.skeleton()
        except skeletons.TooLarge:
            module = None
    if model.code:
        architecture = None if module is None else models.architecture(module)
        code = usercode.as_observed(model.code)
        workload = workload.with_model(code=code, architecture=architecture)
    if module is None:
        if data.code and workload.objective.own.loss is None and _has_dict_inputs(workload):
            raise Unsupported(
                f"{model.name} is too large to build here, and cannot be built on meta tensors to "
                "see whether it has a loss of its own; have the dataset factory return a loss"
            )
        note = "It was not rehearsed, because it is large and cannot be built without real weights."
        workload = weighting.with_cautious_weighting(workload.with_model(dynamic=True))
        return Inspection(pooling.cautious_evaluation(workload).workload, None, notes=[note])

    # A factory that loads a model for inference may well freeze it.
    if not any(parameter.requires_grad or not is_trained for parameter in module.parameters()):
        raise Unsupported(f"{model.name} has no parameters to train")
    if model.is_built_in and not model.lora and flops.is_small_and_simple(module, data.shape):
        return Inspection(workload, workload.build(seed=0), is_tiny=True)
    if data.code or data.has_named_inputs:
        inputs = workload.example(MEASURED_SAMPLES, "cpu")
        workload = workload.with_model(calling=calling.calling_of(module, inputs))
    return Inspection(workload, module)


def _has_dict_inputs(workload: Workload) -> bool:
    return isinstance(workload.example(MEASURED_SAMPLES, "cpu"), dict)


def _measure(inspection: Inspection) -> None:
    """Count the FLOPs and the activations, on meta tensors. A fault is left to the rehearsal."""
    workload, module = inspection.workload, inspection.module
    assert module is not None
    inputs = workload.example(MEASURED_SAMPLES, device_of(module))
    try:
        with inspection.on_its_device() as on_meta:
            forward = partial(forward_keeping, workload, module, inputs)
            (_, kept_bytes), batch_flops = inspection.count_flops(forward)
        inspection.needs_values = bool(on_meta and on_meta.guesses)
    except (Exception, SystemExit) as error:
        if not workload.model.is_built_in:
            inspection.needs_values = True
            return
        raise _misfit(workload, error) from None
    inspection.workload = workload.with_model(
        flops=batch_flops // MEASURED_SAMPLES or None,
        activation_bytes=kept_bytes // MEASURED_SAMPLES,
    )


def _rehearse(inspection: Inspection, study: Path | None) -> None:
    trial = inspection.trial = _trial_of(inspection, study)
    is_users_model = not inspection.model.is_built_in or bool(inspection.model.lora)
    if is_users_model:
        # It counts as dynamic until a backward pass has shown otherwise.
        inspection.workload = inspection.workload.with_model(
            traits=traits.as_built(trial.module), dynamic=True
        )

    def current() -> Trial:
        return replace(trial, workload=inspection.workload)

    is_whole = True
    try:
        if is_users_model:
            inspection.workload = traits.with_forward_traits(current())
        inspection.workload = calling.with_loss_settled(current())
        data = inspection.workload.data
        if not (is_users_model or data.code or data.label_shape):
            return  # Nothing here is the user's.
        if is_users_model:
            inspection.workload = calling.with_forward_settled(current())
        inspection.workload = weighting.with_weighting(current())
    except Unknowable:
        inspection.workload = weighting.with_cautious_weighting(inspection.workload)
        is_whole = False
    if is_users_model:
        with suppress(Unknowable):
            inspection.workload = _with_backward_pass(current(), inspection)
        if trial.is_real and inspection.workload.objective.own.loss:
            # A loss may penalise the weights of whichever model was built last.
            trial = inspection.trial = replace(trial, module=trial.workload.build(seed=0))
    try:
        evaluation = pooling.rehearse_evaluation(current())
    except Unknowable:
        evaluation = pooling.cautious_evaluation(inspection.workload)
        is_whole = False
    inspection.workload, inspection.evaluation_refusal, inspection.has_mean_metric = evaluation
    # A library's model on prepared data has a loss and a metric that need no rehearsal.
    if not is_whole and (inspection.model.code or inspection.workload.data.code):
        inspection.notes.append(
            "It was rehearsed only in part, because it is large and its code needs real values."
        )
    inspection.notes += _notes(inspection.workload)


def _trial_of(inspection: Inspection, study: Path | None) -> Trial:
    """A user's model is rehearsed with real weights, unless that would take too much."""
    workload, module = inspection.workload, inspection.module
    assert module is not None
    model = workload.model
    affordable = [
        size
        for size in _TRIAL_SIZES
        if size * (model.flops or 0) <= _MOST_TRIAL_FLOPS
        and size * (model.activation_bytes or 0) <= _MOST_TRIAL_BYTES
    ]
    is_small = skeletons.weight_bytes(module) <= skeletons.MOST_REAL_BYTES
    if affordable and is_small and (model.lora or not model.is_built_in):
        with faults.reporting(model.name, InputError):
            if inspection.needs_values:
                # Its summary and its cuts then get a model that has them.
                inspection.module = workload.build(seed=0)
            module = workload.build(seed=0)
    return Trial(workload, module, study, size=(affordable or _TRIAL_SIZES[-1:])[0])


def _with_backward_pass(trial: Trial, inspection: Inspection) -> Workload:
    workload = trial.workload
    backward = traits.Backward(trial)
    model_traits = replace(
        workload.model.traits,
        is_reentrant=backward.is_reentrant,
        hides_outputs=backward.hides_outputs,
        open_blocks=sorted({*workload.model.traits.open_blocks, *backward.bypassed_blocks}),
        accumulated_twice=backward.accumulated_twice,
        sparse_gradients=sorted({*workload.model.traits.sparse_gradients, *backward.sparse}),
    )
    is_known = workload.model.library and not workload.model.library.runs_own_code
    if backward.is_reentrant or is_known or (workload.model.lora and workload.model.is_built_in):
        # DDP cannot look for unused weights in a re-entrant model, so it is told that there are
        # none. A library's model cannot be traced, but it uses the same weights for every batch.
        is_static = not model_traits.branches
    else:
        # Only a model that can be traced whole is sure to use the same weights for every batch.
        is_static = _can_be_traced(workload)
        if backward.ignores_an_output and not workload.objective.needs_only_logits:
            is_static = False
    workload = workload.with_model(
        traits=model_traits, dynamic=not is_static, unused=backward.missed if is_static else []
    )
    is_frozen = [not parameter.requires_grad for parameter in trial.module.parameters()]
    if workload.model.flops and (backward.missed or any(is_frozen)):
        assert inspection.module is not None
        on_meta = replace(trial, module=inspection.module)
        return workload.with_model(backward_flops=traits.backward_flops(on_meta))
    return workload


def _can_be_traced(workload: Workload) -> bool:
    """The model is built afresh, since a forward pass may have left values in its attributes."""
    try:
        trace(workload.skeleton(), workload, whole=True)
    except Unsupported:
        return False
    return True


def _notes(workload: Workload) -> list[str]:
    scoring, own = workload.model.scoring, workload.objective.own
    notes = []
    if scoring.depends_on_split:
        notes.append(
            "Its loss depends on how the batch is split, so runs that split it are not verified. "
            "If it is a weighted mean, have it return (sum, weight)."
        )
    if scoring.depends_on_split and scoring.has_eval_loss and not scoring.loss_of_whole:
        notes.append("Its held-out loss is a mean over micro-batches, so their size changes it.")
    if scoring.pooling == "loss":
        notes.append(
            "Its score is the held-out loss. Accuracy needs logits and labels that are whole "
            "numbers; for any other score, return a metric."
        )
    if not own.can_be_sliced:
        notes.append(
            "What `collate` returns cannot be sliced, so it is called for each micro-batch."
        )
    if not scoring.has_eval_loss:
        notes.append("It has no held-out loss, which cannot be computed in evaluation mode.")
    if isinstance(own.loss, nn.Module) and list(own.loss.parameters()):
        notes.append("The loss's own parameters are not trained; move them into the model.")
    return notes
