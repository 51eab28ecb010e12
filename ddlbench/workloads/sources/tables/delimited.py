"""CSV and TSV files, as programs and spreadsheets save them.

The csv module splits them, because it reports a stray quote, and counts lines for the messages.
"""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.tables.rows import BATCH_BYTES, BATCH_CELLS, Rows, Table, as_number
from ddlbench.workloads.sources.tree import Folder

#: The first lines show the separator and the header.
_HEAD_LINES = 200
_MOST_TITLE_ROWS = 20
#: Besides the tab. Where two fit equally well the first is taken, as a comma may be a decimal mark.
_SEPARATORS = ";,|"
_DECIMAL_COMMA = re.compile(r"[-+\N{MINUS SIGN}]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS_COMMAS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")
_THOUSANDS_POINTS = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?\s*", re.IGNORECASE)
#: A row's first line, and its cells.
_Line = tuple[int, list[str]]

csv.field_size_limit(max(csv.field_size_limit(), BATCH_BYTES))


@dataclass(frozen=True)
class _Dialect:
    separator: str
    has_quotes: bool

    def rows(self, lines: Iterable[str], where: str) -> Iterator[_Line]:
        """The rows that have anything in them."""
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        start = 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{where}, line {start}: {error}; close the quote, and double those within a text"
            ) from None


class DelimitedTable(Table):
    def __init__(self, tree: Folder, name: str) -> None:
        super().__init__(tree, name)
        with self.open_text() as file:
            head_text = "".join(islice(file, _HEAD_LINES))
        if "\0" in head_text:
            raise InputError(f"{self.where} is not UTF-8 text; save it as UTF-8")
        self._dialect = _dialect_of(head_text, is_tsv=".tsv" in name.lower())
        head = _whole_rows(head_text, self._dialect)
        if not head:
            # This reports a stray quote, if that is the cause.
            list(self._dialect.rows(io.StringIO(head_text, newline=""), self.where))
            raise InputError(f"{self.where} is empty")

        top = _top_of_table(head)
        if top:
            self.notes.append(f"{name} is read from line {head[top][0]}, where its table starts")
        head = head[top:]
        self._has_decimal_commas = _has_decimal_commas(head, self._dialect.separator)
        first_cells = head[0][1]
        self.has_header = len(head) == 1 or not _is_data(
            first_cells, [cells for _, cells in head[1:]]
        )
        self._rows_to_skip = top + 1 if self.has_header else top
        if self.has_header:
            self.columns = [cell.strip() for cell in first_cells]
        else:
            self.columns = [str(number) for number in range(1, len(first_cells) + 1)]
            self.notes.append(f"{name} has no header, so its columns are numbered from 1")

    def batches(self, columns: list[str]) -> Iterator[Rows]:
        waiting: list[_Line] = []
        size = 0
        totals: list[int] = []
        with self.open_text() as file:
            for line in islice(self._dialect.rows(file, self.where), self._rows_to_skip, None):
                self._check_width(*line)
                if _TOTAL.fullmatch(line[1][0]):
                    totals.append(line[0])
                waiting.append(line)
                size += len("".join(line[1]))
                if len(waiting) * len(self.columns) >= BATCH_CELLS or size >= BATCH_BYTES:
                    yield self._as_rows(waiting, columns)
                    waiting = []
                    size = 0
        # If the word is in other rows too, it is a class or a category.
        if totals and totals == [line[0]]:
            raise InputError(f"{self.where}, line {line[0]} is a total, not a sample; remove it")
        if waiting:
            yield self._as_rows(waiting, columns)

    def _check_width(self, number: int, cells: list[str]) -> None:
        width = len(self.columns)
        # Spreadsheets add and drop empty cells at the end of a row.
        is_short = len(cells) < width and any(self.columns[len(cells) :])
        if is_short or any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{self.where}, line {number} has {len(cells)} values, but the table has "
                f"{width} columns; put quotes around a text that holds {self._dialect.separator!r}"
            )
        cells += [""] * (width - len(cells))

    def _as_rows(self, lines: list[_Line], columns: list[str]) -> Rows:
        numbers = [number for number, _ in lines]
        positions = {name: position for position, name in enumerate(self.columns)}
        cells_by_name = {}
        for name in columns:
            position = positions[name]
            cells = [row[position] for _, row in lines]
            if self._has_decimal_commas:
                cells = list(map(self._with_point, cells, numbers))
            cells_by_name[name] = pa.array(cells, pa.string())
        return Rows(self.where, "line", numbers, cells_by_name)

    def _with_point(self, cell: str, line: int) -> str:
        if _THOUSANDS_POINTS.fullmatch(cell.strip()):
            raise InputError(
                f'{self.where}, line {line}: "{cell}" is ambiguous, because other numbers have '
                "decimal commas; save the table without thousands separators"
            )
        return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell.strip()) else cell


