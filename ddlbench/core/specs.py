"""How a task is stored: as spec.json, and as added-spec.json if it needs more than that can hold.

Jobs that version 0.1.0 has queued read spec.json when they start, which may be after an upgrade.
They refuse a field that they do not know. So spec.json has exactly the fields of format 1, whatever
its kind of task, and the second file repeats each entry that has gained something since.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.data import Code, Data, Model

_ADDED_FILE = "added-spec.json"
#: The fields of a task that spec.json stores under another name, and those that it lacks.
_STORED_AS = {"batch_sizes": "rows", "node_capacity": "room"}
_ADDED_TO_TASKS = ("site_digest", "save_every", "script")
#: In format 1, each of these classes ends with this field.
_LAST_RELEASED_FIELD = {Code: "files", Data: "notes", Model: "flops"}
_BLANK_FIELDS: dict[str, Any] = {
    "data": Data("noise", [], classes=0, train=0, held_out=0, fingerprint="", recipe="plain"),
    "model": Model("none"),
    "save_weights": False,
    "verdict": None,
    "partition": None,
    "layers": None,
    "profile": None,
    "requests": {},
    "rows": [],
    "probe": {},
    "datasets": {},
    "room": None,
    "thorough": False,
}
_FROM_JSON: dict[str, Callable[[Any], Any]] = {
    "config": Config.from_settings,
    "data": Data.from_record,
    "model": Model.from_record,
    "script": lambda stored: Code(**stored),
    "requests": lambda stored: {path: Config.from_settings(c) for path, c in stored.items()},
    "datasets": lambda stored: {label: Data.from_record(d) for label, d in stored.items()},
}


def write(task_folder: Path, heading: records.Record, task: Any) -> None:
    values = dict(_BLANK_FIELDS)
    for member in fields(task):
        values[_STORED_AS.get(member.name, member.name)] = getattr(task, member.name)
    released = dict(heading)
    added = {}
    for name, value in values.items():
        if name in _ADDED_TO_TASKS:
            if value is not None:
                added[name] = _to_json(value, with_additions=True)
            continue
        released[name] = _to_json(value, with_additions=False)
        if name in ("data", "model", "datasets"):
            whole = _to_json(value, with_additions=True)
            if whole != released[name]:
                added[name] = whole
    if added:
        records.write(task_folder / _ADDED_FILE, added)
    else:
        (task_folder / _ADDED_FILE).unlink(missing_ok=True)
    records.write(task_folder / "spec.json", released)


def read(task_folder: Path) -> records.Record:
    record = records.read(task_folder / "spec.json")
    if record is None:
        raise FileNotFoundError(f"{task_folder / 'spec.json'} is missing or damaged")
    if not (task_folder / _ADDED_FILE).exists():
        return record
    added = records.read(task_folder / _ADDED_FILE)
    if added is None:
        raise FileNotFoundError(f"{task_folder / _ADDED_FILE} is damaged")
    return record | added


def values_for(task_class: Any, record: records.Record) -> dict[str, Any]:
    """The arguments that make a task of this class from what `read` gave."""
    values = {}
    for member in fields(task_class):
        stored_name = _STORED_AS.get(member.name, member.name)
        if stored_name in record:
            convert = _FROM_JSON.get(member.name)
            values[member.name] = convert(record[stored_name]) if convert else record[stored_name]
    return values


def _to_json(value: Any, with_additions: bool) -> Any:
    """A field that has been added since format 1 is written only if it is not at its default."""
    if isinstance(value, Config):
        return value.settings()
    if isinstance(value, Mapping):
        return {key: _to_json(item, with_additions) for key, item in value.items()}
    if type(value) not in _LAST_RELEASED_FIELD:
        return records.plain(value)
    record = {}
    is_added = False
    for member in fields(value):
        item = getattr(value, member.name)
        default = member.default if member.default_factory is MISSING else member.default_factory()
        if not is_added or (with_additions and item != default):
            record[member.name] = _to_json(item, with_additions)
        is_added = is_added or member.name == _LAST_RELEASED_FIELD[type(value)]
    return record
