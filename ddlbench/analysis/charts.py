"""The Altair charts. An implementation has one colour everywhere."""

from typing import Any

import altair as alt

from ddlbench.analysis.statistics import Estimate
from ddlbench.analysis.summary import Pool, Workload
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.records import Record, without_nan

# Okabe and Ito's palette for colour-blind readers, with a darker stand-in for its yellow.
_PALETTE = ["#333333", "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#999933"]
COLOURS = dict(zip(IMPLEMENTATIONS, _PALETTE, strict=True))
_SHAPES = ["circle", "square", "triangle-up", "cross", "diamond", "triangle-down"]
_SHAPES += ["triangle-left", "triangle-right"]
WIDTH, HEIGHT = 620, 280


def _chart(rows: list[Record]) -> Any:
    """Inline values have no row limit."""
    return alt.Chart(alt.Data(values=without_nan(rows)))


def _title(text: str, *subtitle: str) -> Any:
    return alt.Title(text, subtitle=list(filter(None, subtitle)), anchor="start", limit=WIDTH + 200)


def point(pool: Pool, estimate: Estimate, **more: Any) -> Record:
    about = {"series": pool.series, "name": pool.name, "workers": pool["workers"]}
    about |= {"implementation": pool["implementation"], "repeats": len(pool.runs)}
    return about | estimate._asdict() | {"note": pool.caveat or ""} | more


def _by_series(rows: list[Record]) -> tuple[Any, Any]:
    """A colour and a shape for each series, and a legend that picks series out when clicked."""
    series = {row["series"]: row["implementation"] for row in rows}
    names, legend = list(series.values()), alt.Legend(title=None, labelLimit=300, symbolOpacity=1)
    # Variants of one implementation share its colour, so each takes the next shape.
    places = [list(COLOURS).index(name) + names[:i].count(name) for i, name in enumerate(names)]
    colours = alt.Scale(domain=list(series), range=[COLOURS[name] for name in names])
    shapes = alt.Scale(domain=list(series), range=[_SHAPES[p % len(_SHAPES)] for p in places])
    return (
        alt.Color("series:N", scale=colours, legend=legend),
        alt.Shape("series:N", scale=shapes, legend=legend),
    )


def _tooltip(title: str, form: str) -> list[Any]:
    figures = {"value": title, "low": "95% interval from", "high": "to"}
    numbers = [alt.Tooltip(f"{key}:Q", title=name, format=form) for key, name in figures.items()]
    return [alt.Tooltip("name:N", title="run"), *numbers, "repeats:Q"]


def against_workers(
    rows: list[Record], title: str, subtitle: str, axis: str, ideal: bool = False
) -> Any:
    colour, shape = _by_series(rows)
    pick = alt.selection_point(name="pick", fields=["series"], bind="legend")
    x = alt.X(
        "workers:O", title="workers", axis=alt.Axis(labelAngle=0), scale=alt.Scale(paddingInner=0.6)
    )
    base = _chart(rows).encode(
        x=x,
        xOffset=alt.XOffset("series:N", sort=list(dict.fromkeys(row["series"] for row in rows))),
        color=colour,
        opacity=alt.when(pick).then(alt.value(1)).otherwise(alt.value(0.1)),
    )
    y = alt.Y("value:Q", title=axis)
    tooltip = [*_tooltip(axis, ",.4~r"), "note:N"]
    points = base.mark_point(filled=True, size=80).encode(y=y, shape=shape, tooltip=tooltip)
    layers = [
        base.transform_filter("!datum.note").mark_line(strokeWidth=1).encode(y=y),
        base.mark_rule(strokeWidth=2).encode(y=alt.Y("low:Q", title=axis), y2="high:Q"),
        points.add_params(pick),
    ]
    if ideal:
        sizes = [{"workers": n, "value": n} for n in sorted({row["workers"] for row in rows})]
        line = _chart(sizes).mark_line(color="#999999", strokeDash=[4, 4], strokeWidth=1)
        layers.insert(0, line.encode(x=x, y=y))
    chart = alt.layer(*layers, title=_title(title, subtitle))
    return chart.properties(width=WIDTH, height=HEIGHT)


