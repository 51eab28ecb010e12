"""What a rank does for each kind of task."""

import time
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.outcomes import Outcome
from ddlbench.core.records import Record
from ddlbench.core.tasks import RunTask, Task, TrainerTask, VerifyTask
from ddlbench.implementations import tuning
from ddlbench.implementations.base import Setup, Trainer
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.meter import Meter
from ddlbench.implementations.world import World
from ddlbench.worker import (
    stages,
    staging,
    usage,
    verification,
)
from ddlbench.worker.session import Session, resume_garbage_collection
from ddlbench.worker.supervisor import describe_check
from ddlbench.worker.training import Training, trainer_class
from ddlbench.workloads import models
from ddlbench.workloads.samples import criterion


def timed(session: Session[RunTask]) -> None:
    spec, study = session.task, session.study
    setup, arrangement = _prepare(session)
    session.finish(
        cast(
            Outcome, arrangement | _train(spec, setup, session.folder, session.start["started_at"])
        )
    )
    world = session.world
    # After the record is safe, and so that it cannot disturb the timing or the memory figures.
    if spec.verdict and not world.gather((study / spec.verdict).exists())[0]:
        began = time.perf_counter()
        verdict = verification.verify(verification.tiny(setup), study) | describe_check(spec)
        if world.rank == 0:
            records.write(study / spec.verdict, verdict | {"seconds": time.perf_counter() - began})


def traced(session: Session[TrainerTask]) -> None:
    setup, arrangement = _prepare(session)
    figures = _train(session.task, setup, session.folder, session.start["started_at"])
    session.finish(cast(Outcome, arrangement | figures))


for_memory = under_profiler = traced


def verifying(session: Session[VerifyTask]) -> None:
    setup, arrangement = _prepare(session)
    resume_garbage_collection()
    session.finish(cast(Outcome, arrangement | verification.verify(setup, session.study)))


def _prepare(session: Session[TrainerTask]) -> tuple[Setup, Record]:
    spec = session.task
    tuned = tuning.tune_process(spec.config, is_for_memory=spec.kind == "memory")
    world = session.join()
    if spec.scratch:
        if world.rank % spec.config.workers_per_node == 0:
            staging.copy(spec.data, session.study, spec.scratch)
        world.gather(None)
        spec = replace(spec, data=staging.staged(spec.data, spec.scratch))
    trainer_class(spec.config.implementation)  # if it is unavailable, say so before any work
    setup = setup_of(spec, world, session.study)
    tuned += ["channels-last"] * setup.channels_last + ["fused step"] * setup.is_fused
    arrangement: Record = {"layout": setup.layout.name, "cuts": setup.layout.cuts}
    return setup, {"tuning": ", ".join(tuned) or None} | arrangement


def setup_of(spec: Task, world: World, study: Path) -> Setup:
    config = spec.config
    layout = Mesh(config.replicas or [1], config.cuts or [])
    if spec.partition:
        chosen = records.read(study / spec.partition) or {"reason": "its partition is damaged"}
        if "reason" in chosen:
            raise Unsupported(chosen["reason"])
        layout = Mesh(chosen["replicas"], chosen["cuts"])
    model = models.build(spec.model, spec.data, spec.seed)
    # In NumPy, whose sums do not depend on the number of threads.
    checksum = sum(float(p.detach().float().numpy().sum()) for p in model.parameters())
    if len(set(map(str, world.gather(checksum)))) > 1:
        raise RuntimeError("the ranks built different initial weights; draw them with torch's seed")
    channels_last = tuning.tune_model(config, model, spec.data)
    return Setup(
        _shortened(spec, layout), spec.data, model, layout, world, criterion(spec.data),
        spec.model.dynamic, meter=Meter(spec.kind == "trace"), channels_last=channels_last,
    )  # fmt: skip


def _shortened(spec: Task, layout: Mesh) -> Config:
    """The launches that are not timed need only a few steps."""
    config, filled = spec.config, max(3, 2 * layout.stages // (spec.config.microbatches or 1) + 2)
    if spec.kind in ("trace", "profiler"):
        return replace(config, warmup_steps=2, steps=filled, epochs=None)
    if spec.kind == "memory":
        return replace(config, steps=config.steps or filled, epochs=None)
    return config


def _train(spec: Task, setup: Setup, task: Path, started_at: float) -> Record:
    world, config = setup.world, setup.config
    parameters = sum(parameter.numel() for parameter in setup.model.parameters())
    trainer = trainer_class(config.implementation)(setup)
    training = Training(trainer, task.parents[1], spec.seed, task / "metrics.jsonl")
    torch.manual_seed(spec.seed * world.size + world.rank)  # replicas draw different dropout masks
    resume_garbage_collection()
    origins = stages.origins(world)
    if spec.kind == "profiler":
        with torch.profiler.profile(record_shapes=True) as profiler:
            training.run()
        profiler.export_chrome_trace(str(task / f"rank{world.rank}.trace.json"))
    else:
        training.run()

    figures = training.figures() | {"parameters": parameters}
    figures["setup_seconds"] = training.began_at - started_at
    figures |= usage.figures(spec, training, figures)
    steps = training.step_times.slowest()
    if spec.kind == "run" and world.rank == 0:
        records.write(task / "steps.json", {"steps": steps})
    if IMPLEMENTATIONS[config.implementation].is_pipeline and "samples" in figures:
        figures["stages"] = stages.figures(trainer, figures["timed_seconds"])
    if spec.kind == "trace":
        figures["timeline"] = stages.timeline(setup, origins)
    elif spec.save_weights:
        _save_weights(trainer, task)
    return figures


def _save_weights(trainer: Trainer, task: Path) -> None:
    world, layout = trainer.setup.world, trainer.setup.layout
    parts = [task / f".stage{stage}.pt" for stage in range(layout.stages)]
    for stage, state in trainer.states().items():  # on every rank, as shards have to be gathered
        if layout.place(world.rank)[1] == 0:
            torch.save(state, parts[stage])
    world.gather(None)
    if world.rank == 0:
        whole = trainer.setup.model.state_dict()  # for the order, and what no stage uses
        for part in parts:
            whole.update(torch.load(part, map_location="cpu"))
            part.unlink()
        torch.save({name: tensor.cpu().contiguous() for name, tensor in whole.items()}, parts[0])
        parts[0].replace(task / "weights.pt")
