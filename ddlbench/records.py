"""Records: the JSON files that are all the driver and the worker share."""

import hashlib
import json
import math
import os
import time
import uuid
from pathlib import Path
from typing import Any

from ddlbench.errors import InputError

FORMAT_VERSION = 1
Record = dict[str, Any]

#: Outcomes that another attempt would only repeat.
FINISHED = ("ok", "diverged")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def dumps(record: Record, indent: int | None = None) -> str:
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


def write(path: Path, record: Record, replace: bool = True) -> None:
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
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def is_finished(task: Path) -> bool:
    return (read(task / "result.json") or {}).get("status") in FINISHED


def end(task: Path, status: str, reason: str, **more: Any) -> None:
    """Give a task its outcome, unless it already has one."""
    record = {"status": status, "reason": reason, "ended_at": time.time(), **more}
    write(task / "result.json", record, replace=False)


def reset(task: Path) -> None:
    """Forget an unfinished attempt. Its logs stay."""
    for name in ("result.json", "started.json", "metrics.jsonl"):
        (task / name).unlink(missing_ok=True)


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
