"""The kinds of Altair chart, given rows of figures.

Rows name their `model` and `dataset`, which the selectors pick among, and their `panel`.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import altair as alt

from ddlbench.analysis.report import bundle
from ddlbench.analysis.tables import group
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.records import Record, without_nan

# Okabe and Ito's colours, then Tol's, both made for colour-blind readers. Shapes differ too.
_PALETTE = ["#333333", "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#999933"]
_PALETTE += ["#882255", "#332288", "#44AA99", "#999999"]
_SHAPES = ["circle", "square", "triangle-up", "cross", "diamond", "triangle-down"]
_SHAPES += ["triangle-left", "triangle-right"]
_STATUSES = {"ok": "#009E73", "running": "#56B4E9", "pending": "#DDDDDD", "diverged": "#CC79A7"}
_STATUSES |= {"failed": "#D55E00", "out_of_memory": "#882255", "timeout": "#E69F00"}
_STATUSES |= {"cancelled": "#999933", "unavailable": "#555555", "unsupported": "#999999"}
WIDTH, HEIGHT = 620, 240
SELECTORS = ("model", "dataset")


@dataclass
class Figure:
    """A chart and its rows, kept apart since Altair takes seconds to validate many rows."""

    title: str
    chart: Any
    rows: list[Record]

    def to_dict(self) -> dict[str, Any]:
        return self.chart.to_dict(validate=False) | {"datasets": {"rows": without_nan(self.rows)}}

    def to_altair(self) -> Any:
        """To restyle it, or to `save` it as SVG, PNG or PDF."""
        return self.chart.properties(datasets={"rows": without_nan(self.rows)})

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return bundle(self.to_dict())


def _place(implementation: str) -> int:
    """The same in every report, so an implementation has one colour everywhere."""
    known = list(IMPLEMENTATIONS)
    is_known = implementation in known[: len(_PALETTE)]
    return known.index(implementation) if is_known else zlib.crc32(implementation.encode())


def _by_series(rows: list[Record]) -> tuple[Any, Any, Any]:
    """A colour and a shape for each series, and the selection that its legend makes."""
    series = {row["series"]: row["implementation"] for row in rows if "series" in row}
    names = list(series.values())
    legend = alt.Legend(title=None, labelLimit=260, symbolOpacity=1, symbolLimit=0)
    # Variants of one implementation share its colour, so each takes the next shape.
    places = [_place(name) + names[:i].count(name) for i, name in enumerate(names)]
    colours = [_PALETTE[_place(name) % len(_PALETTE)] for name in names]
    shapes = [_SHAPES[place % len(_SHAPES)] for place in places]
    return (
        alt.Color("series:N", scale=alt.Scale(domain=list(series), range=colours), legend=legend),
        alt.Shape("series:N", scale=alt.Scale(domain=list(series), range=shapes), legend=legend),
        alt.selection_point(name="pick", fields=["series"], bind="legend"),
    )


def _named(field: str, colours: dict[str, str], rows: list[Record]) -> Any:
    used = {name: colour for name, colour in colours.items() if any(r[field] == name for r in rows)}
    scale = alt.Scale(domain=list(used), range=list(used.values()))
    return alt.Color(f"{field}:N", scale=scale, legend=alt.Legend(title=None, labelLimit=260))


def _tooltip(title: str, interval: str = "95% interval from") -> list[Any]:
    figures = {"value": title, "low": interval, "high": "to"}
    numbers = [alt.Tooltip(f"{k}:Q", title=name, format=",.4~r") for k, name in figures.items()]
    return [alt.Tooltip("name:N", title="run"), *numbers, "repeats:Q"]


def _figure(
    layers: list[Any], rows: list[Record], title: str, subtitle: str, height: Any = HEIGHT,
    columns: int = 1, width: Any = None, own_scales: str = "x y",
) -> Figure:  # fmt: skip
    order = {panel: index for index, panel in enumerate(dict.fromkeys(r["panel"] for r in rows))}
    # Numbered, since JupyterLab's Vega-Lite cannot sort panels of layers by another field.
    rows = [row | {"panel": f"{order[row['panel']]:05}\n{row['panel']}"} for row in rows]
    width = width or WIDTH // columns - 25 * (columns > 1)
    header = alt.Header(
        title=None, labelExpr="slice(split(datum.value, '\\n'), 1)", labelFontSize=11,
        labelPadding=4, labelLimit=WIDTH // columns + 20, labelColor="#333333",
    )  # fmt: skip
    panels = alt.Facet("panel:N", header=header)
    layered = alt.layer(*layers, data=alt.NamedData("rows")).properties(width=width, height=height)
    scales: Any = dict.fromkeys(own_scales.split(), "independent")
    chart = layered.facet(panels, columns=columns).resolve_scale(**scales)
    for key in SELECTORS:
        if len(options := list(dict.fromkeys(row[key] for row in rows))) > 1:
            menu = alt.binding_select(options=options, name=f"{key} ")
            chart = chart.add_params(alt.param(name=key, value=rows[0][key], bind=menu))
            chart = chart.transform_filter(f"datum.{key} == {key}")
    heading = alt.Title(title, subtitle=subtitle.split("\n"), anchor="start", offset=10)
    return Figure(title, chart.properties(title=heading), rows)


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
    colour, shape, pick = _by_series(rows)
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
        dots.encode(y=up, shape=shape, tooltip=[*_tooltip(y), "note:N"]),
    ]
    if any("series" not in row for row in rows):
        ideal = (
            alt.Chart().transform_filter("!datum.series").encode(x=across, y=up, detail="origin:N")
        )
        layers.insert(0, ideal.mark_line(color="#999999", strokeDash=[4, 4], strokeWidth=1))
    # Panels side by side are there to be compared.
    return _figure(
        layers, rows, title, subtitle, columns=columns, own_scales="x" + " y" * (columns == 1)
    )


def lines(
    rows: list[Record], title: str, subtitle: str, x: str, y: str | None, columns: int = 1,
    band: str = "95% interval from",
) -> Figure:  # fmt: skip
    """A row is a whole line: lists `x`, `value`, `low` and `high`, and perhaps a `target`."""
    colour, shape, pick = _by_series(rows)
    for panel in group(rows, lambda row: row["panel"]):
        # Bands are cut off near the lines: one wide band would flatten all of them.
        least, most = (f(value for row in panel for value in row["value"]) for f in (min, max))
        for row in panel:
            row.update(least=least - (most - least) / 4, most=most + (most - least) / 4)
    base = alt.Chart().transform_filter(pick).encode(color=colour, detail="line:N")
    base = base.encode(x=alt.X("x:Q", title=x, axis=alt.Axis(tickCount=5)))
    line = base.encode(y=alt.Y("value:Q", title=y, scale=alt.Scale(zero=False)))
    legend = alt.Legend(symbolType="stroke", symbolStrokeColor="#333333", symbolSize=400)
    tooltip = [*_tooltip(y or "value", band), alt.Tooltip("x:Q", title=x, format=",.4~r")]
    target = alt.Chart().transform_filter("isValid(datum.target)")
    layers = [
        base.mark_area(opacity=0.08).encode(y=alt.Y("floor:Q", title=y), y2="ceiling:Q"),
        line.mark_line(strokeWidth=1.4).encode(
            strokeDash=alt.StrokeDash("workers:N", legend=legend)
        ),
        line.mark_point(filled=True, size=22).encode(shape=shape, tooltip=tooltip).add_params(pick),
        target.mark_rule(color="#777777", strokeDash=[2, 2]).encode(y=alt.Y("target:Q", title=y)),
    ]
    figure = _figure(layers, rows, title, subtitle, columns=columns)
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
            color=_named("part", colours | {"the rest, not split": "#BBBBBB"}, rows),
            order="place:Q",
            tooltip=["name:N", "part:N", alt.Tooltip("value:Q", title=x, format=",.3~r")],
        )
    )
    return _figure([bars.add_params(pick)], rows, title, subtitle, alt.Step(18), width=WIDTH - 160)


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
            tooltip=[*_tooltip("measured"), alt.Tooltip("predicted:Q", format=",.4~r"), "error:N"],
        )
    )
    interval = base.transform_filter("isValid(datum.low)").mark_rule(color="#333333")
    width = WIDTH - 160
    errors = base.mark_text(align="left", dx=12).encode(x=alt.value(width), text="error:N")
    layers = [interval.encode(x=alt.X("low:Q", title=x), x2="high:Q"), marks, errors]
    return _figure(layers, rows, title, subtitle, alt.Step(20), width=width)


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
            color=_named("status", _STATUSES, rows),
            tooltip=["name:N", "status:N", "reason:N", "run_id:N"],
        )
    )
    width = min(max(28 * len({row["x"] for row in rows}), 180), WIDTH - 160)
    return _figure([cells.add_params(pick)], rows, title, subtitle, alt.Step(18), width=width)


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
        color=_named("kind", colours, rows),
    )
    labels = base.transform_filter(f"datum.kind != 'update' && datum.share > {12 / WIDTH}")
    labels = labels.transform_calculate(middle="(datum.from + datum.to) / 2").mark_text(fontSize=9)
    layers = [bars.add_params(pick), labels.encode(x="middle:Q", text="batch:N")]
    return _figure(layers, rows, title, subtitle, alt.Step(26))


def along_the_model(layers: list[Record], title: str) -> Figure:
    """Where compute, weights and activations lie, each as its share of the whole model's."""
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
    return _figure([bars], rows, f"Where the work lies: {title}", subtitle, 70, own_scales="y")
