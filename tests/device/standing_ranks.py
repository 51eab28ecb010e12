"""Ranks that run one task after another, so that torch and the GPU start only once for them all.

Each task runs as in the worker, but with no supervisor. After a task that fails or hangs, the next
one gets new ranks.
"""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

from window_watch import WindowWatch

from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.resources import PACKAGE
from ddlbench.core.tasks import RunTask, load_task
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.worker import diagnosis, position, ranklogs
from ddlbench.worker.session import Session

#: A task that takes longer than this counts as hung. It includes the start of the ranks.
MOST_SECONDS = 60


def kind_of_ranks(implementation, workers):
    """Tasks of one kind share their ranks. Frameworks keep global state, so none shares them."""
    description = IMPLEMENTATIONS[implementation]
    return description.package or "", description.processes(workers)


class StandingRanks:
    def __init__(self, study):
        self.study = study
        self._processes = []
        self._kind = None

    def run(self, task):
        """The task's result, or else the status and the reason with which a rank gave up.

        After a run on a GPU, `waits` has what each rank waited for in the timed window.
        """
        folder = self.study / task.path
        logs = folder / "logs"
        task.save(self.study)
        logs.mkdir()
        records.write(folder / "started.json", {"started_at": time.time()})
        kind = kind_of_ranks(task.config.implementation, task.config.workers)
        if kind != self._kind:
            self.stop()
            self._processes = [_start_rank(rank) for rank in range(task.processes)]
            self._kind = kind
        for process in self._processes:
            print(folder, file=process.stdin, flush=True)

        reports = [_report_file(logs, rank) for rank in range(task.processes)]
        if problem := self._wait_for(reports):
            self.stop()
            for log in sorted(logs.glob("*.log")):
                print(f"{log.name}:\n{log.read_text(errors='replace')}", file=sys.stderr)
            return records.read(logs / "error.json") or {"status": "failed", "reason": problem}
        waits = [json.loads(report.read_text()) for report in reports]
        return {**folders.outcome(folder), "waits": waits}

    def stop(self):
        for process in self._processes:
            process.kill()
            process.communicate()
        self._processes = []
        self._kind = None

    def _wait_for(self, reports):
        """Returns what went wrong, if anything did."""
        deadline = time.monotonic() + MOST_SECONDS
        while not all(report.exists() for report in reports):
            for rank, process in enumerate(self._processes):
                if process.poll() is not None:
                    return f"rank {rank} exited with status {process.returncode}"
            if time.monotonic() > deadline:
                for process in self._processes:
                    process.send_signal(signal.SIGUSR1)
                time.sleep(1)
                return f"not finished after {MOST_SECONDS} s; the ranks' logs have their stacks"
            time.sleep(0.02)
        return None


def _start_rank(rank):
    python_path = filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")])
    variables = {position.RANK_VARIABLE: str(rank), "PYTHONPATH": os.pathsep.join(python_path)}
    command = [sys.executable, "-u", "-X", "faulthandler", __file__]
    return subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.PIPE, text=True)


def _report_file(logs, rank):
    return logs / f"waits{rank}.json"


def _run_task(folder, rank):
    task, logs = load_task(folder), folder / "logs"
    ranklogs.redirect(logs, rank)
    session = Session(task, folder, logs, rank)
    is_watched = isinstance(task, RunTask) and task.config.device == "cuda"
    try:
        with WindowWatch() if is_watched else nullcontext() as watch:
            task.load_runner()(session)
        assert not is_watched or watch.starts, "the watch never saw the clock start"
        session.world.leave()
    except Exception as error:
        diagnosis.report_error(error, rank, logs)
        raise
    waits = sorted(watch.waits) if is_watched else None
    records.write_text(_report_file(logs, rank), json.dumps(waits))


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    try:
        for line in sys.stdin:
            _run_task(Path(line.rstrip("\n")), position.rank())
    except Exception:
        sys.excepthook(*sys.exc_info())
    # A normal exit could wait for the other ranks.
    os._exit(1)
