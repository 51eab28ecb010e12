"""What all charts share: colours, tooltips, panels and selectors.

Rows name their `model` and `dataset`, which the selectors pick among, and their `panel`.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import altair as alt

from ddlbench.analysis.report import bundle
from ddlbench.core.records import Record, without_nan
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

# Okabe and Ito's colours, then Tol's, both made for colour-blind readers. Shapes differ too.
_PALETTE = ["#333333", "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#999933"]
_PALETTE += ["#882255", "#332288", "#44AA99", "#999999"]
_SHAPES = ["circle", "square", "triangle-up", "cross", "diamond", "triangle-down"]
_SHAPES += ["triangle-left", "triangle-right"]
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


def by_series(rows: list[Record]) -> tuple[Any, Any, Any]:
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


def named(field: str, colours: dict[str, str], rows: list[Record]) -> Any:
    used = {name: colour for name, colour in colours.items() if any(r[field] == name for r in rows)}
    scale = alt.Scale(domain=list(used), range=list(used.values()))
    return alt.Color(f"{field}:N", scale=scale, legend=alt.Legend(title=None, labelLimit=260))


def tooltip_of(title: str, interval: str = "95% interval from") -> list[Any]:
    figures = {"value": title, "low": interval, "high": "to"}
    numbers = [alt.Tooltip(f"{k}:Q", title=name, format=",.4~r") for k, name in figures.items()]
    return [alt.Tooltip("name:N", title="run"), *numbers, "repeats:Q"]


def in_panels(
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
