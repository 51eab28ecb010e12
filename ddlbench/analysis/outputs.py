"""How a chart is stored in a notebook, and how an executed notebook is read back as blocks."""

import base64
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import mistune

from ddlbench.analysis import layouts
from ddlbench.analysis.pictures import PAINTER, NoPicture
from ddlbench.analysis.tables import TABLE
from ddlbench.analysis.views import VegaLite, menu_labels, only_view

#: JupyterLab draws this media type by itself. The charts use nothing that Vega-Lite 5 lacks.
CHART = "application/vnd.vegalite.v5+json"
#: The media type of the pictures that the report shows where scripts do not run.
PICTURES = "application/vnd.ddlbench.pictures+json"
_MOST_NAME_BYTES = 100


@dataclass
class Block:
    """One piece of the page. It is either a chart or HTML."""

    chart: VegaLite | None = None
    #: The chart's first view as SVG, for a `laptop` and perhaps a `phone`.
    pictures: dict[str, str] = field(default_factory=dict)
    #: Why there is no picture.
    problem: str | None = None
    html: str = ""
    #: If the HTML is a table, this has its `name`, `csv` and `md`.
    table: dict[str, str] | None = None


def bundle(chart: VegaLite) -> dict[str, Any]:
    """A chart as a notebook's output. It has a picture for viewers without scripts, like GitHub."""
    forms: dict[str, Any] = {CHART: _with_rows_as_text(chart), "text/plain": view_name(chart, 0)}
    # Labels for screen readers would be half of a picture, and cannot be reached inside it.
    view = only_view(chart, 0) | {"config": chart.get("config", {}) | {"aria": False}}
    try:
        svg = PAINTER.as_svg(view)
        forms["image/png"] = base64.b64encode(PAINTER.as_png(svg)).decode()
        forms[PICTURES] = {"laptop": _packed(svg)}
        if layouts.is_own(chart):
            narrow = layouts.fitted(view, layouts.PHONE)
            forms[PICTURES]["phone"] = _packed(PAINTER.as_svg(narrow))
    except NoPicture as problem:
        forms[PICTURES] = {"problem": str(problem)}
    return forms


def _with_rows_as_text(chart: VegaLite) -> VegaLite:
    """A notebook file gives every number an indented line of its own, which doubles its size."""
    if not layouts.is_own(chart):
        return chart
    text = json.dumps(chart["datasets"]["rows"], separators=(",", ":"))
    return chart | {"datasets": {"rows": text}}


def _with_rows_parsed(chart: VegaLite) -> VegaLite:
    rows = chart.get("datasets", {}).get("rows")
    is_text = layouts.is_own(chart) and isinstance(rows, str)
    return chart | {"datasets": {"rows": json.loads(rows)}} if is_text else chart


def _packed(svg: bytes) -> str:
    return base64.b64encode(zlib.compress(svg)).decode()


def _unpacked(text: str) -> str:
    return zlib.decompress(base64.b64decode(text)).decode()


def view_name(chart: VegaLite, number: int) -> str:
    """The chart's title, and the view's label if there are several."""
    title = layouts.title_of(chart) or "chart"
    labels = menu_labels(chart)
    return f"{title}: {labels[number]}" if labels else title


def file_stem(name: str) -> str:
    """As in "throughput-against-workers". It is short enough for any file system."""
    stem = "-".join(re.findall(r"\w+(?:\.\d+)?", name.lower()))
    return stem.encode()[:_MOST_NAME_BYTES].decode(errors="ignore")


def blocks_of(notebook: Path) -> Iterator[Block]:
    """A cell tagged `needs-output` is a heading that is left out if the next cell shows nothing."""
    cells: list[dict[str, Any]] = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    for cell, following in zip(cells, [*cells[1:], {}], strict=True):
        tags = cell["metadata"].get("tags", [])
        if "not-in-report" in tags or ("needs-output" in tags and not following.get("outputs")):
            continue
        if cell["cell_type"] == "markdown":
            yield Block(html=_markdown(cell["source"]))
        for output in cell.get("outputs", []):
            is_printed = output.get("name") == "stdout"
            forms = {"text/plain": output["text"]} if is_printed else output.get("data", {})
            if block := _richest(forms):
                yield block


def _richest(forms: dict[str, Any]) -> Block | None:
    """The richest form of an output that needs no network. Notebooks store text as lines."""
    if CHART in forms:
        stored = dict(forms.get(PICTURES, {}))
        problem = stored.pop("problem", None)
        pictures = {screen: _unpacked(text) for screen, text in stored.items()}
        return Block(chart=_with_rows_parsed(forms[CHART]), pictures=pictures, problem=problem)
    if "text/html" in forms:
        return Block(html="".join(forms["text/html"]), table=forms.get(TABLE))
    if "text/markdown" in forms:
        return Block(html=_markdown(forms["text/markdown"]))
    if "image/png" in forms:
        picture = escape("".join(forms["image/png"]))
        return Block(html=f'<img alt="" src="data:image/png;base64,{picture}">')
    if forms.get("text/plain"):
        return Block(html=f"<pre>{escape(''.join(forms['text/plain']))}</pre>")
    return None


def _markdown(lines: list[str]) -> str:
    return str(mistune.html("".join(lines)))
