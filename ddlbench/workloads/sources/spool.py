"""An array that grows in a temporary file, so that a large text never has to be in memory."""

import hashlib
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

_BLOCK_VALUES = 2**18


class Spool:
    def __init__(self, dtype: type[np.integer] = np.int32) -> None:
        self._dtype = np.dtype(dtype)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def extend(self, values: Sequence[int] | np.ndarray) -> None:
        self._file.seek(self._length * self._dtype.itemsize)
        self._file.write(np.asarray(values, self._dtype).tobytes())
        self._length += len(values)

    def split_off(self, start: int) -> "Spool":
        """Move the values from this place on to a new spool."""
        tail = Spool(self._dtype.type)
        for block in self._blocks(start):
            tail.extend(block)
        self._length = start
        return tail

    def digest(self) -> str:
        content = hashlib.sha256()
        for block in self._blocks():
            content.update(block.data)
        return content.hexdigest()

    def save(self, path: Path) -> None:
        """As an .npy file."""
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._length,)}
        with path.open("wb") as file:
            npy.write_array_header_1_0(file, header)
            for block in self._blocks():
                file.write(block.data)

    def _blocks(self, start: int = 0) -> Iterator[np.ndarray]:
        self._file.seek(start * self._dtype.itemsize)
        for first in range(start, self._length, _BLOCK_VALUES):
            count = min(_BLOCK_VALUES, self._length - first)
            yield np.frombuffer(self._file.read(count * self._dtype.itemsize), self._dtype)
