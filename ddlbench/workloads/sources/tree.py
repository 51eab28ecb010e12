"""A folder or a tar archive, seen as a list of files.

No member of an archive is ever unpacked under its own name, so an archive cannot write anywhere.
"""

import io
import lzma
import os
import shutil
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ddlbench.core.errors import InputError

#: Folders that macOS, Python and Synology's file servers leave among a user's files.
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")
_UNCOMPRESSED_COPY = "images.tar"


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

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names: list[str] = []
        for folder, files in walk(path):
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(path).parts)
            self.names += [prefix + file for file in files]

    def describe(self, name: str) -> str:
        """What messages call this file."""
        return f"{self.path}/{name}"

    def place(self, name: str) -> tuple[int, int]:
        """The file's offset in its archive, or -1 if it is in none, and its size."""
        # Making a Path for each of a million files would be slow.
        return -1, os.stat(f"{self.path}/{name}").st_size  # noqa: PTH116

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Each file's name and content, in whichever order is fastest."""
        for name in names:
            yield name, (self.path / name).read_bytes()

    def for_random_access(self, prepared: Path) -> str:
        """Where a job finds the files: an absolute path, or one within `prepared`."""
        return str(self.path)


class Archive(Folder):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._places: dict[str, tuple[int, int]] = {}
        with self._open() as tar:
            for member in tar:
                self._add(member)
            # tarfile takes a cut between two members for the end of the archive.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it has no end marker")
        self.names = sorted(self._places)

    def describe(self, name: str) -> str:
        return f"{name} in {self.path}"

    def place(self, name: str) -> tuple[int, int]:
        return self._places[name]

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        with self._open() as tar:
            # Seeking backwards in a compressed archive would decompress it again from its start.
            for name in sorted(names, key=self.place):
                offset, size = self.place(name)
                tar.fileobj.seek(offset)
                yield name, tar.fileobj.read(size)

    def for_random_access(self, prepared: Path) -> str:
        """A compressed archive cannot be read at random, so jobs get an uncompressed copy."""
        with self._open() as tar:
            is_compressed = not isinstance(tar.fileobj, io.BufferedReader)
            if not is_compressed:
                return str(self.path)
            tar.fileobj.seek(0)
            with (prepared / _UNCOMPRESSED_COPY).open("wb") as copy:
                shutil.copyfileobj(tar.fileobj, copy)
        return _UNCOMPRESSED_COPY

    def _add(self, member: tarfile.TarInfo) -> None:
        name = member.name.removeprefix("./")
        parts = name.split("/")
        if name.startswith("/") or ".." in parts:
            raise InputError(f"{self.path} holds {name}, which points outside it; pack it again")
        if member.isdir() or any(_is_hidden(part) for part in parts):
            return
        link_target = member.linkname.removeprefix("./")
        if member.isreg():
            self._places[name] = (member.offset_data, member.size)
        elif member.islnk() and link_target in self._places:
            # A hard link is a second name for an earlier member.
            self._places[name] = self._places[link_target]
        else:
            raise InputError(f"{self.path} holds a link, {name}; pack it with tar --dereference")

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with tarfile.open(self.path) as tar:
                yield tar
        except (tarfile.TarError, EOFError, lzma.LZMAError, zlib.error) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise InputError(f"{self.path} is truncated or not a tar archive ({cause})") from None


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not _is_hidden(name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def _leads_back(folder: Path, subfolder: str) -> bool:
    """Whether the subfolder is a link to this folder, or to one that contains it."""
    return folder.is_relative_to((folder / subfolder).resolve())
