"""Training that saves checkpoints, and continues from the newest one. It serves `save_every`.

    first job   warm-up | steps ... | meet | steps ... | meet, save at S | steps ... killed
    next job    replay | restore S | steps ... | meet | steps ...

The ranks' clocks differ, and asking each other in every step would be timed. So they meet at steps
that they agree on in advance, and at drains. The clock stops for a meeting. There they save if that
is due, and choose the next meeting.

A resumed run first replays the steps with which the run began, and throws their result away. That
warms it up outside the clock. It also repeats what frameworks decide in their first step, such as
the order of DDP's buckets, on which the rounding of its sums depends.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from torch import Tensor

from ddlbench.core import records
from ddlbench.core.outcomes import CurvePoint, Outcome
from ddlbench.core.tasks import TrainerTask
from ddlbench.implementations.base import Trainer
from ddlbench.implementations.meter import Totals
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.worker import forward_state, usage
from ddlbench.worker.checkpoint_store import CheckpointStore, conditions_of
from ddlbench.worker.session import Session
from ddlbench.worker.training import Training
from ddlbench.workloads.batches import Batch

#: With this many meetings between two saves, a save is not very late if the steps slow down.
_MEETINGS_PER_SAVE = 4
#: Frameworks finish setting themselves up in their second step, even if a run has no warm-up.
_FEWEST_REPLAYED_STEPS = 2


@dataclass(frozen=True, kw_only=True)
class _Progress:
    """What one rank has measured up to a checkpoint."""

    training_seconds: float
    timed_seconds: float
    paused_seconds: float
    timed_paused_seconds: float
    eval_seconds: float
    setup_seconds: float
    hosts: list[str]
    curve: list[CurvePoint]
    at_target: CurvePoint | None
    loss_sum: Tensor | float
    step_times: list[tuple[int, float]]
    meter: Totals
    data_waits: Totals
    joules: float | None
    warmup_joules: float
    utilisations: list[float]


class ResumableTraining(Training):
    def __init__(
        self, trainer: Trainer, session: Session[TrainerTask], curve_file: Path, save_every: float
    ) -> None:
        super().__init__(
            trainer, session.study, session.task.seed, curve_file, loaders=session.loaders
        )
        setup = self.setup
        self.save_every = save_every
        self.store = CheckpointStore(
            session.folder, setup.world, conditions_of(session.task, session.start, setup.mesh)
        )
        #: The step of the checkpoint that it resumes from, or 0.
        self.resumes_at = self.store.choose()
        warmup_steps = max(setup.config.warmup_steps, _FEWEST_REPLAYED_STEPS)
        self._replayed_steps = min(warmup_steps, self.resumes_at)
        self._replays_left = self._replayed_steps

        self._started_at = session.start["started_at"]
        #: The set-up time is that of the first job, but the hosts are those of all its jobs.
        self._setup_seconds = 0.0
        self._hosts = session.start["hosts"]

        #: The training time at the last save, and the step and training time at the last meeting.
        self._saved_seconds = 0.0
        self._met_step = self.resumes_at
        self._met_seconds = 0.0
        self._next_meeting = self.resumes_at + 1
        #: An asynchronous pipeline has begun later batches by the time of a meeting. This is what
        #: its forward passes had changed before the first of those.
        self._earlier_forward_state: Snapshot | None = None
        self._runs_ahead = setup.description.rule.is_asynchronous

    def figures(self) -> Outcome:
        return super().figures() | Outcome(
            setup_seconds=self._setup_seconds,
            hosts=self._hosts,
            restarts=self.store.restarts,
            restart_note="; ".join(self.store.notes) or None,
        )

    # What the trainer sees.

    def _training_batches(self) -> Iterator[Batch]:
        for step, batch in zip(self._steps(), super()._training_batches(), strict=True):
            if self._runs_ahead and step == self._next_meeting:
                self._earlier_forward_state = forward_state.take(self.trainer.module, self.gpus)
            yield batch

    def _begin(self) -> None:
        if not self.resumes_at:
            self._setup_seconds = self.began_at - self._started_at
            self._rewrite_curve()
            super()._begin()

    def _steps(self) -> Iterable[int]:
        return chain(range(self._replayed_steps), range(self.resumes_at, self.total_steps))

    def _next_drain(self, updates: int) -> int:
        """The replay ends in a drain, so that no batch is in flight when the state is replaced."""
        if updates < self._replayed_steps:
            return self._replayed_steps
        return super()._next_drain(updates)

    def _on_update(self, loss: Tensor | None) -> bool:
        if self._replays_left:
            self._replays_left -= 1
            if not self._replays_left:
                self._restore()
                super()._begin()
            return True
        goes_on = super()._on_update(loss)
        if goes_on and self.updates == self._next_meeting:
            self.step_times.note(self.updates, is_pause=True)
            self._stop_measuring()
            self._go_on()
        return goes_on

    # Meetings. A stopped clock reads the same on every rank, so they all decide alike.

    def _go_on(self) -> None:
        seconds = self.clock.training_seconds
        step_seconds = (seconds - self._met_seconds) / (self.updates - self._met_step)
        self._met_step = self.updates
        self._met_seconds = seconds
        if seconds - self._saved_seconds >= self.save_every:
            self._save()
            self._saved_seconds = seconds
        self._earlier_forward_state = None

        until_save = self._saved_seconds + self.save_every - seconds
        until_meeting = min(until_save, self.save_every / _MEETINGS_PER_SAVE)
        # No stage may have begun the batch that follows the next meeting.
        fewest_steps = self.setup.mesh.stages if self._runs_ahead else 1
        steps = math.ceil(min(until_meeting / step_seconds, self.total_steps))
        self._next_meeting = self.updates + max(steps, fewest_steps)
        super()._go_on()

    def _save(self) -> None:
        forward = self._earlier_forward_state or forward_state.take(self.trainer.module, self.gpus)
        snapshot = {
            **_prefixed("trainer", self.trainer.snapshot()),
            **_prefixed("forward", forward),
            "progress": self._progress(),
        }
        self.store.add(self.updates, snapshot)

    def _restore(self) -> None:
        saved = self.store.read(self.resumes_at, _prefixed("trainer", self.trainer.snapshot()))
        self._continue_from(saved["progress"])
        self.trainer.restore(_part("trainer", saved))
        forward_state.restore(_part("forward", saved), self.trainer.module, self.gpus)
        self._rewrite_curve()

    # The figures that carry over.

    def _progress(self) -> _Progress:
        setup = self.setup
        meter = setup.meter.totals()
        for device in setup.world.devices:
            meter.peak_bytes[device] = usage.peak_memory(device, setup.meter)
        return _Progress(
            training_seconds=self.clock.training_seconds,
            timed_seconds=self.clock.timed_seconds,
            paused_seconds=self.clock.paused_seconds,
            timed_paused_seconds=self.clock.timed_paused_seconds,
            eval_seconds=self.eval_seconds,
            setup_seconds=self._setup_seconds,
            hosts=self._hosts,
            curve=self.curve,
            at_target=self.at_target,
            loss_sum=self._loss_sum,
            step_times=self.step_times.of_this_rank(),
            meter=meter,
            data_waits=self.data_waits.totals(),
            joules=self.sensors.joules,
            warmup_joules=self.sensors.warmup_joules,
            utilisations=self.sensors.utilisations,
        )

    def _continue_from(self, progress: _Progress) -> None:
        self.updates = self.resumes_at
        self.clock.training_seconds = progress.training_seconds
        self.clock.timed_seconds = progress.timed_seconds
        self.clock.paused_seconds = progress.paused_seconds
        self.clock.timed_paused_seconds = progress.timed_paused_seconds
        self._saved_seconds = progress.training_seconds
        self._met_seconds = progress.training_seconds
        self.eval_seconds = progress.eval_seconds
        self._setup_seconds = progress.setup_seconds
        self._hosts = list(dict.fromkeys([*progress.hosts, *self._hosts]))
        self.curve = progress.curve
        self.at_target = progress.at_target
        self._loss_sum = progress.loss_sum
        self.step_times.earlier = progress.step_times
        self.setup.meter.continue_from(progress.meter)
        self.data_waits.continue_from(progress.data_waits)
        if self.sensors.joules is not None:  # The total is known only if every job could tell.
            self.sensors.joules = progress.joules
        self.sensors.warmup_joules = progress.warmup_joules
        self.sensors.utilisations = progress.utilisations

    def _rewrite_curve(self) -> None:
        """The points that the last job added after its checkpoint will be measured again."""
        if self.curve_file and self.setup.world.rank == 0:
            records.write_text(self.curve_file, "".join(map(records.dumps, self.curve)))


def _prefixed(part: str, snapshot: Snapshot) -> Snapshot:
    return {f"{part}/{name}": value for name, value in snapshot.items()}


def _part(part: str, snapshot: Snapshot) -> Snapshot:
    prefix = f"{part}/"
    return {name[len(prefix) :]: it for name, it in snapshot.items() if name.startswith(prefix)}
