"""Each pipeline stage's passes over time, from the study's traces."""

import altair as alt

from ddlbench.analysis.figures import (
    PANEL_WIDTH,
    ChartRow,
    Figure,
    fixed_colours,
    in_panels,
    legend_selection,
    panel_of,
    rounded,
)
from ddlbench.analysis.labels import Label
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import stored_tasks
from ddlbench.core.outcomes import Outcome
from ddlbench.core.tasks import TraceTask

_COLOURS = {
    "forward": "#88CCEE",
    "backward": "#DDCC77",
    "recompute": "#44AA99",
    "update": "#882255",
}
#: A bar needs this many pixels to show the number of its batch.
_NUMBER_WIDTH = 14


def figures(tables: ResultTables) -> list[Figure]:
    labels = {
        (row.first_run.study_folder, row.config_id): row.label for row in tables.configurations
    }
    rows = []
    for study in dict.fromkeys(run.study_folder for run in tables.runs["stored"]):
        for task, outcome in stored_tasks(study, TraceTask):
            label = labels.get((study, task.config.id))
            if label and outcome.get("timeline"):
                rows += _bars(label, outcome)
    return [_draw(rows)] if rows else []


def _bars(label: Label, trace: Outcome) -> list[ChartRow]:
    panel = panel_of(label, f"{label.name_with_origin}, layout {trace['layout']}")
    duration = max(span["end_seconds"] for span in trace["timeline"])
    return [
        {
            **panel,
            "stage": span["stage"],
            "kind": span["kind"],
            "batch": span["batch"],
            "microbatch": span["microbatch"],
            "from": rounded(1000 * span["start_seconds"]),
            "to": rounded(1000 * span["end_seconds"]),
            "share": rounded((span["end_seconds"] - span["start_seconds"]) / duration),
        }
        for span in trace["timeline"]
    ]


def _draw(rows: list[ChartRow]) -> Figure:
    tooltip: list[str | alt.Tooltip] = [
        "kind:N",
        "batch:Q",
        alt.Tooltip("microbatch:Q", title="micro-batch"),
        alt.Tooltip("from:Q", title="from (ms)", format=".2f"),
        alt.Tooltip("to:Q", title="to (ms)", format=".2f"),
    ]
    pick = legend_selection("kind")
    base = alt.Chart().transform_filter(pick).encode(y=alt.Y("stage:O"), tooltip=tooltip)
    bars = base.mark_bar(stroke="white", strokeWidth=0.5).encode(
        x=alt.X("from:Q", title="time (ms)", scale=alt.Scale(nice=False)),
        x2=alt.X2("to:Q"),
        color=fixed_colours("kind", _COLOURS, rows),
    )
    has_room = f"datum.share * {PANEL_WIDTH} > {_NUMBER_WIDTH}"
    wide = base.transform_filter(f"datum.kind != 'update' && {has_room}")
    numbers = wide.transform_calculate(middle="(datum.from + datum.to) / 2").mark_text()
    return in_panels(
        [bars.add_params(pick), numbers.encode(x="middle:Q", text="batch:N")],
        rows,
        "Each stage's passes over time",
        "Measured in a separate run. Each pass is numbered by its batch.",
        height=alt.Step(26),
    )
