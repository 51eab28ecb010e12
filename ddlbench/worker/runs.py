"""What each rank does for the tasks that run a trainer. core/tasks.py names these runners.

Each one prepares a `Setup`, uses it, and finishes the session with the task's outcome.
"""

import gc
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ddlbench.core import checkpoints, records, verdicts
from ddlbench.core.errors import InputError, Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.options import INFERENCE
from ddlbench.core.outcomes import Outcome, Verdict
from ddlbench.core.tasks import (
    MemoryTask,
    RunTask,
    TorchProfilerTask,
    TraceTask,
    TrainerTask,
    TrialTask,
    VerifyTask,
)
from ddlbench.implementations import gpu_tuning, tuning
from ddlbench.implementations.base import Setup, Trainer, model_for, trainer_class
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.meter import Meter
from ddlbench.implementations.world import World
from ddlbench.worker import (
    heartbeat,
    held_out_score,
    loading,
    output_check,
    stages,
    staging,
    usage,
    verification,
    weights,
)
from ddlbench.worker.session import Session, resume_garbage_collection
from ddlbench.worker.training import Training
from ddlbench.workloads import models, trained
from ddlbench.workloads.workload import Workload


def timed(session: Session[RunTask]) -> None:
    """One repeat of the benchmark."""
    setup, arrangement = _prepare(session)
    training, figures = _train(session, setup)
    step_times = training.step_times.slowest()
    if session.world.rank == 0:
        records.write(session.folder / "steps.json", {"steps": step_times})
        if training.bleu and "bleu" in figures:
            training.bleu.save(session.folder)
    if session.task.save_weights:
        weights.save(training.trainer, session.folder)
    session.finish(arrangement | figures)
    if session.world.rank == 0:
        checkpoints.remove(session.folder)

    # Verification comes last, so that it cannot disturb the figures or put the result at risk.
    engine = training.trainer if setup.description.is_engine else None
    del training
    setup = replace(setup, model=nn.Identity())
    outcome = session.start | arrangement | figures
    # Rank 0 decides for all. On a network file system, the nodes may see different files.
    has_verdict = verdicts.read(session.study, session.task, outcome) is not None
    if session.task.verdict and not session.world.gather(has_verdict)[0]:
        gc.collect()  # A trainer refers to itself, and holds the first model's memory.
        _verify(session, setup, outcome, figures["parameters"], engine)


def briefly(session: Session[TrialTask]) -> None:
    """A speed run of a few steps, which is neither evaluated nor verified."""
    setup, arrangement = _prepare(session)
    config = replace(setup.config, steps=session.task.timed_steps, epochs=None)
    _, figures = _train(session, replace(setup, config=config))
    session.finish(arrangement | figures)


def traced(session: Session[TraceTask]) -> None:
    """A few steps of a pipeline, with the start and the end of every pass."""
    setup, arrangement = _prepare(session)
    setup = replace(_with_few_steps(setup), meter=Meter(keep_spans=True))
    origins = stages.origins(setup.world)
    _, figures = _train(session, setup)
    figures["timeline"] = stages.timeline(setup, origins)
    session.finish(arrangement | figures)


def for_memory(session: Session[MemoryTask]) -> None:
    """A run whose allocator returns freed memory to the system. Only its peak is of interest."""
    setup, arrangement = _prepare(session, is_for_memory=True)
    steps = setup.config.steps or _steps_to_fill(setup)
    setup = replace(setup, config=replace(setup.config, steps=steps, epochs=None))
    _, figures = _train(session, setup)
    session.finish(arrangement | figures)


def under_profiler(session: Session[TorchProfilerTask]) -> None:
    """A few steps under torch.profiler. Each rank leaves a Chrome trace."""
    setup, arrangement = _prepare(session)
    profiler = torch.profiler.profile(record_shapes=True)
    _, figures = _train(session, _with_few_steps(setup), observer=profiler)
    profiler.export_chrome_trace(str(session.folder / f"rank{setup.world.rank}.trace.json"))
    session.finish(arrangement | figures)


def verifying(session: Session[VerifyTask]) -> None:
    """A verification by itself, for runs that have finished without one."""
    setup, arrangement = _prepare(session)
    resume_garbage_collection()
    parameters = sum(parameter.numel() for parameter in setup.model.parameters())
    engine = _trainer_of(setup) if setup.description.is_engine else None
    setup = replace(setup, model=nn.Identity())
    verdict = _verify(session, setup, session.start | arrangement, parameters, engine)
    figures = Outcome(
        verified=verdict["verified"],
        reason=verdict["reason"],
        error=verdict.get("error"),
        limit=verdict.get("limit"),
        steps=verdict.get("steps"),
        tensors=verdict.get("tensors"),
    )
    session.finish(arrangement | figures)


def setup_of(task: TrainerTask, world: World, study: Path) -> Setup:
    """Build and tune the task's model, and gather everything else that its trainer needs."""
    mesh = _mesh_of(task, study)
    workload = Workload(task.model, task.data)
    models.check_files(task.model)
    model = model_for(task.config, workload, task.seed)
    planned = task.model.architecture
    if planned and planned != models.architecture(model):
        raise InputError(f"{task.model.name} built another model here than it did at planning")
    if task.model.weights:
        trained.load(task.model.weights, model, task.model.name)
    _check_same_weights(model, world)
    return Setup(
        config=task.config,
        workload=workload,
        model=model,
        mesh=mesh,
        world=world,
        study=study,
        channels_last=tuning.tune_model(task.config, model, workload, task.config.samples_per_pass),
    )


