"""The study folder. It is the only thing that the driver, the jobs and the analysis share."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ddlbench.core import documents, options, ownership, paths, records
from ddlbench.core.errors import InputError
from ddlbench.core.outcomes import Outcome, PlanRecord

_WRITTEN_WHILE_PREPARING = ("plan.json", "data", ".run.lock", ".driver.lock")


def claim(out: str | Path) -> Path:
    """Make `out` a study folder, unless it holds something else. Returns its absolute path."""
    folder = paths.storable(out)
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


def is_study(folder: Path) -> bool:
    return os.path.lexists(folder / "plan.json") or (os.path.lexists(folder) and _has_runs(folder))


def _has_runs(folder: Path) -> bool:
    return (folder / "code").is_dir() and any(folder.glob("runs/*/spec.json"))


def _check_is_empty(folder: Path, out: str | Path) -> None:
    """Notebooks do not count, because papermill may already be writing its output there."""
    for entry in folder.glob("[!.]*"):
        if entry.name != "notebooks" and entry.suffix != ".ipynb":
            raise InputError(f"{out} is not a study folder, and holds {entry.name}; choose another")


def check_notebooks_are_replaceable(out: str | Path, names: Iterable[str]) -> None:
    """Refuse a folder in which these executed notebooks would have the names of a user's own.

    An executed notebook that was edited afterwards is no obstacle. Call this before `claim`.
    """
    folder = paths.absolute(out)
    for name in names:
        notebook = documents.notebook(folder, name)
        if not os.path.lexists(notebook.path):
            continue
        is_users = notebook.author_of(notebook.path) is ownership.Author.USER
        if not is_study(folder) or (is_users and not ownership.is_tracked(folder, notebook.path)):
            raise InputError(
                f"{notebook.path} would be overwritten; move it, or choose another folder"
            )


@dataclass(frozen=True)
class Additions:
    """What a command adds by starting a study in a folder, and may therefore take away again."""

    #: ddlbench's own files and folders that are not there yet.
    entries: list[Path]
    #: The study folder and its parents, as far as they do not exist yet. The innermost is first.
    folders: list[Path]

    @contextmanager
    def removed_on_bad_input(self) -> Iterator[None]:
        """Use this while the folder is locked, and before any plan has been saved in it."""
        try:
            yield
        except InputError:
            self._remove()
            raise

    def _remove(self) -> None:
        """A new folder stays if somebody has put something else into it in the meantime."""
        for entry in self.entries:
            if entry.is_symlink():
                continue  # ddlbench makes no links, so somebody else has put this one here.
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
    folder = paths.absolute(out)
    if is_study(folder):
        # Whatever appears in it may be the work of another process.
        return Additions(entries=[], folders=[])
    entries = [folder / name for name in _WRITTEN_WHILE_PREPARING]
    return Additions(
        entries=[entry for entry in entries if not os.path.lexists(entry)],
        folders=[path for path in (folder, *folder.parents) if not os.path.lexists(path)],
    )


def plan(folder: Path) -> PlanRecord:
    """The stored plan. Raises `InputError` if this is not a study folder."""
    try:
        record = records.read(folder / "plan.json")
    except OSError as error:
        raise InputError(f"{folder} cannot be read as a study: {error.strerror}") from None
    if record is None or "tasks" not in record:
        problem = "is not a study folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}")
    return cast(PlanRecord, record)


@dataclass(frozen=True, kw_only=True)
class Repeating:
    """How a study is repeated and judged. The analysis needs no more of the study than this."""

    margin: float
    has_auto_repeats: bool
    why_stopped: str | None
    #: Whether a search has chosen its configurations.
    is_autotuned: bool = False


def planned_repeating(folder: Path) -> Repeating:
    record = plan(folder)
    return Repeating(
        margin=record.get("margin", options.DEFAULT_MARGIN),
        has_auto_repeats=record.get("has_auto_repeats", False),
        why_stopped=record.get("why_stopped"),
        is_autotuned=record.get("is_autotuned", False),
    )


def outcome(task_folder: Path) -> Outcome:
    """A task's result. Until it has one, the status is `pending` or `running`."""
    if (task_folder / "result.json").exists():
        result = records.read(task_folder / "result.json")
        return cast(Outcome, result or {"status": "failed", "reason": "its result.json is damaged"})
    started = records.read(task_folder / "started.json")
    if started and "ended_at" not in started:
        return cast(Outcome, {"status": "running", **started})
    return Outcome(status="pending")
