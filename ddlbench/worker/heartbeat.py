"""Ranks touch a file as they make progress, so that the supervisor can tell slow from stuck.

A rank calls `start` once and `beat` often. The supervisor watches the file with a `Monitor`.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

FILE = "heartbeat"
_EXCUSE = "excused-"
#: A rank touches the file at most this many times in one stall_timeout.
_TOUCHES_PER_TIMEOUT = 10
#: The supervisor looks at the file this many times in one stall_timeout.
_LOOKS_PER_TIMEOUT = 20

# Until `start` is called, the interval is infinite, and so `beat` does nothing.
_file = Path()
_interval = math.inf
_touched_at = 0.0


def start(logs: Path, stall_timeout: float | None) -> None:
    global _file, _interval, _touched_at
    _file = logs / FILE
    _interval = stall_timeout / _TOUCHES_PER_TIMEOUT if stall_timeout else math.inf
    _touched_at = -math.inf
    beat()


def beat() -> None:
    """Report progress. Few calls reach the disk, so it is cheap enough for every step."""
    global _touched_at
    now = time.monotonic()
    if now - _touched_at > _interval:
        _touched_at = now
        with contextlib.suppress(OSError):
            _file.touch()


@contextlib.contextmanager
def excused() -> Iterator[None]:
    """For one long call that cannot report progress, such as building an engine.

    It leaves a file meanwhile. A thread could not beat for it, as the call may keep Python's lock.
    """
    if math.isinf(_interval):
        yield
        return
    excuse = _file.with_name(f"{_EXCUSE}{os.environ.get('RANK')}")
    excuse.touch()
    try:
        yield
    finally:
        _file.touch()
        excuse.unlink(missing_ok=True)


class Monitor:
    """Notices when no rank has made progress for `stall_timeout` seconds.

    It only looks for a change in the file's time stamp, so the nodes' clocks need not agree.
    """

    def __init__(self, logs: Path, stall_timeout: float | None) -> None:
        self._file = logs / FILE
        self._timeout = stall_timeout
        self._stamp: int | None = None
        self._changed_at = 0.0
        self._looked_at = 0.0

    def has_stalled(self, now: float) -> bool:
        """`now` is the number of seconds for which the ranks have been able to run."""
        if not self._timeout or now - self._looked_at <= self._timeout / _LOOKS_PER_TIMEOUT:
            return False
        self._looked_at = now
        stamp = self._file.stat().st_mtime_ns if self._file.exists() else 0
        if stamp != self._stamp or any(self._file.parent.glob(f"{_EXCUSE}*")):
            self._stamp = stamp
            self._changed_at = now
        # The ranks may have gone on making progress for one interval after their last touch.
        interval = self._timeout / _TOUCHES_PER_TIMEOUT
        return now - self._changed_at > self._timeout + interval
