"""The lock that lets only one process at a time plan and submit in a study folder."""

import errno
import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ddlbench.core.errors import InputError

#: On some shared file systems a lock holds on one host only. So the holder also writes its host's
#: name into the file, and touches it regularly. Other hosts respect that for this long.
LEASE_SECONDS = 120
#: The kernel of a driver that was killed takes a moment to end and to release its lock.
_WAIT_SECONDS = 3


@contextmanager
def locked(folder: Path, name: str = "driver") -> Iterator[None]:
    """Hold a lock on the folder. The system releases it if this process dies."""
    path = folder / f".{name}.lock"
    host = socket.gethostname()
    is_released = threading.Event()

    def renew_lease() -> None:
        while not is_released.wait(LEASE_SECONDS / 4):
            with suppress(OSError):
                path.touch()

    with path.open("a+") as file:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not _acquire(file.fileno()):
            if time.monotonic() > deadline:
                raise InputError(f"another ddlbench is running the study in {folder}")
            time.sleep(0.1)
        file.seek(0)
        holder = file.read()
        if holder not in ("", host) and time.time() - path.stat().st_mtime < LEASE_SECONDS:
            raise InputError(f"another ddlbench is running the study in {folder}, on {holder}")
        file.truncate(0)
        os.write(file.fileno(), host.encode())
        threading.Thread(target=renew_lease, daemon=True).start()
        try:
            yield
        finally:
            is_released.set()
            file.truncate(0)


def is_driven(folder: Path) -> bool:
    """Whether `ddlbench run` or a notebook is at work in this folder."""
    for path in folder.glob(".*.lock"):
        with path.open("r+") as file:
            if not _acquire(file.fileno()):
                return True
    return False


def _acquire(descriptor: int) -> bool:
    """Lock an open file. This fails only if another process has locked it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means that this file system has no locks. The lease still applies.
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True
