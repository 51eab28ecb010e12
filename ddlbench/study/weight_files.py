"""The file that the key `weights` stands for. It may name a file, a run's folder or a study's."""

from functools import cache
from pathlib import Path
from typing import Any

from ddlbench.core import folder as folders
from ddlbench.core import records, spelling
from ddlbench.core.data import Weights
from ddlbench.core.errors import InputError
from ddlbench.study import stored

_SAVED = "weights.pt"


def resolve(value: Any) -> str:
    path = spelling.path(value)
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    return str(path)


def weights_of(entry: str, model: str) -> Weights:
    """`model` is the name that the results show."""
    file = Path(entry)
    if file.is_dir():
        file = file / _SAVED if (file / _SAVED).is_file() else _in_study(file, model)
    try:
        status = file.stat()
        return Weights(str(file), _digest(file, status.st_size, status.st_ctime_ns))
    except OSError as error:
        raise InputError(f"weights: {file} cannot be read: {error.strerror}") from None


def _in_study(study: Path, model: str) -> Path:
    """That of the first repeat, provided that only one configuration has trained this model."""
    paths = folders.plan(study)["tasks"] if (study / "plan.json").is_file() else []
    runs = list(stored.runs_in(study / it for it in paths if (study / it / _SAVED).is_file()))
    runs = [run for run in runs if folders.outcome(study / run.path)["status"] == "ok"]
    if not runs:
        raise InputError(f"weights: {study} has no {_SAVED}; train with save_weights: true")
    runs = [run for run in runs if run.config.model == model] or runs
    firsts: dict[str, Path] = {}
    for run in sorted(runs, key=lambda run: run.repeat):
        firsts.setdefault(run.config.id, study / run.path / _SAVED)
    if len(firsts) > 1:
        raise InputError(
            f"weights: {len(firsts)} configurations in {study} have saved weights; name one of "
            f"these: {', '.join(map(str, firsts.values()))}"
        )
    return next(iter(firsts.values()))


@cache
def _digest(file: Path, size: int, changed_at: int) -> str:
    """The last two arguments only keep the cache from serving a file that has changed."""
    return records.large_file_digest(file)
