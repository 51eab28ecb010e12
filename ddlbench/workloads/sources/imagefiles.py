"""A dataset of images that stay in their files. Jobs decode them as they go, from an index."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ddlbench.core.data import Data
from ddlbench.workloads.sources.tree import Folder


@dataclass(frozen=True)
class Split:
    """The files of the training set or of the held-out set."""

    names: list[str]
    labels: np.ndarray
    #: One row for each file: its offset and its size, as `Folder.place` gives them.
    places: np.ndarray

    @classmethod
    def of(cls, tree: Folder, names: list[str], labels: np.ndarray) -> "Split":
        return cls(names, labels, np.array([tree.place(name) for name in names]))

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
        """Write the index as arrays, because a million Python strings would cost far more.

        All the names are joined into one array of bytes. A file's row in the index has the start
        and the end of its name there, and then its offset and its size.
        """
        for split_name, split in self.splits.items():
            names = [os.fsencode(name) for name in split.names]
            edges = np.cumsum([0, *map(len, names)])
            index = np.column_stack([edges[:-1], edges[1:], split.places])
            np.save(prepared / f"names_{split_name}.npy", np.frombuffer(b"".join(names), np.uint8))
            np.save(prepared / f"index_{split_name}.npy", index)
            np.save(prepared / f"y_{split_name}.npy", split.labels.astype(np.int32))
        return self.tree.for_random_access(prepared)
