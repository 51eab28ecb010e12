"""Cancelling a study: its jobs, and a driver that would otherwise go on to submit more."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ddlbench.analysis import outcomes
from ddlbench.core import lock
from ddlbench.core.errors import Trouble
from ddlbench.launch.queue import CANCEL_SECONDS, Queue


@dataclass(frozen=True)
class Cancelled:
    runs: int
    has_stopped_driver: bool


def cancel(folder: Path, reason: str) -> Cancelled:
    """When this returns, nothing of the study runs, and nothing more will be submitted."""
    queue = Queue(folder)
    is_followed = _has_driver_submitted(queue)
    runs = queue.cancel(reason)
    # A driver that is following its jobs sees that they are cancelled, and writes the report. One
    # that is still preparing would take the cancelled runs for work that is left to do.
    if not lock.is_driven(folder) or (is_followed and _has_cancelled_run(folder)):
        return Cancelled(runs, has_stopped_driver=False)
    _stop_driver(folder)
    # It may have saved a plan, or submitted jobs, in the meantime.
    return Cancelled(max(runs, Queue(folder).cancel(reason)), has_stopped_driver=True)


def _has_driver_submitted(queue: Queue) -> bool:
    driver = lock.driver(queue.folder)
    if driver is None or driver.since is None:
        return False
    for job in queue.task_jobs:
        with suppress(FileNotFoundError):
            if job.record_path.stat().st_mtime > driver.since:
                return True
    return False


def _has_cancelled_run(folder: Path) -> bool:
    """If the last run has just finished, a driver sees no reason not to add more repeats."""
    return any(run["status"] == "cancelled" for run in outcomes.brief(folder))


def _stop_driver(folder: Path) -> None:
    deadline = time.monotonic() + CANCEL_SECONDS
    while lock.is_driven(folder):
        if time.monotonic() > deadline:
            driver = lock.driver(folder)
            place = f" on {driver.host}" if driver and driver.host else ""
            raise Trouble(
                f"the process that runs the study{place} was told to stop, and has not yet done "
                "so. If it is still there, end it, and then cancel again"
            )
        lock.ask_driver_to_stop(folder)
        time.sleep(0.1)
