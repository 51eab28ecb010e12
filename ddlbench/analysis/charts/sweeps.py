"""Results against a setting that the study sweeps, such as the batch size."""

from collections.abc import Callable

from ddlbench.analysis.charts import points
from ddlbench.analysis.estimates import RATE, SCORE, TIME_TO_TARGET
from ddlbench.analysis.figures import ChartRow, Figure, panel_of
from ddlbench.analysis.labels import counted, joined, setting_of
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.core.options import BATCH_SIZE, MICROBATCHES

#: A setting with this many values gets charts of all its main results. They show at a glance what
#: the other charts spread over a panel or a series for each value.
_LONG_SWEEP = 5
_MEANS = "Means of the repeats, with 95% intervals."


def figures(tables: ResultTables) -> list[Figure]:
    by_batch = points.draw(
        _sweep(tables, BATCH_SIZE.name, lambda run: run.global_batch),
        title="Throughput against batch size",
        x="global batch (samples)",
        y="samples/s",
    )
    by_microbatches = points.draw(
        _sweep(tables, MICROBATCHES.name, lambda run: run.config.microbatches),
        title="Throughput against micro-batches",
        x="micro-batches per batch",
        y="samples/s",
    )
    drawn = by_batch + by_microbatches
    for setting in _long_sweeps(tables):
        drawn += _results_against(tables, setting)
    return drawn


def _long_sweeps(tables: ResultTables) -> list[str]:
    """The numeric settings that have many values."""
    values: dict[str, set[float]] = {}
    for row in tables.configurations:
        for setting, value in {**row.label.workload_settings, **row.label.variant_settings}.items():
            if isinstance(value, int | float):
                values.setdefault(setting, set()).add(value)
    return [setting for setting in values if len(values[setting]) >= _LONG_SWEEP]


def _results_against(tables: ResultTables, setting: str) -> list[Figure]:
    words = "micro-batches" if setting == MICROBATCHES.name else setting.replace("_", " ")

    def position(run: StoredRun) -> float | None:
        value = setting_of(run.config, setting)
        return value if isinstance(value, int | float) else None

    def draw(measure: str, what: str, y: str) -> list[Figure]:
        is_score = measure == SCORE
        return points.draw(
            _sweep(tables, setting, position, measure),
            title=f"{what} against {words}",
            subtitle=_MEANS if is_score else points.GEOMETRIC_MEANS,
            x=words,
            y=y,
            y_from_zero=not is_score,
        )

    has_its_own_chart = setting in (BATCH_SIZE.name, MICROBATCHES.name)
    return [
        *([] if has_its_own_chart else draw(RATE, "Throughput", "samples/s")),
        *draw(SCORE, "Final score", "held-out score"),
        *draw(TIME_TO_TARGET, "Time to the target", "training time (s)"),
    ]


def _sweep(
    tables: ResultTables,
    setting: str,
    position: Callable[[StoredRun], float | None],
    measure: str = RATE,
) -> list[ChartRow]:
    """Configurations that differ only in this setting make one line."""
    by_line: dict[tuple[str, str], list[ChartRow]] = {}
    for workload in tables.workloads:
        metric = workload.first_run.metric if measure == SCORE else None
        scale, detail = (100, "accuracy (%)") if metric == "accuracy" else (1, metric)
        for estimate in sorted(workload.rows(measure), key=lambda row: row.workers):
            label = estimate.label
            is_swept = setting in label.workload_settings or setting in label.variant_settings
            if is_swept and (x := position(estimate.first_run)) is not None:
                panel = panel_of(
                    label, joined(counted(estimate.workers, "worker"), detail), [setting]
                )
                series = label.series(without=[setting], with_origin=True)
                row = points.point(estimate, scale, series=series, x=x, **panel)
                by_line.setdefault((panel["panel"], series), []).append(row)
    return [row for line in by_line.values() if len(line) > 1 for row in line]
