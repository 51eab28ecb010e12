"""The four IDX files in which MNIST and Fashion-MNIST are published."""

import gzip
import struct
import zlib

import numpy as np

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.arrays import LabelledArrays, checked_arrays
from ddlbench.workloads.sources.filesets import find_set
from ddlbench.workloads.sources.tree import Folder

#: Patterns, by the usual name of each file. Some copies have dots in place of the hyphens.
_FILES = {
    "train-images-idx3-ubyte": r"train.images.idx3.ubyte(\.gz)?",
    "train-labels-idx1-ubyte": r"train.labels.idx1.ubyte(\.gz)?",
    "t10k-images-idx3-ubyte": r"(t10k|test).images.idx3.ubyte(\.gz)?",
    "t10k-labels-idx1-ubyte": r"(t10k|test).labels.idx1.ubyte(\.gz)?",
}
_GZIP_MAGIC = b"\x1f\x8b"
_IDX_OF_BYTES_MAGIC = b"\0\0\x08"


def read(tree: Folder, as_published: Data | None) -> LabelledArrays | None:
    names = find_set(tree, _FILES, "IDX")
    if not names:
        return None
    contents = dict(tree.read(names))
    x_train, y_train, x_test, y_test = (
        _parse(contents[name], tree.describe(name)) for name in names
    )
    return checked_arrays(tree.path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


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
