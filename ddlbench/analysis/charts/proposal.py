"""A proposal's speed-up and efficiency against the devices. Predicted sizes are hollow."""

from collections.abc import Callable, Sequence
from typing import Literal

import altair as alt

from ddlbench.analysis.charts.points import x_axis
from ddlbench.analysis.figures import (
    PALETTE,
    ChartRow,
    Figure,
    cut_off_remark,
    in_panels,
    interval_dashes,
    panel_of,
    rounded,
    with_upper_ends,
)
from ddlbench.analysis.labels import counted, joined
from ddlbench.analysis.proposal.sizes import Scaling, Size
from ddlbench.analysis.statistics import Estimate

_COLOURS = {"measured": PALETTE[1], "predicted": PALETTE[2]}
_GREY = "#777777"


def figures(scalings: Sequence[Scaling], threshold: float) -> list[Figure]:
    with_sizes = [it for it in scalings if len(it.sound) + len(it.predicted) > 1]
    if not with_sizes:
        return []
    speed_ups = [row for it in with_sizes for row in _rows(it, threshold, _speed_up)]
    efficiencies = [row for it in with_sizes for row in _rows(it, threshold, _efficiency)]
    return [
        _draw(speed_ups, threshold, "Speed-up against devices", "speed-up (times)", "log"),
        _draw(efficiencies, threshold, "Efficiency against devices", "share of ideal speed-up (%)"),
    ]


def _speed_up(size: Size) -> Estimate:
    assert size.speed_up
    return size.speed_up


def _efficiency(size: Size) -> Estimate:
    assert size.efficiency
    return size.efficiency.times(100)


def _rows(
    scaling: Scaling, threshold: float, measure: Callable[[Size], Estimate]
) -> list[ChartRow]:
    smallest = scaling.sound[0].config.workers
    panel = panel_of(scaling.workload.label, f"against {counted(smallest, 'device')}")
    rows: list[ChartRow] = []
    for size in [*scaling.sound, *scaling.predicted]:
        assert size.efficiency
        estimate = measure(size)
        ideal = estimate.value / size.efficiency.value
        rows.append(
            {
                **panel,
                "source": "measured" if size.row else "predicted",
                "name": size.name,
                "nodes": size.config.nodes,
                "x": size.config.workers,
                "value": rounded(estimate.value),
                "low": rounded(estimate.low),
                "high": rounded(estimate.high),
                "ideal": rounded(ideal),
                "wanted": rounded(ideal * threshold),
            }
        )
    return rows


def _draw(
    rows: list[ChartRow],
    threshold: float,
    title: str,
    y: str,
    y_scale: Literal["linear", "log"] = "linear",
) -> Figure:
    rows = with_upper_ends(rows)
    sources = list(dict.fromkeys(row["source"] for row in rows))
    scale = alt.Scale(domain=sources, range=[_COLOURS[it] for it in sources])
    colour = alt.Color("source:N", scale=scale, legend=alt.Legend(title=None, symbolOpacity=1))
    # With both axes logarithmic, ideal scaling is a straight line.
    up = alt.Scale(type="log", base=2, nice=False, padding=10) if y_scale == "log" else alt.Scale()
    base = alt.Chart().encode(x=x_axis(rows, "devices", is_bytes=False))
    values = base.encode(y=alt.Y("value:Q", title=y, scale=up), color=colour)
    tooltip = [
        alt.Tooltip("name:N", title="configuration"),
        alt.Tooltip("source:N"),
        alt.Tooltip("nodes:Q"),
        alt.Tooltip("x:Q", title="devices"),
        alt.Tooltip("value:Q", title=y, format=",.3~r"),
    ]
    is_measured = "datum.source == 'measured'"
    intervals = base.transform_filter("isValid(datum.low)").encode(color=colour)
    layers = [
        base.mark_line(color=_GREY, strokeDash=[4, 4], strokeWidth=1).encode(
            y=alt.Y("ideal:Q", title=y)
        ),
        base.mark_line(color=_GREY, strokeDash=[1, 3], strokeWidth=1.5).encode(
            y=alt.Y("wanted:Q", title=y)
        ),
        values.transform_filter(is_measured).mark_line(strokeWidth=1.5),
        intervals.mark_rule(strokeWidth=1.5, strokeDash=interval_dashes()).encode(
            y=alt.Y("low:Q", title=y), y2=alt.Y2("upper:Q")
        ),
        values.transform_filter(is_measured)
        .mark_point(filled=True, size=70, opacity=1)
        .encode(tooltip=tooltip),
        values.transform_filter(f"!({is_measured})")
        .mark_point(fill="white", size=70, opacity=1)
        .encode(tooltip=tooltip),
    ]
    subtitle = joined(
        f"The dashed line is ideal scaling, and the dotted line {100 * threshold:g}% of it.",
        "Measured sizes have 95% intervals.",
        "Hollow points are predictions, with their likely ranges." if len(sources) > 1 else None,
        cut_off_remark(rows),
        separator="\n",
    )
    return in_panels(layers, rows, title, subtitle)
