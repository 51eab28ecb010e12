"""A zip archive, seen as a list of files."""

import lzma
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.tree import Folder, Place, member_name

_DAMAGE = (zipfile.BadZipFile, EOFError, NotImplementedError, lzma.LZMAError, zlib.error)
#: The methods of compression that jobs undo themselves.
_USUAL_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED_FLAG = 1


class ZipArchive(Folder):
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # It stays open, because reading its directory again would take long in a large one.
            self._zip = zipfile.ZipFile(path)
        except _DAMAGE as error:
            raise InputError(f"{path} is truncated or not a zip archive ({error})") from None
        self._members: dict[str, zipfile.ZipInfo] = {}
        for member in self._zip.infolist():
            self._add(member)
        self.names = sorted(self._members)
        methods = {member.compress_type for member in self._members.values()}
        self.is_read_in_place = methods.issubset(_USUAL_METHODS)

    def describe(self, name: str) -> str:
        return f"{name} in {self.path}"

    def place(self, name: str) -> Place:
        member = self._members[name]
        return Place(member.header_offset, member.file_size, zipped_size=member.compress_size)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        try:
            with self._zip.open(self._members[name]) as file:
                yield file
        except _DAMAGE as error:
            raise InputError(f"{self.describe(name)} cannot be unpacked ({error})") from None

    def _add(self, member: zipfile.ZipInfo) -> None:
        # Some Windows programs write their own separator.
        name = member_name(member.filename.replace("\\", "/"), str(self.path))
        if not name or name.endswith("/"):
            return
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise InputError(f"{self.path} needs a password; unpack it, and name the folder")
        if stat.S_ISLNK(member.external_attr >> 16):
            raise InputError(f"{self.path} holds a link, {name}; pack it without --symlinks")
        self._members[name] = member
