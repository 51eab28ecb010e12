"""The study that a folder holds.

It is written to study.yaml, but that file may be the user's own, with their comments and without
the changes of `--set`. So the record planned-study.json has the study that was really planned.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from ddlbench.core import records
from ddlbench.core.documents import Document
from ddlbench.core.errors import InputError
from ddlbench.core.tasks import RunTask, load_task
from ddlbench.study import files

_RECORD = "planned-study.json"


def as_yaml(keys: dict[str, Any]) -> str:
    # PyYAML's style None writes lists in brackets, but a study without lists on one line.
    has_lists = any(isinstance(value, list) for value in keys.values())
    style = None if has_lists else False
    return yaml.safe_dump(keys, sort_keys=False, default_flow_style=style, allow_unicode=True)


def document(folder: Path) -> Document:
    return Document(folder, folder / "study.yaml", _is_as_ddlbench_writes)


def _is_as_ddlbench_writes(content: bytes) -> bool:
    try:
        keys = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError, RecursionError):
        return False
    return isinstance(keys, dict) and as_yaml(keys).encode() == content


def save(folder: Path, text: str) -> None:
    document(folder).save(text)
    records.write(folder / _RECORD, {"text": text, "study_file": _digest_of_file(folder)})


def planned_text(folder: Path) -> str | None:
    """The study that the folder's plan was made from. Version 0.1.0 wrote only study.yaml."""
    if record := records.read(folder / _RECORD):
        return record["text"]
    file = folder / "study.yaml"
    return records.decode(file.read_bytes()) if file.is_file() else None


def planned_keys(folder: Path) -> dict[str, Any]:
    """The keys that the planned study gives, as they are written there."""
    try:
        keys = files.parse(planned_text(folder) or "")
    except InputError:
        return {}  # Planning will write it again.
    return keys if isinstance(keys, dict) else {}


def first_planned_runs(folder: Path) -> Iterator[RunTask]:
    """The first repeat of each configuration in the folder's plan. It stands for the others."""
    planned = (records.read(folder / "plan.json") or {}).get("tasks", [])
    return runs_in(folder / path for path in planned if "-r0-" in path)


def runs_in(task_folders: Iterable[Path]) -> Iterator[RunTask]:
    for task_folder in task_folders:
        try:
            task = load_task(task_folder)
        except FileNotFoundError:
            continue  # Planning will write it again.
        if isinstance(task, RunTask):
            yield task


def is_edited(folder: Path) -> bool:
    """Whether study.yaml may have changed since the study was planned."""
    record = records.read(folder / _RECORD) or {}
    return _digest_of_file(folder) not in (None, record.get("study_file"))


def _digest_of_file(folder: Path) -> str | None:
    file = folder / "study.yaml"
    return records.file_digest(file) if file.is_file() else None
