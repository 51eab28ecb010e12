"""Watching what a user's code imports and reads while it builds a model or a dataset.

Its text does not say all that it depends on. It may extend `sys.path`, or take a width from a JSON
file or from an environment variable.
"""

import hashlib
import importlib.metadata
import os
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from ddlbench.core.records import digest, file_digest
from ddlbench.workloads.faults import is_users_file

#: A larger file is identified by its size and by samples of this many bytes in all.
_MOST_BYTES_HASHED = 2**24
_SAMPLED_BLOCKS = 64
_MOST_FILES = 64
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")
#: These say where a process runs, and so differ between planning and each job.
_VARIABLES_OF_A_JOB = re.compile(
    r"SLURM_.*|MASTER_.*|(LOCAL_)?(RANK|WORLD_SIZE)|.*_VISIBLE_DEVICES|TMPDIR|HOSTNAME|PWD"
)
#: Every result records the versions of these.
_ALWAYS_RECORDED = {"torch", "torchvision", "numpy", "PIL", "ddlbench"}


#: What has been read, by whom. A reader is the file of a module, for what it reads while it is
#: imported, or else the name that `watching` was given. A module is imported only once in a
#: process, but all the factories that use it depend on what it read then.
_reads: dict[str, set[str]] = defaultdict(set)
#: The digest that each of those files and variables had at the time.
_digests: dict[str, str | None] = {}


@dataclass
class _Watch:
    reader: str
    #: The files of the code that started the watch, such as a script or a notebook's cell.
    running: set[str]
    #: Pairs of a reader and a path or a $VARIABLE.
    reads: set[tuple[str, str]] = field(default_factory=set)

    def note(self, name: str) -> None:
        importing = (
            frame.f_code.co_filename
            for frame, _ in traceback.walk_stack(sys._getframe())
            if frame.f_code.co_name == "<module>"
        )
        innermost = next(importing, "")
        is_imported_now = innermost not in self.running and is_users_file(innermost)
        self.reads.add((os.path.realpath(innermost) if is_imported_now else self.reader, name))


_watches: list[_Watch] = []


@contextmanager
def watching(reader: str) -> Iterator[None]:
    """Note the user's files and variables that are read or imported in this block."""
    _install_audit_hook()
    stack = traceback.walk_stack(sys._getframe())
    watch = _Watch(reader, running={frame.f_code.co_filename for frame, _ in stack})
    modules_before = set(sys.modules)
    look_up = type(os.environ).__getitem__

    def noting(environment: Any, name: str) -> str:
        if _is_asked_by_user() and not _VARIABLES_OF_A_JOB.fullmatch(name):
            watch.note(f"${name}")
        return look_up(environment, name)

    _watches.append(watch)
    try:
        with mock.patch.object(type(os.environ), "__getitem__", noting):
            yield
    finally:
        _watches.pop()
        imported = filter(None, map(file_of, sys.modules.keys() - modules_before))
        reads = watch.reads | {(reader, file) for file in imported}
        for who, name in _inputs_among(reads):
            _reads[who].add(name)
            if name not in _digests:
                _digests[name] = digest_of(name)


def _inputs_among(reads: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Code that opens very many files is reading data, which is identified by its samples."""
    variables = {it for it in reads if it[1].startswith("$") and not _names_a_folder(it[1][1:])}
    files = {it for it in reads if not it[1].startswith("$") and _is_input(it[1])}
    modules = {it for it in files if it[1].endswith(".py")}
    return variables | (modules if len(files - modules) > _MOST_FILES else files)


def _names_a_folder(variable: str) -> bool:
    """What is read from there counts, and not where this site keeps it."""
    return os.environ.get(variable, "").startswith("/")


def read_by(reader: str) -> set[str]:
    return _reads.get(reader, set())


def all_read() -> set[str]:
    return set(_digests)


def forget_if_changed() -> set[str]:
    """If anything that was read has changed since, forget it all, and return what it was."""
    if all(digest_of(name) == seen for name, seen in _digests.items()):
        return set()
    forgotten = set(_digests)
    _reads.clear()
    _digests.clear()
    return forgotten


@cache
def _install_audit_hook() -> None:
    """Python cannot remove such a hook, so there is one for the life of the process."""

    def note_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _watches or isinstance(arguments[0], int):
            return
        path, _, flags = arguments
        file = str(Path(os.fsdecode(path)).absolute())
        if flags & (os.O_WRONLY | os.O_RDWR):
            # What the code goes on to change itself, such as a counter, is not an input.
            watch = _watches[-1]
            watch.reads = {it for it in watch.reads if it[1] != os.path.realpath(file)}
        elif is_users_file(file) and not file.endswith(".pyc"):
            _watches[-1].note(os.path.realpath(file))

    sys.addaudithook(note_open)


def _is_asked_by_user() -> bool:
    """The caller is two frames up, or further if it went through `os.getenv` or `get`."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return is_users_file(frame.f_code.co_filename)


def _is_input(file: str) -> bool:
    if file.startswith(_SYSTEM_FOLDERS) or re.search(r"\.(dist|egg)-info/", file):
        return False
    return is_users_file(file) and Path(file).is_file()


def digest_of(name: str) -> str | None:
    """The digest of a file, or of the variable $NAME. It is None if there is no such thing."""
    if name.startswith("$"):
        value = os.environ.get(name[1:])
        return None if value is None else digest([name, value])
    path = Path(name)
    if not path.is_file():
        return None
    size = path.stat().st_size
    if size <= _MOST_BYTES_HASHED:
        return file_digest(path)
    sampled = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for block in range(_SAMPLED_BLOCKS):
            file.seek(size * block // _SAMPLED_BLOCKS)
            sampled.update(file.read(_MOST_BYTES_HASHED // _SAMPLED_BLOCKS))
    return sampled.hexdigest()[:12]


def digest_of_files(folder: str, names: Iterable[str]) -> str:
    return digest([[name, digest_of(f"{folder}/{name}")] for name in names])


def file_of(module_name: str) -> str | None:
    # Asking a lazy module for an attribute could make it import something.
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    return str(Path(file).resolve()) if isinstance(file, str) and Path(file).is_file() else None


def is_users_module(name: str) -> bool:
    return is_users_file(file_of(name) or "")


def distributions_of(module_names: Iterable[str]) -> list[str]:
    """The installed packages that provide these modules."""
    top_names = {name.partition(".")[0] for name in module_names}
    top_names -= _ALWAYS_RECORDED | sys.stdlib_module_names
    if not top_names:
        return []  # This saves reading the records of every package.
    providers = importlib.metadata.packages_distributions()
    return sorted({name for top_name in top_names for name in providers.get(top_name, [])})
