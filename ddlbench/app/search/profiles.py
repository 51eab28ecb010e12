"""The profiles that a search's predictions need."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ddlbench.advisor.profile import is_covered
from ddlbench.advisor.tuner import OUT_OF_MEMORY
from ddlbench.app.search.budget import Budget, Request, seconds_of_launch
from ddlbench.app.search.entrants import Contest
from ddlbench.core import folder as folders
from ddlbench.core.tasks import ProfileTask, RunTask, Task
from ddlbench.study import planners
from ddlbench.study.search_space import SearchPlan
from ddlbench.study.staleness import is_in_doubt

#: A profile is expected to take at least these seconds, and none gets more than an hour.
PROFILE_SECONDS = 12
MOST_PROFILE_SECONDS = 3600
#: A second profile, for another cutter, is made if it costs no more than this share of the budget.
SECOND_PROFILE_SHARE = 0.1
#: After running out of memory, a profile is tried again with a quarter of the samples.
MOST_ATTEMPTS = 3


class Profiler:
    def __init__(
        self, plan: SearchPlan, folder: Path, budget: Budget, contests: Sequence[Contest]
    ) -> None:
        self._plan = plan
        self._folder = folder
        self._budget = budget
        self._contests = contests

    def wanted(self) -> list[Request]:
        """Every workload's first profile comes before any second one."""
        firsts, seconds = [], []
        for contest in self._contests:
            first, *others = contest.profiled_spaces
            firsts += self._untried(first)
            if not contest.profiles[first[0].profile_path]:
                continue
            took = seconds_of_launch(self._folder / first[0].profile_path)
            has_a_chance = any(it.may_fit and not it.obstacle for it in contest.templates)
            for request in chain(*map(self._untried, others)):
                cost = self._budget.cost([replace(request, expected_seconds=took)])
                if cost <= SECOND_PROFILE_SHARE * self._budget.total or not has_a_chance:
                    seconds.append(request)
        return list({it.task.path: it for it in firsts or seconds}.values())

    def is_stored(self, task: ProfileTask) -> bool:
        """Whether the folder has all that the task would measure."""
        is_ok = folders.outcome(self._folder / task.path)["status"] == "ok"
        is_whole = is_ok and is_covered(task, self._folder)
        return is_whole and not is_in_doubt(task, self._plan.site, self._folder)

    def is_outdated(self, task: Task) -> bool:
        """Whether this is a profile that lacks the study's present links, data or software."""
        spaces = [space for contest in self._contests for space in contest.profiled_spaces]
        served = [space for space in spaces if space[0].profile_path == task.path]
        return not all(self.is_stored(replace(self._task(it), batch_sizes=[])) for it in served)

    def _task(self, space: list[RunTask]) -> ProfileTask:
        served = [replace(template, profile=template.profile_path) for template in space]
        (task,) = planners.profiles(served, self._plan.study, self._plan.site, for_advice=False)
        return task

    def _untried(self, space: list[RunTask]) -> list[Request]:
        """The profile that these templates share, unless it has had its chance."""
        task = self._task(space)
        largest, smallest = task.batch_sizes[-1], task.batch_sizes[0]
        if earlier := next((it for it in self._plan.tasks if it.path == task.path), None):
            assert isinstance(earlier, ProfileTask)
            has_run_out = folders.outcome(self._folder / task.path)["status"] == OUT_OF_MEMORY
            if not has_run_out or self._budget.launches_of(task) >= MOST_ATTEMPTS:
                return []
            largest = max(earlier.batch_sizes[-1] // 4, smallest)
        halves = {max(largest >> power, smallest) for power in range(largest.bit_length())}
        task = replace(task, batch_sizes=sorted(halves))
        return [Request(task, PROFILE_SECONDS, MOST_PROFILE_SECONDS)]
