"""An executed notebook as one HTML file, with no code and nothing fetched, or as many files."""

import base64
import json
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import jinja2
import mistune
import vl_convert

from ddlbench.analysis.tables import TABLE
from ddlbench.core.version import __version__

#: JupyterLab draws this type by itself. The charts use nothing that Vega-Lite 5 lacks.
CHART = "application/vnd.vegalite.v5+json"
Block = dict[str, Any]


def bundle(chart: Block) -> Block:
    """A chart as a notebook's output, with a picture for viewers that run no scripts, as GitHub."""
    title, first = next(views(chart))
    picture = base64.b64encode(vl_convert.vegalite_to_png(first)).decode()
    return {CHART: chart, "image/png": picture, "text/plain": title}


def render(notebook: Path) -> str:
    blocks, contents = list(_blocks(notebook)), []

    def anchor(heading: re.Match[str]) -> str:
        contents.append(heading[1])
        return f'<h2 id="section-{len(contents)}">{heading[1]}</h2>'

    for block in blocks:
        if "html" in block:
            block["html"] = re.sub("<h2>(.*?)</h2>", anchor, block["html"])
    has_charts = any("chart" in block for block in blocks)
    scripts = vl_convert.javascript_bundle() if has_charts else ""  # type: ignore[call-arg]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.from_string(Path(__file__).with_name("report.html.j2").read_text("utf-8"))
    scripts = re.sub("</(script)", r"<\\/\1", scripts, flags=re.IGNORECASE)
    return page.render(blocks=blocks, contents=contents, scripts=scripts, version=__version__)


def export(notebook: Path, folder: Path) -> None:
    """Each chart as SVG and PNG, for each model and dataset; each table as CSV and Markdown."""
    folder.mkdir(parents=True, exist_ok=True)
    files: list[tuple[str, dict[str, bytes]]] = []
    for block in _blocks(notebook):
        if table := block.get("table"):
            files.append((table["name"], {kind: table[kind].encode() for kind in ("csv", "md")}))
        for name, chart in views(block["chart"]) if "chart" in block else ():
            pictures = {"svg": vl_convert.vegalite_to_svg(chart).encode()}
            files.append((name, pictures | {"png": vl_convert.vegalite_to_png(chart, scale=2)}))
    for number, (name, contents) in enumerate(files, 1):
        stem = "-".join([f"{number:02}", *re.findall("[a-z0-9]+", name.lower())])[:100]
        for suffix, content in contents.items():
            (folder / f"{stem}.{suffix}").write_bytes(content)


def views(chart: Block) -> Iterator[tuple[str, Block]]:
    """The chart as each setting of its selectors shows it, the first being its default."""
    title = chart.get("title", "chart")
    title = str(title["text"] if isinstance(title, dict) else title)
    rows = chart.get("datasets", {}).get("rows", [])
    keys = [p["name"] for p in chart.get("params", []) if rows and p["name"] in rows[0]]
    if not keys:
        yield title, chart
        return
    for choice in dict.fromkeys(tuple(row[key] for key in keys) for row in rows):
        chosen = dict(zip(keys, choice, strict=True))
        params = [
            p | {"value": chosen[p["name"]]} if p["name"] in keys else p for p in chart["params"]
        ]
        shown = [row for row in rows if chosen.items() <= row.items()]
        yield " ".join([title, *choice]), chart | {"params": params, "datasets": {"rows": shown}}


def _blocks(notebook: Path) -> Iterator[Block]:
    cells: list[Block] = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    for cell, following in zip(cells, [*cells[1:], {}], strict=True):
        tags = cell["metadata"].get("tags", [])
        if "not-in-report" in tags or ("needs-output" in tags and not following.get("outputs")):
            continue
        if cell["cell_type"] == "markdown":
            yield {"html": mistune.html("".join(cell["source"]))}
        for output in cell.get("outputs", []):
            is_printed = output.get("name") == "stdout"
            yield from _output(
                {"text/plain": output["text"]} if is_printed else output.get("data", {})
            )


def _output(data: Block) -> Iterator[Block]:
    """In the richest form that needs no network."""
    if CHART in data:
        yield {"chart": data[CHART]}
    elif "text/html" in data:
        yield {"html": "".join(data["text/html"]), "table": data.get(TABLE)}
    elif "text/markdown" in data:
        yield {"html": mistune.html("".join(data["text/markdown"]))}
    elif "image/png" in data:
        yield {
            "html": f'<img alt="" src="data:image/png;base64,{escape("".join(data["image/png"]))}">'
        }
    elif data.get("text/plain"):
        yield {"html": f"<pre>{escape(''.join(data['text/plain']))}</pre>"}
