"""How far a study has come, and what went wrong. It loads nothing heavy, so `status` is quick."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Required, TypedDict

from ddlbench.analysis.labels import counted, joined, marked
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.tables import Cell, Table
from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.config import Config, dataset_label
from ddlbench.core.outcomes import Environment, Outcome
from ddlbench.core.tasks import RunTask


class RunBrief(TypedDict, total=False):
    """A run's state. Only a run that has something to explain has the fields after `reason`."""

    status: Required[str]
    reason: Required[str | None]
    is_disturbed: bool
    config_id: str
    #: It is followed by a mark if the run is lossy.
    implementation: str
    model: str
    dataset: str
    synthetic: str | None
    workers: int


def brief(study: Path, unrecorded: Mapping[str, Outcome] | None = None) -> list[RunBrief]:
    """The state of each run. This is quicker than `stored_runs`, which loads every task.

    `unrecorded` has the outcomes, by task, that are known although the folder lacks them.
    """
    known = unrecorded or {}
    paths = [
        path for path in folders.plan(study)["tasks"] if path.startswith(f"{RunTask.subfolder}/")
    ]
    return [_read_brief(study / path, known.get(path)) for path in paths]


def _read_brief(task_folder: Path, known: Outcome | None) -> RunBrief:
    outcome = known or folders.outcome(task_folder)
    run = _state(outcome)
    if run["status"] == "pending" or not _is_problem(run):
        return run
    if stored := records.read(task_folder / "spec.json"):
        config = stored["config"]
        run["config_id"] = stored["config_id"]
        run["implementation"] = marked(Config.from_settings(config))
        run["model"] = config["model"]
        run["dataset"] = config["dataset"]
        run["synthetic"] = config["synthetic"]
        run["workers"] = config["workers"]
    return run


def _state(outcome: Outcome) -> RunBrief:
    run = RunBrief(status=outcome["status"], reason=outcome.get("reason"))
    if disturbance := outcome.get("disturbed"):
        run["is_disturbed"] = True
        run["reason"] = joined(run["reason"], f"disturbed: {disturbance}", separator="; ")
    return run


def _is_problem(run: RunBrief) -> bool:
    return run["status"] != "ok" or run.get("is_disturbed", False)


def _as_brief(run: RunBrief | StoredRun) -> RunBrief:
    if not isinstance(run, StoredRun):
        return run
    return {
        **_state(run.outcome),
        "config_id": run.config.id,
        "implementation": marked(run.config),
        "model": run.model,
        "dataset": run.dataset,
        "synthetic": run.config.synthetic,
        "workers": run.config.workers,
    }


def tally(runs: Sequence[RunBrief | StoredRun]) -> str:
    """As in "6 runs: 5 ok, 1 failed"."""
    briefs = [_as_brief(run) for run in runs]
    counts = Counter(run["status"] for run in briefs)
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    if disturbed := sum(run.get("is_disturbed", False) for run in briefs):
        parts += f" ({disturbed:,} disturbed)"
    total = counted(len(runs), "run")
    return f"{total}: {parts}" if runs else total


def problems(runs: Sequence[RunBrief | StoredRun]) -> Table:
    """The runs that are not ok or were disturbed. The repeats that ended alike share a line.

    `brief` does not describe pending runs, so they are listed only if they are `StoredRun`s.
    """
    alike: dict[tuple[str, str, str | None], list[RunBrief]] = {}
    for run in map(_as_brief, runs):
        if _is_problem(run) and "config_id" in run:
            alike.setdefault((run["config_id"], run["status"], run["reason"]), []).append(run)
    return Table([_problem_row(repeats) for repeats in alike.values()], "problems")


def _problem_row(repeats: list[RunBrief]) -> dict[str, Cell]:
    first = repeats[0]
    return {
        "implementation": first["implementation"],
        "model": first["model"],
        "dataset": dataset_label(first["dataset"], first["synthetic"]),
        "runs": len(repeats),
        "workers": first["workers"],
        "status": first["status"],
        "reason": first["reason"],
    }


def changes(before: Environment, after: Environment) -> list[str]:
    """How two environments differ, as in "torch 2.9 to 3.0"."""
    return [
        f"{key} {before.get(key) or 'unset'} to {after.get(key) or 'unset'}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
