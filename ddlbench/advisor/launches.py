"""What a study's own launches will take, where its folder has their profiles."""

import contextlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ddlbench.advisor import layouts
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import Prediction, predict
from ddlbench.core.errors import Unsupported
from ddlbench.core.tasks import Task, TrainerTask

#: A launch that is not timed takes about this many steps beyond its warm-up.
UNTIMED_STEPS = 10


class Forecast:
    def __init__(self, specs: Iterable[Task], study: Path | None) -> None:
        self.steps: dict[str, Prediction] = {}  # by config id
        self._starts: dict[str, float] = {}
        load = cache(Profile.load)
        for key, spec in {s.config.id: s for s in specs if isinstance(s, TrainerTask)}.items():
            if study and (profile := load(study / spec.profile_path)):
                with contextlib.suppress(Unsupported):
                    layout = layouts.of_run(profile, spec, study)
                    self.steps[key] = predict(profile, spec.config, layout)
                    self._starts[key] = profile.costs["start_seconds"]

    def seconds(self, spec: Task) -> float | None:
        """From its start to its end, if it does not stop at a target. A held-out batch is counted
        as half a step. Nothing tells how long staging takes."""
        config, data = spec.config, spec.data
        if config.id not in self.steps or config.stage_data or spec.kind in ("profile", "verify"):
            return None
        steps: float = config.warmup_steps + (config.steps or UNTIMED_STEPS)
        if config.epochs and spec.kind == "run":
            held_out = data.held_out * (config.evals_per_epoch or 0)
            steps = config.epochs * (data.train + held_out / 2) / config.global_batch
        return self._starts[config.id] + steps * self.steps[config.id].seconds
