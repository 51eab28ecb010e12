"""A folder, seen as a list of files. tars.py and zips.py show archives in the same way.

No member of an archive is ever unpacked under its own name, so an archive cannot write anywhere.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from ddlbench.core.errors import InputError

#: Folders that macOS, Python and Synology's file servers leave among a user's files.
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")


class Place(NamedTuple):
    """Where a job finds a file. `FileSamples` reads these fields from the index."""

    #: Its position in its archive, or -1 if it is in none. In a zip, that of its header.
    offset: int
    size: int
    #: How many bytes at the start of its name are the path of its archive. It is 0 if the whole
    #: dataset is one archive.
    archive_length: int = 0
    #: The bytes that it takes in a zip archive, or 0 if it is in none.
    zipped_size: int = 0


def walk(top: Path) -> Iterator[tuple[str, list[str]]]:
    """Each visible folder and its visible files. Links are followed, but not in circles."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}")

    for folder, subfolders, files in os.walk(top, onerror=refuse, followlinks=True):
        here = Path(folder).resolve()
        # os.walk enters only the subfolders that are left in its list.
        subfolders[:] = [name for name in _visible(subfolders) if not _leads_back(here, name)]
        yield folder, _visible(files)


class Folder:
    """`names` has the path of each visible file, relative to the folder."""

    #: Whether jobs can read single files from it. Otherwise they get a copy of what they need.
    is_read_in_place = True

    def __init__(self, path: Path, names: list[str] | None = None) -> None:
        """If `names` are given, the folder's other files are not looked at."""
        self.path = path
        self.names = list(_all_names(path)) if names is None else names

    def describe(self, name: str) -> str:
        """What messages call this file."""
        return f"{self.path}/{name}"

    def place(self, name: str) -> Place:
        # Making a Path for each of a million files would be slow.
        return Place(-1, os.stat(f"{self.path}/{name}").st_size)  # noqa: PTH116

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with (self.path / name).open("rb") as file:
            yield file

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Each file's name and content, in whichever order is fastest."""
        for name in names:
            with self.open(name) as file:
                content = file.read()
            yield name, content

    def content(self, name: str) -> bytes:
        ((_, content),) = self.read([name])
        return content


def last_part(name: str) -> str:
    return name.rpartition("/")[2]


def member_name(stored: str, archive: str) -> str | None:
    """The name of an archive's member within its tree, or None if the member is hidden."""
    name = stored.removeprefix("./")
    parts = name.split("/")
    if name.startswith("/") or ".." in parts:
        raise InputError(f"{archive} holds {name}, which points outside it; pack it again")
    return None if any(_is_hidden(part) for part in parts) else name


def _all_names(top: Path) -> Iterator[str]:
    for folder, files in walk(top):
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(top).parts)
        yield from (prefix + file for file in files)


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not _is_hidden(name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def _leads_back(folder: Path, subfolder: str) -> bool:
    """Whether the subfolder is a link to this folder, or to one that contains it."""
    return folder.is_relative_to((folder / subfolder).resolve())
