"""Draws one estimate for each configuration, with its interval, usually against the workers."""

import math
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, Literal

import altair as alt

from ddlbench.analysis.estimates import EstimateRow
from ddlbench.analysis.figures import (
    PANEL_WIDTH,
    ChartRow,
    Figure,
    by_series,
    cut_off_remark,
    estimate_tooltip,
    in_panels,
    interval_dashes,
    panel_of,
    rounded,
    with_upper_ends,
)
from ddlbench.analysis.labels import joined
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.views import views_in

GEOMETRIC_MEANS = "Geometric means of the repeats, with 95% intervals."
#: An axis has a tick for each x, unless there are more than this.
_MOST_TICKS = 12
#: Points at the same x stand at most this many pixels apart.
_WIDEST_GAP = 9
_X_PADDING = 38


def point(row: EstimateRow, scale: float = 1, detail: str = "", **changes: object) -> ChartRow:
    """A row of the estimates table as a point at its number of workers, in its workload's panel.

    `scale` converts its unit, `detail` is a second line for the panel's heading, and `changes`
    replace any of the fields.
    """
    return {
        **panel_of(row.label, detail),
        "implementation": row.implementation,
        "series": row.label.series(with_origin=True),
        "name": row.label.name_with_origin,
        "repeats": row.finished,
        "x": row.workers,
        "value": rounded(row.value * scale),
        "low": rounded(row.low * scale),
        "high": rounded(row.high * scale),
        # A point that has a note is not joined to the others of its series.
        "note": row.caveat or "",
        **changes,
    }


def ideal_line(
    workload: ResultTables,
    rows: Sequence[EstimateRow],
    detail: str,
    ideal: Callable[[EstimateRow, float], float],
) -> list[ChartRow]:
    """Ideal scaling beside these rows. `ideal` is given a reference's rate and the ideal speed-up.

    There is one such line only if all the rows are measured from the same number of workers.
    """
    values = {}
    starts = set()
    for row in rows:
        if reference := workload.reference_of(row):
            starts.add(reference.workers)
            values[row.workers] = ideal(reference, row.workers / reference.workers)
    if len(starts) != 1 or len(values) < 2:
        return []
    label = workload.label
    return [
        {**panel_of(label, detail), "origin": label.origin, "x": workers, "value": value}
        for workers, value in values.items()
    ]


