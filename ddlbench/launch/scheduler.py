"""The little that the driver needs of a scheduler."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ddlbench.core.errors import Trouble
from ddlbench.launch.launcher import OpenJob


class Busy(Trouble):
    """The scheduler cannot do this now, but may later."""


class Doubtful(Busy):
    """No answer came, so the scheduler may yet act on the request."""


class Refused(Exception):
    """The scheduler will never take this job."""


@dataclass(frozen=True)
class State:
    job_id: str | None
    detail: str  # in the scheduler's words
    ended: str | None = None  # the status that its unfinished tasks get, once it is over
    hopeless: bool = False  # it is waiting for something that cannot come


class Scheduler(Protocol):
    poll_seconds: float  # the longest pause between two queries

    def submit(self, script: Path, token: str, after: list[str]) -> str:
        """Start a job once the jobs `after` have ended, and give its id."""

    def states(self, jobs: list[OpenJob]) -> list[State]:
        """Jobs are known by their token, so one is found even if its id was never recorded."""

    def cancel(self, jobs: list[OpenJob]) -> None:
        """Stop these jobs, and never another that has been given one of their ids."""
