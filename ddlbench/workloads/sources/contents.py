"""What the readers of all formats have in common."""

from pathlib import Path
from typing import Protocol

from ddlbench.core.data import Data

#: What people call the two splits, in the names of files and folders.
TRAIN_NAMES = ("train", "training")
#: If several of these are present, the first is held out.
HELD_OUT_NAMES = ("val", "valid", "validation", "test", "testing")


class Contents(Protocol):
    """A dataset that has been read and checked.

    `LabelledArrays`, `ImageFiles` and `TokenStreams` are the forms that jobs can read.
    """

    def describe(self) -> Data: ...

    def save(self, prepared: Path) -> str | None:
        """Write the files that jobs read into this empty folder. Return `Data.source`."""
