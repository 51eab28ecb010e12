"""Hands a rank over to the fork server. fork_server.py explains why.

Python imports this file as it starts, when this folder is on PYTHONPATH. It does nothing unless the
process is a rank. A rank that is handed over only waits, and then ends as its forked twin did.
"""

import json
import os
import re
import socket
import sys
from pathlib import Path

SOCKET_VARIABLE = "DDLBENCH_TEST_FORK_SERVER"
#: Python, the C library or torch may read these as they start, which the server has done already.
#: The numbers of threads are left out, because every rank tells torch its own.
_READ_AT_START = re.compile(r"PYTHON|(LD|MALLOC|GLIBC|TORCH|PYTORCH|OMP|MKL)_(?!NUM_THREADS)")


def starting_conditions():
    """What a forked process could not change. The rank and the server must agree on all of it."""
    variables = {name: value for name, value in os.environ.items() if _READ_AT_START.match(name)}
    namespaces = [str(Path("/proc/self/ns", kind).readlink()) for kind in ("net", "mnt", "uts")]
    return [sys.executable, os.getuid(), namespaces, variables]


def _hand_over(address):
    """Return only if the server cannot be reached, or declines. The rank then starts as usual."""
    request = {
        "conditions": starting_conditions(),
        "argv": sys.orig_argv[1:],
        "folder": str(Path.cwd()),
        "environment": dict(os.environ),
        "cores": list(os.sched_getaffinity(0)),
    }
    with socket.socket(socket.AF_UNIX) as server, server.makefile() as replies:
        try:
            server.connect(address)
        except OSError:
            return
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        reply = replies.readline().strip()
    if reply == "declined":
        return
    if not reply:
        print("fatal: the tests' fork server has died", file=sys.stderr, flush=True)
        os._exit(1)
    exit_status = int(reply)
    if exit_status < 0:
        os.kill(os.getpid(), -exit_status)
    os._exit(exit_status)


if SOCKET_VARIABLE in os.environ and sys.orig_argv[2:3] == ["rank"]:
    _hand_over(os.environ[SOCKET_VARIABLE])
