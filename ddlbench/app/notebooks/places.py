"""The study folder that a notebook means, and the note that the first one leaves for the others."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from ddlbench.analysis.labels import listed
from ddlbench.core import folder as folders
from ddlbench.core import paths, records
from ddlbench.core.errors import InputError

DEFAULT = "results/quickstart"
FIRST_NOTEBOOK = "1_prepare.ipynb"
#: This is in the working folder, which the notebooks share.
_NOTE = Path(".ddlbench", "last-study.json")


@dataclass(frozen=True, kw_only=True)
class Note:
    """What the first notebook was last asked to prepare."""

    #: The folder, and the study as YAML. They are None if the parameters were refused.
    folder: str | None
    study: str | None
    #: The source of the parameter cell that asked for it.
    cell: str | None

    def save(self) -> None:
        try:
            records.write(_NOTE, records.plain(self))
            records.write_text(_NOTE.with_name(".gitignore"), "*\n")
        except OSError as error:
            print(f"{_NOTE} was not written ({error.strerror}). Set `out` in the other notebooks.")

    @property
    def is_outdated(self) -> bool:
        """Whether the first notebook has been saved since, with other parameters."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            first = Path(FIRST_NOTEBOOK)
            if self.cell and first.stat().st_mtime_ns > _NOTE.stat().st_mtime_ns:
                return any(
                    "".join(cell["source"]).strip() != self.cell.strip()
                    for cell in json.loads(first.read_bytes())["cells"]
                    if "parameters" in cell["metadata"].get("tags", [])
                )
        return False


def note() -> Note | None:
    with contextlib.suppress(OSError, KeyError):
        if record := records.read(_NOTE):
            return Note(**{name: record[name] for name in Note.__dataclass_fields__})
    return None


def locate(out: str) -> Path:
    """The absolute folder. JupyterLab works in notebooks/, but commands write to its parent."""
    candidates = [paths.absolute(start / paths.expanded(out)) for start in _starts()]
    return next(filter(_is_study, candidates), candidates[0])


def latest() -> Path:
    """The first notebook's folder or the quickstart's, whichever was worked on last."""
    times = {}
    for start in _starts():
        with contextlib.suppress(OSError):
            times[start / DEFAULT] = (start / DEFAULT / "plan.json").stat().st_mtime_ns
    if (last := note()) and last.folder and _is_study(folder := Path(last.folder)):
        times[folder] = max(times.get(folder, 0), _NOTE.stat().st_mtime_ns)
    return paths.absolute(max(times, key=times.__getitem__, default=DEFAULT))


def check_is_study(folder: Path) -> None:
    if not _is_study(folder):
        problem = "is not a study folder" if os.path.lexists(folder) else "does not exist"
        raise InputError(f"{folder} {problem}. {advice(folder)}")


def advice(missing: Path | None = None) -> str:
    """What to do if there is no study to work on. This names the study folders that are near."""
    start = f"Run {FIRST_NOTEBOOK} to prepare a study"
    near = _near(missing)
    return f"{start}, or set `out` to one that exists: {listed(near, 'or')}" if near else start


def _near(missing: Path | None) -> list[str]:
    parents = [missing, missing.parent] if missing else []
    parents += [place for start in _starts() for place in (start / "results", start)]
    studies = [Path.cwd().parent]  # An executed notebook is in its study's notebooks/.
    for parent in parents:
        with contextlib.suppress(OSError):
            studies += sorted(parent.iterdir())
    names = [min(str(it), os.path.relpath(it), key=len) for it in filter(_is_study, studies)]
    return [f'"{name}"' for name in dict.fromkeys(names)]


def _starts() -> list[Path]:
    here = Path.cwd()
    return [here, here.parent] if here.name == "notebooks" else [here]


def _is_study(folder: Path) -> bool:
    try:
        return folders.is_study(folder)
    except OSError:
        return False
