"""A column of images: their bytes, their paths, or Hugging Face's struct of the two."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ddlbench.workloads.sources import imagesets
from ddlbench.workloads.sources.contents import Contents, Request, WithOtherFiles
from ddlbench.workloads.sources.imagefiles import Split
from ddlbench.workloads.sources.labels import Labels
from ddlbench.workloads.sources.tables.imagepaths import ImageFinder
from ddlbench.workloads.sources.tables.rows import Rows, Table
from ddlbench.workloads.sources.tables.selection import (
    HELD_OUT,
    TRAIN,
    UNUSED,
    Selection,
    batches_of,
)
from ddlbench.workloads.sources.tree import Folder, Place


def read(selection: Selection, column: str, labels: Labels, request: Request) -> Contents:
    _, first_rows, _ = next(selection.batches([column]))
    files: list[str] = []
    tree: Folder
    if isinstance(_images_in(first_rows, column)[0], bytes):
        tree = _EmbeddedImages(selection, column)
        names = tree.names
    else:
        tree = selection.tables[0].tree
        names = _paths(selection, column)
        if tree.path.is_dir():
            files = [name for name in names if name]
            tree, names = _under_common_folder(names)

    def split(wanted: int, labels: np.ndarray) -> Split:
        rows = np.flatnonzero(selection.splits == wanted)
        return Split.of(tree, [names[row] for row in rows], labels)

    train, test = split(TRAIN, labels.train), split(HELD_OUT, labels.test)
    contents = imagesets.read(tree, train, test, request, labels.notes)
    return WithOtherFiles(contents, files) if files else contents


def _images_in(rows: Rows, column: str) -> list[bytes | str]:
    """The content of each image, or else its path."""
    images: list[bytes | str] = []
    for row, cell in enumerate(rows.columns[column].to_pylist()):
        image = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
        if isinstance(image, int):
            image = str(image)
        if not image or not isinstance(image, bytes | str):
            raise rows.fault(column, row, "has no image; fill it in, or remove the row")
        images.append(image)
    return images


class _EmbeddedImages(Folder):
    """The images within tables, as files that are named after their rows."""

    # Jobs could not read them without pyarrow.
    is_read_in_place = False

    def __init__(self, selection: Selection, column: str) -> None:
        self.path = selection.tables[0].tree.path
        self._column = column
        #: By name: the table that holds the image, and the image's size.
        self._images: dict[str, tuple[Table, int]] = {}
        for table in selection.tables:
            for name, content in self._contents(table):
                self._images[name] = (table, len(content))
        self.names = list(self._images)

    def place(self, name: str) -> Place:
        return Place(-1, self._images[name][1])

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        wanted = dict.fromkeys(names)
        for table in dict.fromkeys(self._images[name][0] for name in wanted):
            yield from (image for image in self._contents(table) if image[0] in wanted)

    def _contents(self, table: Table) -> Iterator[tuple[str, bytes]]:
        for rows in batches_of(table, [self._column]):
            for row, image in enumerate(_images_in(rows, self._column)):
                if not isinstance(image, bytes):
                    raise rows.fault(self._column, row, "has a path, but other rows have bytes")
                yield f"{table.name}, {rows.unit} {rows.numbers[row]}", image


def _paths(selection: Selection, column: str) -> list[str]:
    """For each row, an absolute path or a name in the tables' archive. An unused row has ""."""
    finders = {table: ImageFinder(table) for table in selection.tables}
    paths = []
    for table, rows, row_splits in selection.batches([column]):
        for row, image in enumerate(_images_in(rows, column)):
            if not isinstance(image, str):
                raise rows.fault(column, row, "has bytes, but other rows have paths")
            path = "" if row_splits[row] == UNUSED else finders[table].find(image)
            if path is None:
                problem = (
                    f"names {image}, which does not exist; paths start from the table's folder"
                )
                raise rows.fault(column, row, problem)
            paths.append(path)
    return paths


def _under_common_folder(paths: list[str]) -> tuple[Folder, list[str]]:
    """The folder that holds all of these files, and their names within it."""
    root = os.path.commonpath({posixpath.dirname(path) for path in paths if path})
    names = [path.removeprefix(root).lstrip("/") for path in paths]
    return Folder(Path(root), names), names
