"""The one clock. It runs while the model trains and stands still while it is evaluated."""

import math
from typing import Any

from ddlbench.implementations import meter
from ddlbench.implementations.meter import between, mark
from ddlbench.implementations.world import World


class Clock:
    """Each rank keeps its own time; a stretch of training lasts as long as its slowest rank's."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.training_seconds = 0.0  # from the first step
        self.timed_seconds = 0.0  # from the end of warm-up
        self._started = 0.0
        self._warm_since: float | None = None

    def start(self) -> None:
        self.now()
        self.world.gather(None)
        self._started = meter.now()
        if self._warm_since is not None:
            self._warm_since = self._started

    def end_warmup(self) -> None:
        """With no barrier, so that a pipeline stays full."""
        self._warm_since = self.now()

    def stop(self) -> None:
        now = self.now()
        timed = 0.0 if self._warm_since is None else now - self._warm_since
        stretches = self.world.gather([now - self._started, timed])
        self.training_seconds += max(whole for whole, _ in stretches)
        self.timed_seconds += max(timed for _, timed in stretches)

    def now(self) -> float:
        return meter.now(*self.world.devices)


class StepTimes:
    """How long steps took, in at most about 200 stretches of them. It makes no device wait."""

    def __init__(self, world: World, steps: int) -> None:
        self.world, self.every = world, math.ceil(steps / 200)
        self._spans: list[tuple[int, int, Any, Any]] = []
        self._last: tuple[int, Any] | None = None

    def resume(self, updates: int) -> None:
        self._last = updates, mark(self.world.device)

    def note(self, updates: int, is_pause: bool) -> None:
        if self._last and (is_pause or updates % self.every == 0):
            since, start = self._last
            self.resume(updates)
            self._spans.append((updates, updates - since, start, self._last[1]))

    def slowest(self) -> list[tuple[int, float]]:
        """Each stretch's last step, and the seconds a step of the rank that took longest."""
        own = [between(start, end) / count for _, count, start, end in self._spans]
        seconds = zip(*self.world.gather(own), strict=True)
        return [(span[0], max(ranks)) for span, ranks in zip(self._spans, seconds, strict=True)]
