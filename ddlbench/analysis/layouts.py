"""Fits a chart from `in_panels` to a laptop's screen or a phone's. Its text keeps its size."""

import copy
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ddlbench.analysis.views import VegaLite

#: The key under which a chart's `usermeta` says that `in_panels` made it.
OWN_CHART = "ddlbench"
#: The report may shrink a chart by a tenth to fit it in, and its text must stay readable.
FONT_SIZE = 11
_LINE_HEIGHT = 13
#: The usual width of a character at that size, in a wide font.
_CHARACTER_WIDTH = 6.2
_NUMBER_AXIS_WIDTH = 62
#: A column of figures to the right of a panel takes this much room.
_RIGHT_MARGIN = 46
_LEGEND_CHANNELS = ("color", "fill", "shape", "strokeDash")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Lengths are the most characters in a line."""

    title_length: int
    subtitle_length: int
    legend_length: int
    #: This is for the names on the y axis.
    name_length: int
    #: If this is set, the panels stand in one column, and all of the chart is about so wide.
    whole_width: int | None = None


LAPTOP = Layout(title_length=90, subtitle_length=115, legend_length=30, name_length=46)
PHONE = Layout(
    title_length=37, subtitle_length=52, legend_length=48, name_length=22, whole_width=340
)


def is_own(chart: VegaLite) -> bool:
    """A chart that a user made with Altair keeps the layout that they gave it."""
    return OWN_CHART in chart.get("usermeta", {})


def title_of(chart: VegaLite) -> str:
    title = chart.get("title", "")
    text = title.get("text", "") if isinstance(title, dict) else title
    return " ".join(text) if isinstance(text, list) else str(text)


def fitted(original: VegaLite, layout: Layout) -> VegaLite:
    """A chart that is fitted to a laptop can be fitted again, to a phone."""
    # The rows are neither changed nor copied.
    chart = {
        key: part if key == "datasets" else copy.deepcopy(part) for key, part in original.items()
    }
    _wrap_titles(chart, layout)
    name_length = _wrap_names(chart, layout)
    panel = chart["spec"]
    if layout.whole_width:
        chart["columns"] = 1
        left = name_length * _CHARACTER_WIDTH + 12 if name_length else _NUMBER_AXIS_WIDTH
        has_right_margin = any(x.get("value") == "width" for x in _encodings(chart, "x"))
        right = _RIGHT_MARGIN if has_right_margin else 12
        panel["width"] = round(layout.whole_width - left - right)
    _wrap_headings(chart)
    for encoding in _encodings(chart, *_LEGEND_CHANNELS):
        if (legend := encoding.get("legend")) is not None:
            legend["labelExpr"] = _wrapped("datum.label", layout.legend_length)
            legend["labelLimit"] = 0
    chart["config"] = chart.get("config", {}) | _text_and_legends(layout)
    return chart


def _encodings(chart: VegaLite, *channels: str) -> Iterator[dict[str, Any]]:
    for layer in chart["spec"]["layer"]:
        encoding = layer.get("encoding", {})
        yield from (encoding[channel] for channel in channels if channel in encoding)


def _wrap_titles(chart: VegaLite, layout: Layout) -> None:
    heading = chart["title"]
    lines = textwrap.wrap(title_of(chart), layout.title_length, break_on_hyphens=False)
    heading["text"] = lines if len(lines) > 1 else title_of(chart)
    paragraphs = [" ".join(heading["subtitle"])] if layout.whole_width else heading["subtitle"]
    heading["subtitle"] = [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(paragraph, layout.subtitle_length, break_on_hyphens=False)
    ]


def _wrap_names(chart: VegaLite, layout: Layout) -> int:
    """Wraps the names on the y axis, and gives the length of their lines. It is 0 without any."""
    shown = [y for y in _encodings(chart, "y") if y.get("axis", {}) is not None]
    axes = [y for y in shown if y.get("type") == "nominal"]
    names = {str(row.get(y["field"], "")) for y in axes for row in chart["datasets"]["rows"]}
    if not names:
        return 0
    for y in axes:
        label = _wrapped("datum.label", layout.name_length)
        y["axis"] = y.get("axis", {}) | {
            "labelExpr": label,
            "labelLimit": 0,
            "labelLineHeight": _LINE_HEIGHT,
            # Vega would centre only a name's first line on its row.
            "labelOffset": {"expr": f"(1 - length({label})) * {_LINE_HEIGHT / 2}"},
        }
    wrapped = [textwrap.wrap(name, layout.name_length, break_on_hyphens=False) for name in names]
    height = chart["spec"]["height"]
    if isinstance(height, dict):
        height["step"] = max(height["step"], max(map(len, wrapped)) * _LINE_HEIGHT + 5)
    return max((len(line) for lines in wrapped for line in lines), default=0)


def _wrap_headings(chart: VegaLite) -> None:
    """A panel's heading is centred on it. Its first line only numbers the panels."""
    length = math.floor((chart["spec"]["width"] + 20) / _CHARACTER_WIDTH)
    heading = "slice(datum.value, indexof(datum.value, '\\n') + 1)"
    chart["facet"]["header"] |= {"labelExpr": _wrapped(heading, length), "labelLimit": 0}


def _wrapped(text: str, length: int) -> str:
    """A Vega expression for the lines of another. Only a word that fills a line is broken."""
    line = rf"regexp('(.{{1,{length}}})(?:\\s+|$)|(.{{{length}}})', 'g')"
    return rf"split(trim(replace('' + {text}, {line}, '$1$2\n')), '\n')"


def _text_and_legends(layout: Layout) -> dict[str, Any]:
    sizes = {"labelFontSize": FONT_SIZE, "titleFontSize": FONT_SIZE + 1, "titleFontWeight": 400}
    above = {"orient": "top", "direction": "vertical", "offset": 8} if layout.whole_width else {}
    return {
        "axis": sizes,
        "axisX": {"labelSeparation": 10},
        "legend": sizes | above | {"layout": {"top": {"direction": "vertical"}}},
        "text": {"fontSize": FONT_SIZE},
        "title": {"subtitleFontSize": FONT_SIZE + 1, "subtitleColor": "#555555"},
    }
