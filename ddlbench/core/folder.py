"""The study folder: the only thing that the driver, the jobs and the analysis share."""

import errno
import fcntl
import os
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.errors import InputError
from ddlbench.core.records import Record

LEASE_SECONDS = 120
_WRITTEN_WHILE_PREPARING = ("plan.json", "data", ".run.lock", ".driver.lock")


@dataclass(frozen=True)
class Additions:
    """What a command would add by starting a study in a folder, and may take away again."""

    entries: list[Path]  # ddlbench's own files and folders that are not there yet
    folders: list[Path]  # the study folder and its parents that do not exist yet, innermost first

    def remove(self) -> None:
        """A new folder stays if somebody has put something else in it meanwhile."""
        for entry in self.entries:
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
        for folder in self.folders:
            with suppress(OSError):
                folder.rmdir()


def additions(out: str | Path) -> Additions:
    """Call this before `claim`. The path is resolved first, because `absent/../mine` does not
    exist although the folder that it leads to does."""
    folder = Path(out).expanduser().resolve()
    entries = [folder / name for name in _WRITTEN_WHILE_PREPARING]
    return Additions(
        entries=[entry for entry in entries if not os.path.lexists(entry)],
        folders=[path for path in (folder, *folder.parents) if not os.path.lexists(path)],
    )


def claim(out: str | Path) -> Path:
    """Make `out` a study folder, unless it holds something else."""
    folder = Path(out).expanduser().resolve()
    if any(character in str(folder) for character in "\\\n\r"):
        raise InputError(f"{out!r} has a backslash or a line break, which job scripts cannot carry")
    try:
        if (folder / "code").is_dir() and any(folder.glob("runs/*/spec.json")):
            if not records.read(folder / "plan.json"):  # damaged; planning writes it anew
                records.write(folder / "plan.json", {"tasks": []})
        elif not (folder / "plan.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            # papermill may have begun to write its output there already.
            ours = ("notebooks", ".ipynb")
            others = [
                p.name for p in folder.glob("[!.]*") if p.name not in ours and p.suffix not in ours
            ]
            if others:
                raise InputError(
                    f"{out} is not a study folder, and holds {others[0]}; choose another"
                )
            records.write(folder / "plan.json", {"tasks": []})
    except OSError as error:
        raise InputError(f"{out} cannot be used as a study folder: {error.strerror}") from None
    plan(folder)
    return folder


def plan(folder: Path) -> Record:
    """The current study's tasks, and what else was settled when it was planned."""
    record = records.read(folder / "plan.json")
    if record is None or "tasks" not in record:
        problem = "is not a study folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}")
    return record


def outcome(task: Path) -> Record:
    """A task's result, or else whether it has started."""
    if result := records.read(task / "result.json"):
        return result
    # Read again: it may have been written a moment ago.
    if (task / "result.json").exists():
        damaged = {"status": "failed", "reason": "its result.json is damaged"}
        return records.read(task / "result.json") or damaged
    started = records.read(task / "started.json")
    return {"status": "running", **started} if started else {"status": "pending"}


@contextmanager
def lock(folder: Path, name: str = "driver") -> Iterator[None]:
    """Held by the one process that may plan and submit. The system frees it if that one dies."""
    path, host, done = folder / f".{name}.lock", socket.gethostname(), threading.Event()

    def renew() -> None:
        while not done.wait(LEASE_SECONDS / 4):
            with suppress(OSError):
                path.touch()

    with path.open("a+") as file:
        deadline = time.monotonic() + 3  # a killed driver's kernel takes a moment to follow it
        while _is_taken(file.fileno()):
            if time.monotonic() > deadline:
                raise InputError(f"another ddlbench is running the study in {folder}")
            time.sleep(0.1)
        # On some shared file systems a lock holds on one host only, so there is a lease too.
        file.seek(0)
        holder, age = file.read(), time.time() - path.stat().st_mtime
        if holder not in ("", host) and age < LEASE_SECONDS:
            raise InputError(f"another ddlbench is running the study in {folder}, on {holder}")
        file.truncate(0)
        os.write(file.fileno(), host.encode())
        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            file.truncate(0)


def is_driven(folder: Path) -> bool:
    """Whether a `run` or a benchmark notebook is at work there."""
    for path in folder.glob(".*.lock"):
        with path.open("r+") as file:
            if _is_taken(file.fileno()):
                return True
    return False


def _is_taken(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error: this file system has no locks
        return error.errno in (errno.EAGAIN, errno.EACCES)
    return False
