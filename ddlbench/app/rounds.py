"""`repeats: auto`: once a study's runs have ended, add those that can still change its answers.

analysis/decision.py says which they are. This module keeps them within the limits, and puts them
into the plan. A round's launches share their repeat numbers, and therefore their seeds.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddlbench.analysis.answer import Answer
from ddlbench.analysis.estimates import EstimateRow
from ddlbench.analysis.labels import listed
from ddlbench.analysis.results import UNFINISHED, StoredRun
from ddlbench.analysis.sections import Analysis
from ddlbench.core import folder as folders
from ddlbench.core import records, replacement, snapshot
from ddlbench.core.outcomes import Outcome
from ddlbench.core.spelling import as_duration
from ddlbench.core.tasks import RunTask, Task, VerifyTask, load_task
from ddlbench.launch.jobs import Job
from ddlbench.study import planners
from ddlbench.study.parameters import MAX_RUNS, MOST_AUTOMATIC_REPEATS, Study
from ddlbench.study.plan import Plan
from ddlbench.study.sites import Site

_TOO_OFTEN = (
    f"Without a budget, repeating stops at {MOST_AUTOMATIC_REPEATS} launches; set one to go on."
)
_TOO_MANY_RUNS = f"Repeating has stopped at the limit of {MAX_RUNS:,} runs."
_NOT_POOLED = (
    "Repeating has stopped, because the software or hardware has changed, and new runs would not "
    "be pooled with the earlier ones. Run the study into a new folder."
)


@dataclass
class Round:
    tasks: list[Task] = field(default_factory=list)
    #: What to tell the user about each workload that is repeated.
    news: list[str] = field(default_factory=list)
    #: Why an undecided workload is not repeated.
    why_stopped: str | None = None


def next_round(plan: Plan, folder: Path, is_budgeted_elsewhere: bool = False) -> Round:
    """This only reads. There is no round while any planned run is unfinished or cancelled."""
    analysis = Analysis(folder)
    if any(run.status in UNFINISHED for run in analysis.stored_runs):
        return Round()
    seconds_left: float | None = None
    if is_budgeted_elsewhere:
        seconds_left = math.inf
    elif plan.study.budget:
        seconds_left = plan.study.budget - spent_seconds(plan, folder)
    planner = _RoundPlanner(plan, analysis.stored_runs, seconds_left)
    # Where the budget is short, the workloads that have had the fewest launches come first.
    for answer in sorted(analysis.answers, key=_launches):
        planner.consider(answer)
    return planner.round


def add(added: Round, plan: Plan, folder: Path) -> None:
    """Make the round a part of the plan, both here and in the folder. Hold the folder's lock."""
    record = folders.plan(folder)
    if not added.tasks and record.get("why_stopped") == added.why_stopped:
        return
    snapshot.write(folder)
    for task in added.tasks:
        records.reset(folder / task.path)  # The same repeat may have been cancelled earlier.
        task.save(folder)
    plan.tasks += added.tasks
    record["tasks"] += [task.path for task in added.tasks]
    record["why_stopped"] = added.why_stopped
    records.write(folder / "plan.json", record)


def plan_from_records(study: Study, site: Site, folder: Path) -> Plan:
    """The folder's plan, for a job that has no driver. It needs neither torch nor the data."""
    tasks = [load_task(folder / path) for path in folders.plan(folder)["tasks"]]
    # A finished run's record is never rewritten, so it may predate these keys.
    tasks = [replace(it, timeout=study.timeout, stall_timeout=study.stall_timeout) for it in tasks]
    tasks = [planners.as_asked(it, study) if isinstance(it, RunTask) else it for it in tasks]
    return Plan(study, site, tasks=tasks)


def _launches(answer: Answer) -> int:
    return sum(row.finished for row in answer.contenders)


