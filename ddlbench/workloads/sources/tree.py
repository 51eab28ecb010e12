"""A folder or a tar archive as a list of files. Nothing is ever unpacked under its own name."""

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


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def walk(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each visible folder and its visible files. Links are followed, but not in circles."""

    def fail(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(parent).resolve()
        visible = sorted(name for name in folders if not _is_hidden(name))
        folders[:] = [name for name in visible if not here.is_relative_to((here / name).resolve())]
        yield parent, sorted(name for name in files if not _is_hidden(name))


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.names: list[str] = []
        for parent, files in walk(path):
            prefix = "".join(f"{part}/" for part in Path(parent).relative_to(path).parts)
            self.names += [prefix + file for file in files]

    def describe(self, name: str) -> str:
        return f"{self.path}/{name}"

    def place(self, name: str) -> tuple[int, int]:
        """A file's offset in the archive, or -1 if there is none, and its size."""
        return -1, os.stat(self.describe(name)).st_size  # noqa: PTH116 (a million Paths are slow)

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """In whichever order is cheapest."""
        return ((name, (self.path / name).read_bytes()) for name in names)

    def for_random_access(self, prepared: Path) -> str:
        """Where a job finds the files: an absolute path, or one within `prepared`."""
        return str(self.path)


class Archive(Folder):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.places: dict[str, tuple[int, int]] = {}
        with self._stream() as tar:
            for member in tar:
                name = member.name.removeprefix("./")
                if name.startswith("/") or ".." in name.split("/"):
                    raise InputError(f"{path} holds {name}, which points outside it; pack it again")
                if any(map(_is_hidden, name.split("/"))) or member.isdir():
                    continue
                if member.isreg():
                    self.places[name] = member.offset_data, member.size
                elif (
                    member.islnk() and (target := member.linkname.removeprefix("./")) in self.places
                ):
                    self.places[name] = self.places[target]
                else:
                    raise InputError(f"{path} holds a link, {name}; pack it with tar --dereference")
            # tarfile takes a cut between two members for the end of the archive.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it has no end marker")
        self.names = sorted(self.places)

    def describe(self, name: str) -> str:
        return f"{name} in {self.path}"

    def place(self, name: str) -> tuple[int, int]:
        return self.places[name]

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        with self._stream() as tar:
            for name in sorted(names, key=self.place):
                offset, size = self.places[name]
                tar.fileobj.seek(offset)
                yield name, tar.fileobj.read(size)

    def for_random_access(self, prepared: Path) -> str:
        with self._stream() as tar:
            if type(tar.fileobj).__name__ == "BufferedReader":  # not compressed
                return str(self.path)
            tar.fileobj.seek(0)
            with (prepared / "images.tar").open("wb") as copy:
                shutil.copyfileobj(tar.fileobj, copy)
        return "images.tar"

    @contextmanager
    def _stream(self) -> Iterator[Any]:
        try:
            with tarfile.open(self.path) as tar:
                yield tar
        except (tarfile.TarError, EOFError, lzma.LZMAError, zlib.error) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise InputError(f"{self.path} is truncated or not a tar archive ({cause})") from None
