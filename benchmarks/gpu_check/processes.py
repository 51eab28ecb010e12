"""Ending whatever a part has started. It needs only Linux's /proc.

Ranks have sessions of their own, so killing the part's process group would miss them.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Self

from ddlbench.worker.machine import field

#: With this option of prctl, orphans become children of this process, and so can still be found.
_SET_CHILD_SUBREAPER = 36
#: A process that is stuck in a GPU's driver cannot be killed, so the wait for it has a limit.
_KILL_SECONDS = 5
_STACK_SECONDS = 0.5


def catch_interruptions() -> threading.Event:
    """The event is set by Ctrl-C, by a scheduler, or when the terminal closes."""
    interrupted = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, lambda *_: interrupted.set())
    return interrupted


class Descendants:
    """The processes that are started within this context, directly or not. Its end kills them."""

    def __enter__(self) -> Self:
        if prctl := getattr(ctypes.CDLL(None), "prctl", None):
            prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # A shell can leave children to the program that it becomes, as with `> >(tee log)`.
        self._earlier_children = set(_children_by_parent()[os.getpid()])
        return self

    def __exit__(self, *_: object) -> None:
        give_up_at = time.monotonic() + _KILL_SECONDS
        while (pids := self._pids()) and time.monotonic() < give_up_at:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError, PermissionError, ChildProcessError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, os.WNOHANG)
            time.sleep(0.01)

    def ask_for_stacks(self) -> None:
        """Parts and ranks log their stacks on SIGUSR1. It would kill the other processes."""
        for pid in self._pids():
            with contextlib.suppress(OSError):
                caught_signals = int(field(f"/proc/{pid}/status", r"SigCgt:\s*(\w+)") or "0", 16)
                if caught_signals & (1 << (signal.SIGUSR1 - 1)):
                    os.kill(pid, signal.SIGUSR1)
        time.sleep(_STACK_SECONDS)

    def _pids(self) -> list[int]:
        children = _children_by_parent()
        pids = [pid for pid in children[os.getpid()] if pid not in self._earlier_children]
        for pid in pids:  # The list grows as it is read.
            pids.extend(children.pop(pid, []))
        return pids


def _children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # It may have ended meanwhile.
            # The state and the parent follow the name, which is in brackets and may hold anything.
            after_name = (folder / "stat").read_bytes().rpartition(b")")[2]
            children[int(after_name.split()[1])].append(int(folder.name))
    return children