class _RoundPlanner:
    def __init__(self, plan: Plan, runs: list[StoredRun], seconds_left: float | None) -> None:
        self._plan = plan
        self.round = Round()
        self._tasks: dict[str, list[Task]] = {}
        for task in plan.runs:
            self._tasks.setdefault(task.config.id, []).append(task)
        self._finished: dict[str, list[StoredRun]] = {}
        for run in runs:
            if run.is_finished:
                self._finished.setdefault(run.config.id, []).append(run)
        self._runs_left = MAX_RUNS - len(plan.runs)
        self._seconds_left = seconds_left

    def consider(self, answer: Answer) -> None:
        positions, times = answer.decision.next_round() if answer.decision else ([], 0)
        members = [answer.contenders[position] for position in positions]
        if not members:
            return
        if not all(map(self._would_be_pooled, members)):
            self.round.why_stopped = _NOT_POOLED
            return
        assert answer.workload
        of_workload = [self._tasks[row.config_id] for row in answer.workload.configurations]
        first_number = 1 + max(task.repeat for tasks in of_workload for task in tasks)
        count_before = len(self.round.tasks)
        for earlier, number in enumerate(range(first_number, first_number + times)):
            tasks = [task for row in members for task in self._repeat(row, number)]
            if obstacle := self._obstacle(tasks, earlier + max(row.finished for row in members)):
                self.round.why_stopped = obstacle
                break
            self._take(tasks)
        if len(self.round.tasks) > count_before:
            names = listed([row.label.name for row in members])
            self.round.news.append(f"{answer.title} is undecided. Repeating {names}.")

    def _would_be_pooled(self, row: EstimateRow) -> bool:
        """A new launch is expected to find the environment that the latest one found."""
        latest = max(self._finished[row.config_id], key=lambda run: run.outcome["ended_at"])
        return latest.outcome.get("environment_id") == row.environment_id

    def _repeat(self, row: EstimateRow, number: int) -> list[Task]:
        tasks = self._tasks[row.config_id]
        nodes = list(dict.fromkeys(task.node for task in tasks if task.node))
        return list(planners.repeats(tasks[0], self._plan.study, nodes, [number]))

    def _obstacle(self, tasks: list[Task], launches_so_far: int) -> str | None:
        # Repeat numbers are seeds, and must stay below those of the study's next `seed`.
        if len(tasks) > self._runs_left or tasks[0].repeat >= MAX_RUNS:
            return _TOO_MANY_RUNS
        if self._seconds_left is None:
            return _TOO_OFTEN if launches_so_far >= MOST_AUTOMATIC_REPEATS else None
        if (cost := self._cost(tasks)) <= self._seconds_left:
            return None
        budget = self._plan.study.budget
        return (
            f"The budget does not allow another round: {as_duration(budget - self._seconds_left)} "
            f"of its {as_duration(budget)} of device time are spent, and one more repeat takes "
            f"about {as_duration(cost)}. Raise it, and run the study again."
        )

    def _take(self, tasks: list[Task]) -> None:
        self.round.tasks += tasks
        self._runs_left -= len(tasks)
        if self._seconds_left is not None:
            self._seconds_left -= self._cost(tasks)

    def _cost(self, tasks: list[Task]) -> float:
        """Each is expected to take as long as the longest launch of its configuration so far."""
        return sum(
            _devices(task, self._plan.site)
            * max(_seconds(run.outcome) for run in self._finished[task.config.id])
            for task in tasks
        )


def spent_seconds(plan: Plan, folder: Path) -> float:
    """The device time of the study's runs, profiles and checks, from their starts to their ends."""
    checks = [load_task(it.parent) for it in folder.glob(f"{VerifyTask.subfolder}/*/spec.json")]
    total = 0.0
    for task in {task.path: task for task in [*plan.tasks, *checks]}.values():
        task_folder = folder / task.path
        outcome = folders.outcome(task_folder)
        # A run is verified after its result is written. The supervisor notes when that has ended.
        noted = records.read(task_folder / "started.json") or {}
        seconds = _seconds(outcome)
        if "ended_at" in noted and "ended_at" in outcome:
            seconds += max(noted["ended_at"] - outcome["ended_at"], 0)
        seconds += sum(map(_seconds, replacement.replaced_results(task_folder)))
        total += _devices(task, plan.site) * seconds
    return total


def _devices(task: Task, site: Site) -> int:
    return Job(site, [task]).devices


def _seconds(outcome: Outcome) -> float:
    """A run that was continued from a checkpoint has trained for longer than its last job took."""
    if "started_at" not in outcome or "ended_at" not in outcome:
        return 0
    return max(outcome["ended_at"] - outcome["started_at"], outcome.get("training_seconds") or 0)
