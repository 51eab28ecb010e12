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
#: Shorter cells are figures and names, which stay on one line.
_WRAPPING_LENGTH = 32


@dataclass
class Table:
    #: Each row's cells by heading. A row may leave some out.
    rows: Sequence[Mapping[str, Cell]]
    #: The name of its exported files.
    name: str = "table"

    def _lines(self) -> list[list[str]]:
        """The headings and then the rows, without the columns that are blank throughout."""
        headings = dict.fromkeys(heading for row in self.rows for heading in row)
        shown = [
            heading
            for heading in headings
            if any(row.get(heading) not in (None, "") for row in self.rows)
        ]
        return [shown, *([_text(row.get(heading)) for heading in shown] for row in self.rows)]

    def __repr__(self) -> str:
        lines = self._lines()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def to_csv(self) -> str:
        return csv_text(self._lines())

    def to_markdown(self) -> str:
        headings, *rows = [[_markdown_cell(cell) for cell in line] for line in self._lines()]
        rule = ["---"] * len(headings)
        return "".join(f"| {' | '.join(line)} |\n" for line in (headings, rule, *rows))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {TABLE: {"name": self.name, "csv": self.to_csv(), "md": self.to_markdown()}}

    def _repr_html_(self) -> str:
        headings, *rows = self._lines()
        head = "".join(f"<th>{_escaped(heading)}</th>" for heading in headings)
        body = "".join(f"<tr>{''.join(map(_html_cell, row))}</tr>" for row in rows)
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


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


def figure(value: float) -> str:
    """Three significant digits, or all the digits before the point if there are more."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 0
    return f"{value:,.{max(decimals, 0)}f}"


def with_interval(estimate: tuple[float, float, float] | None, percent: bool = False) -> str | None:
    """As in "152 (148 to 157)". An estimate from one repeat has no brackets."""
    if estimate is None:
        return None
    value, low, high = [f"{100 * x:.1f}" if percent else figure(x) for x in estimate]
    unit = "%" if percent else ""
    has_interval = not math.isnan(estimate[1])
    return f"{value}{unit} ({low} to {high})" if has_interval else f"{value}{unit}"


def mebibytes(count: float | None) -> str | None:
    return None if count is None else figure(count / 2**20)


def _text(cell: Cell) -> str:
    if cell is None:
        return ""
    return f"{cell:,}" if type(cell) is int else str(cell)


def _csv_cell(cell: Cell) -> Cell:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def _markdown_cell(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"([\\|`*_<>\[\]$&])", r"\\\1", one_line)


def _html_cell(text: str) -> str:
    if " " in text and len(text) < _WRAPPING_LENGTH:
        return f"<td><nobr>{_escaped(text)}</nobr></td>"
    return f"<td>{_escaped(text)}</td>"


def _escaped(text: str) -> str:
    """Jupyter would take the text between two bare dollar signs for mathematics."""
    return escape(text).replace("$", "<span>$</span>")
