"""Tables and text, for the terminal and for notebooks. Users' text is always escaped."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

#: The media type under which a notebook's output carries a table's CSV and Markdown, for export.
TABLE = "application/vnd.ddlbench.table+json"
#: Anything is shown as its text. None is blank, and an integer gets thousands separators.
Cell = object
#: A spreadsheet would run a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
#: A longer cell is a sentence or a path, which the report may break anywhere.
_PROSE_LENGTH = 32
#: The report sets a table with more columns than this more tightly.
_MOST_ROOMY_COLUMNS = 9
_PREDICTED = "predicted"


class Number(str):
    """The text of a number, as in "152 (148 to 157)". A table exports the numbers behind it.

    Anything that is made from it, as by an f-string, is ordinary text.
    """

    value: float
    low: float
    high: float
    #: In a CSV file, this goes into the heading.
    unit: str
    #: What the text says beside its numbers, such as a verdict. It gets a column of its own.
    note: str

    def __new__(
        cls,
        text: str,
        value: float = math.nan,
        low: float = math.nan,
        high: float = math.nan,
        *,
        unit: str = "",
        note: str = "",
    ) -> "Number":
        number = super().__new__(cls, text)
        number.value = value
        number.low = low
        number.high = high
        number.unit = unit
        number.note = note
        return number

    def shown_as(self, text: str, note: str = "") -> "Number":
        """The same numbers in other words: `gain.shown_as(f"faster: {gain}", "faster")`."""
        return Number(text, self.value, self.low, self.high, unit=self.unit, note=note)


class Ditto(str):
    """A text that repeats the row above. It is shown blank, but a CSV file has it in every row."""


@dataclass
class Table:
    #: Each row's cells by heading. A row may leave some out.
    rows: Sequence[Mapping[str, Cell]]
    #: The name of its exported files.
    name: str = "table"

    def _columns(self) -> dict[str, list[Cell]]:
        """The cells by heading, without the columns that are blank throughout."""
        headings = dict.fromkeys(heading for row in self.rows for heading in row)
        columns = {heading: [row.get(heading) for row in self.rows] for heading in headings}
        return {
            heading: cells for heading, cells in columns.items() if not all(map(_is_blank, cells))
        }

    def _lines(self) -> list[list[str]]:
        """The headings and then the rows, as they are shown."""
        headings = list(self._columns())
        return [headings, *([_text(row.get(heading)) for heading in headings] for row in self.rows)]

    def __repr__(self) -> str:
        lines = self._lines()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def to_csv(self) -> str:
        """Numbers are plain. Their bounds, and any words among them, get columns of their own."""
        columns = [
            [name, *plain]
            for heading, cells in self._columns().items()
            for name, plain in _plain_columns(heading, cells).items()
        ]
        return csv_text(zip(*columns, strict=True))

    def to_markdown(self) -> str:
        headings, *rows = [[_markdown_cell(cell) for cell in line] for line in self._lines()]
        rule = ["---"] * len(headings)
        return "".join(f"| {' | '.join(line)} |\n" for line in (headings, rule, *rows))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {TABLE: {"name": self.name, "csv": self.to_csv(), "md": self.to_markdown()}}

    def _repr_html_(self) -> str:
        headings = list(self._columns())
        head = "".join(f"<th>{_escaped(heading)}</th>" for heading in headings)
        body = "".join(
            f"<tr>{''.join(_html_cell(row.get(heading)) for heading in headings)}</tr>"
            for row in self.rows
        )
        start = '<table class="dense">' if len(headings) > _MOST_ROOMY_COLUMNS else "<table>"
        return f"{start}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


@dataclass
class Text:
    text: str
    #: The HTML element that it is shown in.
    tag: str = "p"

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return f"<{self.tag}>{_escaped(self.text)}</{self.tag}>"


def csv_text(rows: Iterable[Iterable[Cell]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue()


def figure(value: float) -> Number:
    """Three significant digits, or all the digits before the point if there are more."""
    return Number(f"{value:,.{_decimals(value, 3)}f}", value)


def with_interval(
    estimate: tuple[float, float, float] | None, percent: bool = False
) -> Number | None:
    """As in "152 (148 to 157)". An estimate from one repeat has no brackets."""
    if estimate is None:
        return None
    numbers = [100 * x if percent else x for x in estimate]
    value, low, high = [f"{x:.1f}" if percent else figure(x) for x in numbers]
    unit = "%" if percent else ""
    has_interval = not math.isnan(estimate[1])
    text = f"{value}{unit} ({low} to {high})" if has_interval else f"{value}{unit}"
    return Number(text, *numbers, unit=unit)


def mebibytes(count: float | None) -> Number | None:
    return None if count is None else figure(count / 2**20)


def percentage(share: float, decimals: int = 0) -> Number:
    """As in "45%", which is exported as 45 under a heading that ends in "(%)"."""
    return Number(f"{share:.{decimals}%}", 100 * share, unit="%")


def predicted(number: Number | None) -> Number | None:
    """As in "~1,234", which is exported as 1234 under a heading that ends in "(predicted)"."""
    return None if number is None else number.shown_as(f"~{number}", _PREDICTED)


def _decimals(value: float, significant_digits: int) -> int:
    if not value or not math.isfinite(value):
        return 0
    return max(significant_digits - 1 - math.floor(math.log10(abs(value))), 0)


def _is_blank(cell: Cell) -> bool:
    return cell is None or cell == ""


def _plain_columns(heading: str, cells: list[Cell]) -> dict[str, list[Cell]]:
    """The columns of a CSV file that stand for one column of a table."""
    numbers = [cell for cell in cells if isinstance(cell, Number)]
    if not numbers:
        return {heading: cells}
    is_predicted = all(number.note == _PREDICTED for number in numbers)
    remarks = [numbers[0].unit, _PREDICTED if is_predicted else ""]
    remarks = [remark for remark in remarks if remark not in heading]
    suffix = f" ({', '.join(remarks)})" if remarks else ""

    rows: list[dict[str, Cell]] = []
    for cell in cells:
        if isinstance(cell, Number):
            row: dict[str, Cell] = {
                f"{heading}{suffix}": _plain(cell.value),
                f"{heading} low{suffix}": _plain(cell.low),
                f"{heading} high{suffix}": _plain(cell.high),
                f"{heading} note": None if is_predicted else cell.note,
            }
        else:
            row = {f"{heading} note" if isinstance(cell, str) else f"{heading}{suffix}": cell}
        rows.append(row)
    names = [f"{heading}{part}{suffix}" for part in ("", " low", " high")] + [f"{heading} note"]
    columns = {name: [row.get(name) for row in rows] for name in names}
    return {name: column for name, column in columns.items() if not all(map(_is_blank, column))}


def _plain(value: float) -> float | None:
    """Six significant digits are more than any measurement here has."""
    if math.isnan(value):
        return None
    rounded = round(float(value), _decimals(value, 6))
    return int(rounded) if rounded.is_integer() else rounded


def _text(cell: Cell) -> str:
    if cell is None or isinstance(cell, Ditto):
        return ""
    return f"{cell:,}" if type(cell) is int else str(cell)


def _csv_cell(cell: Cell) -> Cell:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def _markdown_cell(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"([\\|`*_<>\[\]$&])", r"\\\1", one_line)


def _html_cell(cell: Cell) -> str:
    """Where a table is short of room, an interval goes below its value, but stays in one piece."""
    text = _text(cell)
    if isinstance(cell, Number):
        pieces = re.split(r" (?=\()", text)
        return f"<td>{' '.join(f'<nobr>{_escaped(piece)}</nobr>' for piece in pieces)}</td>"
    if len(text) > _PROSE_LENGTH:
        return f'<td class="prose">{_escaped(text)}</td>'
    is_list = isinstance(cell, str) and text.count(",") > 1  # As in a pipeline's cuts.
    return f"<td>{_escaped(text).replace(',', ',<wbr>') if is_list else _escaped(text)}</td>"


def _escaped(text: str) -> str:
    """Jupyter would take the text between two bare dollar signs for mathematics."""
    return escape(text).replace("$", "<span>$</span>")
