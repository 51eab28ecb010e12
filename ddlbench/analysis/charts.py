"""The kinds of Altair chart, given rows of figures."""

from typing import Any

import altair as alt

from ddlbench.analysis.figures import WIDTH, Figure, by_series, in_panels, named, tooltip_of
from ddlbench.analysis.tables import group
from ddlbench.core.data import LayerSummary
from ddlbench.core.records import Record

_STATUSES = {"ok": "#009E73", "running": "#56B4E9", "pending": "#DDDDDD", "diverged": "#CC79A7"}
_STATUSES |= {"failed": "#D55E00", "out_of_memory": "#882255", "timeout": "#E69F00"}
_STATUSES |= {"cancelled": "#999933", "unavailable": "#555555", "unsupported": "#999999"}


def points(
    rows: list[Record],
    title: str,
    subtitle: str,
    y: str,
    x: str = "workers",
    columns: int = 1,
    in_bytes: bool = False,
    y_scale: Any = "linear",
) -> Figure:
    """A `value` with its interval at each `x`. Rows with no series are the ideal line."""
    colour, shape, pick = by_series(rows)
    ticks = alt.Axis(values=sorted({row["x"] for row in rows}), format=",d", grid=False)
    if in_bytes:
        power = "floor(log(datum.value) / log(1024) + 1e-9)"
        unit = f"[' B', ' KiB', ' MiB', ' GiB'][{power}]"
        label = f"datum.value / pow(1024, {power}) + {unit}"
        ticks = alt.Axis(values=[4**n for n in range(1, 17, 3)], labelExpr=label, grid=False)
    across = alt.X(
        "x:Q",
        title=x,
        axis=ticks,
        scale=alt.Scale(type="log", padding=12 if in_bytes else 45, nice=False),
    )
    up = alt.Y("value:Q", title=y, scale=alt.Scale(type=y_scale))
    # Points at one size stand side by side, in pixels.
    for same in group(
        (row for row in rows if "series" in row), lambda row: (row["panel"], row["x"])
    ):
        gap = min(9, (15 if in_bytes else 70) / columns / len(same))
        for place, row in enumerate(same):
            row["shift"] = round(gap * (place - (len(same) - 1) / 2), 1)
    aside: Any = {"xOffset": alt.ExprRef("datum.shift")}
    base = alt.Chart().transform_filter("datum.series").transform_filter(pick)
    base = base.encode(x=across, color=colour)
    dots = base.mark_point(filled=True, size=30 if in_bytes else 70, opacity=1, **aside).add_params(
        pick
    )
    interval = base.transform_filter("isValid(datum.low)").mark_rule(strokeWidth=1.5, **aside)
    layers = [
        base.transform_filter("!datum.note").mark_line(strokeWidth=1, **aside).encode(y=up),
        interval.encode(y=alt.Y("low:Q", title=y), y2="high:Q"),
        dots.encode(y=up, shape=shape, tooltip=[*tooltip_of(y), "note:N"]),
    ]
    if any("series" not in row for row in rows):
        ideal = (
            alt.Chart().transform_filter("!datum.series").encode(x=across, y=up, detail="origin:N")
        )
        layers.insert(0, ideal.mark_line(color="#999999", strokeDash=[4, 4], strokeWidth=1))
    # Panels side by side are there to be compared.
    return in_panels(
        layers, rows, title, subtitle, columns=columns, own_scales="x" + " y" * (columns == 1)
    )