def _prepare(session: Session[TrainerTask], is_for_memory: bool = False) -> tuple[Setup, Outcome]:
    """Meet the other ranks and make the setup. Also returns how the model was arranged."""
    task = session.task
    applied_tuning = tuning.tune_process(task.config, is_for_memory)
    world = session.join()
    if task.scratch:
        # The first rank on each node copies the data to that node's own disk.
        if world.rank % task.config.workers_per_node == 0:
            staging.copy(task.data, session.study, task.scratch)
        world.barrier()
        task = replace(task, data=staging.staged(task.data, task.scratch))

    # If the implementation is not installed, this says so before the model is built.
    trainer_class(task.config.implementation)
    if not isinstance(task, VerifyTask):
        # Loaders that were forked after the model is built would keep its first weights in memory.
        share = _mesh_of(task, session.study).share(world.rank)
        session.loaders = loading.start(task, share, world)
    setup = setup_of(task, world, session.study)
    if setup.channels_last:
        applied_tuning.append("channels-last")
    if setup.is_fused:
        applied_tuning.append("fused step")
    arrangement = Outcome(
        tuning=", ".join(applied_tuning) or None,
        tf32=gpu_tuning.tf32_in_effect(world.device),
        layout=setup.mesh.name,
        cuts=setup.mesh.cuts,
    )
    if task.model.library:
        arrangement["model_revision"] = task.model.library.revision
    return setup, arrangement


def _train(
    session: Session[TrainerTask], setup: Setup, observer: AbstractContextManager | None = None
) -> tuple[Training, Outcome]:
    """Make the trainer, run it to the end, and collect the figures that every run has."""
    # They are counted first, because a trainer may free or shard them.
    parameters = sum(parameter.numel() for parameter in setup.model.parameters())
    trainer = _trainer_of(setup)
    training = _training_of(session, trainer)
    torch.manual_seed(dropout_seed(session.task.seed, setup))
    resume_garbage_collection()
    setup.world.barrier()  # The set-up time is that of the slowest rank.
    with session.loaders or nullcontext():
        with observer or nullcontext():
            training.run()
        figures = training.figures()
        figures |= usage.figures(training, figures) | trainer.engine_figures()
        if isinstance(session.task, RunTask) and setup.config.phase == INFERENCE:
            figures |= held_out_score.figures(trainer, session.study, session.task, session.loaders)

    figures["parameters"] = parameters
    figures.setdefault("setup_seconds", training.began_at - session.start["started_at"])
    if setup.config.layout and "timed_seconds" in figures:
        figures["stages"] = stages.figures(trainer, figures["timed_seconds"])
    return training, figures


def _trainer_of(setup: Setup) -> Trainer:
    with heartbeat.excused() if setup.description.is_engine else nullcontext():
        return trainer_class(setup.config.implementation)(setup)


def _training_of(session: Session[TrainerTask], trainer: Trainer) -> Training:
    task, curve_file = session.task, session.folder / "metrics.jsonl"
    if not (isinstance(task, RunTask) and task.save_every):
        return Training(trainer, session.study, task.seed, curve_file, loaders=session.loaders)
    # Other runs are spared the time and the memory of importing torch.distributed.checkpoint.
    from ddlbench.worker.resumable import ResumableTraining

    return ResumableTraining(trainer, session, curve_file, task.save_every)


def dropout_seed(seed: int, setup: Setup) -> int:
    """Each replica of each stage draws its own dropout masks, but its tensor slices must agree."""
    mesh, position = setup.mesh, setup.position
    replicas_in_all = setup.world.size // mesh.tensor
    replicas_before = sum(mesh.replicas[: position.stage]) + position.replica
    return seed * replicas_in_all + replicas_before


def _mesh_of(task: TrainerTask, study: Path) -> Mesh:
    """The implementation's own mesh, with the partitioner's replicas and cuts if it chose them."""
    mesh = IMPLEMENTATIONS[task.config.implementation].mesh(task.config)
    if not task.partition:
        return mesh
    partition = records.read(study / task.partition)
    if not partition:
        raise Unsupported("its partition is damaged")
    if "reason" in partition:
        raise Unsupported(partition["reason"])
    return replace(mesh, replicas=partition["replicas"], cuts=partition["cuts"])


def _check_same_weights(model: nn.Module, world: World) -> None:
    # NumPy's sums, unlike torch's, do not depend on the number of threads.
    built = [weight for weight in model.parameters() if not weight.is_meta]
    checksum = sum(float(weight.detach().real.float().numpy().sum()) for weight in built)
    # They are compared as text, because NaN is not equal to itself.
    if len(set(world.gather(str(checksum)))) > 1:
        raise RuntimeError("the ranks built different initial weights; draw them with torch's seed")


def _with_few_steps(setup: Setup) -> Setup:
    config = setup.config
    fewest = setup.description.rule.warmup_steps(setup.mesh.stages, config.microbatches or 1)
    config = replace(config, warmup_steps=max(2, fewest), steps=_steps_to_fill(setup), epochs=None)
    return replace(setup, config=config)


def _steps_to_fill(setup: Setup) -> int:
    """Enough steps for a pipeline to fill, run steadily for a moment, and drain."""
    return max(3, 2 * setup.mesh.stages // (setup.config.microbatches or 1) + 2)


def _verify(
    session: Session[TrainerTask],
    setup: Setup,
    outcome: Outcome,
    parameters: int,
    engine: Trainer | None,
) -> Verdict:
    """Compare the trainer with serial training, or the engine with torch. Store the verdict."""
    began = time.perf_counter()
    verdict = verdicts.blank(session.task, outcome)
    if engine:
        verdict |= output_check.verify(engine, session.study, session.task.seed, outcome)
    else:
        verdict |= verification.verify(setup, session.study, weight_bytes=4 * parameters)
    verdict["seconds"] = time.perf_counter() - began
    if session.world.rank == 0 and (path := verdicts.path(session.task, outcome)):
        records.write(session.study / path, verdict)
    return verdict
