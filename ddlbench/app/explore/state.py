"""What a study is doing, whoever started it. This only reads its folder and asks its scheduler."""

import math
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from ddlbench.analysis import outcomes
from ddlbench.analysis.results import UNFINISHED
from ddlbench.app.explore import driving
from ddlbench.app.explore.planner import stamp
from ddlbench.app.status import unrecorded_outcomes
from ddlbench.core import documents, lock, records
from ddlbench.core import folder as folders
from ddlbench.core.outcomes import Outcome
from ddlbench.core.tasks import RunTask, VerifyTask, load_task
from ddlbench.launch.launchers import LAUNCHERS
from ddlbench.launch.queue import OpenJob, Queue

LOG_BYTES_SHOWN = 8000
#: A shared scheduler is asked this often, and sooner if the folder shows that something happened.
_SCHEDULER_SECONDS = 30
_SOONEST_SCHEDULER_SECONDS = 10
_MOST_TASKS_NAMED = 3
_TASK_FILES = ("started.json", "result.json", "metrics.jsonl")


class Phase(Enum):
    PREPARING = "Preparing"
    QUEUED = "Waiting in the queue"
    RUNNING = "Running"
    #: The report is being written, or `repeats: auto` is choosing what to repeat.
    ANALYSING = "Analysing the results"
    FINISHED = "Finished"
    CANCELLED = "Cancelled"
    STOPPED = "Not running"
    FAILED = "Stopped by an error"

    @property
    def is_active(self) -> bool:
        return self in (Phase.PREPARING, Phase.QUEUED, Phase.RUNNING, Phase.ANALYSING)


@dataclass(frozen=True, kw_only=True)
class State:
    folder: Path
    phase: Phase
    runs: list[outcomes.RunBrief]
    #: Sentences on what is happening.
    details: list[str]
    #: Why the driver has stopped, if it should not have.
    error: str | None
    can_resume: bool
    #: By task, the outcomes that the scheduler knows and no driver has recorded.
    unrecorded: dict[str, Outcome]
    #: This changes whenever the runs or the report do.
    version: int


@dataclass
class _Answer:
    """What the scheduler last said, and when."""

    asked_at: float = -math.inf
    version: int = 0
    details: dict[str, str] = field(default_factory=dict)
    ended_tokens: set[str] = field(default_factory=set)
    unrecorded: dict[str, Outcome] = field(default_factory=dict)
    trouble: str | None = None


