"""Turns an executed notebook into one HTML file, or into a file for each chart and table.

The HTML file shows no code, and fetches nothing from the network.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import jinja2

from ddlbench.analysis import layouts
from ddlbench.analysis.outputs import CHART, Block, blocks_of, bundle, file_stem, view_name
from ddlbench.analysis.pictures import PAINTER, NoPicture
from ddlbench.analysis.views import VegaLite, menu_labels, only_view
from ddlbench.core.documents import BLANK_SEAL
from ddlbench.core.errors import Trouble
from ddlbench.core.version import __version__

__all__ = ["CHART", "bundle", "chart_scripts", "export", "render"]

#: Of a section with more subsections than this, the page shows the first few and folds the rest.
_MOST_SUBSECTIONS = 8
_UNFOLDED_SUBSECTIONS = 3
#: Given a snippet, vl-convert bundles the scripts without starting its JavaScript engine, which
#: would abort under `ulimit -v`.
_BUNDLE_SCRIPTS = """
import sys, vl_convert
snippet = "window.vegaEmbed = vegaEmbed; window.vega = vega; window.vegaLite = vegaLite;"
sys.stdout.buffer.write(vl_convert.javascript_bundle(snippet).encode())
"""


@dataclass
class _Part:
    """Blocks that follow each other on the page."""

    blocks: list[Block]
    #: If the part is folded away, this is how many subsections it has.
    folded: int = 0


def render(notebook: Path, kind: Literal["report", "proposal"] = "report") -> str:
    blocks = list(blocks_of(notebook))
    contents = _link_headings(blocks)
    scripts = chart_scripts() if any(block.chart for block in blocks) else ""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "data_url": _data_url,
        "file_stem": file_stem,
        "for_script": _for_script,
        "is_own": layouts.is_own,
        "menu_labels": menu_labels,
        "view_name": view_name,
    }
    return environment.get_template("report.html.j2").render(
        kind=kind,
        parts=_folded(blocks),
        contents=contents,
        scripts=scripts,
        seal=BLANK_SEAL,
        version=__version__,
    )


def _data_url(text: str, media_type: str) -> str:
    """This is smaller than Base64, and the text can still be found by searching the file."""
    return f"data:{media_type};charset=utf-8," + quote(text, safe=" /=:;,()[]|")


def _for_script(chart: VegaLite, number: int) -> dict[str, Any]:
    """What report.js needs for the page's chart with this number."""
    labels = menu_labels(chart)
    names = [view_name(chart, view) for view in range(len(labels) or 1)]
    stored: dict[str, Any] = {
        "laptop": chart,
        "labels": labels,
        "subjects": labels,
        "files": [
            file_stem(name if layouts.title_of(chart) else f"chart {number}") for name in names
        ],
    }
    if layouts.is_own(chart):
        stored["subjects"] = chart["usermeta"][layouts.OWN_CHART]["subjects"]
        # The two layouts share their rows.
        stored["phone"] = layouts.fitted(chart, layouts.PHONE) | {"datasets": None}
        stored["phoneWidth"] = layouts.PHONE.whole_width
    return stored


def _folded(blocks: list[Block]) -> Iterator[_Part]:
    """A sweep has a subsection for each of its values, and they would bury the rest of the page."""
    starts = [place for place, block in enumerate(blocks) if "<h2" in block.html]
    for start, end in zip([0, *starts], [*starts, len(blocks)], strict=True):
        section = blocks[start:end]
        headings = [place for place, block in enumerate(section) if block.html.startswith("<h3>")]
        if len(headings) <= _MOST_SUBSECTIONS:
            yield _Part(section)
            continue
        first = headings[_UNFOLDED_SUBSECTIONS]
        # A chart that ends the section is about all its subsections.
        last = next(
            (place for place in range(headings[-1], len(section)) if section[place].chart),
            len(section),
        )
        yield _Part(section[:first])
        yield _Part(section[first:last], folded=len(headings) - _UNFOLDED_SUBSECTIONS)
        yield _Part(section[last:])


@cache
def chart_scripts() -> str:
    """Vega and Vega-Lite, as the content of one script element.

    Another process bundles them, because that would block all of this one's threads for seconds.
    """
    command = [sys.executable, "-P", "-c", _BUNDLE_SCRIPTS]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise Trouble(
            f"vl-convert could not bundle the report's scripts ({last_line}). The results are "
            "kept; run `ddlbench report` again, or on another machine"
        )
    # This text would otherwise end that element.
    return re.sub("</(script)", r"<\\/\1", done.stdout, flags=re.IGNORECASE)


def _link_headings(blocks: list[Block]) -> list[str]:
    """Gives each section's heading an id, and returns the headings for the table of contents."""
    headings = []

    def with_id(heading: re.Match[str]) -> str:
        headings.append(heading[1])
        return f'<h2 id="section-{len(headings)}">{heading[1]}</h2>'

    for block in blocks:
        block.html = re.sub("<h2>(.*?)</h2>", with_id, block.html)
    return headings


def export(notebook: Path, folder: Path) -> list[str]:
    """Saves each table as CSV and Markdown, and each view of each chart as SVG and PNG.

    Returns the reason for each view that could not be drawn.
    """
    folder.mkdir(parents=True, exist_ok=True)
    problems = []
    for number, (name, block) in enumerate(_exported(notebook), 1):
        stem = file_stem(f"{number:02} {name}")
        try:
            for suffix, content in _files_of(block).items():
                (folder / f"{stem}.{suffix}").write_bytes(content)
        except NoPicture as problem:
            problems.append(str(problem))
    PAINTER.stop()
    return problems


def _exported(notebook: Path) -> Iterator[tuple[str, Block]]:
    """Each table and each view of a chart, with its name."""
    for block in blocks_of(notebook):
        if block.table:
            yield block.table["name"], block
        if block.chart:
            for view in range(len(menu_labels(block.chart)) or 1):
                yield view_name(block.chart, view), Block(chart=only_view(block.chart, view))


def _files_of(block: Block) -> dict[str, bytes]:
    """The contents by suffix."""
    if table := block.table:
        return {"csv": table["csv"].encode(), "md": table["md"].encode()}
    assert block.chart
    svg = PAINTER.as_svg(block.chart)
    return {"svg": svg, "png": PAINTER.as_png(svg, scale=2)}
