"""Checking an inference engine's outputs against those of torch's model, on the study's batches.

The engine is the very one that was timed. torch's model runs on the CPU, in fp32 and in evaluation
mode. Every rank checks its own replica.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddlbench.core.options import REGRESSION
from ddlbench.core.outcomes import Outcome, Verdict
from ddlbench.implementations.base import Trainer
from ddlbench.worker import heartbeat
from ddlbench.worker.output_errors import TOLERANCES, ChangedClasses, Errors, Tolerance
from ddlbench.workloads import nested, outputs
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.metrics import copied_to_cpu
from ddlbench.workloads.userdata import random_state
from ddlbench.workloads.workload import Output, Workload

#: Each rank checks at least this many batches, and at least this many samples.
_FEWEST_BATCHES = 4
_FEWEST_SAMPLES = 64


@torch.no_grad()
def verify(engine: Trainer, study: Path, seed: int, outcome: Outcome) -> Verdict:
    """`outcome` is what is known of the run. All ranks must call this together."""
    setup = engine.setup
    precision = setup.config.precision
    if precision == "fp32" and engine.engine_figures().get("tf32"):
        precision = "tf32"
    tolerance = TOLERANCES[precision]

    def compared(predict: Callable[[Batch], Output]) -> _Comparison:
        comparison = _Comparison(setup.workload, tolerance)
        for batch in _batches(engine, study, seed, is_scored=outcome.get("score") is not None):
            actual = copied_to_cpu(predict(batch))
            before = random_state()
            expected = setup.workload.forward(engine.module, copied_to_cpu(batch.inputs))
            if random_state() != before:
                comparison.obstacle = "the model draws random numbers even in evaluation mode"
            comparison.add(actual, expected)
            heartbeat.beat()
        return comparison

    engine.module.eval()
    comparison = compared(engine.predict)
    own = comparison.verdict()
    if own["verified"] is False and tolerance.noise:
        own = comparison.verdict(compared(_with_noise(engine, tolerance.noise)).errors)

    # A failure outranks a missing verdict, and that outranks a pass.
    verdict: Verdict = min(
        setup.world.gather(own),
        key=lambda it: ([False, None, True].index(it["verified"]), -(it.get("error") or 0)),
    )
    verdict["checked"] = f"outputs in {precision} against torch's in fp32"
    if tolerance.is_lossy:
        verdict["is_lossy"] = True
    return verdict


def _with_noise(engine: Trainer, noise: float) -> Callable[[Batch], Output]:
    """torch's model, with each matrix and kernel off by this share, anew for every batch."""
    module, workload = engine.module, engine.setup.workload
    generator = torch.Generator().manual_seed(0)

    def call(*positional: Any, **named: Any) -> Output:
        weights = {
            name: weight * (1 + noise * torch.randn(weight.shape, generator=generator))
            for name, weight in module.named_parameters()
            if weight.dim() > 1
        }
        return torch.func.functional_call(module, weights, positional, named)

    return lambda batch: workload.forward(call, copied_to_cpu(batch.inputs))


def _batches(engine: Trainer, study: Path, seed: int, is_scored: bool) -> Iterator[Batch]:
    """The run's first batches, and the last held-out one if its size gave it its own engine."""
    setup = engine.setup
    size, devices = setup.config.global_batch, setup.world.devices
    samples = sum(map(len, engine.share.samples(size)))
    steps = max(_FEWEST_BATCHES, math.ceil(_FEWEST_SAMPLES / samples))
    timed = setup.workload.batches(study, size, engine.share, seed=seed)
    yield from timed.stream(steps, devices, loaders=0, dtype=setup.dtype)
    if is_scored and setup.world.rank == 0 and setup.data.held_out % samples:
        held_out = setup.workload.batches(study, samples, training=False)
        yield from held_out.stream([held_out.per_epoch - 1], devices, loaders=0, dtype=setup.dtype)


class _Comparison:
    def __init__(self, workload: Workload, tolerance: Tolerance) -> None:
        self.workload = workload
        self.tolerance = tolerance
        self.batches = 0
        self.errors: dict[int, Errors] = {}
        self.classes = ChangedClasses()
        #: Why no verdict can be given, and how the two outputs differ in form.
        self.obstacle: str | None = None
        self.mismatch: str | None = None

    def add(self, actual: Output, expected: Output) -> None:
        self.batches += 1
        if isinstance(actual, Tensor):
            expected = outputs.logits(expected)  # The rest was not exported. See onnx_export.py.
        ours, theirs = nested.tensors(actual), nested.tensors(expected)
        shapes = [[tuple(tensor.shape) for tensor in side] for side in (ours, theirs)]
        if shapes[0] != shapes[1]:
            self.mismatch = f"its outputs have the shapes {shapes[0]}, and torch's {shapes[1]}"
            return
        if _numbers(actual) != _numbers(expected):
            self.mismatch = "the output holds a Python number, which the export has made constant"
        if any(tensor.isnan().any() for tensor in theirs):
            self.obstacle = "torch's own outputs are not finite"
            return
        # Rounding can change a small loss by any share, so the outputs that it is made from count.
        skips_scalars = self.tolerance.is_lossy and any(tensor.dim() for tensor in theirs)
        for place, (our, their) in enumerate(zip(ours, theirs, strict=True)):
            if their.dim() or not skips_scalars:
                name = "the output" if len(theirs) == 1 else f"output {place}"
                self.errors.setdefault(place, Errors(name)).add(our, their)
        if (logits := self._logits(expected)) is not None and self.tolerance.is_lossy:
            self.classes.add(self._logits(actual), logits)

    def _logits(self, output: Output) -> Any:
        """With the classes along the last axis. None if the model does not classify."""
        data, scoring = self.workload.data, self.workload.model.scoring
        scores = outputs.predictions(output.output if scoring.own_loss else output)
        if data.objective == REGRESSION or scores is None or scores.dim() < 2:
            return None
        scores = scores if data.metric == "perplexity" else scores.movedim(scoring.class_axis, -1)
        return scores if scores.is_floating_point() and scores.shape[-1] > 1 else None

    def verdict(self, of_noise: dict[int, Errors] | None = None) -> Verdict:
        verdict = Verdict(verified=None, steps=self.batches, tensors=len(self.errors))
        if self.mismatch:
            return verdict | {"verified": False, "reason": self.mismatch, "error": None}
        if self.obstacle:
            return verdict | {"reason": self.obstacle}
        noise = of_noise or {}
        findings = [it.finding(self.tolerance, noise.get(key)) for key, it in self.errors.items()]
        worst = max([*findings, self.classes.finding()], key=lambda finding: finding.excess)
        verdict["error"] = worst.error if math.isfinite(worst.error) else None
        verdict["limit"] = worst.limit
        if worst.excess > 1:
            reason = f"{worst.text}, and the limit is {worst.limit:.2g}"
            return verdict | {"verified": False, "reason": reason}
        reason_of_pass = f"it is lossy: {worst.text}" if self.tolerance.is_lossy else None
        return verdict | {"verified": True, "reason": reason_of_pass}


def _numbers(output: Output) -> list[float]:
    """Those that are not in tensors."""
    numbers = []

    def visit(value: Any) -> Any:
        if isinstance(value, int | float):
            numbers.append(value)
        return nested.map_fields(visit, value)

    visit(output)
    return numbers
