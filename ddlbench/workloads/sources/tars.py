"""Tar archives, seen as lists of files. They may lie within one another, as ImageNet's do."""

import gzip
import lzma
import os
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.tree import Folder, Place, member_name

_DAMAGE = (tarfile.TarError, EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error)


class TarArchive(Folder):
    """The tar archive that has this name in another tree."""

    def __init__(self, outer: Folder, name: str) -> None:
        self.path = outer.path / name
        self._outer = outer
        self._name = name
        self._where = outer.describe(name)
        #: The offset and the size of each member.
        self._members: dict[str, tuple[int, int]] = {}
        with self._tar() as (tar, is_compressed):
            for member in tar:
                self._add(member)
            # tarfile takes a cut between two members for the end of the archive.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it has no end marker")
        self.names = sorted(self._members)
        self.own_place = outer.place(name)
        is_zipped = self.own_place.zipped_size > 0
        self.is_read_in_place = outer.is_read_in_place and not is_compressed and not is_zipped

    def describe(self, name: str) -> str:
        return f"{name} in {self._where}"

    def place(self, name: str) -> Place:
        offset, size = self._members[name]
        return Place(max(self.own_place.offset, 0) + offset, size)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        member = tarfile.TarInfo(name)
        member.offset_data, member.size = self._members[name]
        with self._tar() as (tar, _):
            yield tar.extractfile(member)

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        with self._tar() as (tar, _):
            # Seeking backwards in a compressed archive would decompress it again from its start.
            for name in sorted(names, key=self._members.__getitem__):
                offset, size = self._members[name]
                tar.fileobj.seek(offset)
                yield name, tar.fileobj.read(size)

    def _add(self, member: tarfile.TarInfo) -> None:
        name = member_name(member.name, self._where)
        if name is None or member.isdir():
            return
        link_target = member.linkname.removeprefix("./")
        if member.isreg():
            self._members[name] = (member.offset_data, member.size)
        elif member.islnk() and link_target in self._members:
            # A hard link is a second name for an earlier member.
            self._members[name] = self._members[link_target]
        else:
            raise InputError(f"{self._where} holds a link, {name}; pack it with tar --dereference")

    @contextmanager
    def _tar(self) -> Iterator[tuple[Any, bool]]:
        """The open archive, and whether it is compressed."""
        try:
            with self._outer.open(self._name) as file, tarfile.open(fileobj=file) as tar:
                yield tar, tar.fileobj is not file
        except _DAMAGE as error:
            cause = str(error).partition("\n")[0].rstrip(":")
            raise InputError(f"{self._where} is truncated or not a tar archive ({cause})") from None


class WithTarsOpened(Folder):
    """A tree in which some tar archives appear as folders, as in train.tar/cat/1.jpg."""

    def __init__(self, outer: Folder, archives: Iterable[str]) -> None:
        self.path = outer.path
        self._outer = outer
        self._archives = {name: TarArchive(outer, name) for name in archives}
        self.names = [name for name in outer.names if name not in self._archives]
        for name, archive in self._archives.items():
            self.names += [f"{name}/{member}" for member in archive.names]
        trees = [outer, *self._archives.values()]
        self.is_read_in_place = all(tree.is_read_in_place for tree in trees)

    def describe(self, name: str) -> str:
        prefix, member = self._divide(name)
        return self._tree(prefix).describe(member)

    def place(self, name: str) -> Place:
        prefix, member = self._divide(name)
        if not prefix:
            return self._outer.place(name)
        archive = self._archives[prefix]
        offset, size, *_ = archive.place(member)
        is_a_file = archive.own_place.offset < 0
        length = len(os.fsencode(prefix)) if is_a_file else archive.own_place.archive_length
        return Place(offset, size, archive_length=length)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        prefix, member = self._divide(name)
        with self._tree(prefix).open(member) as file:
            yield file

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        members_by_archive = defaultdict(list)
        for name in names:
            prefix, member = self._divide(name)
            members_by_archive[prefix].append(member)
        for prefix, members in members_by_archive.items():
            for member, content in self._tree(prefix).read(members):
                yield f"{prefix}/{member}" if prefix else member, content

    def _tree(self, prefix: str) -> Folder:
        return self._archives[prefix] if prefix else self._outer

    def _divide(self, name: str) -> tuple[str, str]:
        """The archive that holds this file, or "" if none of these does, and its name in there."""
        prefix = name
        while prefix := prefix.rpartition("/")[0]:
            if prefix in self._archives:
                return prefix, name[len(prefix) + 1 :]
        return "", name
