"""When two runs are of the same model on the same data, and what those are called.

A fingerprint is the digest of a user's code, for as long as that says everything. If the code also
reads other files or variables, or builds another model than it did before, the fingerprint covers
that too. identities.json in the study folder records which model the plain fingerprint stands for.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.data import Data, Model
from ddlbench.study import stored
from ddlbench.workloads.catalog import BUILT_IN_MODELS, DATASETS, HUB_PREFIX, TIMM_PREFIX

_FILE = "identities.json"
#: The plain fingerprint is taken by results of version 0.1.0 that must not be reused.
_RETIRED = "retired"


class Identities:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        stored = records.read(folder / _FILE) if folder else None
        #: By the digest of a plain model and dataset, that of the whole one that it stands for.
        self._owners: dict[str, str] = stored["owners"] if stored else {}

    def identified(
        self, config: Config, model: Model, data: Data, parameters: int | None, was_right: bool
    ) -> Config:
        """`was_right` is whether version 0.1.0 trained and scored this workload correctly."""
        if model.code is None and data.code is None:
            return config
        model_inputs = model.code.input_digests if model.code else []
        data_inputs = data.code.input_digests if data.code else []
        plain = _plain_id(config)
        whole = records.digest([model.architecture, model_inputs, data_inputs])
        if plain not in self._owners:
            if plain in self._released_sizes:
                is_same = was_right and self._released_sizes[plain] == parameters
                self._owners[plain] = whole if is_same else _RETIRED
            elif not model_inputs and not data_inputs:
                self._owners[plain] = whole
        if self._owners.get(plain) == whole:
            return config
        if model.code:
            built = records.digest([config.model_fingerprint, model.architecture, model_inputs])
            config = replace(config, model_fingerprint=built)
        if data_inputs or not model.code:
            read = records.digest([config.data_fingerprint, data_inputs])
            config = replace(config, data_fingerprint=read)
        return config

    def save(self, folder: Path) -> None:
        if self._owners:
            records.write(folder / _FILE, {"owners": self._owners})

    @cached_property
    def _released_sizes(self) -> dict[str, int | None]:
        """The parameters of each workload of which version 0.1.0 has left results."""
        sizes = {}
        for task_folder in self._folder.glob("runs/*") if self._folder else ():
            result = records.read(task_folder / "result.json") or {}
            if result.get("status") in records.FINISHED and "software_id" not in result:
                for task in stored.runs_in([task_folder]):
                    sizes[_plain_id(task.config)] = result.get("parameters")
        return sizes


def _plain_id(config: Config) -> str:
    subject = [config.model, config.model_fingerprint, config.data_fingerprint]
    return records.digest([*subject, config.sequence_length])


def short_names(entries: Sequence[str], key: str, folder: Path | None) -> dict[str, str]:
    """The last part of each path in `models` or `datasets`, or as many parts as make it unique.

    A name is part of a configuration's id, so an entry that is added must not change that of
    another. Those that the folder's study has already keep theirs, and the rest choose in order.
    """
    earlier = _earlier_entries(key, folder)
    names: dict[str, str] = {}
    if folder and any("/" in entry for entry in earlier):
        in_use = _names_in_use(key, folder)
        for entry in filter(earlier.__contains__, entries):
            kept = [tail for tail in _tails(entry) if tail in in_use and tail not in names.values()]
            if kept:
                names[entry] = kept[-1]
    for entry in entries:
        free = (tail for tail in _tails(entry) if tail not in names.values())
        # A user's folder called mnist must not be taken for the published dataset.
        own = (tail for tail in free if tail == entry or not _is_reserved(tail, key, entries))
        names.setdefault(entry, next(own, entry))
    return {entry: names[entry] for entry in entries}


def _is_reserved(name: str, key: str, entries: Collection[str]) -> bool:
    return name in DATASETS or name in entries or (key == "models" and name in BUILT_IN_MODELS)


def _tails(entry: str) -> list[str]:
    if entry.startswith(TIMM_PREFIX):
        return [entry.replace("://", "/")]  # Many of timm's names are also torchvision's.
    parts = Path(entry.replace(HUB_PREFIX, "hf/", 1)).parts
    return [str(Path(*parts[-length:])) for length in range(1, len(parts) + 1)]


def _earlier_entries(key: str, folder: Path | None) -> list[str]:
    entries = stored.planned_keys(folder).get(key, []) if folder else []
    return [entries] if isinstance(entries, str) else entries


def _names_in_use(key: str, folder: Path) -> set[str]:
    runs = stored.first_planned_runs(folder)
    return {run.config.model if key == "models" else run.config.dataset for run in runs}
