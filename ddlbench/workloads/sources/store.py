"""Prepared data in a study folder. Each dataset has a folder under data/, named by a digest.

The folder holds the files that jobs read, and data.json, which describes them. data.json is
written last, so a folder that has it is complete.
"""

import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.data import Data
from ddlbench.workloads.sources import published
from ddlbench.workloads.sources.contents import Contents, WithOtherFiles
from ddlbench.workloads.sources.tree import walk

#: JSON values that change whenever a dataset has to be prepared again.
Key = Sequence[object]
_MOST_FILES_WATCHED = 50_000


def once(
    study: Path | None, *, key: Key, read: Callable[[], Contents], as_published: Data | None
) -> Data:
    """Read a dataset and store it, unless the study folder holds it already."""
    while study and (record := records.read(study / _location(key) / "data.json")):
        now = _signature_of_others(record.get("other_files", []))
        if now == record.get("other_signature", now):
            return Data.from_record(record["data"])
        # Runs may still be using that folder, so the changed dataset gets another.
        key = [*key, now]
    contents = read()
    data = contents.describe()
    if as_published:
        data = published.reconcile(data, as_published)
    return save(study, key, contents, data) if study else data


def load(study: Path, key: Key) -> Data | None:
    record = records.read(study / _location(key) / "data.json")
    return Data.from_record(record["data"]) if record else None


def save(study: Path, key: Key, contents: Contents, data: Data) -> Data:
    location = _location(key)
    prepared = study / location
    # An earlier attempt may have been cut off.
    shutil.rmtree(prepared, ignore_errors=True)
    prepared.mkdir(parents=True)
    data = replace(data, location=location, source=contents.save(prepared))
    record = {"data": records.plain(data)}
    if isinstance(contents, WithOtherFiles):
        watched = contents.files[:: math.ceil(len(contents.files) / _MOST_FILES_WATCHED)]
        record |= {"other_files": watched, "other_signature": _signature_of_others(watched)}
    records.write(prepared / "data.json", record)
    return data


def signature(path: Path) -> list[tuple[str, int, int]]:
    """The sizes and modification times of a file, or of a folder and of what it holds.

    In a very large folder, only the subfolders are looked at after a while. A file that is added,
    removed or replaced still shows in their times, but one that is edited in place does not.
    """
    watched = [path]
    if path.is_dir():
        for folder, files in walk(path):
            watches_files = len(watched) < _MOST_FILES_WATCHED
            watched.append(Path(folder))
            if watches_files:
                watched.extend(Path(folder, name) for name in files)
    entries = []
    for each in watched:
        if each.exists():
            status = each.stat()
            entries.append((str(each), status.st_size, status.st_mtime_ns))
    return entries


def _signature_of_others(files: list[str]) -> str:
    return records.digest([signature(Path(file)) for file in files])


#: The release that last changed how data is stored. A later release reuses what a folder has.
_FORMAT_RELEASE = "0.1.0"


def _location(key: Key) -> str:
    return f"data/{records.digest([_FORMAT_RELEASE, *key])}"