def lines(
    rows: list[Record], title: str, subtitle: str, x: str, y: str | None, columns: int = 1,
    band: str = "95% interval from",
) -> Figure:  # fmt: skip
    """A row is a whole line: lists `x`, `value`, `low` and `high`, and perhaps a `target`."""
    colour, shape, pick = by_series(rows)
    for panel in group(rows, lambda row: row["panel"]):
        # Bands are cut off near the lines: one wide band would flatten all of them.
        least, most = (f(value for row in panel for value in row["value"]) for f in (min, max))
        for row in panel:
            row.update(least=least - (most - least) / 4, most=most + (most - least) / 4)
    base = alt.Chart().transform_filter(pick).encode(color=colour, detail="line:N")
    base = base.encode(x=alt.X("x:Q", title=x, axis=alt.Axis(tickCount=5)))
    line = base.encode(y=alt.Y("value:Q", title=y, scale=alt.Scale(zero=False)))
    legend = alt.Legend(symbolType="stroke", symbolStrokeColor="#333333", symbolSize=400)
    tooltip = [*tooltip_of(y or "value", band), alt.Tooltip("x:Q", title=x, format=",.4~r")]
    target = alt.Chart().transform_filter("isValid(datum.target)")
    layers = [
        base.mark_area(opacity=0.08).encode(y=alt.Y("floor:Q", title=y), y2="ceiling:Q"),
        line.mark_line(strokeWidth=1.4).encode(
            strokeDash=alt.StrokeDash("workers:N", legend=legend)
        ),
        line.mark_point(filled=True, size=22).encode(shape=shape, tooltip=tooltip).add_params(pick),
        target.mark_rule(color="#777777", strokeDash=[2, 2]).encode(y=alt.Y("target:Q", title=y)),
    ]
    figure = in_panels(layers, rows, title, subtitle, columns=columns)
    figure.chart = figure.chart.transform_flatten(
        ["x", "value", "low", "high"]
    ).transform_calculate(
        floor="isValid(datum.low) ? max(datum.low, datum.least) : datum.value",
        ceiling="isValid(datum.high) ? min(datum.high, datum.most) : datum.value",
    )
    return figure


def stacked(rows: list[Record], title: str, subtitle: str, x: str) -> Figure:
    """A bar for each `name`, of the `value` of each `part`."""
    colours = {
        "waiting for data": "#DDCC77",
        "compute": "#332288",
        "communication and idle": "#88CCEE",
    }
    pick = alt.selection_point(name="pick", fields=["part"], bind="legend")
    bars = (
        alt.Chart()
        .transform_filter(pick)
        .mark_bar()
        .encode(
            x=alt.X("value:Q", title=x),
            y=alt.Y("name:N", title=None, sort=None, axis=alt.Axis(labelLimit=260)),
            color=named("part", colours | {"the rest, not split": "#BBBBBB"}, rows),
            order="place:Q",
            tooltip=["name:N", "part:N", alt.Tooltip("value:Q", title=x, format=",.3~r")],
        )
    )
    return in_panels(
        [bars.add_params(pick)], rows, title, subtitle, alt.Step(18), width=WIDTH - 160
    )


def side_by_side(rows: list[Record], title: str, subtitle: str, x: str, y: str) -> Figure:
    """A `value` with its interval for each series, at each of a few named `x`."""
    colour, shape, pick = by_series(rows)
    across = alt.X("x:N", title=x, sort=None, axis=alt.Axis(labelAngle=0))
    aside = alt.XOffset("series:N", sort=None)
    base = alt.Chart().transform_filter(pick).encode(x=across, xOffset=aside, color=colour)
    interval = base.transform_filter("isValid(datum.low)").mark_rule(strokeWidth=1.5)
    dots = base.mark_point(filled=True, size=70, opacity=1).add_params(pick)
    layers = [
        interval.encode(y=alt.Y("low:Q", title=y), y2="high:Q"),
        dots.encode(y=alt.Y("value:Q", title=y), shape=shape, tooltip=tooltip_of(y)),
    ]
    return in_panels(layers, rows, title, subtitle, columns=2, own_scales="y")


def beside(rows: list[Record], title: str, subtitle: str, x: str) -> Figure:
    """For each `name`, a measured `value` with its interval, a `predicted` one, and the `error`."""
    kinds, legend = ["measured", "predicted"], alt.Legend(title=None)
    base = alt.Chart().encode(y=alt.Y("name:N", title=None, sort=None).axis(labelLimit=260))
    marks = (
        base.transform_calculate(measured="datum.value")
        .transform_fold([*kinds], ["kind", "figure"])
        .mark_point(size=70, opacity=1)
        .encode(
            x=alt.X("figure:Q", title=x),
            color=alt.Color("kind:N", legend=legend).scale(range=["#333333", "#D55E00"]),
            fill=alt.Fill("kind:N", legend=legend).scale(range=["#333333", "transparent"]),
            shape=alt.Shape("kind:N", legend=legend).scale(range=["circle", "diamond"]),
            tooltip=[
                *tooltip_of("measured"),
                alt.Tooltip("predicted:Q", format=",.4~r"),
                "error:N",
            ],
        )
    )
    interval = base.transform_filter("isValid(datum.low)").mark_rule(color="#333333")
    width = WIDTH - 160
    errors = base.mark_text(align="left", dx=12).encode(x=alt.value(width), text="error:N")
    layers = [interval.encode(x=alt.X("low:Q", title=x), x2="high:Q"), marks, errors]
    return in_panels(layers, rows, title, subtitle, alt.Step(20), width=width)


