"""A dataset of images that stay in their files. Jobs decode them as they go, from an index."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ddlbench.core.data import SOURCE_FILES, Data
from ddlbench.workloads.sources.tree import Folder, Place

#: The images that jobs cannot read in place, one after another.
_COPY = "images.bin"


@dataclass(frozen=True)
class Split:
    """The files of the training set or of the held-out set."""

    names: list[str]
    labels: np.ndarray
    #: One row for each file, with the fields of its `Place`.
    places: np.ndarray

    @classmethod
    def of(cls, tree: Folder, names: list[str], labels: np.ndarray) -> "Split":
        return cls(names, labels, _places(names, tree.place))

    @property
    def sizes(self) -> np.ndarray:
        return self.places[:, 1]


@dataclass(frozen=True)
class ImageFiles:
    tree: Folder
    #: By "train" and "test".
    splits: dict[str, Split]
    data: Data

    def describe(self) -> Data:
        return self.data

    def save(self, prepared: Path) -> str:
        if not self.tree.is_read_in_place:
            _write_index(prepared, self._copy_images(prepared / _COPY))
            return _COPY
        _write_index(prepared, self.splits)
        if self.tree.path.is_dir():
            (prepared / SOURCE_FILES).write_bytes(b"\0".join(self._files_on_disk()))
        return str(self.tree.path)

    def _copy_images(self, target: Path) -> dict[str, Split]:
        """Return the splits with their places in the copy."""
        names = dict.fromkeys(name for split in self.splits.values() for name in split.names)
        places = {}
        with target.open("wb") as copy:
            for name, content in self.tree.read(names):
                places[name] = Place(copy.tell(), len(content))
                copy.write(content)
        return {
            split_name: Split(split.names, split.labels, _places(split.names, places.__getitem__))
            for split_name, split in self.splits.items()
        }

    def _files_on_disk(self) -> list[bytes]:
        """The images that are in no archive, and the archives of the others."""
        files = set()
        for split in self.splits.values():
            for name, row in zip(split.names, split.places, strict=True):
                files.add(os.fsencode(name)[: Place(*row).archive_length or None])
        return sorted(files)


def _places(names: list[str], place_of: Callable[[str], Place]) -> np.ndarray:
    row_type = np.dtype((np.int64, len(Place._fields)))
    return np.fromiter(map(place_of, names), row_type, count=len(names))


def _write_index(prepared: Path, splits: dict[str, Split]) -> None:
    """Write the index as arrays, because a million Python strings would cost far more.

    All the names are joined into one array of bytes. A file's row in the index has the start and
    the end of its name there, and then its place.
    """
    for split_name, split in splits.items():
        names = [os.fsencode(name) for name in split.names]
        edges = np.cumsum([0, *map(len, names)])
        index = np.column_stack([edges[:-1], edges[1:], split.places])
        np.save(prepared / f"names_{split_name}.npy", np.frombuffer(b"".join(names), np.uint8))
        np.save(prepared / f"index_{split_name}.npy", index)
        np.save(prepared / f"y_{split_name}.npy", split.labels)
