"""The verdict on each stored run, or why it has none."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import cast

from ddlbench.core import folder as folders
from ddlbench.core import records, verdicts
from ddlbench.core.options import TRAINING
from ddlbench.core.outcomes import Outcome, Verdict
from ddlbench.core.tasks import RunTask, ScriptTask, Task, VerifyTask, load_task
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

_RELEASED_CHECK = "the first release checked the implementation only on a generated model"
_RELEASED_WITHOUT_CHECK = "it was made by the first release, without a check"
_TURNED_OFF = "verify was off when it ran"
_OWN_WORK = "a script is not of equal work: it brings its own model, data and optimiser"
#: The reasons of the runs that nobody asked to have verified.
NOT_ASKED_FOR = (_RELEASED_WITHOUT_CHECK, _TURNED_OFF, _OWN_WORK)


class StudyVerdicts:
    def __init__(self, study: Path, tasks: list[Task]) -> None:
        self._study = study
        self._tasks = tasks
        self._by_path: dict[str, Verdict] = {}
        for file in sorted(study.glob(f"{verdicts.FOLDER}/*.json")):
            if verdict := records.read(file):
                self._by_path[f"{verdicts.FOLDER}/{file.name}"] = cast(Verdict, verdict)

    def of(self, task: Task, outcome: Outcome) -> Verdict | None:
        """None if the run has nothing to verify, or has not got as far as a result."""
        if isinstance(task, ScriptTask) and outcome["status"] in records.FINISHED:
            return _of_script(task)
        if not isinstance(task, RunTask) or not _is_verified(task):
            return None
        is_released = "software_id" not in outcome
        if is_released and (verdict := self._released.get(task.config.implementation)):
            return verdict
        if outcome["status"] not in records.FINISHED:
            return None
        if verdict := self._by_path.get(verdicts.path(task, outcome) or ""):
            return verdict
        check = self._checks.get(verdicts.subject_id(task.config))
        return verdicts.blank(task, outcome) | {"reason": _why_none(task, is_released, check)}

    @cached_property
    def _checks(self) -> dict[str, Outcome]:
        """By its subject, the outcome of each verification that was started by itself."""
        checks = {}
        for task_folder in sorted(self._study.glob(f"{VerifyTask.subfolder}/*")):
            with suppress(FileNotFoundError):
                subject = verdicts.subject_id(load_task(task_folder).config)
                checks[subject] = folders.outcome(task_folder)
        return checks

    @cached_property
    def _released(self) -> dict[str, Verdict]:
        """Version 0.1.0 gave an implementation the first of its verdicts that was not a pass.

        It forgot a failure once the variant that had failed left the study.
        """
        current = {task.verdict for task in self._tasks if isinstance(task, RunTask)}
        by_name: dict[str, Verdict] = {}
        for path, verdict in self._by_path.items():
            is_relevant = "checked" not in verdict and (verdict["verified"] or path in current)
            earlier = by_name.get(verdict["implementation"])
            if is_relevant and (earlier is None or earlier["verified"]):
                reason = verdict.get("reason") or _RELEASED_CHECK
                by_name[verdict["implementation"]] = verdict | {"reason": reason}
        return by_name


def _is_verified(task: RunTask) -> bool:
    description = IMPLEMENTATIONS.get(task.config.implementation)
    if description is None:  # Its plug-in is not installed here.
        return task.config.phase == TRAINING or bool(task.verdict)
    return description.is_verified_in(task.config.phase)


def _of_script(task: ScriptTask) -> Verdict:
    return Verdict(
        verified=None,
        reason=_OWN_WORK,
        implementation=task.config.implementation,
        model=task.config.model,
        workers=task.config.workers,
        checked="nothing",
    )


def _why_none(run: RunTask, is_released: bool, check: Outcome | None) -> str:
    if is_released:
        return _RELEASED_WITHOUT_CHECK
    if check is None or check["status"] in ("pending", "running"):
        return "it has not been checked yet" if run.verdict or check else _TURNED_OFF
    if check["status"] == "ok":
        return "the software has changed since it ran, so it can no longer be checked"
    return f"{verdicts.INCOMPLETE}: {check['reason']}"
