"""The rounds of a search. Each is the first of these steps that has something to launch:

    launch again what was cut short -> profile -> trials -> finalists -> other sizes -> repeats

A round follows from the folder's records alone, so a search can go on in any later process.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from pathlib import Path
from typing import TypeVar

from ddlbench.advisor.tuner import OUT_OF_MEMORY, Entrant
from ddlbench.analysis.labels import counted
from ddlbench.app import rounds as repeat_rounds
from ddlbench.app.search import findings
from ddlbench.app.search.budget import Budget, Request, seconds_of_launch
from ddlbench.app.search.entrants import Contest
from ddlbench.app.search.forecasts import Forecaster
from ddlbench.app.search.profiles import Profiler
from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.spelling import as_duration
from ddlbench.core.tasks import ProfileTask, Task, TrialTask, VerifyTask
from ddlbench.study import checks
from ddlbench.study.plan import Plan, Purpose
from ddlbench.study.search_space import SearchPlan, has_shown_something, workload_of

T = TypeVar("T")
#: The shares of what is left that the profiles' limits usually come to, and at most.
PROFILE_SHARE, MOST_PROFILE_SHARE = 0.5, 0.75
#: The share of the budget that the trials may take.
TRIAL_SHARE = 0.5
#: The sizes that cannot win may take this share of what is left, to show how the workload scales.
SIZES_SHARE = 0.5


@dataclass(frozen=True)
class _Round:
    requests: Sequence[Request]
    #: What the tasks are, for the user.
    purpose: str
    #: The device time that their limits must leave for later rounds.
    kept_back: float = 0


class Search:
    """Hold the folder's lock, and use this only while no job is open."""

    def __init__(self, plan: SearchPlan, folder: Path) -> None:
        self._plan = plan
        self._folder = folder
        self._budget = Budget(plan, folder)
        by_workload = defaultdict(list)
        for template in plan.space:
            by_workload[records.digest(workload_of(template.config))].append(template)
        self._contests = [Contest(plan, folder, space) for space in by_workload.values()]
        self._profiler = Profiler(plan, folder, self._budget, self._contests)
        self._retries: list[Task] = []
        self._why_stopped: str | None = None

    def resume(self) -> None:
        """The user has asked again, so whatever failed or was cancelled gets another chance."""
        self._budget.settle()
        self._plan.tasks = [
            task
            for task in self._plan.tasks
            if has_shown_something(self._folder / task.path)
            and not self._profiler.is_outdated(task)
        ]
        self._retries = [
            task
            for task in self._plan.runs
            if self._status(task) not in (OUT_OF_MEMORY, "unsupported")
            and not task.is_done(self._folder)
        ]
        self._retries += checks.missing(self._plan.runs, self._folder)

    def next_round(self) -> Plan | None:
        """Add the next tasks to the plan, and return a plan of those alone. None ends it."""
        self._budget.settle()
        if any(self._status(task) == "cancelled" for task in self._plan.tasks):
            self._update()
            self._save(is_over=False)
            return None
        while chosen := self._choose():
            # What an earlier study has left in the folder costs nothing.
            if reused := [it.task for it in chosen.requests if self._is_reusable(it.task)]:
                self._add(reused)
                continue
            print(self._news(chosen), flush=True)
            tasks = self._budget.grant(chosen.requests, chosen.kept_back)
            self._add(tasks)
            self._why_stopped = None
            self._save(is_over=False)
            is_profiling = isinstance(tasks[0], ProfileTask)
            purpose = Purpose.ADVISE if is_profiling else Purpose.BENCHMARK
            return replace(self._plan, tasks=tasks, purpose=purpose)
        self._save(is_over=True)
        return None

    def _choose(self) -> _Round | None:
        self._update()
        self._why_stopped = None
        steps: list[Callable[[], _Round]] = [
            self._second_attempts,
            self._profiles,
            self._trials,
            self._further_launches,
            self._finalists,
            self._other_sizes,
            self._repeats,
        ]
        return next((chosen for step in steps if (chosen := step()).requests), None)

    # The steps.

    def _second_attempts(self) -> _Round:
        """A disturbed run is repeated once, as in any study."""
        disturbed = [
            task
            for task in self._plan.runs
            if self._status(task) == "ok"
            and not task.is_done(self._folder)
            and self._budget.launches_of(task) == 1
        ]
        requests = []
        for task in {it.path: it for it in (*self._retries, *disturbed)}.values():
            contest, entrant = self._entrant_of(task)
            request = Forecaster(contest, self._folder).run(entrant, task.repeat)
            earlier = min(seconds_of_launch(self._folder / task.path), task.timeout or 0)
            requests.append(Request(task, max(request.expected_seconds, earlier)))
        self._retries = []
        return _Round(self._budget.affordable(requests), "another attempt at")

    def _profiles(self) -> _Round:
        """A search without predictions is poor, so a small budget risks more on its profile."""
        left = self._budget.left
        requests = self._budget.affordable(self._profiler.wanted(), (1 - MOST_PROFILE_SHARE) * left)
        allowed = max(PROFILE_SHARE * left, self._budget.at_stake(requests))
        return _Round(requests, "a profile for", kept_back=left - allowed)

    def _trials(self) -> _Round:
        """Enough is kept back to launch two finalists of each workload."""
        wanted = [
            [Forecaster(contest, self._folder).trial(it) for it in contest.tuner.next_trials()]
            for contest in self._contests
        ]
        for_finalists = sum(
            self._budget.cost(self._missing_launches(contest, entrant))
            for contest in self._contests
            for entrant in contest.tuner.finalists()[:2]
        )
        # If even the finalists cannot be paid for, trials are all that the budget can buy.
        kept_back = for_finalists if for_finalists <= self._budget.left else 0
        share_left = TRIAL_SHARE * self._budget.total - self._budget.spent_on(TrialTask.subfolder)
        taken: list[Request] = []
        for request in self._budget.affordable(_in_turns(wanted), kept_back):
            if self._budget.cost([*taken, request]) <= share_left:
                taken.append(request)
        return _Round(taken, "a trial of", kept_back)

    def _further_launches(self) -> _Round:
        """A finalist's launches are made one round at a time, because each teaches their length."""
        wanted = [
            [
                request
                for entrant, history in contest.histories.items()
                if history.runs and not entrant.problem
                for request in self._missing_launches(contest, entrant)[:1]
            ]
            for contest in self._contests
        ]
        requests = self._budget.affordable(_in_turns(wanted))
        if any(wanted) and not requests:
            self._note_lack_of_budget()
        return _Round(requests, "a further run of")

    def _finalists(self) -> _Round:
        wanted = [self._newcomers(it, it.tuner.finalists()) for it in self._contests]
        requests = self._first_launches(_in_turns(wanted), self._budget.left)
        # A workload that cannot have two launches of anything still gets one, of its best.
        for contest, newcomers in zip(self._contests, wanted, strict=True):
            has_runs = any(
                it.runs and not entrant.problem for entrant, it in contest.histories.items()
            )
            if not requests and not has_runs:
                requests = self._budget.affordable([launches[0] for launches in newcomers])[:1]
        return _Round(requests, "the first run of")

    def _other_sizes(self) -> _Round:
        wanted = []
        for contest in self._contests:
            histories = contest.histories.items()
            sizes = {
                it.config.workers for it, history in histories if history.runs and not it.problem
            }
            best = [
                it for it in contest.tuner.best_of_each_size() if it.config.workers not in sizes
            ]
            wanted.append(self._newcomers(contest, best))
        requests = self._first_launches(_in_turns(wanted), SIZES_SHARE * self._budget.left)
        return _Round(requests, "the first run of")

    def _repeats(self) -> _Round:
        """The launches of one repeat number are made together or not at all."""
        if not self._plan.study.has_auto_repeats or not self._plan.runs:
            return _Round([], "")
        self._plan.save(self._folder)  # The analysis reads the plan from there.
        wanted = repeat_rounds.next_round(self._plan, self._folder, is_budgeted_elsewhere=True)
        self._why_stopped = wanted.why_stopped or self._why_stopped
        requests: list[Request] = []
        for _, tasks in groupby(wanted.tasks, key=lambda task: task.repeat):
            group = []
            for task in tasks:
                contest, entrant = self._entrant_of(task)
                group.append(Forecaster(contest, self._folder).run(entrant, task.repeat))
            if len(self._budget.affordable([*requests, *group])) == len(requests) + len(group):
                requests += group
        if wanted.tasks and not requests:
            self._note_lack_of_budget()
        return _Round(requests, "a repeat of")

    # Their parts.

    def _missing_launches(self, contest: Contest, entrant: Entrant) -> list[Request]:
        """Those that it lacks of the launches that every finalist gets."""
        history = contest.histories.get(entrant)
        made = {task.repeat for task, _ in history.runs} if history else set()
        wanted = self._plan.study.first_repeats
        numbers = [it for it in range(wanted + len(made)) if it not in made]
        forecaster = Forecaster(contest, self._folder)
        return [
            forecaster.run(entrant, number, is_verified=position > 0)
            for position, number in enumerate(numbers[: max(wanted - len(made), 0)])
        ]

    def _newcomers(self, contest: Contest, entrants: Iterable[Entrant]) -> list[list[Request]]:
        """The launches of each of these that has no run yet."""
        return [
            self._missing_launches(contest, entrant)
            for entrant in entrants
            if entrant not in contest.histories or not contest.histories[entrant].runs
        ]

    def _first_launches(self, newcomers: list[list[Request]], allowed: float) -> list[Request]:
        """One launch says nothing of the noise, so only those enter that can be paid for twice."""
        firsts = []
        for launches in newcomers:
            if (cost := self._budget.cost(launches[:2])) <= allowed:
                allowed -= cost
                firsts.append(launches[0])
        return self._budget.affordable(firsts)

    def _note_lack_of_budget(self) -> None:
        self._why_stopped = (
            f"The budget does not allow another round: {as_duration(self._budget.spent)} of its "
            f"{as_duration(self._budget.total)} of device time are spent, and each launch needs "
            "some to spare. Raise it, and run the study again."
        )

    def _entrant_of(self, task: Task) -> tuple[Contest, Entrant]:
        return next(
            (contest, entrant)
            for contest in self._contests
            for entrant in contest.histories
            if entrant.config == task.config
        )

    def _is_reusable(self, task: Task) -> bool:
        if isinstance(task, ProfileTask):
            return self._profiler.is_stored(task)
        return not isinstance(task, VerifyTask) and task.is_done(self._folder)

    def _status(self, task: Task) -> str:
        return folders.outcome(self._folder / task.path)["status"]

    def _update(self) -> None:
        for contest in self._contests:
            contest.update()

    def _add(self, tasks: Sequence[Task]) -> None:
        """A verification is never part of a plan."""
        by_path = {task.path: task for task in (*self._plan.tasks, *tasks)}
        self._plan.tasks = [it for it in by_path.values() if not isinstance(it, VerifyTask)]

    def _save(self, is_over: bool) -> None:
        self._budget.save(findings.of(self._contests, self._plan, is_over), is_over)
        self._plan.save(self._folder)
        if self._why_stopped:
            record = folders.plan(self._folder)
            records.write(self._folder / "plan.json", {**record, "why_stopped": self._why_stopped})

    def _news(self, chosen: _Round) -> str:
        noun = "model" if isinstance(chosen.requests[0].task, ProfileTask) else "configuration"
        count = len({request.task.config.id for request in chosen.requests})
        return (
            f"Search: {chosen.purpose} {counted(count, noun)}, with "
            f"{as_duration(self._budget.left)} of the budget left."
        )


def _in_turns(lists: Sequence[Sequence[T]]) -> list[T]:
    """The first of each list, then the second of each, so that the workloads share the budget."""
    return [item for turn in zip_longest(*lists) for item in turn if item is not None]
