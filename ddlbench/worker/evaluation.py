"""Evaluation, which counts each held-out sample exactly once on any number of workers.

It takes the held-out set in micro-batches of the size that training uses, so it fits wherever
training does.
"""

import io
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ddlbench.core.mesh import split
from ddlbench.core.outcomes import CurvePoint
from ddlbench.implementations.base import Setup, Trainer
from ddlbench.workloads import nested
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.metrics import Tally, copied_to_cpu

#: By the place of its first sample in the held-out set, what the metric needs of a micro-batch.
_Kept = dict[int, tuple[Any, Any]]


@torch.no_grad()
def evaluate(trainer: Trainer, batches: Iterable[Batch], with_metric: bool = True) -> CurvePoint:
    """The loss and the score of the whole held-out set. All ranks must call this together."""
    setup = trainer.setup
    workload, metric = setup.workload, setup.workload.metric
    keeps_outputs = with_metric and metric.keeps_outputs
    trainer.share_buffers()
    trainer.module.eval()
    tally = Tally()
    kept: _Kept = {}
    kept_for_loss: _Kept = {}
    for place, microbatch in _microbatches(trainer, batches):
        output = trainer.predict(microbatch)
        if output is not None and microbatch.labels is not None and setup.speaks_for_replica:
            labels = workload.plain_labels(microbatch.labels)
            samples = workload.count(microbatch.labels)
            tally = Tally.total([tally, metric.tally(output, labels, samples, with_metric)])
            if keeps_outputs:
                kept[place] = metric.kept(output, labels)
            if metric.scoring.loss_of_whole:
                kept_for_loss[place] = copied_to_cpu((output, labels))
        del output  # Otherwise it would still be there during the next forward pass.
    trainer.module.train()

    total = Tally.total([Tally(*fields) for fields in setup.world.gather(tally)])
    if total.samples != setup.data.held_out:
        raise RuntimeError(f"evaluation saw {total.samples} samples of {setup.data.held_out}")
    score = _of_whole(setup, kept, metric.of_whole) if keeps_outputs else None
    if not metric.scoring.loss_of_whole:
        return metric.scores(total, score)
    loss_of_whole = partial(metric.loss_of_whole, device=setup.world.devices[-1])
    return metric.scores(total, score, _of_whole(setup, kept_for_loss, loss_of_whole))


def _microbatches(trainer: Trainer, batches: Iterable[Batch]) -> Iterator[tuple[int, Batch]]:
    """Each one is given as a global batch of its own, after the place of this rank's samples."""
    share = trainer.share
    start = 0
    for batch in batches:
        places = share.samples(batch.size)
        parts = trainer.setup.workload.split(batch, [len(part) for part in places])
        wholes = split(range(batch.size), share.microbatches)
        for part, part_places, whole in zip(parts, places, wholes, strict=True):
            if whole:
                yield start + part_places.start, replace(part, size=len(whole))
        start += batch.size


def _of_whole(setup: Setup, kept: _Kept, function: Callable[[list[Any]], float]) -> float:
    """The first rank that has outputs collects those of the others, and calls the function."""
    world = setup.world
    holders = [rank for rank, has_any in enumerate(world.gather(bool(kept))) if has_any]
    score = math.nan
    if world.rank == holders[0]:
        template = next(iter(kept.values()))
        for sender in holders[1:]:
            # Only tensors and plain values are read, so a message cannot run code.
            received = torch.load(io.BytesIO(world.receive(sender)), weights_only=True)
            kept |= {place: _rebuilt(template, fields) for place, fields in received.items()}
        score = function([kept[place] for place in sorted(kept)])
    elif kept:
        message = io.BytesIO()
        torch.save({place: _flattened(microbatch) for place, microbatch in kept.items()}, message)
        world.send(message.getvalue(), holders[0])
    return world.gather(score)[holders[0]]


def _flattened(microbatch: tuple[Any, Any]) -> tuple[list[torch.Tensor], Any]:
    """A model's output may be of any class. Labels are tensors in plain containers."""
    output, labels = microbatch
    return nested.tensors(output), labels


def _rebuilt(template: tuple[Any, Any], fields: tuple[list[torch.Tensor], Any]) -> tuple[Any, Any]:
    output_tensors, labels = fields
    return nested.with_tensors(template[0], output_tensors), labels