def curves(rows: list[Record], workload: Workload) -> Any:
    """The held-out score against training time, and against epochs."""
    colour, shape = _by_series(rows)
    pick = alt.selection_point(name="pick", fields=["series"], bind="legend")
    metric, target = workload["metric"], workload["target"]
    form = ".1~%" if metric == "accuracy" else ".3~r"
    values = [row["value"] for row in rows] + ([] if target is None else [target])
    margin = (max(values) - min(values)) / 10 or 0.01
    top = min(max(values) + margin, 1) if metric == "accuracy" else max(values) + margin
    scale = alt.Scale(domain=[min(values) - margin, top], nice=False)
    y: Record = {"title": f"held-out {metric}", "scale": scale, "axis": alt.Axis(format=form)}

    def panel(field: str, title: str) -> Any:
        def faded(strength: float) -> Any:
            return alt.when(pick).then(alt.value(strength)).otherwise(alt.value(strength / 12))

        base = _chart(rows).encode(
            x=alt.X(f"{field}:Q", title=title), color=colour, detail="name:N"
        )
        line = base.encode(y=alt.Y("value:Q", **y), opacity=faded(1))
        tooltip = [*_tooltip(metric, form), alt.Tooltip(f"{field}:Q", format=".3~r")]
        layers = [
            base.mark_area(clip=True).encode(
                y=alt.Y("low:Q", **y), y2="high:Q", opacity=faded(0.07)
            ),
            line.mark_line(strokeWidth=1.5).encode(strokeDash=alt.StrokeDash("workers:N")),
            line.mark_point(filled=True).encode(shape=shape, tooltip=tooltip),
        ]
        if target is not None:
            rule = _chart([{"value": target}]).mark_rule(color="#777777", strokeDash=[2, 2])
            layers.append(rule.encode(y=alt.Y("value:Q", **y)))
        return alt.layer(*layers).properties(width=WIDTH // 2 - 20, height=HEIGHT)

    subtitle = "Means of the repeats, with 95% bands." + " The dotted line is the target." * (
        target is not None
    )
    panels = panel("seconds", "training time (s)"), panel("epoch", "epochs")
    title = _title(f"Learning curves: {workload.title}", subtitle)
    return alt.hconcat(*panels, title=title).add_params(pick)


def timeline(spans: list[Record], title: str, subtitle: str) -> Any:
    """Each stage's passes as bars, numbered by batch."""
    whole = max(span["end_seconds"] for span in spans)
    rows = [s | {"from": s["start_seconds"] * 1000, "to": s["end_seconds"] * 1000} for s in spans]
    colours = {
        "forward": "#88CCEE",
        "backward": "#DDCC77",
        "recompute": "#44AA99",
        "update": "#882255",
    }
    colours = {kind: c for kind, c in colours.items() if any(s["kind"] == kind for s in spans)}
    times = [alt.Tooltip(f"{key}:Q", title=f"{key} (ms)", format=".2f") for key in ("from", "to")]
    base = _chart(rows).encode(
        y=alt.Y("stage:O"), tooltip=["kind:N", "batch:Q", "microbatch:Q", *times]
    )
    bars = base.mark_bar(stroke="white", strokeWidth=0.5).encode(
        x=alt.X("from:Q", title="time (ms)", scale=alt.Scale(nice=False)),
        x2="to:Q",
        color=alt.Color(
            "kind:N",
            title=None,
            scale=alt.Scale(domain=list(colours), range=list(colours.values())),
        ),
    )
    is_wide = f"datum.kind != 'update' && datum.to - datum.from > {whole * 1000 * 12 / WIDTH}"
    text = {"middle": "(datum.from + datum.to) / 2", "label": f"{is_wide} ? datum.batch : ''"}
    labels = (
        base.transform_calculate(**text).mark_text(fontSize=9).encode(x="middle:Q", text="label:N")
    )
    chart = alt.layer(bars, labels, title=_title(title, subtitle))
    return chart.properties(width=WIDTH, height=alt.Step(30))


def along_the_model(layers: list[Record], title: str) -> Any:
    """Where compute, weights and activations lie, each as its share of the whole model's."""
    kinds = {"flops": "compute", "parameters": "weights", "activation_bytes": "activations"}
    rows = [
        {
            "layer": row["layer"],
            "name": row["name"],
            "what": what,
            "amount": row[key],
            "share": row[key] / total,
        }
        for key, what in kinds.items()
        if (total := sum(row[key] for row in layers))
        for row in layers
    ]
    order = list(kinds.values())
    colours = alt.Scale(domain=order, range=["#332288", "#882255", "#44AA99"])
    amounts = [alt.Tooltip("amount:Q", format=","), alt.Tooltip("share:Q", format=".1%")]
    bars = _chart(rows).mark_bar()
    chart = bars.encode(
        x=alt.X("layer:O", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
        y=alt.Y("share:Q", title="share", axis=alt.Axis(format="%", tickCount=3)),
        row=alt.Row("what:N", title=None, sort=order),
        color=alt.Color("what:N", legend=None, scale=colours),
        tooltip=["name:N", *amounts],
    )
    heading = _title(f"Where the work lies: {title}")
    return chart.properties(width=WIDTH, height=70, title=heading).resolve_scale(y="independent")
