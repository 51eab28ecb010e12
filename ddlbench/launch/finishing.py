"""What a detached study's last job does in place of a driver, before it writes the report."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ddlbench.core.errors import InputError, Trouble
from ddlbench.core.lock import LEASE_SECONDS, locked
from ddlbench.launch import execution
from ddlbench.launch.execution import Say
from ddlbench.launch.queue import Queue, is_this_process_in

#: How long it waits for a driver to let go of the folder. One that was killed keeps its lease.
LOCK_SECONDS = LEASE_SECONDS + 30
#: How long it waits for a scheduler that does not answer, or that still lists an ended job.
PATIENCE_SECONDS = 240


def is_ready_for_report(folder: Path, say: Say, submit_more: Callable[[], bool]) -> bool:
    """Settle the ended jobs. If some of their runs go on, queue another report job after those.

    If none do, `submit_more` is called under the lock, and says whether it has queued anything.
    """
    with ExitStack() as held:
        if not _lock(folder, held):
            say("Another ddlbench is following the study, and will write the report.")
            return False
        queue = Queue(folder)
        _settle_patiently(queue)
        for line in dict.fromkeys(queue.news):
            say(line)
        if queue.trouble:
            say(f"WARNING: {queue.trouble}. Run the study again to do what is missing.")
        try:
            if queue.is_report_too_early:
                execution.drop_hopeless_jobs(queue)
            if queue.is_report_too_early:
                queue.renew_report_job()
                say("The study goes on. Another job will write its report.")
                return False
            if not queue.trouble and submit_more():
                say("The study goes on. Another job will write its report.")
                return False
        except (Trouble, InputError) as error:
            say(f"WARNING: {error}. Run the study again to go on with it.")
        return True


def close_own_job(folder: Path) -> None:
    queue = Queue(folder)
    queue.withdraw([job for job in queue.report_jobs if is_this_process_in(job)])


def _lock(folder: Path, held: ExitStack) -> bool:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            held.enter_context(locked(folder))
        except InputError:
            time.sleep(2)
        else:
            return True
    return False


def _settle_patiently(queue: Queue) -> None:
    own = [job for job in queue.report_jobs if is_this_process_in(job)]
    awaited = {token for job in own for token in job.after}
    deadline = time.monotonic() + PATIENCE_SECONDS
    queue.settle(continues=True)
    while own and time.monotonic() < deadline:
        if not queue.trouble and not any(job.token in awaited for job in queue.task_jobs):
            return
        time.sleep(1)
        while not queue.settle_when_due():
            time.sleep(1)
