"""The worker's command line.

python WORKER launch TASK [srun ...] PYTHON    start a task's ranks and see that it gets an outcome
python WORKER rank TASK ATTEMPT                be one of those ranks
python WORKER unstage SCRATCH                  remove this job's copy of the data from this node
"""

import faulthandler
import gc
import importlib
import os
import re
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.errors import Unavailable, Unsupported, one_line
from ddlbench.core.tasks import load_task
from ddlbench.worker import heartbeat, staging, supervisor

_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|(can't|cannot) allocate memory", re.I)
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|Horovod.*(Internal|shut down)")


def main() -> None:
    command, task, *rest = sys.argv[1:]
    if command == "launch":
        sys.exit(supervisor.launch(Path(task).absolute(), rest))
    if command == "unstage":
        return staging.remove(task)
    status = _rank(Path(task), Path(task, "logs", rest[0]))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # a normal exit can abort in Gloo's destructors, after the work is done


def _rank(task: Path, logs: Path) -> int:
    rank = int(os.environ.get("DDLBENCH_RANK") or os.environ["SLURM_PROCID"])
    with (logs / f"rank{rank}.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if "DDLBENCH_RANK" in os.environ:
        threading.Thread(target=_follow_supervisor, args=(os.dup(0),), daemon=True).start()
    faulthandler.register(signal.SIGUSR1)
    try:
        spec = load_task(task)
        heartbeat.start(logs, spec.stall_timeout)
        gc.disable()  # collecting during torch's imports finds nothing and costs a second
        try:
            importlib.import_module("torch")
        except ImportError as error:
            raise Unavailable(f"{sys.executable} has no torch ({one_line(error)})") from None
        heartbeat.beat()
        from ddlbench.worker.session import Session

        session = Session(spec, task, logs, rank)
        spec.load_runner()(session)
        session.world.leave()
    except BaseException as error:
        traceback.print_exc()
        sys.stderr.flush()
        status, reason = _outcome(error)
        # Written while this rank's sockets are still open, so before its peers can fail too.
        failure = {"status": status, "reason": reason, "rank": rank}
        records.write(logs / "error.json", failure, replace=False)
        if _LOST_PEER.search(reason):
            time.sleep(1)  # so that the rank that really died is seen to be the first
        return 1
    return 0


def _outcome(error: BaseException) -> tuple[str, str]:
    reason = one_line(error)
    if isinstance(error, Unavailable):
        return "unavailable", reason
    if isinstance(error, Unsupported):
        return "unsupported", reason
    return "out_of_memory" if _OUT_OF_MEMORY.search(reason) else "failed", reason


def _follow_supervisor(pipe: int) -> None:
    """The supervisor holds the other end of this pipe, so it closes however the supervisor dies."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)
