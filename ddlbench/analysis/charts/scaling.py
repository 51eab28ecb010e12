"""Throughput, speed-up and efficiency against the number of workers."""

from ddlbench.analysis import scripts
from ddlbench.analysis.charts import points
from ddlbench.analysis.estimates import EFFICIENCY, RATE, SPEED_UP, EstimateRow
from ddlbench.analysis.figures import ChartRow, Figure, rounded
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.core.script import is_script


def figures(tables: ResultTables) -> list[Figure]:
    return [*throughput(tables), *speed_up(tables), *efficiency(tables)]


def throughput(tables: ResultTables) -> list[Figure]:
    def ideal_rate(reference: EstimateRow, ideal_speed_up: float) -> float:
        return rounded(reference.value * ideal_speed_up)

    rows = []
    for workload in tables.workloads:
        detail = kind_of_scaling(workload)
        rates = workload.rows(RATE)
        rows += [points.point(rate, detail=detail) for rate in rates]
        if workload.baselines:
            rows += points.ideal_line(workload, rates, detail, ideal_rate)
    return points.draw(rows, title="Throughput against workers", y="samples/s")


def speed_up(tables: ResultTables) -> list[Figure]:
    rows = []
    for workload in _with_comparisons(tables):
        rows += speed_up_rows(workload, SPEED_UP, against_baseline(workload))
    return points.draw(rows, title="Speed-up against workers", y="speed-up (times)")


def speed_up_rows(workload: ResultTables, measure: str, detail: str) -> list[ChartRow]:
    estimates = workload.rows(measure)
    ideal = points.ideal_line(workload, estimates, detail, lambda _, ideal_speed_up: ideal_speed_up)
    return [points.point(row, detail=detail) for row in estimates] + ideal


def efficiency(tables: ResultTables) -> list[Figure]:
    rows = []
    for workload in _with_comparisons(tables):
        detail = against_baseline(workload)
        estimates = workload.rows(EFFICIENCY)
        rows += [points.point(row, 100, detail) for row in estimates]
        rows += points.ideal_line(workload, estimates, detail, lambda *_: 100)
    return points.draw(rows, title="Efficiency against workers", y="share of ideal speed-up (%)")


def kind_of_scaling(workload: ResultTables) -> str:
    if is_script(workload.first_run.config):
        return scripts.kind_of_scaling(workload)
    return f"{workload.first_run.config.scaling} scaling"


def against_baseline(workload: ResultTables) -> str:
    return f"{kind_of_scaling(workload)}, against {workload.baseline_name}"


def _with_comparisons(tables: ResultTables) -> list[ResultTables]:
    """The workloads in which something is measured against something else."""
    return [
        workload
        for workload in tables.workloads
        if any(not row.is_own_reference for row in workload.rows(SPEED_UP))
    ]
