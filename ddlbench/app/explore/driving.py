"""Finding study folders, reading the study that one holds, and starting its driver."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ddlbench.core import folder as folders
from ddlbench.core import lock, records
from ddlbench.core.errors import InputError
from ddlbench.core.resources import SHIPPED
from ddlbench.study import files, stored
from ddlbench.study.parameters import Study, study_in

#: What the drivers that were started here have printed. Each start begins with `LOG_HEADING`.
LOG = "driver.log"
LOG_HEADING = "--- Started from JupyterLab"
#: The study that the last driver was given. Until that has planned it, there is no other copy.
REQUEST = "requested-study.yaml"


def nearby_studies() -> list[Path]:
    """The latest comes first. A notebook runs in its own folder, so the parent is searched too."""
    changed_at: dict[Path, float] = {}
    for top in (Path.cwd(), Path.cwd().parent):
        for pattern in ("*/plan.json", "results/*/plan.json"):
            with suppress(OSError):
                changed_at |= {plan.parent: plan.stat().st_mtime for plan in top.glob(pattern)}
    return sorted(changed_at, key=lambda folder: -changed_at[folder])


def short_name(folder: Path) -> str:
    """The path from the working folder, if it is near."""
    is_near = folder.is_relative_to(Path.cwd().parent)
    return os.path.relpath(folder) if is_near else str(folder)


def may_be_running(folder: Path) -> bool:
    with suppress(OSError):
        return lock.is_driven(folder) or any(folder.glob("jobs/open/*.json"))
    return False


def unused_name(folder: Path) -> Path:
    """As in results/mine-2."""
    others = (folder.with_name(f"{folder.name}-{number}") for number in count(2))
    return next(other for other in others if not os.path.lexists(other))


def working_folder(folder: Path) -> Path:
    """Where a study's `data` and modules are looked for.

    `make study` works in the folder above the notebooks, and leaves its results there.
    """
    above = Path.cwd().parent
    return above if folder.parent == above / "results" else Path.cwd()


def text_in(folder: Path) -> str | None:
    """The study that a folder holds, as it is written. It is None if there is none."""
    if stored.is_edited(folder):
        return records.decode((folder / "study.yaml").read_bytes())
    request = folder / REQUEST
    return stored.planned_text(folder) or (request.read_text("utf-8") if request.exists() else None)


def study_of(folder: Path) -> Study:
    folders.plan(folder)  # This reports a folder that holds no study.
    if study := study_in(folder, {}):
        return study
    if (folder / REQUEST).exists():
        return Study.load(folder / REQUEST)
    raise InputError(f"{folder} does not say which study it holds; start that study again")


def keys_in(folder: Path) -> dict[str, Any]:
    """The keys of a folder's study, even if it names a file that is no longer there."""
    try:
        return study_of(folder).given()
    except InputError:
        text = text_in(folder) if folders.is_study(folder) else None
        keys = files.parse(text) if text else None
        if not isinstance(keys, dict):
            raise
        return Study.by_key(keys)


def start(study: Study, folder: Path, replacing: str | None) -> None:
    """Run the study in a process that outlives this kernel, unless the folder has a driver.

    `replacing` is the `text_in` the folder that the user has agreed to replace.
    """
    notebooks = [notebook.stem for notebook in SHIPPED.glob("notebooks/[1-4]_*.ipynb")]
    folders.check_notebooks_are_replaceable(folder, notebooks)
    folders.claim(folder)
    # Views take turns, so that each can tell which study the one before it has started.
    with lock.locked(folder, "request"), lock.reserved(folder) as reservation:
        if reservation is None:
            if not _is_same(study, folder):
                raise InputError(
                    f"another study is running in {short_name(folder)}; cancel it under Watch, "
                    "or choose another folder"
                )
            return
        if text_in(folder) != replacing:
            raise InputError(f"the study in {short_name(folder)} has just changed; start again")
        records.write_text(folder / REQUEST, study.to_yaml())
        _start_driver(folder, reservation)


def resume(folder: Path) -> None:
    start(study_of(folder), folder, replacing=text_in(folder))


def _is_same(study: Study, folder: Path) -> bool:
    """Whether this is the study that the folder holds, or that its driver is now planning."""
    request = folder / REQUEST
    if request.exists() and request.read_text("utf-8") == study.to_yaml():
        return True
    return text_in(folder) is not None and keys_in(folder) == study.given()


def _start_driver(folder: Path, reservation: int) -> None:
    command = [sys.executable, "-P", "-u", "-m", "ddlbench", "run", str(folder / REQUEST)]
    with (folder / LOG).open("a") as log:
        print(f"\n{LOG_HEADING}, {time.strftime('%Y-%m-%d %H:%M:%S')}", file=log, flush=True)
        driver = subprocess.Popen(
            [*command, "--out", str(folder)],
            cwd=working_folder(folder),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[reservation],
            start_new_session=True,
        )
    threading.Thread(target=driver.wait, daemon=True).start()