def _whole_rows(head: str, dialect: _Dialect) -> list[_Line]:
    """The rows before the first stray quote. The head may end within a quoted text."""
    rows = []
    try:
        for row in dialect.rows(io.StringIO(head, newline=""), ""):
            rows.append(row)
    except InputError:
        pass
    return rows


def _usual_width(rows: list[_Line]) -> tuple[int, int]:
    """The commonest number of cells in a row, and how many rows have it."""
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def _dialect_of(head: str, is_tsv: bool) -> _Dialect:
    """The one that gives the most rows the same number of cells."""

    def fit(dialect: _Dialect) -> int:
        width, count = _usual_width(_whole_rows(head, dialect))
        return count if width > 1 else 0

    # In many TSV files, such as GLUE's, a quote is a character like any other.
    has_quoted_cells = re.search(r'(^|\t)"([^"]|"")*"(\t|\r?$)', head, re.MULTILINE) is not None
    tabs = [_Dialect("\t", has_quotes) for has_quotes in (has_quoted_cells, False)]
    usual = tabs[0] if is_tsv else _Dialect(",", has_quotes=True)
    candidates = [*tabs, *(_Dialect(separator, has_quotes=True) for separator in _SEPARATORS)]
    best = max(candidates, key=fit)
    # A single column of text has separators only by chance, and none in its header.
    has_one_name = head.splitlines()[0].strip('" ').isidentifier() if head else False
    is_one_column = has_one_name and fit(best) < len(_whole_rows(head, best)) - 1
    return usual if is_one_column or not fit(best) else best


def _top_of_table(head: list[_Line]) -> int:
    """How many rows of titles and notes come before the first that fills the columns."""
    width, _ = _usual_width(head)
    last_rows = [cells for _, cells in head if len(cells) == width][-3:]
    # The first column is not looked at, because pandas gives its index no name.
    filled = [column for column in range(1, width) if all(row[column].strip() for row in last_rows)]
    for index, (_, cells) in enumerate(head[:_MOST_TITLE_ROWS]):
        if all(column < len(cells) and cells[column].strip() for column in filled):
            return index
    return 0


def _is_number(cell: str) -> bool:
    return math.isfinite(as_number(cell.replace(",", ".")))


def _is_data(first: list[str], others: list[list[str]]) -> bool:
    """Whether the first row is like the others, and so is no header."""
    # Files that were joined together repeat their header.
    others = [row for row in others if row != first] or others
    recurs = []
    for name, *cells in zip(first, *others, strict=False):
        if not name.strip() or _is_number(name):
            continue
        if all(map(_is_number, cells)):
            return False
        if len(set(cells)) <= len(cells) / 2:
            recurs.append(name in cells)
    # In a column of classes, a first cell that is one of those classes is no column's name.
    if recurs:
        return any(recurs)
    second = others[0]
    numbers = [cell.strip() for cell in first if _is_number(cell)]
    # pandas calls unnamed columns 0, 1, 2 and so on.
    are_positions = len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]
    is_alike = list(map(_is_number, first)) == list(map(_is_number, second))
    return bool(numbers) and is_alike and not are_positions


def _has_decimal_commas(head: list[_Line], separator: str) -> bool:
    """A number such as 1,234 does not say. It is refused, unless there are others like 12,5."""
    cells = (cell.strip() for _, row in head for cell in row)
    return separator != "," and any(
        _DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS_COMMAS.fullmatch(cell) for cell in cells
    )
