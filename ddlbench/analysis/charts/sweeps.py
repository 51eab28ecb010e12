"""Throughput against the batch size and against the number of micro-batches."""

from collections.abc import Callable

from ddlbench.analysis.charts import points
from ddlbench.analysis.estimates import RATE
from ddlbench.analysis.figures import ChartRow, Figure, panel_of
from ddlbench.analysis.labels import counted
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.core.config import Config
from ddlbench.core.options import BATCH_SIZE, MICROBATCHES


def figures(tables: ResultTables) -> list[Figure]:
    by_batch = points.draw(
        _sweep(tables, BATCH_SIZE.name, lambda config: config.global_batch),
        title="Throughput against batch size",
        x="global batch (samples)",
        y="samples/s",
    )
    by_microbatches = points.draw(
        _sweep(tables, MICROBATCHES.name, lambda config: config.microbatches),
        title="Throughput against micro-batches",
        x="micro-batches per batch",
        y="samples/s",
    )
    return by_batch + by_microbatches


def _sweep(
    tables: ResultTables, setting: str, position: Callable[[Config], int | None]
) -> list[ChartRow]:
    """Configurations that differ only in this setting make one line."""
    by_line: dict[tuple[str, str], list[ChartRow]] = {}
    for workload in tables.workloads:
        for rate in sorted(workload.rows(RATE), key=lambda row: row.workers):
            label = rate.label
            if setting in label.workload_settings or setting in label.variant_settings:
                panel = panel_of(label, counted(rate.workers, "worker"), without=[setting])
                series = label.series(without=[setting], with_origin=True)
                row = points.point(rate, series=series, x=position(rate.first_run.config), **panel)
                by_line.setdefault((panel["panel"], series), []).append(row)
    return [row for line in by_line.values() if len(line) > 1 for row in line]
