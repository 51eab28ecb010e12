"""A step's time, split into waiting for data, compute, and communication and idling."""

from statistics import mean
from typing import NamedTuple

import altair as alt

from ddlbench.advisor.measurements import read_layers
from ddlbench.advisor.passes import RECOMPUTATION
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import compute_time
from ddlbench.analysis.estimates import EstimateRow
from ddlbench.analysis.figures import (
    NARROW_WIDTH,
    ChartRow,
    Figure,
    fixed_colours,
    in_panels,
    legend_selection,
    panel_of,
    rounded,
)
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.core import records
from ddlbench.core.tasks import RunTask
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

_WAIT = "waiting for data"
_COMPUTE = "compute"
_COMMUNICATION = "communication and idle"
_UNSPLIT = "the rest, not split"
_RECOMPUTATION = "recomputation"
_COLOURS = {
    _WAIT: "#DDCC77",
    _COMPUTE: "#332288",
    _RECOMPUTATION: "#AA4499",
    _COMMUNICATION: "#88CCEE",
    _UNSPLIT: "#BBBBBB",
}
_SUBTITLE = (
    "The mean of the workers. Compute comes from the layer profile, scaled to fit any baseline.\n"
    "The wait for data is timed on the workers that read the inputs.\n"
    "The remainder is communication, idling and the profile's error."
)
_SUBTITLE_WITHOUT_PROFILE = "The wait for data is timed on the workers that read the inputs."


def figures(tables: ResultTables) -> list[Figure]:
    rows: list[ChartRow] = []
    for workload in tables.workloads:
        scale = _profile_scale(workload)
        for row in workload.configurations:
            parts = _seconds_by_part(row, workload.repeats(row), scale)
            rows += [
                {
                    **panel_of(row.label),
                    "name": row.label.name_with_origin,
                    "part": part,
                    "place": place,
                    "value": rounded(1000 * seconds),
                }
                for place, (part, seconds) in enumerate(parts.items())
            ]
    return [_draw(rows)] if rows else []


def _profile_scale(workload: ResultTables) -> float:
    """Layers that are timed alone run faster than they do in a whole step.

    The baseline only waits for data and computes, so it shows by how much.
    """
    if not workload.baselines:
        return 1.0
    baseline = min(workload.baselines, key=lambda row: row.first_run.config.recomputes)
    profiled = _profiled_seconds(baseline)
    measured = _work_and_wait(workload.repeats(baseline))
    if not profiled or not measured:
        return 1.0
    work, _ = measured
    return work / sum(profiled)


def _seconds_by_part(row: EstimateRow, repeats: list[StoredRun], scale: float) -> dict[str, float]:
    if not (measured := _work_and_wait(repeats)):
        return {}
    work, wait = measured
    if not (profiled := _profiled_seconds(row)):
        return {_WAIT: wait, _UNSPLIT: work}
    compute = min(profiled.compute * scale, work)
    if not row.first_run.config.recomputes:
        return {_WAIT: wait, _COMPUTE: compute, _COMMUNICATION: work - compute}
    # One worker sends nothing, so all that it takes beyond the compute is recomputation.
    again = work - compute if row.workers == 1 else min(profiled.again * scale, work - compute)
    rest = work - compute - again
    return {_WAIT: wait, _COMPUTE: compute, _RECOMPUTATION: again, _COMMUNICATION: rest}


def _work_and_wait(repeats: list[StoredRun]) -> tuple[float, float] | None:
    """The seconds of a step without its wait for data, and the seconds of that wait."""
    timed = [run.outcome for run in repeats if run.outcome.get("data_wait_seconds") is not None]
    if not timed:
        return None
    wait = mean(
        outcome["data_wait_seconds"] * outcome["step_seconds"] / outcome["timed_seconds"]
        for outcome in timed
    )
    return mean(outcome["step_seconds"] for outcome in timed) - wait, wait


class _Profiled(NamedTuple):
    compute: float
    #: The forward passes that are made a second time.
    again: float


def _profiled_seconds(row: EstimateRow) -> _Profiled | None:
    """The mean worker's passes and update, according to the cost model."""
    run = row.first_run
    task = run.task
    if not isinstance(task, RunTask) or not task.layers or row.caveat or task.config.compile:
        return None
    description = IMPLEMENTATIONS.get(task.config.implementation)
    if description and not description.runs_on_torch:
        return None
    layers_file = run.study_folder / task.layers
    profile = Profile.load(layers_file.parent)
    if profile is None:
        # The profile task may have ended early, or be from version 0.1.0.
        record, layers = records.read(layers_file), read_layers(layers_file)
        if not record or not layers:
            return None
        profile = Profile.in_proportion(record["rows"], layers)
    step = compute_time(profile, task.config, run.mesh)
    again = step.losses.get(RECOMPUTATION, 0)
    return _Profiled(step.seconds - again, again)


def _draw(rows: list[ChartRow]) -> Figure:
    x = "time per step (ms)"
    pick = legend_selection("part")
    bars = alt.Chart().transform_filter(pick).mark_bar().add_params(pick)
    bars = bars.encode(
        x=alt.X("value:Q", title=x, axis=alt.Axis(tickCount=6)),
        y=alt.Y("name:N", title=None, sort=None),
        color=fixed_colours("part", _COLOURS, rows),
        order="place:Q",
        tooltip=["name:N", "part:N", alt.Tooltip("value:Q", title=x, format=",.3~r")],
    )
    title = "Where a step's time goes"
    has_profile = any(row["part"] == _COMPUTE for row in rows)
    subtitle = _SUBTITLE if has_profile else _SUBTITLE_WITHOUT_PROFILE
    return in_panels([bars], rows, title, subtitle, height=alt.Step(18), width=NARROW_WIDTH)
