"""The locks that let only one process at a time plan and submit in a study folder.

`ddlbench run` holds the lock `run` from its start to its end. Whatever plans or submits holds
`driver`. The front end holds `start` on behalf of a command that it is starting.

A request to stop is a file beside the lock. The holder sees it and interrupts itself, so that works
from any host, and no signal can reach a process that merely has a driver's id. The request is not
written into the lock's own file, because that file's time says when a driver was last at work.
"""

import errno
import fcntl
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ddlbench.core.errors import InputError

#: On some shared file systems a lock holds on one host only. So the holder also writes its host's
#: name into the file, and touches it regularly. Other hosts respect that for this long.
LEASE_SECONDS = 120
#: The kernel of a driver that was killed takes a moment to end and to release its lock.
#: `is_driven` also holds it for an instant.
_WAIT_SECONDS = 3
#: The holder of a lock looks for a request to stop this often.
_REQUEST_SECONDS = 1
#: What it then prints.
CANCELLED = "The study has been cancelled."
#: The outer lock comes first. Its holder ends the kernel that holds the other.
_DRIVER_LOCKS = ("run", "driver")


@dataclass(frozen=True)
class Holder:
    """What the file of a lock says. It is empty once its holder has let go."""

    host: str
    #: When the lock was taken, by the file system's clock. Version 0.1.0 did not note that.
    since: float | None

    @classmethod
    def of(cls, text: str) -> "Holder":
        host, _, nanoseconds = text.partition("\n")
        return cls(host, int(nanoseconds) / 1e9 if nanoseconds.isdecimal() else None)


@contextmanager
def locked(folder: Path, name: str = "driver") -> Iterator[None]:
    """Hold a lock on the folder. The system releases it if this process dies.

    In the main thread, `ask_driver_to_stop` has the effect of Ctrl-C on this block.
    """
    path = _path(folder, name)
    is_released = threading.Event()
    with _open(folder, name) as file:
        if not _acquire_patiently(file):
            raise InputError(f"another ddlbench is running the study in {folder}")
        if holder := _other_host_with_lease(file):
            raise InputError(f"another ddlbench is running the study in {folder}, on {holder}")
        _request(path).unlink(missing_ok=True)  # This one was meant for an earlier holder.
        file.truncate(0)
        now = os.fstat(file.fileno()).st_mtime_ns
        os.write(file.fileno(), f"{socket.gethostname()}\n{now}".encode())
        can_stop = threading.current_thread() is threading.main_thread()
        threading.Thread(target=_attend, args=(path, is_released, can_stop), daemon=True).start()
        try:
            yield
        finally:
            is_released.set()
            if name == "run":
                give_up_lease(folder)  # The command has killed its kernel, wherever that was.
            file.truncate(0)
            _request(path).unlink(missing_ok=True)


def _attend(path: Path, is_released: threading.Event, can_stop: bool) -> None:
    """Renew the lease, and act on a request to stop."""
    renewed_at = time.monotonic()
    while not is_released.wait(_REQUEST_SECONDS):
        with suppress(OSError):
            if time.monotonic() - renewed_at > LEASE_SECONDS / 4:
                path.touch()
                renewed_at = time.monotonic()
            if can_stop and _request(path).exists() and not is_released.is_set():
                can_stop = False  # A second signal would cut the tidying up short.
                _interrupt_main_thread()


def _interrupt_main_thread() -> None:
    with suppress(OSError):
        print(CANCELLED, file=sys.stderr, flush=True)
    # A shell starts its background commands with SIGINT ignored.
    is_ignored = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    main_thread_id = threading.main_thread().ident
    assert main_thread_id
    signal.pthread_kill(main_thread_id, signal.SIGTERM if is_ignored else signal.SIGINT)


@contextmanager
def reserved(folder: Path) -> Iterator[int | None]:
    """Hold the folder for a driver that is about to be started. This gives None if it has one.

    The folder counts as driven for as long as a process that inherits the descriptor lives.
    """
    if is_driven(folder):
        yield None
        return
    with _open(folder, "start") as file:
        is_free = _acquire_patiently(file) and driver(folder) is None
        yield file.fileno() if is_free else None


def give_up_lease(folder: Path) -> None:
    """If the driver on this host has died, let another host take over without waiting."""
    with suppress(OSError), _path(folder, "driver").open("r+") as file:
        if _acquire_patiently(file) and Holder.of(file.read()).host == socket.gethostname():
            file.truncate(0)


def is_driven(folder: Path) -> bool:
    """Whether `ddlbench run` or a notebook is at work in this folder. This only reads."""
    return is_reserved(folder) or _outermost_held(folder) is not None


def is_reserved(folder: Path) -> bool:
    """Whether a driver that was started under `reserved` is still alive."""
    return _is_held(_path(folder, "start"))


def driver(folder: Path) -> Holder | None:
    """Whoever is at work in this folder. A command that is only just starting has no lock yet."""
    path = _outermost_held(folder)
    return _holder_in(path) if path else None


def ask_driver_to_stop(folder: Path) -> None:
    """This returns at once. Asking again does no harm, and the next driver is not affected."""
    if path := _outermost_held(folder):
        _request(path).touch()


def last_driven_at(folder: Path) -> float:
    """When a driver last showed itself in this folder. It is 0 if none ever has."""
    return max((path.stat().st_mtime for path in _existing(folder)), default=0)


def was_driver_killed(folder: Path) -> bool:
    """Whether the last driver ended without letting go of its lock."""
    latest = max(_existing(folder), key=lambda path: path.stat().st_mtime, default=None)
    return bool(latest and _holder_in(latest).host) and not is_driven(folder)


def _path(folder: Path, name: str) -> Path:
    return folder / f".{name}.lock"


def _request(lock: Path) -> Path:
    return lock.with_suffix(".stop")


def _existing(folder: Path) -> list[Path]:
    return [path for name in _DRIVER_LOCKS if (path := _path(folder, name)).exists()]


def _open(folder: Path, name: str) -> IO[str]:
    try:
        return _path(folder, name).open("a+")
    except OSError as error:
        raise InputError(f"{folder} cannot be used as a study folder: {error.strerror}") from None


def _holder_in(path: Path) -> Holder:
    try:
        return Holder.of(path.read_text(errors="replace"))
    except (FileNotFoundError, PermissionError):
        return Holder.of("")


def _outermost_held(folder: Path) -> Path | None:
    return next(filter(_is_held, _existing(folder)), None)


def _is_held(path: Path) -> bool:
    with suppress(FileNotFoundError, PermissionError), path.open() as file:
        # The lock is shared, so that two readers do not take each other for a driver.
        return not _acquire(file.fileno(), fcntl.LOCK_SH) or bool(_other_host_with_lease(file))
    return False


def _other_host_with_lease(file: IO[str]) -> str | None:
    file.seek(0)
    holder = Holder.of(file.read()).host
    is_recent = time.time() - os.fstat(file.fileno()).st_mtime < LEASE_SECONDS
    return holder if holder not in ("", socket.gethostname()) and is_recent else None


def _acquire_patiently(file: IO[str]) -> bool:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not _acquire(file.fileno(), fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _acquire(descriptor: int, kind: int) -> bool:
    """Lock an open file. This fails only if another process has locked it."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means that this file system has no locks. The lease still applies.
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True
