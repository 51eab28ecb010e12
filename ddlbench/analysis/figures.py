"""What all charts share: colours, tooltips, panels and the menu."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import altair as alt

from ddlbench.analysis import interaction, layouts
from ddlbench.analysis.labels import Label, joined
from ddlbench.analysis.outputs import bundle, file_stem
from ddlbench.analysis.views import VIEW, views_in
from ddlbench.analysis.views import ChartRow as ChartRow
from ddlbench.core import script
from ddlbench.core.records import without_nan
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

# Both sets of colours are made for colour-blind readers. The shapes differ too.
_OKABE_AND_ITO = ["#333333", "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"]
_TOL = ["#999933", "#882255", "#332288", "#44AA99", "#999999", "#AA4499", "#EE3377"]
PALETTE = [*_OKABE_AND_ITO, *_TOL]
_SHAPES = [
    "circle",
    "square",
    "triangle-up",
    "cross",
    "diamond",
    "triangle-down",
    "triangle-left",
    "triangle-right",
]
WIDTH = 620
HEIGHT = 240
#: The width of a panel that has the names of configurations on its left.
NARROW_WIDTH = WIDTH - 160
#: In an expression, this is the width of a panel, whichever screen the chart is fitted to.
PANEL_WIDTH = "child_width"


@dataclass
class Figure:
    """A chart and its rows. They are kept apart, because Altair takes seconds to validate rows."""

    title: str
    chart: Any
    rows: list[ChartRow]
    #: If `in_panels` made the chart, this has the model and dataset of each of its views.
    subjects: list[str] | None = None

    def to_dict(self) -> dict[str, Any]:
        chart = self.chart.to_dict(validate=False) | {"datasets": {"rows": without_nan(self.rows)}}
        if self.subjects is None:
            return chart
        interaction.omit_blanks_from_tooltips(chart)
        interaction.follow_the_menu_in_legends(chart)
        chart["usermeta"] = {
            layouts.OWN_CHART: {"subjects": self.subjects},
            "embedOptions": {"downloadFileName": file_stem(self.title)},
        }
        return layouts.fitted(chart, layouts.LAPTOP)

    def to_altair(self) -> Any:
        """The whole Altair chart, which you can restyle, or `save` as SVG, PNG or PDF."""
        return self.chart.properties(datasets={"rows": without_nan(self.rows)})

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return bundle(self.to_dict())


class Panel(TypedDict):
    """Where a row is drawn. The reader chooses among models and datasets in a menu."""

    model: str
    dataset: str
    #: The heading of the panel. It may have several lines.
    panel: str


def panel_of(label: Label, detail: str = "", without: Sequence[str] = ()) -> Panel:
    """The panel of a workload. Workloads that differ only in the settings `without` share one."""
    heading = joined(label.heading(without), detail, separator="\n")
    return Panel(model=label.model, dataset=label.dataset, panel=heading)


def rounded(value: float) -> float:
    """Five significant digits are more than a chart can show, and they keep the report small."""
    return float(f"{value:.5g}")


def _place_in_palette(implementation: str) -> int:
    """This is the same in every report, so an implementation has one colour everywhere."""
    known = list(IMPLEMENTATIONS)[: len(PALETTE)]
    if implementation in known:
        return known.index(implementation)
    if implementation == script.NAME:
        # It always has panels of its own, so it can share a strong colour with another.
        return len(PALETTE) + known.index("ddp")
    others = [name for name in IMPLEMENTATIONS if name not in known]
    if implementation in others:
        # Inference and collectives share a panel with `pytorch` and `horovod`, but with no others.
        free = [place for place, name in enumerate(known) if name not in ("pytorch", "horovod")]
        return len(PALETTE) + free[others.index(implementation) % len(free)]
    return zlib.crc32(implementation.encode())


def by_series(rows: Sequence[ChartRow]) -> tuple[alt.Color, alt.Shape, alt.Parameter]:
    """A colour and a shape for each `series`, and the selection that its legend makes."""
    implementation_of = {row["series"]: row["implementation"] for row in rows if "series" in row}
    implementations = list(implementation_of.values())
    colours = []
    shapes = []
    for index, implementation in enumerate(implementations):
        place = _place_in_palette(implementation)
        colours.append(PALETTE[place % len(PALETTE)])
        # The variants of one implementation share its colour, so each takes the next shape.
        earlier_variants = implementations[:index].count(implementation)
        shapes.append(_SHAPES[(place + earlier_variants) % len(_SHAPES)])
    series = list(implementation_of)
    legend = alt.Legend(title=None, symbolOpacity=1, symbolLimit=0)
    return (
        alt.Color("series:N", scale=alt.Scale(domain=series, range=colours), legend=legend),
        alt.Shape("series:N", scale=alt.Scale(domain=series, range=shapes), legend=legend),
        legend_selection("series"),
    )


def legend_selection(field: str) -> alt.Parameter:
    """Layers that filter by this show only the entries that the reader clicks in the legend."""
    return alt.selection_point(name=f"pick_{field}", fields=[field], bind="legend")


def fixed_colours(field: str, colours: Mapping[str, str], rows: Sequence[ChartRow]) -> alt.Color:
    """The legend lists only the values that occur."""
    present = {row[field] for row in rows}
    used = {value: colour for value, colour in colours.items() if value in present}
    scale = alt.Scale(domain=list(used), range=list(used.values()))
    return alt.Color(f"{field}:N", scale=scale, legend=alt.Legend(title=None))


def estimate_tooltip(title: str, low_title: str = "95% interval from") -> list[Any]:
    """For rows that have a `name`, `value`, `low`, `high` and `repeats`."""
    titles = {"value": title, "low": low_title, "high": "to"}
    numbers = [
        alt.Tooltip(f"{field}:Q", title=words, format=",.4~r") for field, words in titles.items()
    ]
    return [alt.Tooltip("name:N", title="run"), *numbers, alt.Tooltip("repeats:Q")]


def with_upper_ends(rows: Sequence[ChartRow], reach: float = 2) -> list[ChartRow]:
    """Gives each interval the `upper` end to which it is drawn: `reach` times the largest value.

    The interval of two repeats can be many times its value, and would flatten its whole panel.
    """
    largest: dict[str, float] = {}
    for row in rows:
        largest[row["panel"]] = max(largest.get(row["panel"], 0), abs(row["value"]))
    return [
        row | {"upper": min(row["high"], reach * largest[row["panel"]])}
        if "high" in row
        else dict(row)
        for row in rows
    ]


def interval_dashes() -> Any:
    """The `strokeDash` of intervals that are drawn to their `upper` end."""
    return alt.ExprRef("datum.upper < datum.high ? [2, 2] : [1, 0]")


def cut_off_remark(rows: Sequence[ChartRow]) -> str | None:
    """What a subtitle must say about rows from `with_upper_ends`."""
    is_cut_off = any(row["upper"] < row["high"] for row in rows if "upper" in row)
    return "A dotted interval is cut off." if is_cut_off else None


def in_panels(
    layers: list[Any],
    rows: Sequence[ChartRow],
    title: str,
    subtitle: str,
    *,
    height: int | alt.Step = HEIGHT,
    width: int | None = None,
    columns: int = 1,
    shared_axis: Literal["x", "y"] | None = None,
    transforms: Sequence[Any] = (),
) -> Figure:
    """Draws the layers once for each `panel`. Panels have their own scales unless told not to.

    `transforms` are applied to the rows before any layer gets them.
    """
    views = views_in(rows, has_row_names=isinstance(height, alt.Step))
    placed = sorted((place, number) for number, view in enumerate(views) for place in view.rows)
    # The panels are numbered, because JupyterLab's Vega-Lite cannot sort them by another field.
    panels = dict.fromkeys(row["panel"] for row in rows)
    numbered = {panel: f"{number:05}\n{panel}" for number, panel in enumerate(panels)}
    shown = [
        rows[place] | {"panel": numbered[rows[place]["panel"]], VIEW: number}
        for place, number in placed
    ]
    header = alt.Header(
        title=None,
        labelExpr="slice(split(datum.value, '\\n'), 1)",
        labelFontSize=layouts.FONT_SIZE,
        labelPadding=4,
        labelColor="#333333",
    )
    gap = 25 if columns > 1 else 0
    parameters = []
    if len(views) > 1:
        labels = [view.label for view in views]
        menu = alt.binding_select(options=list(range(len(views))), labels=labels, name="Show ")
        parameters.append(alt.param(name=VIEW, value=0, bind=menu).param)
        transforms = [alt.FilterTransform(f"datum.{VIEW} == {VIEW}"), *transforms]
    scales: Any = {axis: "independent" for axis in ("x", "y") if axis != shared_axis}
    # Each of Altair's chained methods would copy all the layers, which takes seconds in a report.
    chart = alt.FacetChart(
        data=alt.NamedData("rows"),
        spec=alt.LayerChart(layer=layers, width=width or WIDTH // columns - gap, height=height),
        facet=alt.Facet("panel:N", header=header),
        columns=columns,
        resolve=alt.Resolve(scale=scales),
        params=parameters,
        transform=list(transforms),
        title=alt.Title(title, subtitle=subtitle.split("\n"), anchor="start", offset=10),
    )
    return Figure(title, chart, shown, [view.subject for view in views])
