"""Records: the JSON files that are all the driver and the worker share."""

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
Record = dict[str, Any]

#: Outcomes that another attempt would only repeat.
FINISHED = ("ok", "diverged")
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def decode(content: bytes) -> str:
    """Text as editors save it: UTF-8, UTF-16 with its mark, or else Windows' own encoding."""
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


def dumps(record: Mapping[str, object], indent: int | None = None) -> str:
    return (
        json.dumps(without_nan({"format_version": FORMAT_VERSION, **record}), indent=indent) + "\n"
    )


def write_text(path: Path, text: str, replace: bool = True) -> None:
    """Write a file whole or not at all. With `replace` off, the first writer wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.write_text(text, encoding="utf-8")
        if replace:
            draft.replace(path)
            return
        try:
            os.link(draft, path)
        except OSError:  # it exists already, or this file system has no hard links
            if not path.exists():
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
    """The complete lines of a JSON Lines file; its writer may have been cut off."""
    found = []
    for line in (path.read_bytes() if path.exists() else b"").split(b"\n")[:-1]:
        with contextlib.suppress(ValueError):
            found.append(json.loads(line))
    return found


def is_finished(task: Path) -> bool:
    return (read(task / "result.json") or {}).get("status") in FINISHED


def end(task: Path, status: str, reason: str, **more: Any) -> None:
    """Give a task its outcome, unless it already has one, with all that is known of its start."""
    record = (read(task / "started.json") or {}) | more | {"ended_at": time.time()}
    try:
        write(task / "result.json", record | {"status": status, "reason": reason}, replace=False)
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        free_reserve(task.parents[1])
        reason = f"the study folder's disk is full ({error.strerror})"
        write(task / "result.json", record | {"status": "failed", "reason": reason}, replace=False)


def reset(task: Path) -> None:
    """Forget an unfinished attempt. Its logs stay, and its curve joins them."""
    if (task / "metrics.jsonl").exists() and (attempt := attempts(task)):
        (task / "metrics.jsonl").replace(task / "logs" / f"attempt{attempt}" / "metrics.jsonl")
    for name in ("result.json", "started.json", "metrics.jsonl"):
        (task / name).unlink(missing_ok=True)


def attempts(task: Path) -> int:
    return len(list(task.glob("logs/attempt*")))


def keep_reserve(study: Path) -> None:
    """Space set aside, so that there is room to record that the disk is full."""
    if not (study / ".reserve").exists():
        try:
            write_text(study / ".reserve", os.urandom(2**17).hex())
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
            raise Trouble(f"the disk of {study} is full; make room and run again") from None


def free_reserve(study: Path) -> None:
    (study / ".reserve").unlink(missing_ok=True)


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
