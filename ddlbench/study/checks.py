"""The verifications that finished runs still lack.

A run is normally verified by its own processes, just after its result is written. It lacks a
verdict if `verify` was off then, or if the check crashed or ran out of time.
"""

from collections.abc import Iterable
from pathlib import Path

from ddlbench.core import folder as folders
from ddlbench.core import records, snapshot, verdicts
from ddlbench.core.tasks import RunTask, Task, VerifyTask, recast


def missing(tasks: Iterable[Task], study: Path) -> list[VerifyTask]:
    runs = [task for task in tasks if isinstance(task, RunTask) and task.verdict]
    outcomes = [(run, folders.outcome(study / run.path)) for run in runs]
    # A run that is still to come will make a check that has not been tried.
    to_come = {run.config.id for run, outcome in outcomes if outcome["status"] == "pending"}
    by_verdict: dict[str, VerifyTask] = {}
    for run, outcome in outcomes:
        path = verdicts.path(run, outcome)
        if path is None or path in by_verdict or outcome["status"] not in records.FINISHED:
            continue
        # A check with other software would say nothing about this run.
        is_same_code = outcome["environment"]["worker"] == Path(snapshot.path()).name
        check = recast(run, VerifyTask)
        tried = folders.outcome(study / check.path)
        has_found_other_software = tried["status"] == "ok" and verdicts.path(run, tried) != path
        verdict = records.read(study / path)
        is_wanted = verdict.get("is_incomplete") if verdict else run.config.id not in to_come
        if is_wanted and is_same_code and not has_found_other_software:
            by_verdict[path] = check
    return list(by_verdict.values())
