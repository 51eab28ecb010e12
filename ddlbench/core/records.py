"""Records: the JSON files through which the driver and the worker communicate."""

import codecs
import contextlib
import errno
import hashlib
import json
import math
import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ddlbench.core.errors import InputError, Trouble

FORMAT_VERSION = 1
#: JSON as it was read. core/outcomes.py has the types that other modules pass around.
Record = dict[str, Any]

#: The statuses that another attempt would only repeat.
FINISHED = ("ok", "diverged")
#: The subfolder in which a finished task runs again. See replacement.py.
REPLACEMENT = "replacement"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def large_file_digest(path: Path) -> str:
    """The same, without holding the file in memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def decode(content: bytes) -> str:
    """Text as editors save it: UTF-8, UTF-16 with a byte order mark, or else Windows-1252."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def plain(value: Any) -> Any:
    """Like `dataclasses.asdict`, but without its deep copies, which make large studies slow."""
    if hasattr(value, "__dataclass_fields__"):
        return {name: plain(getattr(value, name)) for name in value.__dataclass_fields__}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def dumps(record: Mapping[str, object], indent: int | None = None) -> str:
    versioned = {"format_version": FORMAT_VERSION, **record}
    return json.dumps(without_nan(versioned), indent=indent) + "\n"


def write_text(path: Path, text: str, replace: bool = True) -> None:
    """Write a file whole or not at all. If `replace` is false, the first writer wins.

    The file system decides who is first. Looking would not do, because a network file system may
    go on saying that a file is absent after another node has written it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.write_text(text, encoding="utf-8")
        if replace:
            draft.replace(path)
            return
        try:
            os.link(draft, path)
        except FileExistsError:
            return
        except OSError:  # This file system has no hard links.
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, record: Mapping[str, object], replace: bool = True) -> None:
    write_text(path, dumps(record, indent=1), replace)


def read(path: Path) -> Record | None:
    """The record, or None if it is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        return None
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer ddlbench; upgrade to read it")
    return record


def read_lines(path: Path) -> list[Record]:
    """The complete lines of a JSON Lines file. Its writer may have been stopped in mid-line."""
    if not path.exists():
        return []
    *complete_lines, _ = path.read_bytes().split(b"\n")
    parsed = []
    for line in complete_lines:
        with contextlib.suppress(ValueError):
            parsed.append(json.loads(line))
    return parsed


def is_finished(task_folder: Path) -> bool:
    result = read(task_folder / "result.json") or {}
    return result.get("status") in FINISHED


def working_folder(task_folder: Path) -> Path:
    """Where the task's current attempt writes its records."""
    replacement = task_folder / REPLACEMENT
    return replacement if replacement.is_dir() else task_folder


def has_outcome(task_folder: Path) -> bool:
    """Whether the task's current attempt is over, in whatever way."""
    return (working_folder(task_folder) / "result.json").exists()


def end(task_folder: Path, status: str, reason: str, **details: Any) -> None:
    """Give the current attempt its outcome, unless it has one. What is known of its start is
    included."""
    folder = working_folder(task_folder)
    started = read(folder / "started.json") or {}
    record = {**started, **details, "ended_at": time.time(), "status": status, "reason": reason}
    try:
        write(folder / "result.json", record, replace=False)
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        free_reserve(task_folder.parents[1])
        record.update(status="failed", reason=f"the study folder's disk is full ({error.strerror})")
        write(folder / "result.json", record, replace=False)


def write_result(folder: Path, result: Mapping[str, object]) -> None:
    """Store a finished result. It replaces a failure, but never another finished result."""
    if not _remove_failure(folder):
        return
    write(folder / "result.json", result, replace=False)


def reset(task_folder: Path) -> bool:
    """Forget the current attempt, unless it has finished. Return whether the task can start anew.

    The attempt's logs and checkpoints stay, and its curve is moved in with the logs.
    """
    folder = working_folder(task_folder)
    if not _remove_failure(folder):
        return False
    curve = folder / "metrics.jsonl"
    if curve.exists() and (attempt := attempts(task_folder)):
        curve.replace(task_folder / "logs" / f"attempt{attempt}" / curve.name)
    for name in ("started.json", curve.name):
        (folder / name).unlink(missing_ok=True)
    return True


def forget(task_folder: Path) -> None:
    """Like `reset`, for a task whose result.json holds no measurement that would be lost."""
    (task_folder / "result.json").unlink(missing_ok=True)
    reset(task_folder)


def _remove_failure(folder: Path) -> bool:
    """Remove result.json, unless it is that of a finished attempt. Return whether it is gone."""
    with contextlib.suppress(FileNotFoundError):
        list(folder.iterdir())  # This makes a network file system look again.
    if is_finished(folder):
        return False
    # That answer may still have been stale. Under a new name, the file cannot come from a cache.
    result = folder / "result.json"
    aside = folder / f".result.json.{uuid.uuid4().hex[:8]}"
    try:
        result.rename(aside)
    except FileNotFoundError:
        return True
    if (read(aside) or {}).get("status") in FINISHED:
        aside.rename(result)
        return False
    aside.unlink()
    return True


def attempts(task_folder: Path) -> int:
    return len(list(task_folder.glob("logs/attempt*")))


def keep_reserve(study: Path) -> None:
    """Set some disk space aside, so that it is still possible to record that the disk is full."""
    if not (study / ".reserve").exists():
        try:
            # The bytes are random, because some file systems compress their files.
            write_text(study / ".reserve", os.urandom(2**17).hex())
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
            raise Trouble(f"the disk of {study} is full; free some space and run again") from None


def free_reserve(study: Path) -> None:
    (study / ".reserve").unlink(missing_ok=True)