def draw(
    rows: Sequence[ChartRow],
    *,
    title: str,
    y: str,
    x: str = "workers",
    subtitle: str = GEOMETRIC_MEANS,
    columns: int = 1,
    x_is_bytes: bool = False,
    y_scale: Literal["linear", "log"] = "linear",
    y_from_zero: bool = True,
) -> list[Figure]:
    """One figure, or none if there are no rows. They come from `point` and `ideal_line`."""
    if not rows:
        return []
    # A logarithmic axis has room for the whole of any interval.
    rows = _spread_out(with_upper_ends(rows, reach=math.inf if y_scale == "log" else 2))
    places = len({row["x"] for row in rows})
    is_crowded = places > 2 * _MOST_TICKS
    colour, shape, pick = by_series(rows)
    across = x_axis(rows, x, x_is_bytes)
    up = alt.Y("value:Q", title=y, scale=alt.Scale(zero=y_from_zero))
    if y_scale == "log":
        up = up.scale(type="log")
        is_power_of_ten = "abs(log(datum.value) / LN10 - round(log(datum.value) / LN10)) < 1e-9"
        up = up.axis(ticks=False, gridOpacity=alt.ExprRef(f"{is_power_of_ten} ? 1 : 0.3"))
    # The points at one x take up to half of the room that each x has.
    room = f"min({PANEL_WIDTH} / {2 * places}, {2 * _X_PADDING - _WIDEST_GAP})"
    gap = f"min({_WIDEST_GAP}, {room} / datum.neighbours)"
    shifted: Any = {"xOffset": alt.ExprRef(f"datum.shift * {gap}")}

    base = alt.Chart().transform_filter("datum.series").transform_filter(pick)
    base = base.encode(x=across, color=colour)
    joins = base.transform_filter("!datum.note").mark_line(strokeWidth=1, **shifted)
    intervals = base.transform_filter("isValid(datum.low)")
    intervals = intervals.mark_rule(
        strokeWidth=0.6 if is_crowded else 1.5, strokeDash=interval_dashes(), **shifted
    )
    dots = base.mark_point(
        filled=True, size=30 if x_is_bytes or is_crowded else 70, opacity=1, **shifted
    )
    tooltip = [*estimate_tooltip(y), alt.Tooltip("note:N")]
    if x != "workers":  # A run's name already says how many workers it has.
        tooltip.insert(1, alt.Tooltip("x:Q", title=f"{x} (bytes)" if x_is_bytes else x, format=","))
    layers = [
        joins.encode(y=up),
        intervals.encode(y=alt.Y("low:Q", title=y), y2=alt.Y2("upper:Q")),
        dots.add_params(pick).encode(y=up, shape=shape, tooltip=tooltip),
    ]

    remarks = [cut_off_remark(rows)]
    if any("series" not in row for row in rows):
        ideal = alt.Chart().transform_filter("!datum.series")
        ideal = ideal.encode(x=across, y=up, detail=alt.Detail("origin:N"))
        layers.insert(0, ideal.mark_line(color="#999999", strokeDash=[4, 4], strokeWidth=1))
        remarks.append("The dashed line is ideal scaling.")
    if any(row.get("note") for row in rows):
        remarks.append("Some points are not ranked; their tooltips say why.")
    subtitle = joined(subtitle, joined(*remarks, separator=" "), separator="\n")
    # Panels that stand side by side are there to be compared, so they share their y axis.
    shared_axis: Literal["y"] | None = "y" if columns > 1 else None
    return [in_panels(layers, rows, title, subtitle, columns=columns, shared_axis=shared_axis)]


def _spread_out(rows: Sequence[ChartRow]) -> list[ChartRow]:
    """Gives points at the same x a `shift` among their `neighbours`, so that none hides another."""
    copies = [dict(row) for row in rows]
    for view in views_in(copies):
        by_place: dict[tuple[str, float], list[ChartRow]] = {}
        for row in view.rows.values():
            if "series" in row:
                by_place.setdefault((row["panel"], row["x"]), []).append(row)
        for neighbours in by_place.values():
            middle = (len(neighbours) - 1) / 2
            for index, row in enumerate(neighbours):
                row.update(shift=index - middle, neighbours=len(neighbours))
    return copies


def x_axis(rows: Sequence[ChartRow], title: str, is_bytes: bool) -> alt.X:
    xs = sorted({row["x"] for row in rows})
    if is_bytes:
        sizes = [4**n for n in range(1, 20) if xs[0] <= 4**n <= xs[-1]] or xs
        power = "floor(log(datum.value) / log(1024) + 1e-9)"
        unit = f"[' B', ' KiB', ' MiB', ' GiB'][{power}]"
        label = f"datum.value / pow(1024, {power}) + {unit}"
        axis = alt.Axis(values=sizes[:: len(sizes) // 5 + 1], labelExpr=label, grid=False)
        return alt.X("x:Q", title=title, axis=axis).scale(type="log", padding=12, nice=False)
    axis = alt.Axis(format=",.6~r", grid=False, labelOverlap="greedy")
    if len(xs) <= _MOST_TICKS:
        axis.values = xs
    else:
        axis.tickCount = 6
    is_evenly_spaced = len(xs) > _MOST_TICKS and median(xs) > xs[-1] / 3
    kind: Literal["linear", "log"] = "linear" if is_evenly_spaced or xs[0] <= 0 else "log"
    # All panels have this domain. One with a single x would otherwise pile every tick on it.
    domain = [xs[0], xs[-1]]
    scale = alt.Scale(type=kind, domain=domain, padding=_X_PADDING, nice=False)
    return alt.X("x:Q", title=title, axis=axis, scale=scale)
