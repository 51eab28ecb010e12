"""Evaluation, which counts each held-out sample exactly once on any number of workers."""

import math
from collections.abc import Iterable

import torch

from ddlbench.core.records import Record
from ddlbench.implementations.base import Trainer
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.samples import own_data


@torch.no_grad()
def evaluate(trainer: Trainer, batches: Iterable[Batch]) -> Record:
    setup = trainer.setup
    is_text = setup.data.kind == "tokens"
    metric = setup.criterion if is_text else own_data(setup.data.code).metric
    trainer.share_buffers()
    trainer.module.eval()
    count, loss, score = 0, 0.0, 0.0
    for batch in batches:
        output = trainer.predict(batch)
        if output is not None and batch.labels is not None:
            values = torch.as_tensor(metric(output.to(setup.dtype), batch.labels)).double()
            rows = len(batch.labels)
            count += rows
            loss += float(setup.loss(output, batch.labels, 1))
            # A plain sum where there is one, so that 930 right of 1,000 is exactly 0.93.
            score += float(values.sum() if values.shape == (rows,) else values.mean() * rows)
    trainer.module.train()
    count, loss, score = map(sum, zip(*setup.world.gather([count, loss, score]), strict=True))
    if count != setup.data.held_out:
        raise RuntimeError(f"evaluation saw {count} samples of {setup.data.held_out}")
    score = math.exp(min(score / count, 700)) if is_text else score / count
    point = {"eval_samples": count, "eval_loss": loss / count, "score": score}
    return point | (
        {setup.data.metric: score} if is_text or setup.data.metric == "accuracy" else {}
    )
