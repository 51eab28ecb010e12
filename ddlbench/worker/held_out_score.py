"""The held-out score of an inference run. It is taken after the clock has stopped."""

import copy
import math
import time
import traceback
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from ddlbench.core.data import BLEU
from ddlbench.core.errors import one_line
from ddlbench.core.mesh import Mesh, Share
from ddlbench.core.outcomes import Outcome
from ddlbench.core.tasks import RunTask
from ddlbench.implementations.base import Trainer
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.worker import heartbeat
from ddlbench.worker.evaluation import evaluate
from ddlbench.workloads import trained
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.loaders import Loaders


def figures(trainer: Trainer, study: Path, task: RunTask, loaders: Loaders | None) -> Outcome:
    """The score, or why there is none. All ranks must call this together.

    The replicas are copies, so the first one scores the whole set, in batches of its timed size.
    A fault in the user's loss or metric then costs only the score, and leaves no rank waiting.
    """
    world = trainer.setup.world
    outcome = Outcome()
    if world.rank == 0:
        try:
            reason = _why_not(task, trainer)
            outcome = Outcome(score_reason=reason) if reason else _scores(trainer, study, loaders)
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome(score_reason=f"the evaluation failed: {one_line(error)}")
    return world.gather(outcome)[0]


def _why_not(task: RunTask, trainer: Trainer) -> str | None:
    if task.config.synthetic:
        return "the data is synthetic"
    if not task.data.held_out:
        return "the data has no held-out samples"
    if task.data.metric == BLEU:
        return "BLEU needs decoding, and an inference run only makes one forward pass"
    setup = trainer.setup
    are_copies = type(trainer) is PyTorch or setup.description.is_engine
    if setup.world.size > 1 and not are_copies:
        return f"one worker of {task.config.implementation} may not be able to run by itself"
    return (
        trained.why_untrained(setup.workload, setup.model, task.seed) or task.model.scoring.refusal
    )


def _scores(trainer: Trainer, study: Path, loaders: Loaders | None) -> Outcome:
    began = time.perf_counter()
    samples = sum(map(len, trainer.share.samples(trainer.setup.config.global_batch)))
    alone = copy.copy(trainer)
    alone.setup = replace(trainer.setup, mesh=Mesh([1]), world=trainer.setup.world.alone())
    alone.share = Share()
    point = evaluate(alone, _held_out(trainer, study, loaders, samples))
    if not math.isfinite(point["score"]):
        return Outcome(score_reason="the held-out score is not finite")
    return Outcome(
        score=point["score"],
        accuracy=point.get("accuracy"),
        perplexity=point.get("perplexity"),
        eval_loss=point.get("eval_loss"),
        eval_samples=point["eval_samples"],
        eval_seconds=time.perf_counter() - began,
    )


def _held_out(
    trainer: Trainer, study: Path, loaders: Loaders | None, samples: int
) -> Iterator[Batch]:
    setup = trainer.setup
    batches = setup.workload.batches(study, samples, training=False)
    for batch in batches.stream(
        batches.per_epoch,
        setup.world.devices,
        loaders,
        dtype=setup.dtype,
        tuned=setup.config.tuned,
        channels_last=setup.channels_last,
    ):
        heartbeat.beat()
        # For a last batch that is smaller, an engine is built again.
        is_building = setup.description.is_engine and batch.size < samples
        with heartbeat.excused() if is_building else nullcontext():
            yield batch