class Observer:
    """Gives the state of one folder again and again, and spares its scheduler."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._answer = _Answer()

    def state(self) -> State:
        folder = self.folder
        # A driver writes before it lets go. So if there is none, all that is read next is final.
        is_driven = lock.is_driven(folder)
        tasks = folders.plan(folder)["tasks"]
        version = _version(folder, tasks)
        queue = Queue(folder)
        self._ask_scheduler(queue, version)
        queue.jobs = [job for job in queue.jobs if job.token not in self._answer.ended_tokens]
        unrecorded = {} if is_driven else self._unrecorded()
        runs = outcomes.brief(folder, unrecorded)
        output = _output_of_last_driver(folder)
        error = None if is_driven else _error_in(output) or _death_of_driver(folder)
        if is_driven or queue.jobs:
            phase, details = self._activity(queue, tasks, unrecorded, is_driven)
            if is_driven and phase is Phase.PREPARING:
                details += output.splitlines()[-1:]
        else:
            phase, details = _ending(folder, runs, output)
            if error:
                phase = Phase.FAILED
        is_only_checks = bool(tasks) and not runs
        has_study = driving.text_in(folder) is not None and not is_only_checks
        return State(
            folder=folder,
            phase=phase,
            runs=runs,
            details=details,
            error=error,
            can_resume=has_study and not is_driven and not queue.is_detached,
            unrecorded=unrecorded,
            version=hash((version, *sorted(unrecorded))),
        )

    def _ask_scheduler(self, queue: Queue, version: int) -> None:
        if not queue.jobs:
            self._answer = _Answer()
            return
        waited = time.monotonic() - self._answer.asked_at
        is_shared = any(LAUNCHERS[job.scheduler].is_shared for job in queue.jobs)
        has_news = version != self._answer.version
        if is_shared and waited < (_SOONEST_SCHEDULER_SECONDS if has_news else _SCHEDULER_SECONDS):
            return
        if not is_shared and lock.is_driven(self.folder):
            self._answer = _Answer()  # The driver sees a process end, and records that at once.
            return
        asked = Queue(self.folder)
        tokens = {job.token for job in asked.jobs}
        unrecorded = unrecorded_outcomes(asked)
        details = {job.token: job.detail for job in asked.jobs}
        self._answer = _Answer(
            time.monotonic(), version, details, tokens - details.keys(), unrecorded, asked.trouble
        )

    def _unrecorded(self) -> dict[str, Outcome]:
        known = self._answer.unrecorded
        return {
            path: it for path, it in known.items() if not records.has_outcome(self.folder / path)
        }

    def _activity(
        self, queue: Queue, tasks: list[str], unrecorded: dict[str, Outcome], is_driven: bool
    ) -> tuple[Phase, list[str]]:
        folder = self.folder
        details = self._lines_on_jobs(queue.jobs)
        if not is_driven and not queue.is_detached:
            details.append("No process is following these jobs. Resume takes them over.")
        running = [
            load_task(folder / path).title
            for path in sorted(queue.task_paths - unrecorded.keys())
            if folders.outcome(records.working_folder(folder / path))["status"] == "running"
        ]
        if running:
            more = ["and others"] if len(running) > _MOST_TASKS_NAMED else []
            now = "; ".join([*running[:_MOST_TASKS_NAMED], *more])
            return Phase.RUNNING, [f"Now: {now}.", *details]
        if queue.task_jobs:
            is_shared = any(LAUNCHERS[job.scheduler].is_shared for job in queue.task_jobs)
            states = [self._answer.details.get(job.token, "") for job in queue.task_jobs]
            is_waiting = is_shared and not any("RUNNING" in state for state in states)
            return Phase.QUEUED if is_waiting else Phase.RUNNING, details
        if queue.is_detached:
            return Phase.ANALYSING, details
        return _work_of_driver(folder, tasks)

    def _lines_on_jobs(self, jobs: list[OpenJob]) -> list[str]:
        if self._answer.trouble:
            return [f"Slurm does not answer: {self._answer.trouble}"]
        shared = [job for job in jobs if LAUNCHERS[job.scheduler].is_shared]
        counts = Counter(self._answer.details.get(job.token, "submitted") for job in shared)
        states = ", ".join(f"{count:,} {state}" for state, count in counts.most_common())
        return [f"Jobs: {states}."] if states else []


def _work_of_driver(folder: Path, tasks: list[str]) -> tuple[Phase, list[str]]:
    """What a driver that has no jobs is doing, going by what it has written since it began."""
    driver = lock.driver(folder)
    if driver is None or driver.since is None:
        is_ending = lock.last_driven_at(folder) > _changed_at(folder / driving.REQUEST)
        return (Phase.ANALYSING, []) if is_ending else (Phase.PREPARING, ["Starting."])
    runs = [path for path in tasks if path.startswith(f"{RunTask.subfolder}/")]
    ended_at = [_changed_at(folder / path / "result.json") for path in runs]
    if _changed_at(folder / "jobs" / "open") > driver.since:
        return Phase.ANALYSING if all(ended_at) else Phase.RUNNING, []
    seconds = max(time.time() - driver.since, 0)
    if tasks and _changed_at(folder / "plan.json") > driver.since:
        work = "The plan is made. Summarising the models and writing the jobs"
    else:
        work = "Fetching and preparing the data, and trying each model"
    return Phase.PREPARING, [f"{work} ({seconds:.0f} s since the start, on {driver.host})."]


def _ending(folder: Path, runs: list[outcomes.RunBrief], output: str) -> tuple[Phase, list[str]]:
    statuses = {run["status"] for run in runs}
    # A driver that ignores SIGINT says that it was terminated, even when it was cancelled.
    is_interrupted = "ddlbench: interrupted" in output or lock.CANCELLED in output
    if runs and not statuses.intersection(UNFINISHED):
        has_failures = statuses & {"failed", "timeout"}
        return Phase.FINISHED, ["Resume tries the failed runs again."] if has_failures else []
    phase = Phase.CANCELLED if "cancelled" in statuses or is_interrupted else Phase.STOPPED
    if runs:
        return phase, ["Resume does the runs that are missing, and keeps those that have finished."]
    if folders.plan(folder)["tasks"]:
        return Phase.STOPPED, ["This folder holds checks or profiles, and no runs."]
    return phase, ["The study stopped before it was planned."]


def _output_of_last_driver(folder: Path) -> str:
    """This is empty if the last driver printed to a terminal or a notebook instead."""
    log = folder / driving.LOG
    if lock.is_driven(folder):
        is_ours = lock.is_reserved(folder)
    else:
        # A driver prints its last words after it has let go of its lock.
        is_ours = _changed_at(log) >= lock.last_driven_at(folder)
    if not is_ours:
        return ""
    text = tail(log)
    if driving.LOG_HEADING in text:
        text = text.rpartition(driving.LOG_HEADING)[2].partition("\n")[2]
    return text.strip()


def _error_in(output: str) -> str | None:
    """The command's own message, or else a traceback. Being cancelled is no error."""
    found = re.search(r"^(ddlbench: |(?=Traceback \(most))(?!interrupted)", output, re.MULTILINE)
    error = output[found.end() :] if found else None
    if error and error.startswith("terminated"):
        return None if lock.CANCELLED in output else "The process that ran the study was ended."
    return error


def _death_of_driver(folder: Path) -> str | None:
    if lock.was_driver_killed(folder):
        return "The process that ran the study was killed, or its machine went down."
    return None


def _version(folder: Path, tasks: list[str]) -> int:
    watched = [f"{path}/{name}" for path in tasks for name in _TASK_FILES]
    watched += ["plan.json", "jobs/open", "verdicts", VerifyTask.subfolder]
    reports = folder.glob("report*.html")
    return hash(tuple(map(stamp, [*(folder / name for name in watched), *reports])))


def report_of(folder: Path) -> Path | None:
    """The report that ddlbench last wrote, or else the user's edited one."""
    places = (documents.report_place(folder), folder / "report.html")
    return next((place for place in places if place.is_file()), None)


def _changed_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0


def tail(file: Path) -> str:
    """The end of a log. Of a progress bar, only the last state is kept."""
    if not file.exists():
        return ""
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - LOG_BYTES_SHOWN, 0))
        text = stream.read().decode(errors="replace")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
