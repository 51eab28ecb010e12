"""One cell for each planned run, coloured by its status."""

import altair as alt

from ddlbench.analysis.figures import (
    NARROW_WIDTH,
    ChartRow,
    Figure,
    Panel,
    fixed_colours,
    in_panels,
    legend_selection,
)
from ddlbench.analysis.labels import bracketed, describe, differing
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.runs_table import split, split_runs
from ddlbench.core.options import COLLECTIVES, Role

_COLOURS = {
    "ok": "#009E73",
    "disturbed": "#F0E442",
    "running": "#56B4E9",
    "pending": "#DDDDDD",
    "diverged": "#CC79A7",
    "failed": "#D55E00",
    "out_of_memory": "#882255",
    "timeout": "#E69F00",
    "cancelled": "#999933",
    "unavailable": "#555555",
    "unsupported": "#999999",
}


def figures(tables: ResultTables) -> list[Figure]:
    rows = []
    for panel in split(tables.runs, "model", "dataset", "synthetic"):
        for runs in split_runs(panel, "implementation", "workers"):
            rows += _cells(runs)
    return [_draw(rows)] if rows else []


def _cells(runs: list[StoredRun]) -> list[ChartRow]:
    """The runs of one implementation and size get a line for each way in which they differ."""
    configs = [run.config for run in runs]
    settings = differing(configs, Role.WORKLOAD, Role.VARIANT, Role.SIZED_VARIANT)
    has_several_studies = len({run.study for run in runs}) > 1
    has_several_nodes = len({run.node for run in runs}) > 1
    rows: list[ChartRow] = []
    for run in runs:
        name = bracketed(
            f"{run.config.implementation} on {run.config.workers}",
            f"study {run.study}" if has_several_studies else None,
            f"node {run.node}" if has_several_nodes and run.node else None,
            describe(run.config, settings),
        )
        rows.append(
            {
                **_panel_of(run),
                "name": name,
                "x": run.task.repeat,
                "status": "disturbed" if run.disturbance and run.status == "ok" else run.status,
                "reason": run.reason or run.disturbance or "",
                "run_id": run.task.id,
            }
        )
    return rows


def _panel_of(run: StoredRun) -> Panel:
    if run.config.phase == COLLECTIVES:
        return Panel(model=COLLECTIVES, dataset="", panel=COLLECTIVES)
    return Panel(model=run.model, dataset=run.dataset_label, panel=run.subject)


def _draw(rows: list[ChartRow]) -> Figure:
    pick = legend_selection("status")
    cells = alt.Chart().transform_filter(pick).mark_rect(stroke="white").add_params(pick)
    cells = cells.encode(
        x=alt.X("x:O", title="repeat", sort=None, axis=alt.Axis(labelAngle=0, labelOverlap=True)),
        y=alt.Y("name:N", title=None, sort=None),
        color=fixed_colours("status", _COLOURS, rows),
        tooltip=[alt.Tooltip("name:N", title="run"), "status:N", "reason:N", "run_id:N"],
    )
    repeats = len({row["x"] for row in rows})
    return in_panels(
        [cells],
        rows,
        "Every planned run",
        "Point at a cell to see why a run did not finish.",
        height=alt.Step(18),
        width=min(max(28 * repeats, 180), NARROW_WIDTH),
    )
