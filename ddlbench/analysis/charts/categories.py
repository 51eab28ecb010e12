"""Draws estimates side by side at a few named places, such as the links of the reference study."""

from collections.abc import Sequence

import altair as alt

from ddlbench.analysis.figures import ChartRow, Figure, by_series, estimate_tooltip, in_panels


def side_by_side(rows: Sequence[ChartRow], title: str, subtitle: str, x: str, y: str) -> Figure:
    """Each row is a `points.point` whose `x` is a name. `x` and `y` are the axes' titles."""
    colour, shape, pick = by_series(rows)
    across = alt.X("x:N", title=x, sort=None, axis=alt.Axis(labelAngle=0))
    offset = alt.XOffset("series:N", sort=None)
    base = alt.Chart().transform_filter(pick).encode(x=across, xOffset=offset, color=colour)
    intervals = base.transform_filter("isValid(datum.low)").mark_rule(strokeWidth=1.5)
    dots = base.mark_point(filled=True, size=70, opacity=1).add_params(pick)
    layers = [
        intervals.encode(y=alt.Y("low:Q", title=y), y2=alt.Y2("high:Q")),
        dots.encode(y=alt.Y("value:Q", title=y), shape=shape, tooltip=estimate_tooltip(y)),
    ]
    return in_panels(layers, rows, title, subtitle, columns=2, shared_axis="x")
