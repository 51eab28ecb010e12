"""The time to the target, and whether a higher throughput shortens it."""

from ddlbench.analysis.charts import points
from ddlbench.analysis.charts.scaling import against_baseline, speed_up_rows
from ddlbench.analysis.estimates import SPEED_UP, TARGET_SPEED_UP, TIME_TO_TARGET
from ddlbench.analysis.figures import Figure
from ddlbench.analysis.result_tables import ResultTables


def figures(tables: ResultTables) -> list[Figure]:
    reached = [workload for workload in tables.workloads if workload.rows(TIME_TO_TARGET)]
    return [*_times(reached), *_speed_ups(reached)]


def _times(workloads: list[ResultTables]) -> list[Figure]:
    rows = [points.point(row) for workload in workloads for row in workload.rows(TIME_TO_TARGET)]
    omission = "A configuration that missed the target in any repeat is left out."
    return points.draw(
        rows,
        title="Time to the target",
        subtitle=f"{points.GEOMETRIC_MEANS}\n{omission}",
        y="training time (s)",
    )


def _speed_ups(workloads: list[ResultTables]) -> list[Figure]:
    rows = []
    for workload in workloads:
        if any(not row.is_own_reference for row in workload.rows(TARGET_SPEED_UP)):
            against = against_baseline(workload)
            rows += speed_up_rows(workload, TARGET_SPEED_UP, f"in time to the target\n{against}")
            rows += speed_up_rows(workload, SPEED_UP, f"in throughput\n{against}")
    return points.draw(
        rows,
        title="Speed-up in time to the target and in throughput",
        subtitle="Ratios of geometric means, with 95% intervals.",
        y="speed-up (times)",
        columns=2,
    )
