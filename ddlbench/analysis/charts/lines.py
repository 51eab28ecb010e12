"""Draws what happens during a run: one line for each configuration, in a band."""

import math
from collections.abc import Sequence
from typing import TypeVar

import altair as alt

from ddlbench.analysis.figures import (
    ChartRow,
    Figure,
    by_series,
    estimate_tooltip,
    in_panels,
    legend_selection,
    panel_of,
    rounded,
)
from ddlbench.analysis.labels import Label
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.statistics import Estimate

T = TypeVar("T")
#: No line has more points than this, so that the report of a large study stays small.
MOST_POINTS = 40


def in_stretches(items: Sequence[T]) -> list[Sequence[T]]:
    """Consecutive stretches, each of which is to become one point."""
    size = math.ceil(len(items) / MOST_POINTS) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def line(
    label: Label,
    repeats: Sequence[StoredRun],
    xs: Sequence[float],
    estimates: Sequence[Estimate],
    detail: str = "",
) -> ChartRow:
    """A whole line in one row, which is far smaller than a row for each point."""
    first = repeats[0]
    return {
        **panel_of(label, detail),
        "implementation": label.implementation,
        "series": label.series(with_origin=True),
        "name": label.name_with_origin,
        "repeats": len(repeats),
        "workers": label.workers,
        # This keeps apart the lines that share a series, such as those of two unfinished runs.
        "line": f"{first.task.id[-8:]}{first.study}{first.outcome.get('environment_id')}",
        "x": list(xs),
        "value": [rounded(estimate.value) for estimate in estimates],
        "low": [rounded(estimate.low) for estimate in estimates],
        "high": [rounded(estimate.high) for estimate in estimates],
    }


def draw(
    rows: Sequence[ChartRow],
    *,
    title: str,
    subtitle: str,
    x: str,
    y: str | None,
    columns: int = 1,
    low_title: str = "95% interval from",
) -> list[Figure]:
    """One figure, or none if there are no rows. They come from `line`, and may add a `target`."""
    if not rows:
        return []
    colour, shape, pick = by_series(rows)
    pick_workers = legend_selection("workers")
    base = alt.Chart().transform_filter(pick).transform_filter(pick_workers)
    base = base.encode(color=colour, detail=alt.Detail("line:N"))
    base = base.encode(x=alt.X("x:Q", title=x, axis=alt.Axis(tickCount=5)))
    values = base.encode(y=alt.Y("value:Q", title=y, scale=alt.Scale(zero=False)))
    legend = alt.Legend(symbolType="stroke", symbolStrokeColor="#333333", symbolSize=400)
    dashes = alt.StrokeDash("workers:N", legend=legend)
    x_tooltip = alt.Tooltip("x:Q", title=x, format=",.4~r")
    tooltip = [*estimate_tooltip(y or "value", low_title), x_tooltip]
    dots = values.mark_point(filled=True, size=22).encode(shape=shape, tooltip=tooltip)
    target = alt.Chart().transform_filter("isValid(datum.target)")
    layers = [
        base.mark_area(opacity=0.08).encode(y=alt.Y("floor:Q", title=y), y2=alt.Y2("ceiling:Q")),
        values.mark_line(strokeWidth=1.4).encode(strokeDash=dashes).add_params(pick_workers),
        target.mark_rule(color="#777777", strokeDash=[2, 2]).encode(y=alt.Y("target:Q", title=y)),
        dots.add_params(pick),
    ]
    rows = _with_band_limits(rows)
    if any(map(_is_band_cut_off, rows)):
        subtitle += "\nWide bands are cut off. Point at a dot to see its whole range."
    transforms = [
        {"flatten": ["x", "value", "low", "high"]},
        {
            "calculate": "isValid(datum.low) ? max(datum.low, datum.least) : datum.value",
            "as": "floor",
        },
        {
            "calculate": "isValid(datum.high) ? min(datum.high, datum.most) : datum.value",
            "as": "ceiling",
        },
    ]
    return [in_panels(layers, rows, title, subtitle, columns=columns, transforms=transforms)]


def _with_band_limits(rows: Sequence[ChartRow]) -> list[ChartRow]:
    """Bands are cut off near the lines of their panel. One wide band would flatten all of those."""
    values_in: dict[str, list[float]] = {}
    for row in rows:
        values_in.setdefault(row["panel"], []).extend(row["value"])
    limits = {}
    for panel, values in values_in.items():
        margin = (max(values) - min(values)) / 4
        limits[panel] = {"least": min(values) - margin, "most": max(values) + margin}
    return [row | limits[row["panel"]] for row in rows]


def _is_band_cut_off(row: ChartRow) -> bool:
    edges = [edge for edge in (*row["low"], *row["high"]) if edge is not None]
    return any(edge < row["least"] or edge > row["most"] for edge in edges)
