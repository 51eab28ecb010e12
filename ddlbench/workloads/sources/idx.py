"""The four IDX files in which MNIST, Fashion-MNIST, KMNIST and EMNIST are published."""

import gzip
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.arrays import LabelledArrays, checked_arrays
from ddlbench.workloads.sources.contents import Request
from ddlbench.workloads.sources.filesets import find_set
from ddlbench.workloads.sources.tree import Folder, last_part

#: Patterns, by the usual name of each file. Some copies have dots in place of the hyphens.
_FILES = {
    "train-images-idx3-ubyte": r"train.images.idx3.ubyte(\.gz)?",
    "train-labels-idx1-ubyte": r"train.labels.idx1.ubyte(\.gz)?",
    "t10k-images-idx3-ubyte": r"(t10k|test).images.idx3.ubyte(\.gz)?",
    "t10k-labels-idx1-ubyte": r"(t10k|test).labels.idx1.ubyte(\.gz)?",
}
#: The first group is what tells one set from another, such as "emnist-letters-".
_ANY_FILE = re.compile(rf"(|.*[-_.])(?:{'|'.join(_FILES.values())})", re.IGNORECASE)
_GZIP_MAGIC = b"\x1f\x8b"
_IDX_OF_BYTES_MAGIC = b"\0\0\x08"


def read_file(path: Path, request: Request) -> LabelledArrays | None:
    """One file stands for its set, whose other files are beside it."""
    named = _ANY_FILE.fullmatch(path.name)
    return _read_set(Folder(path.parent), prefix=named[1]) if named else None


def read(tree: Folder, request: Request) -> LabelledArrays | None:
    candidates = [last_part(name) for name in tree.names if "idx" in name.lower()]
    prefixes = sorted({match[1] for match in map(_ANY_FILE.fullmatch, candidates) if match})
    if not prefixes:
        return None
    if len(prefixes) > 1 and "" not in prefixes:
        sets = ", ".join(prefix[:-1] for prefix in prefixes)
        unpack = "" if tree.path.is_dir() else "unpack it and "
        raise InputError(
            f"{tree.path} holds several sets of IDX files ({sets}); {unpack}name one file of the "
            f"set that you want, such as {min(filter(_ANY_FILE.fullmatch, candidates))}"
        )
    return _read_set(tree, prefixes[0])


def _read_set(tree: Folder, prefix: str) -> LabelledArrays:
    patterns = {prefix + name: re.escape(prefix) + pattern for name, pattern in _FILES.items()}
    names = find_set(tree, patterns, "IDX")
    contents = dict(tree.read(names))
    x_train, y_train, x_test, y_test = (
        _parse(contents[name], tree.describe(name)) for name in names
    )
    notes = []
    if prefix.lower().startswith("emnist") and x_train.ndim == x_test.ndim == 3:
        x_train, x_test = x_train.swapaxes(1, 2), x_test.swapaxes(1, 2)
        notes.append("EMNIST stores its images transposed, so they are turned upright")
    return checked_arrays(
        tree.path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test, notes=notes
    )


def _parse(content: bytes, where: str) -> np.ndarray:
    """After its magic number, a file has the number of axes, their sizes, and then the values."""
    try:
        # The name cannot be trusted, because browsers unpack files and keep the .gz.
        if content.startswith(_GZIP_MAGIC):
            content = gzip.decompress(content)
        if not content.startswith(_IDX_OF_BYTES_MAGIC):
            raise ValueError
        axes = content[3]
        shape = struct.unpack_from(f">{axes}I", content, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(shape)
    except (ValueError, IndexError, EOFError, OSError, struct.error, zlib.error):
        raise InputError(f"{where} is truncated, or is not an IDX file of bytes") from None
