"""How far a study has come, and what went wrong. It loads nothing heavy, so `status` is quick."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ddlbench.analysis.tables import Table, group
from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.config import dataset_label
from ddlbench.core.records import Record

#: Past this many, jobs in one state share a line.
LISTED_JOBS = 30


def brief(study: Path) -> list[Record]:
    """Each run's outcome. Only those that have something to explain get their settings too."""
    runs = []
    for path in folders.plan(study)["tasks"]:
        if path.startswith("runs/"):
            run = {"reason": None} | folders.outcome(task := study / path)
            if run["status"] not in ("ok", "pending") and (
                spec := records.read(task / "spec.json")
            ):
                run |= spec["config"] | {"config_id": spec["config_id"]}
            runs.append(run)
    return runs


def tally(runs: list[Record]) -> str:
    counts = Counter(run["status"] for run in runs)
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    return f"{len(runs):,} run{'s' * (len(runs) != 1)}" + (f": {parts}" if runs else "")


def problems(runs: list[Record]) -> Table:
    """The runs that are not ok, with the repeats that ended alike on one line."""
    others = [run for run in runs if run["status"] != "ok"]
    rows = []
    for same in group(others, lambda run: (run["config_id"], run["status"], run["reason"])):
        dataset = dataset_label(same[0]["dataset"], same[0]["synthetic"])
        row = {key: same[0][key] for key in ("implementation", "model")}
        row |= {"dataset": dataset, "runs": len(same)}
        rows.append(row | {key: same[0][key] for key in ("workers", "status", "reason")})
    return Table(rows, "problems")


class ListedJob(Protocol):
    """What the table of jobs shows of each."""

    name: str
    job_id: str | None
    detail: str


def jobs(queued: Sequence[ListedJob]) -> Table:
    if len(queued) <= LISTED_JOBS:
        return Table([{"job": j.name, "id": j.job_id, "state": j.detail} for j in queued])
    counts = Counter(job.detail for job in queued)
    return Table([{"jobs": count, "state": state} for state, count in counts.most_common()])


def changes(before: Record, after: Record) -> list[str]:
    """How two environments differ, in words."""
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return [f"{k} {before.get(k) or 'unset'} to {after.get(k) or 'unset'}" for k in keys]
