"""Figures as text, for the terminal and for notebooks. Users' text is always escaped."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from html import escape
from typing import Any, TypeVar

T = TypeVar("T")
#: In a notebook's outputs: a table's cells, for export.
TABLE = "application/vnd.ddlbench.table+json"


def group(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


@dataclass
class Table:
    rows: list[dict[str, Any]]
    name: str = "table"  # of its exported files

    def _cells(self) -> list[list[str]]:
        """The heading and the rows, without the columns that are blank throughout."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        shown = [n for n in names if any(row.get(n) not in (None, "") for row in self.rows)]
        return [shown, *([_text(row.get(name)) for name in shown] for row in self.rows)]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def to_csv(self) -> str:
        return csv_text(self._cells())

    def to_markdown(self) -> str:
        heading, *rows = (
            [re.sub(r"([\\|`*_<>\[\]$&])", r"\\\1", " ".join(cell.split())) for cell in row]
            for row in self._cells()
        )
        return "".join(
            f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows)
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {TABLE: {"name": self.name, "csv": self.to_csv(), "md": self.to_markdown()}}

    def _repr_html_(self) -> str:
        heading, *rows = self._cells()
        lines = [_html_row("th", heading), *(_html_row("td", row) for row in rows)]
        return f"<table><thead>{lines[0]}</thead><tbody>{''.join(lines[1:])}</tbody></table>"


@dataclass
class Text:
    text: str
    tag: str = "p"

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return f"<{self.tag}>{_escaped(self.text)}</{self.tag}>"


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet would run a cell that begins like a formula."""
        is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()


def _escaped(text: str) -> str:
    return escape(text).replace("$", "<span>$</span>")  # or Jupyter would see mathematics


def _html_row(tag: str, cells: list[str]) -> str:
    """Short cells, which are figures and names, stay on one line. Headings may wrap."""
    texts = [
        f"<nobr>{_escaped(c)}</nobr>" if tag == "td" and " " in c and len(c) < 32 else _escaped(c)
        for c in cells
    ]
    return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"


def _text(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:,}" if type(value) is int else str(value)


def figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    digits = 2 - math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 0
    return f"{value:,.{max(digits, 0)}f}"


def with_interval(estimate: tuple[float, float, float] | None, percent: bool = False) -> str | None:
    if estimate is None:
        return None
    value, low, high = (f"{100 * x:.1f}" if percent else figure(x) for x in estimate)
    return value + "%" * percent + ("" if math.isnan(estimate[1]) else f" ({low} to {high})")


def mebibytes(count: float | None) -> str | None:
    return None if count is None else figure(count / 2**20)
