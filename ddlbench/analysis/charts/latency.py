"""The latency of inference against the batch size, with a series for each precision."""

from ddlbench.analysis.charts import points
from ddlbench.analysis.estimates import LATENCIES
from ddlbench.analysis.figures import Figure, panel_of
from ddlbench.analysis.inference import batch_per_worker
from ddlbench.analysis.labels import joined
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.core.options import BATCH_SIZE, INFERENCE, PRECISION


def figures(tables: ResultTables) -> list[Figure]:
    rows = []
    for percentile, measure in LATENCIES.items():
        detail = "median" if percentile == 50 else f"{percentile}th percentile"
        for row in tables.rows(measure):
            config = row.first_run.config
            if config.phase == INFERENCE:
                panel = panel_of(row.label, detail, without=[BATCH_SIZE.name, PRECISION.name])
                name = joined(row.label.name, config.precision, row.label.origin)
                batch = batch_per_worker(row.first_run)
                rows.append(points.point(row, 1000, series=name, name=name, x=batch, **panel))
    return points.draw(
        rows,
        title="Latency against batch size and precision",
        x="batch per replica (samples)",
        y="latency (ms)",
        y_scale="log",
    )
