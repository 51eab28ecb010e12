"""Making TensorFlow's server listen on one address. Standard library only.

The server takes only the port from its configuration, and always asks for every interface. It has
no password, and runs any graph that it is sent. So while it starts, its calls of the C library's
`bind` are sent here. They go through the table in which the dynamic linker has put that function's
address, and a process may rewrite its own table. That needs no privilege and no compiler.
"""

import ctypes
import errno
import mmap
import os
import platform
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ddlbench.core.errors import Unavailable

#: The libraries that may hold the server. conda's TensorFlow has gRPC in a library of its own.
_LIBRARIES = (b"tensorflow", b"grpc")
# These are ELF's tags for a library's tables of names, symbols and relocations.
_STRTAB, _SYMTAB = 5, 6
_JMPREL, _PLTRELSZ = 23, 2
_RELA, _RELASZ, _RELACOUNT = 7, 8, 0x6FFFFFF9
_SYMBOL_BYTES = 24
_RELOCATION = struct.Struct("=QIIq")
_RTLD_DI_LINKMAP = 2
#: In /proc/net/tcp, this is the state of a socket that listens.
_LISTENING = "0A"
_Bind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint, use_errno=True)


class _Library(ctypes.Structure):
    """The public part of the dynamic linker's `link_map`."""

    _fields_ = (
        ("base", ctypes.c_size_t),
        ("path", ctypes.c_char_p),
        ("dynamic", ctypes.c_size_t),
        ("next", ctypes.c_size_t),
    )


@contextmanager
def listening_only_on(address: str, port: int) -> Iterator[None]:
    """The server that is started within this block gets this IPv4 address in place of them all.

    Raises `Unavailable` before the block if that cannot be arranged, and after it if the kernel's
    own list shows that it has not worked.
    """
    refusal = f"TensorFlow's server cannot be kept to {address} here, and would be open to all"
    is_known = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    slots = list(_slots_of_bind()) if is_known else []
    if not slots:
        raise Unavailable(f"{refusal}; use one worker, or Linux on x86-64 or Arm")
    replacement = _bind_to(address)
    originals = {slot: _word(slot) for slot in slots}
    for slot in slots:
        _overwrite(slot, ctypes.cast(replacement, ctypes.c_void_p).value or 0)
    try:
        yield
    finally:
        for slot, original in originals.items():
            _overwrite(slot, original)
    if (listening := _addresses_that_listen(port)) != {address}:
        raise Unavailable(f"{refusal}; it listens on {', '.join(sorted(listening)) or 'nothing'}")


def _bind_to(address: str) -> Any:
    real_bind = _Bind(("bind", ctypes.CDLL(None)))

    def bind(descriptor: int, pointer: int, size: int) -> int:
        wanted = ctypes.string_at(pointer, size)
        family = int.from_bytes(wanted[:2], sys.byteorder)
        has_port = any(wanted[2:4])
        if family == socket.AF_INET6 and has_port:
            # gRPC then turns to IPv4, as it does on a machine without IPv6.
            ctypes.set_errno(errno.EADDRNOTAVAIL)
            return -1
        if family == socket.AF_INET and has_port:
            wanted = wanted[:4] + socket.inet_aton(address) + wanted[8:]
        return real_bind(descriptor, wanted, size)

    return _Bind(bind)


def _slots_of_bind() -> Iterator[int]:
    """The places in memory from which TensorFlow's libraries read the address of `bind`."""
    program = ctypes.CDLL(None)
    link = ctypes.c_size_t()
    program.dlinfo(ctypes.c_void_p(program._handle), _RTLD_DI_LINKMAP, ctypes.byref(link))
    place = link.value
    while place:
        library = _Library.from_address(place)
        if any(name in (library.path or b"") for name in _LIBRARIES):
            yield from _slots_in(library)
        place = library.next


def _slots_in(library: _Library) -> Iterator[int]:
    entries = {}
    place = library.dynamic
    while tag := _word(place):
        entries[tag] = _word(place + 8)
        place += 16

    def table(tag: int) -> int:
        """glibc has already added the library's base to these addresses, and musl has not."""
        return entries[tag] if entries[tag] >= library.base else entries[tag] + library.base

    relocations = b""
    if _JMPREL in entries:
        relocations += ctypes.string_at(table(_JMPREL), entries[_PLTRELSZ])
    if _RELA in entries:
        # The first ones name no symbol, and there may be millions of them.
        skipped = entries.get(_RELACOUNT, 0) * _RELOCATION.size
        relocations += ctypes.string_at(table(_RELA) + skipped, entries[_RELASZ] - skipped)
    names, symbols = table(_STRTAB), table(_SYMTAB)
    imports = list(_RELOCATION.iter_unpack(relocations))
    of_bind = set()
    for symbol in {symbol for _, _, symbol, _ in imports}:
        name = names + ctypes.c_uint32.from_address(symbols + symbol * _SYMBOL_BYTES).value
        if ctypes.string_at(name) == b"bind":
            of_bind.add(symbol)
    return (library.base + offset for offset, _, symbol, _ in imports if symbol in of_bind)


def _word(place: int) -> int:
    return ctypes.c_size_t.from_address(place).value


def _overwrite(slot: int, value: int) -> None:
    """The linker may have made the table read-only. It is left as it was found."""
    was_writable = _is_writable(slot)
    if not was_writable:
        _protect(slot, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.c_size_t.from_address(slot).value = value
    if not was_writable:
        _protect(slot, mmap.PROT_READ)


def _is_writable(place: int) -> bool:
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, *_ = line.split()
        start, end = (int(edge, 16) for edge in span.split("-"))
        if start <= place < end:
            return "w" in permissions
    return False


def _protect(place: int, permissions: int) -> None:
    page = ctypes.c_void_p(place - place % mmap.PAGESIZE)
    if ctypes.CDLL(None, use_errno=True).mprotect(page, mmap.PAGESIZE, permissions):
        cause = os.strerror(ctypes.get_errno())
        raise Unavailable(f"TensorFlow's server cannot be kept to one address here ({cause})")


def _addresses_that_listen(port: int) -> set[str]:
    addresses = set()
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(FileNotFoundError):  # A kernel may have no IPv6.
            for line in Path("/proc/self/net", table).read_text().splitlines()[1:]:
                _, local, _, state, *_ = line.split()
                host, its_port = local.split(":")
                if state == _LISTENING and int(its_port, 16) == port and _is_ours(line):
                    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
                    addresses.add(socket.inet_ntop(family, struct.pack(f"{len(words)}I", *words)))
    return addresses


def _is_ours(line: str) -> bool:
    """Another process may have the same port on another address."""
    name = f"socket:[{line.split()[9]}]"
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if str(descriptor.readlink()) == name:
                return True
    return False
