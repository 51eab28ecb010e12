"""How long a search's next launch will take, from its earlier launches or else from the profile."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import median

from ddlbench.advisor.launches import step_count
from ddlbench.advisor.tuner import Entrant
from ddlbench.app.search.budget import Request, seconds_of_launch
from ddlbench.app.search.entrants import Contest
from ddlbench.core import records
from ddlbench.core.outcomes import Outcome
from ddlbench.core.tasks import RunTask, TrainerTask
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

#: A trial times about this long, within these numbers of steps.
TRIAL_SECONDS = 4
FEWEST_TRIAL_STEPS = 5
MOST_TRIAL_STEPS = 200
_STEPS_WITHOUT_A_PREDICTION = 10
#: The seconds in which a launch is taken to start, until one has been seen to.
_FIRST_GUESS = 10
#: Until one has been timed, a verification is taken to be as long as so many steps.
_STEPS_OF_A_VERIFICATION = 12


class Forecaster:
    def __init__(self, contest: Contest, folder: Path) -> None:
        self._contest = contest
        self._folder = folder

    def trial(self, entrant: Entrant) -> Request:
        config, step = entrant.config, self._step_seconds(entrant)
        steps = _STEPS_WITHOUT_A_PREDICTION
        if self._contest.tuner.expected_rate(entrant):
            steps = max(math.ceil(TRIAL_SECONDS / step), FEWEST_TRIAL_STEPS)
        # As in a speed run, the batches that the loaders have read ahead must be few among them.
        read_ahead = self._contest.templates[entrant].data.read_ahead(config.threads)
        steps = min(max(steps, 10 * read_ahead), config.steps or MOST_TRIAL_STEPS)
        task = self._contest.trial_of(entrant, steps)
        return Request(task, self._start_seconds(entrant) + step_count(task) * step)

    def run(self, entrant: Entrant, repeat: int, is_verified: bool = False) -> Request:
        """Only a configuration's first run is followed by a verification."""
        task = self._contest.run_of(entrant, repeat)
        assert isinstance(task, RunTask)
        history = self._contest.histories.get(entrant)
        lengths = [_length(it) for _, it in (history.runs if history else []) if _is_finished(it)]
        if lengths:
            return Request(task, max(lengths))
        step = self._step_seconds(entrant)
        seconds = self._start_seconds(entrant) + step_count(task) * step
        if task.verdict and not is_verified:
            seconds += self._verification_seconds() or _STEPS_OF_A_VERIFICATION * step
        return Request(task, seconds)

    def _step_seconds(self, entrant: Entrant) -> float:
        """Without a prediction, it is that of the slowest so far."""
        rate = self._contest.tuner.expected_rate(entrant)
        measured = [it.measured_rate for it in self._contest.histories if it.measured_rate]
        rate = rate or min(measured, default=None)
        return entrant.config.global_batch / rate if rate else 0

    def _start_seconds(self, entrant: Entrant) -> float:
        """What a launch takes besides its steps. Implementations differ in that."""
        starts = defaultdict(list)
        for task, outcome in self._finished():
            may_have_stopped = isinstance(task, RunTask) and task.config.stop_at_target
            if outcome.get("step_seconds") and not may_have_stopped:
                seconds = _length(outcome) - step_count(task) * outcome["step_seconds"]
                starts[task.config.implementation].append(max(seconds, 1))
        if own := starts.get(entrant.config.implementation):
            return median(own)
        profiled = [it.measured.start_seconds for it in self._contest.profiles.values() if it]
        usual = min(map(median, starts.values()), default=max(profiled, default=_FIRST_GUESS))
        # A framework takes about as long to import as torch does.
        return usual * (2 if IMPLEMENTATIONS[entrant.config.implementation].package else 1)

    def _verification_seconds(self) -> float | None:
        after_results = [
            seconds_of_launch(self._folder / task.path) - _length(outcome)
            for task, outcome in self._finished()
            if isinstance(task, RunTask)
        ]
        return max(after_results, default=None)

    def _finished(self) -> list[tuple[TrainerTask, Outcome]]:
        histories = self._contest.histories.values()
        return [it for history in histories for it in history.launches if _is_finished(it[1])]


def _is_finished(outcome: Outcome) -> bool:
    return outcome["status"] in records.FINISHED


def _length(outcome: Outcome) -> float:
    return outcome["ended_at"] - outcome["started_at"]
