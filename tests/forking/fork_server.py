"""Forks the tests' ranks from one process that has imported torch, to save seconds on each.

Everything else is real: the launcher, the job script, the supervisor and the study's copy of the
worker. The supervisor starts each rank as usual, and sitecustomize.py passes its command line,
environment and streams to this server.

The product does not work like this, because a forked rank is not the same: it has a smaller
resident size, it is outside its job's process tree, and it shares its peers' hash seed. Tests of
faults, of memory and of start-up therefore use real ranks. See `helpers.benchmark`.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path

from sitecustomize import starting_conditions

#: A rank imports torch._dynamo with its first optimiser. Nothing of ddlbench's may be listed here,
#: because each rank must import its own study's copy.
PRELOADED = ("torch", "torch._dynamo", "torchvision")


def serve(listener):
    """Serve until standard input closes, as it does however the tests end."""
    conditions = starting_conditions()
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    # The system then reaps the children.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        with connection:
            _fork(_answer, listener, connection, conditions)


def _answer(listener, connection, conditions):
    """Start one rank, and send its exit status to the process that it stands in for."""
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    if request["conditions"] != conditions:
        connection.sendall(b"declined\n")
        return
    rank = _fork(_become_rank, connection, request, streams)
    os.setpgid(rank, rank)

    def kill_rank_and_loaders():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank, signal.SIGKILL)

    def follow_stand_in():
        """The connection closes when the supervisor or Slurm kills the waiting process."""
        with contextlib.suppress(OSError):
            connection.recv(1)
        kill_rank_and_loaders()

    threading.Thread(target=follow_stand_in, daemon=True).start()
    _, status = os.waitpid(rank, 0)
    kill_rank_and_loaders()
    with contextlib.suppress(OSError):
        connection.sendall(f"{os.waitstatus_to_exitcode(status)}\n".encode())


def _become_rank(connection, request, streams):
    connection.close()
    # Its parent does this too. Whichever comes first, the group exists before anyone kills it.
    os.setpgid(0, 0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    os.sched_setaffinity(0, request["cores"])
    # Real ranks do not share NumPy's unseeded generator.
    importlib.import_module("numpy.random").seed()
    sys.argv = request["argv"]
    runpy.run_path(str(Path(sys.argv[0]).absolute()), run_name="__main__")


def _fork(function, *arguments):
    """Call the function in a child process, which never returns. Return the child's id."""
    if child := os.fork():
        return child
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
