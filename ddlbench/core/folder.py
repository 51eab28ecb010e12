"""The study folder. It is the only thing that the driver, the jobs and the analysis share."""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ddlbench.core import records
from ddlbench.core.errors import InputError
from ddlbench.core.outcomes import Outcome, PlanRecord

_WRITTEN_WHILE_PREPARING = ("plan.json", "data", ".run.lock", ".driver.lock")


def claim(out: str | Path) -> Path:
    """Make `out` a study folder, unless it holds something else. Returns its absolute path."""
    folder = Path(out).expanduser().resolve()
    if any(character in str(folder) for character in "\\\n\r"):
        raise InputError(f"{out!r} has a backslash or a line break, which job scripts cannot carry")
    try:
        if _has_runs(folder):
            # This is a study. If its plan is damaged, planning will write it again.
            if not records.read(folder / "plan.json"):
                records.write(folder / "plan.json", PlanRecord(tasks=[]))
        elif not (folder / "plan.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            _check_is_empty(folder, out)
            records.write(folder / "plan.json", PlanRecord(tasks=[]))
    except OSError as error:
        raise InputError(f"{out} cannot be used as a study folder: {error.strerror}") from None
    plan(folder)
    return folder


def _has_runs(folder: Path) -> bool:
    return (folder / "code").is_dir() and any(folder.glob("runs/*/spec.json"))


def _check_is_empty(folder: Path, out: str | Path) -> None:
    """Notebooks do not count, because papermill may already be writing its output there."""
    for entry in folder.glob("[!.]*"):
        if entry.name != "notebooks" and entry.suffix != ".ipynb":
            raise InputError(f"{out} is not a study folder, and holds {entry.name}; choose another")


def check_notebooks_are_replaceable(out: str | Path, names: Iterable[str]) -> None:
    """Refuse if saving these executed notebooks in `out` would overwrite a user's own.

    Only what papermill wrote into a study may be replaced. Call this before `claim`.
    """
    folder = Path(out).expanduser().resolve()
    for name in names:
        notebook = folder / "notebooks" / f"{name}.ipynb"
        if not os.path.lexists(notebook):
            continue
        is_study = (folder / "plan.json").exists() or _has_runs(folder)
        if not is_study or _is_users_own(notebook):
            raise InputError(f"{notebook} would be overwritten; move it, or choose another folder")


def _is_users_own(notebook: Path) -> bool:
    """papermill records itself in each notebook that it writes. A damaged one is of no use."""
    try:
        return "papermill" not in json.loads(notebook.read_bytes())["metadata"]
    except (OSError, ValueError, KeyError, TypeError):
        return False


@dataclass(frozen=True)
class Additions:
    """What a command adds by starting a study in a folder, and may therefore take away again."""

    #: ddlbench's own files and folders that are not there yet.
    entries: list[Path]
    #: The study folder and its parents, as far as they do not exist yet. The innermost is first.
    folders: list[Path]

    def remove(self) -> None:
        """A new folder stays if somebody has put something else into it in the meantime."""
        for entry in self.entries:
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
        for folder in self.folders:
            with suppress(OSError):
                folder.rmdir()


def additions(out: str | Path) -> Additions:
    """Call this before `claim`."""
    # The path is resolved first, because absent/../mine does not exist even though mine does.
    folder = Path(out).expanduser().resolve()
    entries = [folder / name for name in _WRITTEN_WHILE_PREPARING]
    return Additions(
        entries=[entry for entry in entries if not os.path.lexists(entry)],
        folders=[path for path in (folder, *folder.parents) if not os.path.lexists(path)],
    )


def plan(folder: Path) -> PlanRecord:
    """The stored plan. Raises `InputError` if this is not a study folder."""
    record = records.read(folder / "plan.json")
    if record is None or "tasks" not in record:
        problem = "is not a study folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}")
    return cast(PlanRecord, record)


def outcome(task_folder: Path) -> Outcome:
    """A task's result. Until it has one, the status is `pending` or `running`."""
    if (task_folder / "result.json").exists():
        result = records.read(task_folder / "result.json")
        return cast(Outcome, result or {"status": "failed", "reason": "its result.json is damaged"})
    if started := records.read(task_folder / "started.json"):
        return cast(Outcome, {"status": "running", **started})
    return Outcome(status="pending")
