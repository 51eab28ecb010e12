"""The cores that this process may use. Standard library only, because planning asks too."""

import math
import os
import socket
from collections.abc import Iterable
from pathlib import Path


def usable_cores() -> list[int]:
    """Their numbers. Every physical core comes before any core's second hardware thread."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=lambda core: (_is_second_thread(core), core))


def quota() -> float:
    """How many cores' worth of time a container allows. It is infinite if there is no limit."""
    allowance, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return int(allowance) / int(period) if allowance.isdigit() else math.inf


def machine() -> str:
    """A name for the computer that has these cores.

    Several "nodes" may really be one computer, as the lab cluster's are. They share this name.
    """
    return _read("/proc/sys/kernel/random/boot_id") or socket.gethostname()


def pin(cores: Iterable[int]) -> None:
    """Confine every thread of this process to these cores, on systems that can."""
    if not hasattr(os, "sched_setaffinity"):
        return
    chosen = set(cores)
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), chosen)


def _is_second_thread(core: int) -> bool:
    # Linux lists the hardware threads of one physical core as "0,8" or as "0-1".
    siblings = _read(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    if not siblings:
        return False
    first_sibling = siblings.replace("-", ",").split(",")[0]
    return first_sibling != str(core)


def _read(path: str) -> str:
    """The text of a file that only some systems have, or else an empty string."""
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
