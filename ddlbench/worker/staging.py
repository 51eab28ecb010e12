"""A job's copy of the data on each node's own disk. Standard library only."""

import os
import shutil
import socket
from dataclasses import replace
from pathlib import Path

from ddlbench.core.data import Data
from ddlbench.core.errors import Unavailable
from ddlbench.worker import heartbeat


def folder(scratch: str) -> Path:
    """This job's, on this node. Variables such as $LOCAL_SCRATCH are known only here."""
    root, node = Path(os.path.expandvars(scratch)), os.environ.get("SLURMD_NODENAME")
    if not (root.is_absolute() and root.is_dir()):
        raise Unavailable(f"scratch {root} is not a folder on {node or socket.gethostname()}")
    return root / f"ddlbench-{os.getuid()}-{os.environ['DDLBENCH_JOB']}-{node or 'local'}"


def staged(data: Data, scratch: str) -> Data:
    """The same data, read from where `copy` puts it."""
    location = folder(scratch) / Path(data.location or "").name
    is_outside = data.source and Path(data.source).is_absolute()
    return replace(data, location=str(location), source="source" if is_outside else data.source)


def copy(data: Data, study: Path, scratch: str) -> None:
    """Called by one rank of each node. Later runs of the same job find it done."""
    target = Path(staged(data, scratch).location or "")
    if target.exists():
        return
    target.parent.mkdir(mode=0o700, exist_ok=True)
    draft = target.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    _copy(study / (data.location or ""), draft)
    if data.source and Path(data.source).is_absolute():
        _copy(Path(data.source), draft / "source")
    draft.rename(target)


def remove(scratch: str) -> None:
    shutil.rmtree(folder(scratch), ignore_errors=True)


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            if not entry.name.startswith(".") and entry.exists():
                _copy(entry, target / entry.name)
        return
    with source.open("rb") as reader, target.open("wb") as writer:
        while block := reader.read(2**24):
            writer.write(block)
            heartbeat.beat()
