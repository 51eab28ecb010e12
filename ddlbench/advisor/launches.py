"""How long a study's own tasks will take, where its folder has their profiles."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ddlbench.advisor import layouts
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import Prediction, predict
from ddlbench.core.errors import Unsupported
from ddlbench.core.tasks import (
    RunTask,
    Task,
    TorchProfilerTask,
    TraceTask,
    TrainerTask,
    TrialTask,
    VerifyTask,
)

#: The steps beyond its warm-up that are assumed of an untimed task that does not make `steps`.
UNTIMED_STEPS = 10
#: Evaluating a batch needs no backward pass, and is counted as this share of a training step.
EVALUATION_SHARE = 0.5


class Forecast:
    def __init__(self, tasks: Iterable[Task], study: Path | None) -> None:
        #: By config id, the step of each configuration that can be predicted.
        self.steps: dict[str, Prediction] = {}
        self._start_seconds: dict[str, float] = {}
        if study is None:
            return
        load_profile = cache(Profile.load)
        by_config = {task.config.id: task for task in tasks if isinstance(task, TrainerTask)}
        for config_id, task in by_config.items():
            profile = load_profile(study / task.profile_path)
            if profile is None:
                continue
            try:
                mesh = layouts.mesh_of_task(profile, task, study)
                self.steps[config_id] = predict(profile, task.config, mesh)
            except Unsupported:
                continue
            self._start_seconds[config_id] = profile.measured.start_seconds

    def seconds(self, task: Task) -> float | None:
        """Its whole length if it does not stop at a target, or None if that is unknown."""
        config = task.config
        if not isinstance(task, TrainerTask) or config.id not in self.steps:
            return None
        if config.stage_data or isinstance(task, VerifyTask):
            return None  # The profile times neither staging nor the serial reference.
        return self._start_seconds[config.id] + step_count(task) * self.steps[config.id].seconds


def step_count(task: TrainerTask) -> float:
    """Its training steps, and as many more as its evaluations are worth."""
    config = task.config
    if config.epochs and isinstance(task, RunTask):
        evaluated = task.data.held_out * (config.evals_per_epoch or 0)
        samples_per_epoch = task.data.train + evaluated * EVALUATION_SHARE
        return config.epochs * samples_per_epoch / config.global_batch
    if isinstance(task, TrialTask):
        return config.warmup_steps + task.timed_steps
    if isinstance(task, TraceTask | TorchProfilerTask):
        return config.warmup_steps + UNTIMED_STEPS
    return config.warmup_steps + (config.steps or UNTIMED_STEPS)
