"""A search's budget. Every launch gets a time limit, and the open limits never exceed what is left.

So the budget holds even if every launch runs into its limit, and even if the driver is killed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ddlbench.advisor.tuner import REFUSED
from ddlbench.core import folder as folders
from ddlbench.core import records, search_record
from ddlbench.core.search_record import Launch, WorkloadSearch
from ddlbench.core.tasks import Task
from ddlbench.launch.jobs import Job
from ddlbench.study.plan import Plan
from ddlbench.study.search_space import CUT_SHORT

#: A launch is made only if its limit can be this many times its expected length. Start-up varies
#: most, so the limit must also be longer by as much again, within these bounds.
LEAST_FACTOR = 1.25
_LEAST_SLACK_SECONDS, _MOST_SLACK_SECONDS = 7, 60
#: No limit is over this many times the length, and these seconds. A hang must not take the budget.
MOST_FACTOR = 5
MOST_EXTRA_SECONDS = 300
#: Each launch is charged this much for what its job does before and after the task.
JOB_SECONDS = 1
#: This is set aside for stopping the ranks at a time limit. srun has to reach the other nodes.
_SECONDS_TO_STOP = 1
_SECONDS_TO_STOP_SRUN = 3


@dataclass(frozen=True)
class Request:
    """A task that the search wants to launch."""

    task: Task
    expected_seconds: float
    #: Its time limit, if there is budget to spare. By default that follows from what is expected.
    most_seconds: float | None = None

    @property
    def least_seconds(self) -> float:
        expected = self.expected_seconds
        slack = min(max(expected, _LEAST_SLACK_SECONDS), _MOST_SLACK_SECONDS)
        return LEAST_FACTOR * expected + slack


class Budget:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan = plan
        self._folder = folder
        self._record = search_record.read(folder)
        self.total: float = plan.study.budget
        self._record["budget"] = self.total
        to_stop = _SECONDS_TO_STOP if plan.site.is_one_machine else _SECONDS_TO_STOP_SRUN
        self._margin_seconds = to_stop + JOB_SECONDS

    @property
    def spent(self) -> float:
        return search_record.spent_seconds(self._record)

    @property
    def left(self) -> float:
        return self.total - self.spent

    def spent_on(self, subfolder: str) -> float:
        launches = [it for it in self._record["launches"] if it["path"].startswith(f"{subfolder}/")]
        return search_record.spent_seconds({**self._record, "launches": launches})

    def launches_of(self, task: Task) -> int:
        return sum(launch["path"] == task.path for launch in self._record["launches"])

    def settle(self) -> None:
        """Charge the launches that have ended. Call this only when no job is open."""
        for launch in self._record["launches"]:
            if launch["seconds"] is None:
                # The end of a job that was lost may have been noticed only days later.
                seconds = seconds_of_launch(self._folder / launch["path"])
                launch["seconds"] = min(seconds + JOB_SECONDS, launch["most_seconds"])
                if launch["is_rationed"]:
                    _explain_timeout(self._folder / launch["path"])

    def cost(self, requests: Sequence[Request]) -> float:
        """The device time that they are expected to take."""
        return sum(self._devices(it) * (it.expected_seconds + JOB_SECONDS) for it in requests)

    def affordable(self, requests: Sequence[Request], kept_back: float = 0) -> list[Request]:
        """As many as can have their least limits, from the first on. A dearer one is skipped."""
        taken: list[Request] = []
        for request in requests:
            if self.at_stake([*taken, request]) <= self.left - kept_back:
                taken.append(request)
        return taken

    def grant(self, requests: Sequence[Request], kept_back: float = 0) -> list[Task]:
        """The tasks of affordable requests with their time limits, which share what is left."""
        spare = self.left - kept_back - self.at_stake(requests)
        factor = 1 + spare / sum(self._devices(it) * it.least_seconds for it in requests)
        tasks = []
        for request in requests:
            limit = min(self._most_seconds(request), factor * request.least_seconds)
            task = replace(request.task, timeout=min(math.floor(limit), self._study_timeout))
            assert task.timeout
            launch = Launch(
                path=task.path,
                devices=Job(self._plan.site, [task]).devices,
                most_seconds=task.timeout + self._margin_seconds,
                is_rationed=limit < min(self._most_seconds(request), self._study_timeout),
                seconds=None,
            )
            self._record["launches"].append(launch)
            tasks.append(task)
        return tasks

    def save(self, workloads: list[WorkloadSearch], is_over: bool) -> None:
        problems = {tried["problem"] for workload in workloads for tried in workload["tried"]}
        self._record["workloads"] = workloads
        self._record["is_over"] = is_over
        self._record["has_refused_jobs"] = REFUSED in problems
        search_record.write(self._folder, self._record)

    @property
    def _study_timeout(self) -> float:
        return self._plan.study.timeout or math.inf

    def at_stake(self, requests: Sequence[Request]) -> float:
        """The device time that they would take if all ran into their least limits."""
        return sum(self._devices(it) * (it.least_seconds + self._margin_seconds) for it in requests)

    def _most_seconds(self, request: Request) -> float:
        return request.most_seconds or MOST_FACTOR * request.expected_seconds + MOST_EXTRA_SECONDS

    def _devices(self, request: Request) -> int:
        """Its limit decides its partition, and that may give out only whole nodes."""
        limits = (request.expected_seconds, self._most_seconds(request))
        jobs = [Job(self._plan.site, [replace(request.task, timeout=it)]) for it in limits]
        return max(job.devices for job in jobs)


def _explain_timeout(task_folder: Path) -> None:
    """The supervisor cannot know that it was the budget which set so short a limit."""
    file = records.working_folder(task_folder) / "result.json"
    result = records.read(file) or {}
    reason = result.get("reason") or ""
    if result.get("status") == "timeout" and reason.startswith("not finished"):
        records.write(file, result | {"reason": reason.removesuffix(CUT_SHORT) + CUT_SHORT})


def seconds_of_launch(task_folder: Path) -> float:
    """From the start of the task's latest attempt to its end, which follows its verification."""
    outcome = folders.outcome(records.working_folder(task_folder))
    if "started_at" not in outcome:
        return 0
    noted = records.read(task_folder / "started.json") or {}
    ended_at = max(outcome.get("ended_at", math.inf), noted.get("ended_at", 0))
    return max(ended_at - outcome["started_at"], 0)
