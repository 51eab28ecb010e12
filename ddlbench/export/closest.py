"""What is exported in place of a pipeline that torch.distributed.pipelining does not have."""

from dataclasses import replace

from ddlbench.analysis.labels import counted
from ddlbench.core.config import usual_backend
from ddlbench.core.errors import InputError
from ddlbench.core.mesh import Mesh
from ddlbench.export.subject import Subject
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

IMPLEMENTATION = {
    "pipedream": "pipedream-flush",
    "pipedream-2bw": "pipedream-flush",
    "gpipe": "gpipe-dist",
}


def to(subject: Subject) -> Subject:
    """The same stages under torch's nearest schedule, with warnings that say what has changed."""
    measured, stages = subject.config, subject.mesh.stages
    description = IMPLEMENTATIONS[IMPLEMENTATION[measured.implementation]]
    mesh = Mesh([measured.workers // stages] * stages, subject.mesh.cuts)
    config = replace(
        measured,
        implementation=description.name,
        workers=mesh.size,
        workers_per_node=min(measured.workers_per_node, mesh.size),
        batch_size=measured.global_batch,
        scaling="strong",
        layout=mesh.name,
        backend=measured.backend or usual_backend(measured.device),
        checkpoint=None,
        deferred_batch_norm=None,
    )
    if config.microbatches is None or description.refusal(config):
        microbatches = description.default_microbatches(config.global_batch, stages)
        config = replace(config, microbatches=microbatches)
    reason = description.refusal(config) or description.model_refusal(config, subject.task.model)
    if subject.task.data.is_ragged:
        reason = f"{description.name} needs batches of one shape, and so cannot use `collate`"
    if reason:
        raise InputError(
            f"{measured.implementation} has no script of its own, and the closest does not fit: "
            f"{reason}; choose another configuration with --config"
        )

    if measured.implementation == "gpipe":
        why = "gpipe is torchgpipe, which drives every stage from one process, and has no script."
        effect = "It has a process for each stage, so its speed will differ."
    else:
        why = f"Only ddlbench implements the schedule of {measured.implementation}."
        effect = "It never uses stale weights, so its speed and its final weights will differ."
    warnings = [
        f"{why} This is the closest: {description.name} ({description.summary}), with the same "
        f"cuts and microbatches: {config.passes}. {effect} "
        f"To measure it, add {description.name} to the study."
    ]
    if mesh.replicas != subject.mesh.replicas:
        warnings.append(
            f"torch's pipelines need equal replicas in every stage, so the layout is {mesh.name} "
            f"on {counted(mesh.size, 'worker')}, and not {subject.mesh.name}."
        )
    if measured.recomputes:
        warnings.append(
            f"Unlike the run (checkpoint: {measured.checkpoint}), the script recomputes no "
            "activations, and so needs more memory."
        )
    if measured.deferred_batch_norm:
        warnings.append(
            "Unlike the run (deferred_batch_norm), the script takes BatchNorm's running statistics "
            "from each micro-batch."
        )
    task = replace(subject.task, config=config, processes=mesh.size)
    return replace(subject, task=task, mesh=mesh, warnings=[*subject.warnings, *warnings])
