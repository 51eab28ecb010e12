"""The worker's side of training, which is the same for every trainer.

The trainer owns the loop. `Training` feeds it batches, and is called back after each update:

    warm-up ... | timed steps ... | drain, evaluate | timed steps ... | drain, evaluate, stop

At a drain the trainer has no batch in flight. The clock stops there, and a point is added to the
learning curve.
"""

import math
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor

from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.data import Data
from ddlbench.core.outcomes import CurvePoint, Outcome
from ddlbench.implementations import meter
from ddlbench.implementations.base import Trainer
from ddlbench.worker import heartbeat, loading
from ddlbench.worker.bleu import Bleu
from ddlbench.worker.clock import Clock, StepTimes
from ddlbench.worker.evaluation import evaluate
from ddlbench.worker.gpus import Sensors
from ddlbench.workloads.batches import Batch, Batches
from ddlbench.workloads.catalog import learning_rate
from ddlbench.workloads.loaders import Loaders


def drains(config: Config, data: Data) -> list[int]:
    """The numbers of updates after which training pauses, to evaluate or to end."""
    if config.epochs is None:
        return [config.warmup_steps + (config.steps or 0)]
    steps_per_epoch = data.train // config.global_batch
    evals_per_epoch = config.evals_per_epoch or 1
    evaluations = range(1, config.epochs * evals_per_epoch + 1)
    updates = {steps_per_epoch * number // evals_per_epoch for number in evaluations}
    return sorted(updates - {0})


class Training:
    def __init__(
        self,
        trainer: Trainer,
        study: Path,
        seed: int,
        curve_file: Path | None = None,
        checked_drains: list[int] | None = None,
        loaders: Loaders | None = None,
    ) -> None:
        """Verification gives `checked_drains`. It evaluates at each, without the metric.

        Without `loaders`, the rank reads everything itself. It is too late to fork any here.
        """
        setup = trainer.setup
        config, workload = setup.config, setup.workload
        self.trainer = trainer
        self.setup = setup
        self.curve_file = curve_file
        self.loaders = loaders
        self.is_check = checked_drains is not None
        self.drains = checked_drains or drains(config, setup.data)
        self.total_steps = self.drains[-1]

        self.batches = workload.batches(study, config.global_batch, trainer.share, seed=seed)
        self.held_out: Batches | None = None
        if setup.data.held_out if self.is_check else config.epochs and not config.synthetic:
            self.held_out = workload.batches(
                study, config.global_batch, trainer.share, seed=seed, training=False
            )
        is_translated = self.held_out and setup.data.is_translation and not self.is_check
        self.bleu = Bleu(trainer, study) if is_translated else None

        self.clock = Clock(setup.world)
        self.step_times = StepTimes(setup.world, self.total_steps)
        #: Waits for data are measured in the device's own time, as the host may be far ahead of it.
        self.data_waits = meter.Meter()
        self.gpus = [device for device in setup.world.devices if device.type == "cuda"]
        self.sensors = Sensors(
            [f"GPU-{torch.cuda.get_device_properties(gpu).uuid}" for gpu in self.gpus]
        )

        self.updates = 0
        self.curve: list[CurvePoint] = []
        #: The first point of the curve that met the target.
        self.at_target: CurvePoint | None = None
        self.has_diverged = False
        #: When the trainer asked for its first batch, as a Unix time.
        self.began_at = 0.0
        self.eval_seconds = 0.0
        #: This rank's part of the losses since the last drain. It stays on the device until the
        #: clock has stopped, because reading it would make the host wait.
        self._loss_sum: Tensor | float = 0.0

    def run(self) -> None:
        self.trainer.train(self._training_batches(), self._on_update)
        if not self.curve or self.curve[-1]["step"] != self.updates:
            raise RuntimeError(
                f"the implementation stopped by itself, after {self.updates} updates"
            )
        self.trainer.share_buffers()

    def figures(self) -> Outcome:
        """The status, speed and learning of the finished run. All ranks must call this together."""
        last = self.curve[-1]
        if self.has_diverged:
            reason = f"the loss is not finite by step {last['step']}"
            return Outcome(status="diverged", reason=reason)
        at_target = self.at_target or CurvePoint()
        figures = Outcome(
            status="ok",
            reason=None,
            updates=self.updates,
            training_seconds=self.clock.training_seconds,
            disturbed=self.clock.disturbance(),
            train_loss=last["train_loss"] if self.setup.config.phase == "training" else None,
            eval_loss=last.get("eval_loss"),
            eval_samples=last.get("eval_samples"),
            score=last.get("score"),
            initial_score=self.curve[0].get("score") if self.curve[0]["step"] == 0 else None,
            accuracy=last.get("accuracy"),
            perplexity=last.get("perplexity"),
            seconds_to_target=at_target.get("seconds"),
            samples_to_target=at_target.get("samples"),
            eval_seconds=self.eval_seconds if self.held_out else None,
            energy_joules=last["joules"],
            joules_to_target=at_target.get("joules"),
            loader_cores=loading.input_cores(self.setup.world, self.batches, self.loaders),
        )
        if "bleu" in last:
            figures |= Outcome(bleu=last["bleu"], bleu_signature=last["bleu_signature"])
        return figures | self._rates()

    # What the trainer sees: a stream of batches, and a call after each update.

    def _training_batches(self) -> Iterator[Batch]:
        """The clock starts when the first batch is asked for. Until then a framework may set up."""
        config, device = self.setup.config, self.setup.world.device
        self.began_at = time.time()
        self._begin()
        may_group = config.tuned and device.type == "cpu"
        stream_end = 0
        for step in self._steps():
            drain = self._next_drain(step)
            if step >= stream_end:
                # A stream ends at the drain, or its loaders would read on while the clock stands.
                # For the same reason, a trainer that asks for a batch early gets only that one.
                stream_end = drain if self._next_drain(self.updates) == drain else step + 1
                batches = self._load(self.batches, range(step, stream_end))
            # A group that began in warm-up would make timed batches outside the timed window.
            self.batches.reads_in_groups = may_group and self.updates >= config.warmup_steps
            asked_at = meter.mark(device)
            batch = next(batches)
            self.data_waits.add(0, "data", step, device, asked_at)
            lr = learning_rate(config, step, self.batches.per_epoch, self.total_steps)
            yield Batch(batch.inputs, batch.labels, batch.size, lr, until_drain=drain - step)

    def _begin(self) -> None:
        is_fine_tuned = self.setup.workload.model.is_pretrained and not self.is_check
        if is_fine_tuned and self.held_out and self.updates == 0:
            self._record(self._starting_point())
        if self.updates >= self.setup.config.warmup_steps:
            self.clock.end_warmup()
        self._start_measuring()

    def _steps(self) -> Iterable[int]:
        """The steps whose batches the trainer is given."""
        return range(self.total_steps)

    def _on_update(self, loss: Tensor | None) -> bool:
        """This runs inside the timed window, so it must not wait for a device or another rank."""
        is_drained = self._next_drain(self.updates) == self.updates + 1
        self.updates += 1
        if loss is not None:
            self._loss_sum = self._loss_sum + loss
        self._collect_spans()
        self.step_times.note(self.updates, is_drained)
        if self.updates == self.setup.config.warmup_steps:
            self._end_warmup()
        return self._on_drain() if is_drained else True

    def _on_drain(self) -> bool:
        """Evaluate while the clock stands still. Returns whether training goes on."""
        self._stop_measuring()
        self._add_to_curve(self._curve_point())
        stops_early = self.at_target is not None and self.setup.config.stop_at_target
        has_failed = self.has_diverged and not self.is_check
        if has_failed or stops_early or self.updates == self.total_steps:
            return False
        self._go_on()
        return True

    def _go_on(self) -> None:
        """This ends a stop of the clock that is not the end of the run."""
        self._start_measuring()

    def _next_drain(self, updates: int) -> int:
        return self.drains[bisect_right(self.drains, updates)]

    def _load(self, batches: Batches, steps: int | Iterable[int]) -> Iterator[Batch]:
        setup = self.setup
        stream = batches.stream(
            steps,
            [torch.device("cpu")] if self.trainer.takes_batches_on_host else setup.world.devices,
            self.loaders,
            dtype=setup.dtype,
            tuned=setup.config.tuned,
            channels_last=setup.channels_last,
        )
        for batch in stream:
            heartbeat.beat()
            yield batch

    # The clock, the meters and the GPUs' sensors start and stop together.

    def _start_measuring(self) -> None:
        self._forget_memory_peaks()
        self.sensors.start()
        self.clock.start()
        if self.updates >= self.setup.config.warmup_steps:
            self.step_times.resume(self.updates)

    def _end_warmup(self) -> None:
        if self.gpus:
            meter.now(*self.gpus)  # The sensors must not be read until the GPUs have caught up.
            self.sensors.end_warmup()
            self._forget_memory_peaks()
        self.setup.meter.restart()
        self.data_waits.restart()
        self.clock.end_warmup()
        self.step_times.resume(self.updates)

    def _stop_measuring(self) -> None:
        self.clock.stop()
        self.sensors.stop()
        self._collect_spans()
        self.setup.meter.note_peaks(self.gpus)

    def _collect_spans(self) -> None:
        self.setup.meter.collect()
        self.data_waits.collect()

    def _forget_memory_peaks(self) -> None:
        """During warm-up and evaluation, cuDNN tries out algorithms in very large workspaces."""
        for gpu in self.gpus:
            torch.cuda.reset_peak_memory_stats(gpu)

    # The learning curve and the rates.

    def _curve_point(self) -> CurvePoint:
        point = CurvePoint(
            step=self.updates,
            epoch=self.updates / self.batches.per_epoch,
            samples=self.updates * self.setup.config.global_batch,
            seconds=self.clock.training_seconds,
            train_loss=self._take_mean_loss(),
            joules=self._joules(),
        )
        return point | self._evaluation() if math.isfinite(point["train_loss"]) else point

    def _starting_point(self) -> CurvePoint:
        """A pretrained model's score before any update. It never counts as reaching the target."""
        return CurvePoint(step=0, epoch=0, samples=0, seconds=0) | self._evaluation()

    def _evaluation(self) -> CurvePoint:
        if not self.held_out:
            return CurvePoint()
        began = time.perf_counter()
        batches = self._load(self.held_out, self.held_out.per_epoch)
        scores = evaluate(self.trainer, batches, with_metric=not self.is_check)
        if self.bleu:
            scores |= self.bleu.evaluate()
        self.eval_seconds += time.perf_counter() - began
        return scores

    def _take_mean_loss(self) -> float:
        """The mean loss of the batches since the last drain. The sum then starts again."""
        rank_sum = float(self._loss_sum) if self.setup.speaks_for_replica else 0.0
        self._loss_sum = 0.0
        last_drain = self.curve[-1]["step"] if self.curve else 0
        return sum(self.setup.world.gather(rank_sum)) / (self.updates - last_drain)

    def _joules(self) -> float | None:
        """The energy that all GPUs have used so far, if every one of them can tell."""
        by_rank = self.setup.world.gather(self.sensors.joules)
        if None in by_rank:
            return None
        return sum(by_rank) or None

    def _add_to_curve(self, point: CurvePoint) -> None:
        self._record(point)
        self.has_diverged = not math.isfinite(point["train_loss"] + point.get("eval_loss", 0))
        if self.at_target is None and not self.has_diverged and self._meets_target(point):
            self.at_target = point

    def _record(self, point: CurvePoint) -> None:
        self.curve.append(point)
        if self.curve_file and self.setup.world.rank == 0:
            with self.curve_file.open("a") as file:
                file.write(records.dumps(point))

    def _meets_target(self, point: CurvePoint) -> bool:
        target, score = self.setup.config.target, point.get("score")
        if target is None or score is None:
            return False
        return score >= target if self.setup.data.higher_is_better else score <= target

    def _rates(self) -> Outcome:
        config = self.setup.config
        steps = self.updates - config.warmup_steps
        if steps <= 0:
            return Outcome()  # It reached its target, and stopped, during warm-up.
        seconds = self.clock.timed_seconds
        samples = steps * config.global_batch
        tokens = self.batches.tokens(range(config.warmup_steps, self.updates))
        return Outcome(
            samples=samples,
            timed_seconds=seconds,
            samples_per_second=samples / seconds,
            tokens_per_second=tokens / seconds if tokens else None,
            step_seconds=seconds / steps,
            data_wait_seconds=self._data_wait_seconds(),
        )

    def _data_wait_seconds(self) -> float:
        """The mean wait of the ranks that read the inputs, or of those that read only the labels
        if theirs is longer. The stages in between read nothing, and do not count.
        """
        share = self.batches.share
        this_rank = [share.inputs, share.labels, self.data_waits.busy_seconds[0]]
        ranks = self.setup.world.gather(this_rank)
        for_inputs = [seconds for inputs, _, seconds in ranks if inputs]
        for_labels = [seconds for inputs, labels, seconds in ranks if labels and not inputs]
        return max(mean(for_inputs or [0.0]), mean(for_labels or [0.0]))
