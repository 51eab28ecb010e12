"""search.json: what the search of `ddlbench tune` has spent, and what it has made of its space."""

from pathlib import Path
from typing import TypedDict

from ddlbench.core import records
from ddlbench.core.config import Value
from ddlbench.core.spelling import as_duration

_FILE = "search.json"


class Launch(TypedDict):
    """One attempt at a task. It is written down before the task is submitted."""

    path: str
    devices: int
    #: The longest that it can hold them.
    most_seconds: float
    #: Whether it would have had longer if the budget had been larger.
    is_rationed: bool
    #: How long it did hold them. It is None until its job has ended.
    seconds: float | None


class Tried(TypedDict):
    """A configuration that was launched. The rates are in samples per second."""

    implementation: str
    workers: int
    #: The study keys that give this configuration.
    settings: dict[str, Value]
    predicted_rate: float | None
    trial_rate: float | None
    #: Whether it got the study's real runs.
    is_finalist: bool
    #: The status that put it out of the search, if any did, and the reason for that.
    problem: str | None
    reason: str | None


class NotTried(TypedDict):
    """The configurations of one implementation that were passed over for one reason."""

    implementation: str
    workers: list[int]
    count: int
    reason: str
    best_predicted_rate: float | None


class WorkloadSearch(TypedDict):
    model: str
    dataset: str
    #: The settings that tell it from the study's other workloads of this model and dataset.
    settings: dict[str, Value]
    tried: list[Tried]
    not_tried: list[NotTried]
    #: How many of those that were not tried could have won.
    promising_left: int


class SearchRecord(TypedDict):
    budget: float
    launches: list[Launch]
    workloads: list[WorkloadSearch]
    #: Whether it has found nothing more to launch. It has not if it goes on, or was stopped.
    is_over: bool
    #: Whether the scheduler would not run some of its jobs.
    has_refused_jobs: bool


def read(study: Path) -> SearchRecord:
    stored = records.read(study / _FILE) or {}
    return SearchRecord(
        budget=stored.get("budget", 0),
        launches=stored.get("launches", []),
        workloads=stored.get("workloads", []),
        is_over=stored.get("is_over", False),
        has_refused_jobs=stored.get("has_refused_jobs", False),
    )


def write(study: Path, record: SearchRecord) -> None:
    records.write(study / _FILE, record)


def spent_seconds(record: SearchRecord) -> float:
    """The device time of all its launches. One that is still open counts in full."""
    return sum(
        it["devices"] * (it["most_seconds"] if it["seconds"] is None else it["seconds"])
        for it in record["launches"]
    )


def spending_in_words(record: SearchRecord) -> str:
    ended = [launch for launch in record["launches"] if launch["seconds"] is not None]
    used = spent_seconds({**record, "launches": ended})
    text = (
        f"The search has used {as_duration(used)} of its {as_duration(record['budget'])} of "
        f"device time, in {len(ended):,} {'launch' if len(ended) == 1 else 'launches'}."
    )
    if reserved := spent_seconds(record) - used:
        text += f" Its latest round may take up to {as_duration(reserved)} more."
    return text


def shortfall_in_words(record: SearchRecord) -> str | None:
    """What a search has left undone for another reason than its budget."""
    if not record["is_over"]:
        return "The search has not come to its end. If it has stopped, run the study again."
    if record["has_refused_jobs"]:
        return (
            "Slurm would not run some of the search's jobs, so it went without their sizes. "
            "Once Slurm takes such jobs, run the study again."
        )
    return None
