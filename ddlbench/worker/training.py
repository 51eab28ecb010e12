"""Training one configuration: the batches, warm-up, evaluation and figures, for any trainer."""

import importlib
import math
import time
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.data import Data
from ddlbench.core.errors import Unavailable, one_line
from ddlbench.core.records import Record
from ddlbench.implementations.base import Trainer
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.meter import Meter
from ddlbench.worker import heartbeat
from ddlbench.worker.clock import Clock, StepTimes
from ddlbench.worker.evaluation import evaluate
from ddlbench.worker.gpus import Sensors
from ddlbench.workloads.batches import Batch, Batches
from ddlbench.workloads.catalog import learning_rate


def trainer_class(implementation: str) -> Any:
    if not (description := IMPLEMENTATIONS.get(implementation)):
        raise Unavailable(f"the package that adds {implementation} is not installed there")
    module, _, name = description.trainer.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except ImportError as error:
        needed = description.package or implementation
        raise Unavailable(f"{needed} is not installed there ({one_line(error)})") from None


def drains(config: Config, data: Data) -> list[int]:
    """The counts of updates at which training pauses, to evaluate or to end."""
    if config.epochs is None:
        return [config.warmup_steps + (config.steps or 0)]
    per_epoch, parts = data.train // config.global_batch, config.evals_per_epoch or 1
    points = {per_epoch * part // parts for part in range(1, config.epochs * parts + 1)}
    return sorted(points - {0})


class Training:
    def __init__(self, trainer: Trainer, study: Path, seed: int, curve: Path | None = None) -> None:
        self.trainer, self.setup, self.curve = trainer, trainer.setup, curve
        config, data, share = self.setup.config, self.setup.data, trainer.share
        self.clock, self.drains = Clock(self.setup.world), drains(config, data)
        self.batches = Batches(data, study, True, config.global_batch, share, seed)
        self.held_out: Batches | None = None
        if config.epochs and not config.synthetic:
            whole = replace(share, microbatches=1)
            self.held_out = Batches(data, study, False, config.global_batch, whole, seed)
        self.gpus = gpus = [d for d in self.setup.world.devices if d.type == "cuda"]
        self.sensors = Sensors([f"GPU-{torch.cuda.get_device_properties(d).uuid}" for d in gpus])
        self.step_times = StepTimes(self.setup.world, self.drains[-1])
        self.waits = Meter()  # on the device's own time: its host may be far ahead of it
        self.eval_seconds = self.began_at = 0.0
        self.updates = 0
        self.points: list[Record] = []
        self.reached: Record | None = None
        self.diverged = False
        self._loss: Tensor | float = 0.0
        self._loss_since = 0

    def run(self) -> None:
        self.trainer.train(self._stream(), self._on_update)
        if self.updates != (self.points[-1]["step"] if self.points else None):
            raise RuntimeError(
                f"the implementation stopped by itself, after {self.updates} updates"
            )
        self.trainer.share_buffers()

    def _stream(self) -> Iterator[Batch]:
        """The clock starts when the first batch is asked for; a framework may set up until then."""
        config, total = self.setup.config, self.drains[-1]
        self.began_at = time.time()
        if config.warmup_steps == 0:
            self.clock.end_warmup()
        self._resume()
        batches = self._read(self.batches, total)
        for step in range(total):
            with self.waits.span(0, "data", step, self.setup.world.device):
                batch = next(batches)
            lr = learning_rate(config, step, self.batches.per_epoch, total)
            yield replace(batch, lr=lr, until_drain=self._next_drain(step) - step)

    def figures(self) -> Record:
        config, last = self.setup.config, self.points[-1]
        if self.diverged:
            return {
                "status": "diverged",
                "reason": f"the loss is not finite by step {last['step']}",
            }
        steps, seconds = self.updates - config.warmup_steps, self.clock.timed_seconds
        rates: Record = {}
        if steps > 0:  # it can reach its target and stop within warm-up
            samples, length = steps * config.global_batch, config.sequence_length
            rates = {
                "samples": samples,
                "timed_seconds": seconds,
                "samples_per_second": samples / seconds,
                "tokens_per_second": length and samples * length / seconds,
                "step_seconds": seconds / steps,
                "data_wait_seconds": mean(self.setup.world.gather(self.waits.busy_seconds[0])),
            }
        reached = self.reached or {}
        return {
            "status": "ok",
            "reason": None,
            **rates,
            "updates": self.updates,
            "training_seconds": self.clock.training_seconds,
            **{key: last.get(key) for key in ("train_loss", "eval_loss", "eval_samples", "score")},
            **{key: last.get(key) for key in ("accuracy", "perplexity")},
            **({} if config.phase == "training" else {"train_loss": None}),
            "seconds_to_target": reached.get("seconds"),
            "samples_to_target": reached.get("samples"),
            "eval_seconds": self.eval_seconds if self.held_out else None,
            "energy_joules": last.get("joules"),
            "joules_to_target": reached.get("joules"),
        }

    def _read(self, batches: Batches, steps: int) -> Iterator[Batch]:
        setup, devices = self.setup, self.setup.world.devices
        loaders = setup.config.threads * len(devices)
        tuning = setup.config.tuned, setup.channels_last
        for batch in batches.stream(steps, devices, loaders, setup.dtype, *tuning):
            heartbeat.beat()
            yield batch

    def _resume(self) -> None:
        self._forget_peaks()
        self.sensors.start()
        self.clock.start()
        if self.updates >= self.setup.config.warmup_steps:
            self.step_times.resume(self.updates)

    def _forget_peaks(self) -> None:
        """Those of warm-up and evaluation, where cuDNN tries algorithms out in vast workspaces."""
        for gpu in self.gpus:
            torch.cuda.reset_peak_memory_stats(gpu)

    def _next_drain(self, updates: int) -> int:
        return self.drains[bisect_right(self.drains, updates)]

    def _on_update(self, loss: Tensor | None) -> bool:
        config, is_drained = self.setup.config, self._next_drain(self.updates) == self.updates + 1
        self.updates += 1
        if loss is not None:
            self._loss = self._loss + loss  # stays on the device until the clock has stopped
        self.setup.meter.collect()
        self.waits.collect()
        self.step_times.note(self.updates, is_drained)
        if self.updates == config.warmup_steps:
            self._end_warmup()
        if not is_drained:
            return True
        self.clock.stop()
        self.sensors.stop()
        self.setup.meter.collect()
        self.setup.meter.note_peaks(self.gpus)
        self.waits.collect()
        self._record(self._point())
        is_done = self.reached and config.stop_at_target
        if self.diverged or is_done or self.updates == self.drains[-1]:
            return False
        self._resume()
        return True

    def _end_warmup(self) -> None:
        if self.gpus:
            self.clock.now()  # so that the sensors are read once the device has caught up
            self.sensors.end_warmup()
            self._forget_peaks()
        self.setup.meter.restart()
        self.waits.restart()
        self.clock.end_warmup()
        self.step_times.resume(self.updates)

    def _point(self) -> Record:
        losses, joules = zip(
            *self.setup.world.gather([float(self._loss), self.sensors.joules]), strict=True
        )
        point: Record = {
            "step": self.updates,
            "epoch": self.updates / self.batches.per_epoch,
            "samples": self.updates * self.setup.config.global_batch,
            "seconds": self.clock.training_seconds,
            "train_loss": sum(losses) / (self.updates - self._loss_since),
            "joules": None if None in joules else sum(joules) or None,
        }
        self._loss, self._loss_since = 0.0, self.updates
        if self.held_out and math.isfinite(point["train_loss"]):
            began = time.perf_counter()
            point |= evaluate(self.trainer, self._read(self.held_out, self.held_out.per_epoch))
            self.eval_seconds += time.perf_counter() - began
        return point

    def _record(self, point: Record) -> None:
        self.points.append(point)
        self.diverged = not math.isfinite(point["train_loss"] + point.get("eval_loss", 0))
        target, score = self.setup.config.target, point.get("score")
        if target is not None and score is not None and not (self.reached or self.diverged):
            is_met = score >= target if self.setup.data.higher_is_better else score <= target
            self.reached = point if is_met else None
        if self.curve and self.setup.world.rank == 0:
            with self.curve.open("a") as file:
                file.write(records.dumps(point))
