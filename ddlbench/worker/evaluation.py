"""Evaluation, which counts each held-out sample exactly once on any number of workers."""

from collections.abc import Iterable

import torch

from ddlbench.core.outcomes import CurvePoint
from ddlbench.implementations.base import Trainer
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.objectives import Tally


@torch.no_grad()
def evaluate(trainer: Trainer, batches: Iterable[Batch]) -> CurvePoint:
    """The loss and the score of the whole held-out set. All ranks must call this together."""
    setup = trainer.setup
    trainer.share_buffers()
    trainer.module.eval()
    tally = Tally()
    for batch in batches:
        output = trainer.predict(batch)
        if output is not None and batch.labels is not None and setup.speaks_for_replica:
            tally = Tally.total([tally, setup.workload.tally(output, batch.labels)])
    trainer.module.train()

    total = Tally.total([Tally(*fields) for fields in setup.world.gather(tally)])
    if total.samples != setup.data.held_out:
        raise RuntimeError(f"evaluation saw {total.samples} samples of {setup.data.held_out}")
    return setup.workload.scores(total)
