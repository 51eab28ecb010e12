"""Finding the image files that a table names."""

import os
import posixpath
from collections.abc import Callable

from ddlbench.workloads import images
from ddlbench.workloads.sources import splits
from ddlbench.workloads.sources.tables.rows import Table
from ddlbench.workloads.sources.tree import last_part

_IMAGE_FOLDERS = ("images", "imgs", "img", "image", "data")


class ImageFinder:
    """It looks in the table's folder, and then in those beside it such as images/ or train/."""

    def __init__(self, table: Table) -> None:
        tree = table.tree
        self._exists: Callable[[str], bool]
        if tree.path.is_dir():
            own = (tree.path / table.name).parent.absolute()
            home, top = str(own), str(tree.path.absolute())
            beside = {str(entry) for entry in own.iterdir() if entry.is_dir()}
            self._exists = os.path.isfile
        else:
            home, top = posixpath.dirname(table.name), ""
            folders = set(map(posixpath.dirname, tree.names))
            beside = {name for name in folders if name and posixpath.dirname(name) == home}
            self._exists = set(tree.names).__contains__

        # The splits often use the same file names, so another split's folder is left out.
        split = splits.split_word(table.name) or "train"
        for_this_split = [name for name in beside if splits.split_word(last_part(name)) == split]
        for_any_split = [name for name in beside if last_part(name).lower() in _IMAGE_FOLDERS]
        self._folders = [home, *sorted(for_this_split), *sorted(for_any_split), top]
        self._suffixes = [*images.SUFFIXES, *(suffix.upper() for suffix in images.SUFFIXES)]

    def find(self, written: str) -> str | None:
        """An absolute path, or a name in the table's archive. The suffix may be left out."""
        written = written.strip().replace("\\", "/")
        if images.has_image_suffix(written):
            return self._in_any_folder(written)
        for suffix in self._suffixes:
            if path := self._in_any_folder(written + suffix):
                # The next image very likely has the same suffix, so that is tried first.
                self._suffixes.sort(key=suffix.__ne__)
                return path
        return None

    def _in_any_folder(self, name: str) -> str | None:
        paths = (posixpath.normpath(posixpath.join(folder, name)) for folder in self._folders)
        return next(filter(self._exists, paths), None)
