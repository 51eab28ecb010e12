"""A job's copy of the data on each node's own disk. Standard library only."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from ddlbench.core.data import SOURCE_FILES, Data
from ddlbench.core.errors import Unavailable
from ddlbench.worker import heartbeat, position

#: Within a copy, the name of the folder or archive that the dataset streams from.
_SOURCE = "source"
_BLOCK_BYTES = 2**24


def folder(scratch: str) -> Path:
    """This job's folder on this node. Variables such as $LOCAL_SCRATCH are known only here."""
    root = Path(os.path.expandvars(scratch))
    if not (root.is_absolute() and root.is_dir()):
        raise Unavailable(f"scratch {root} is not a folder on {position.node_name()}")
    job = os.environ["DDLBENCH_JOB"]
    node = os.environ.get("SLURMD_NODENAME") or "local"
    return root / f"ddlbench-{os.getuid()}-{job}-{node}"


def staged(data: Data, scratch: str) -> Data:
    """The same data, read from where `copy` puts it."""
    source = _SOURCE if _outside_source(data) else data.source
    return replace(data, location=str(_copy_folder(data, scratch)), source=source)


def copy(data: Data, study: Path, scratch: str) -> None:
    """One rank on each node calls this. The job's later tasks find that it has been done."""
    target = _copy_folder(data, scratch)
    if target.exists():
        return
    target.parent.mkdir(mode=0o700, exist_ok=True)
    # The copy gets its real name only when it is complete.
    draft = target.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    _copy_tree(study / (data.location or ""), draft)
    if source := _outside_source(data):
        _copy_source(source, draft / _SOURCE, listing=draft / SOURCE_FILES)
    draft.rename(target)


def remove(scratch: str) -> None:
    shutil.rmtree(folder(scratch), ignore_errors=True)


def _copy_folder(data: Data, scratch: str) -> Path:
    return folder(scratch) / Path(data.location or "").name


def _outside_source(data: Data) -> Path | None:
    """The folder or archive that the dataset streams from, unless it is in the study folder."""
    if data.source and Path(data.source).is_absolute():
        return Path(data.source)
    return None


def _copy_source(source: Path, target: Path, listing: Path) -> None:
    """A folder may hold much more than the dataset, so only the listed files are copied."""
    if not listing.exists():
        _copy_tree(source, target)
        return
    for name in map(os.fsdecode, listing.read_bytes().split(b"\0")):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        _copy_tree(source / name, target / name)


def _copy_tree(source: Path, target: Path) -> None:
    """Copy a file or a folder, without hidden files and broken links.

    It copies in blocks and reports each, so that a long copy is not taken for a stall.
    """
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            if not entry.name.startswith(".") and entry.exists():
                _copy_tree(entry, target / entry.name)
        return
    with source.open("rb") as reader, target.open("wb") as writer:
        while block := reader.read(_BLOCK_BYTES):
            writer.write(block)
            heartbeat.beat()
