"""Peak memory against the number of workers."""

from ddlbench.analysis.charts import points
from ddlbench.analysis.estimates import PEAK_MEMORY
from ddlbench.analysis.figures import Figure
from ddlbench.analysis.result_tables import ResultTables

_WHAT_IS_COUNTED = {
    "cuda": "allocated on the GPU",
    "cpu": "resident in an untimed run, including torch itself",
}


def figures(tables: ResultTables) -> list[Figure]:
    rows = [
        points.point(row, scale=1 / 2**20, detail=_WHAT_IS_COUNTED[row.first_run.config.device])
        for workload in tables.workloads
        for row in workload.rows(PEAK_MEMORY)
        if row.value
    ]
    return points.draw(
        rows,
        title="Peak memory per worker",
        subtitle="The largest worker's peak. On the CPU, torchgpipe's includes all its stages.",
        y="MiB per worker",
    )
