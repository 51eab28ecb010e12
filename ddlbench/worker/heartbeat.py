"""Ranks touch a file as they make progress, so that the supervisor can tell slow from stuck."""

import contextlib
import math
import time
from pathlib import Path

FILE = "heartbeat"
_file, _every, _last = Path(), math.inf, 0.0


def start(logs: Path, stall_timeout: float | None) -> None:
    global _file, _every, _last
    _file, _every, _last = logs / FILE, (stall_timeout or math.inf) / 10, -math.inf
    beat()


def beat() -> None:
    """Cheap enough for every step: it reaches the disk only ten times in a stall_timeout."""
    global _last
    if (now := time.monotonic()) - _last > _every:
        _last = now
        with contextlib.suppress(OSError):
            _file.touch()