def grid(rows: list[Record], title: str, subtitle: str) -> Figure:
    pick = alt.selection_point(name="pick", fields=["status"], bind="legend")
    cells = (
        alt.Chart()
        .transform_filter(pick)
        .mark_rect(stroke="white")
        .encode(
            x=alt.X(
                "x:O", title="repeat", sort=None, axis=alt.Axis(labelAngle=0, labelOverlap=True)
            ),
            y=alt.Y("name:N", title=None, sort=None, axis=alt.Axis(labelLimit=480)),
            color=named("status", _STATUSES, rows),
            tooltip=["name:N", "status:N", "reason:N", "run_id:N"],
        )
    )
    width = min(max(28 * len({row["x"] for row in rows}), 180), WIDTH - 160)
    return in_panels([cells.add_params(pick)], rows, title, subtitle, alt.Step(18), width=width)


def timelines(rows: list[Record], title: str, subtitle: str) -> Figure:
    """Each stage's passes as bars, numbered by batch where there is room."""
    colours = {
        "forward": "#88CCEE",
        "backward": "#DDCC77",
        "recompute": "#44AA99",
        "update": "#882255",
    }
    times = [alt.Tooltip(f"{key}:Q", title=f"{key} (ms)", format=".2f") for key in ("from", "to")]
    pick = alt.selection_point(name="pick", fields=["kind"], bind="legend")
    base = alt.Chart().transform_filter(pick)
    base = base.encode(y=alt.Y("stage:O"), tooltip=["kind:N", "batch:Q", "microbatch:Q", *times])
    bars = base.mark_bar(stroke="white", strokeWidth=0.5).encode(
        x=alt.X("from:Q", title="time (ms)", scale=alt.Scale(nice=False)),
        x2="to:Q",
        color=named("kind", colours, rows),
    )
    labels = base.transform_filter(f"datum.kind != 'update' && datum.share > {12 / WIDTH}")
    labels = labels.transform_calculate(middle="(datum.from + datum.to) / 2").mark_text(fontSize=9)
    layers = [bars.add_params(pick), labels.encode(x="middle:Q", text="batch:N")]
    return in_panels(layers, rows, title, subtitle, alt.Step(26))


def along_the_model(summaries: list[LayerSummary], title: str) -> Figure:
    """Where compute, weights and activations lie, each as its share of the whole model's."""
    layers = [vars(summary) for summary in summaries]
    kinds = {"flops": "compute", "parameters": "weights", "activation_bytes": "activations"}
    rows = [
        {"layer": row["layer"], "name": row["name"], "amount": row[key], "share": row[key] / total}
        | {"panel": what, "what": what, "model": "", "dataset": ""}
        for key, what in kinds.items()
        if (total := sum(row[key] for row in layers))
        for row in layers
    ]
    colours = alt.Scale(domain=list(kinds.values()), range=["#332288", "#882255", "#44AA99"])
    bars = (
        alt.Chart()
        .mark_bar()
        .encode(
            x=alt.X("layer:O", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
            y=alt.Y("share:Q", title="share", axis=alt.Axis(format="%", tickCount=3)),
            color=alt.Color("what:N", legend=None, scale=colours),
            tooltip=[
                "name:N",
                alt.Tooltip("amount:Q", format=","),
                alt.Tooltip("share:Q", format=".1%"),
            ],
        )
    )
    subtitle = "Each layer's share of the whole model's."
    return in_panels([bars], rows, f"Where the work lies: {title}", subtitle, 70, own_scales="y")
