"""The table of each pipeline's stages: how busy they were, what they sent and what they held."""

from ddlbench.analysis.estimates import EstimateRow
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.tables import Cell, Ditto, Table, mebibytes, percentage


def table(tables: ResultTables) -> Table:
    name_workloads = len(tables.workloads) > 1
    rows = []
    for workload in tables.workloads:
        for row in workload.configurations:
            if row.workers > 1:
                rows += _stage_rows(row, workload.repeats(row), name_workloads)
    return Table(rows, "stages")


def _stage_rows(
    row: EstimateRow, repeats: list[StoredRun], name_workload: bool
) -> list[dict[str, Cell]]:
    first = row.first_run
    # If the partitioner chose another layout for some repeats, their stages cannot be added up.
    outcomes = [
        run.outcome for run in repeats if "stages" in run.outcome and run.layout == first.layout
    ]
    if not outcomes:
        return []
    seconds = sum(outcome["timed_seconds"] for outcome in outcomes)
    steps = sum(outcome["samples"] for outcome in outcomes) / first.config.global_batch
    heading = {
        "workload": row.title if name_workload else None,
        "pipeline": row.label.name,
        "layout": first.layout,
    }
    repeated = {name: Ditto(text or "") for name, text in heading.items()}
    rows = []
    for figures in zip(*(outcome["stages"] for outcome in outcomes), strict=True):
        stage = figures[0]["stage"]
        busy_seconds = sum(repeat["busy_seconds"] for repeat in figures)
        idle_seconds = sum(repeat["idle_seconds"] for repeat in figures)
        sent_bytes = sum(repeat["sent_bytes"] for repeat in figures)
        peaks = [peak for repeat in figures if (peak := repeat["peak_memory_bytes"]) is not None]
        peak_bytes = max(peaks) if len(peaks) == len(figures) else None
        cells: dict[str, Cell] = {
            "stage": stage,
            "first layer": [0, *outcomes[0]["cuts"]][stage],
            "busy": percentage(busy_seconds / seconds),
            "idle": percentage(idle_seconds / seconds),
            "MiB sent per step": mebibytes(sent_bytes / steps),
            f"peak {first.outcome.get('memory_kind')} MiB": mebibytes(peak_bytes),
        }
        # Only a pipeline's first stage shows its name.
        rows.append({**(heading if stage == 0 else repeated), **cells})
    return rows
