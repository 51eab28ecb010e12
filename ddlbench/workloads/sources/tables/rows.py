"""A table as batches of rows, so that memory stays bounded, and their cells as numbers or texts."""

import gzip
import io
import math
import unicodedata
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.tree import Folder

#: A batch of rows ends when it has about this many cells, or this many bytes.
BATCH_CELLS = 2**19
BATCH_BYTES = 2**24
MOST_TOKEN_IDS = 2**24
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_LONGEST_QUOTE = 40
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a table, by column."""

    #: What messages call the file.
    where: str
    #: What they call a row: "line" in a text file, and "row" otherwise.
    unit: str
    #: The number of each row, counted in that unit from 1.
    numbers: range | list[int]
    columns: dict[str, pa.Array]

    def __len__(self) -> int:
        return len(self.numbers)

    def describe(self, row: int) -> str:
        return f"{self.where}, {self.unit} {self.numbers[row]}"

    def fault(self, column: str, row: int, problem: str) -> InputError:
        return InputError(f'{self.describe(row)}: column "{column}" {problem}')

    def as_numbers(self, column: str) -> np.ndarray:
        """Finite float64, with more axes if the cells are lists."""
        cells = self.columns[column]
        if is_list(cells.type):
            values = self._lists_as_numbers(column)
        else:
            try:
                values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            except pa.ArrowException:
                values = np.array([as_number(cell) for cell in cells.to_pylist()])
        is_usable = (np.abs(values) <= np.finfo(np.float32).max).reshape(len(self), -1).all(axis=1)
        if not is_usable.all():
            row = int(is_usable.argmin())
            cell = cells[row].as_py()
            if is_blank(cell):
                raise self.fault(column, row, "is empty; fill it in, or remove the row")
            quoted = str(cell)[:_LONGEST_QUOTE]
            raise self.fault(column, row, f'has "{quoted}", which is not a number like -1234.5')
        return values

    def as_texts(self, column: str) -> list[str]:
        """An empty cell is an empty text."""
        return ["" if cell is None else str(cell) for cell in self.columns[column].to_pylist()]

    def as_names(self, column: str) -> np.ndarray:
        """Names that differ only in their spaces, or in how accents are stored, are the same."""
        texts = self.as_texts(column)
        for row, text in enumerate(texts):
            if len(text) > _LONGEST_NAME:
                raise self.fault(column, row, "holds a long text, not the name of a class")
        names = {text: " ".join(unicodedata.normalize("NFC", text).split()) for text in set(texts)}
        return np.array([names[text] for text in texts])

    def as_class_names(self, column: str) -> np.ndarray:
        names = self.as_names(column)
        if (is_empty := names == "").any():
            row = int(is_empty.argmax())
            raise self.fault(column, row, "is empty; fill it in, or remove the row")
        return names

    def as_token_ids(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the rows in one array, and how many each row has."""
        cells = self.columns[column]
        if not is_list(cells.type) or not pa.types.is_integer(cells.type.value_type):
            raise self.fault(column, 0, f"has {cells.type}, not lists of token ids")
        lengths = cells.value_lengths().fill_null(0).to_numpy()
        ids = cells.flatten().to_numpy(zero_copy_only=False)
        # A missing id is NaN here, which fails both comparisons.
        is_valid = (ids >= 0) & (ids < MOST_TOKEN_IDS)
        if not is_valid.all():
            row = int(np.searchsorted(np.cumsum(lengths), is_valid.argmin(), side="right"))
            raise self.fault(column, row, f"has a token id outside 0 to {MOST_TOKEN_IDS - 1:,}")
        return ids.astype(np.int32), lengths

    def _lists_as_numbers(self, column: str) -> np.ndarray:
        cells = self.columns[column]
        shape = [len(cells)]
        while is_list(cells.type):
            lengths = cells.value_lengths().fill_null(0).to_numpy()
            if lengths.min() == 0 or lengths.min() != lengths.max():
                odd = int(((lengths != lengths[0]) | (lengths == 0)).argmax())
                problem = "has lists that are empty or differ in length; pad them to one length"
                raise self.fault(column, odd // math.prod(shape[1:]), problem)
            shape.append(int(lengths[0]))
            cells = cells.flatten()
        try:
            values = cells.cast(pa.float64(), safe=False)
        except pa.ArrowException:
            raise self.fault(column, 0, f"has lists of {cells.type}, not of numbers") from None
        return values.to_numpy(zero_copy_only=False).reshape(shape)


class Table(ABC):
    """One file. Opening it reads no more than is needed to know its columns."""

    def __init__(self, tree: Folder, name: str) -> None:
        self.tree = tree
        self.name = name
        self.where = tree.describe(name)
        self.columns: list[str] = []
        self.has_header = True
        #: The columns in which -1 means that a row has no label, as in Hugging Face's ClassLabel.
        self.class_label_columns: list[str] = []
        self.notes: list[str] = []

    @abstractmethod
    def batches(self, columns: list[str]) -> Iterator[Rows]:
        """Every row, with these columns. No batch is empty."""

    def size_of(self, columns: list[str]) -> int:
        """About how many bytes have to be read for these columns."""
        return self.tree.place(self.name).size

    @contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        with self.tree.open(self.name) as file:
            stream: Any = gzip.GzipFile(fileobj=file) if self.name.lower().endswith(".gz") else file
            try:
                yield io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")
            except UnicodeDecodeError:
                raise InputError(f"{self.where} is not UTF-8 text; save it as UTF-8") from None
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise InputError(f"{self.where} cannot be unpacked ({error})") from None


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def plain_name(name: str) -> str:
    """What "Cat", "cat" and "cat." have in common. Single letters such as a and A stay apart."""
    if len(name) == 1:
        return name
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def as_number(cell: object) -> float:
    """NaN if it is none."""
    text = str(cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    with suppress(ValueError):
        return float(text)
    return _TRUTH_VALUES.get(text, math.nan)
