"""The repeats that `repeats: auto` has added so far. Planning a study again must keep them."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ddlbench.core import folder as folders
from ddlbench.core.tasks import RunTask, Task
from ddlbench.study import planners
from ddlbench.study.parameters import Study

_RUN_ID = re.compile(r"(?P<implementation>.+)-w(?P<workers>\d+)-r(?P<repeat>\d+)-\w+")


class AddedRepeats:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def of(self, template: Task, study: Study, nodes: Sequence[str]) -> list[Task]:
        """A configuration's repeats beyond the first. Those of an earlier fixed number count."""
        config = template.config
        stored = self._numbers.get((config.implementation, config.workers), set())
        numbers = sorted(number for number in stored if number >= study.first_repeats)
        candidates = planners.repeats(template, study, nodes, numbers)
        return [task for task in candidates if self._is_kept(task)]

    def _is_kept(self, task: Task) -> bool:
        """A failure is kept, so that it cannot vanish. A cancelled round is decided on afresh."""
        assert self._folder
        status = folders.outcome(self._folder / task.path)["status"]
        if status in ("pending", "running"):
            return task.path in self._added_earlier
        return status != "cancelled"

    @cached_property
    def _added_earlier(self) -> set[str]:
        assert self._folder
        plan = folders.plan(self._folder)
        return set(plan["tasks"]) if plan.get("has_auto_repeats") else set()

    @cached_property
    def _numbers(self) -> dict[tuple[str, int], set[int]]:
        """The repeats that are stored for each implementation and size, whatever their settings."""
        numbers: dict[tuple[str, int], set[int]] = {}
        for path in self._folder.glob(f"{RunTask.subfolder}/*") if self._folder else []:
            if parts := _RUN_ID.fullmatch(path.name):
                key = parts["implementation"], int(parts["workers"])
                numbers.setdefault(key, set()).add(int(parts["repeat"]))
        return numbers
