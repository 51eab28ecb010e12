"""What the runs had to work with: cores for decoding, NCCL's transport, TF32, and busy GPUs."""

from collections.abc import Sequence
from statistics import mean

from ddlbench.analysis.estimates import EstimateRow
from ddlbench.analysis.labels import counted, listed
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.tables import Cell, Table, Text, figure, percentage
from ddlbench.core.transports import has_tcp

UTILISATION_NOTE = (
    "GPU utilisation is the share of the time in which any kernel ran. That includes NCCL's "
    "kernels while they only wait for another rank, so a high figure does not show useful work."
)


def loader_cores(row: EstimateRow) -> int | None:
    return row.first_run.outcome.get("loader_cores")


def have_unequal_loaders(rows: Sequence[EstimateRow]) -> bool:
    return len({loader_cores(row) for row in rows} - {None}) > 1


def loader_sentences(rows: Sequence[EstimateRow]) -> list[str]:
    if not have_unequal_loaders(rows):
        return []
    names: dict[int, list[str]] = {}
    for row in rows:
        if (cores := loader_cores(row)) is not None:
            names.setdefault(cores, []).append(row.label.name)
    shares = "; ".join(f"{cores:,} for {listed(names[cores])}" for cores in sorted(names))
    return [
        f"The number of cores that read and decoded the inputs differed: {shares}. If the runs "
        "waited for data, that explains part of the difference in speed."
    ]


def transport(repeats: Sequence[StoredRun]) -> str | None:
    """Repeats may have run on different nodes, and so have used different transports."""
    transports = [text for run in repeats if (text := run.outcome.get("transport"))]
    return " or ".join(dict.fromkeys(transports)) or None


def tcp_sentences(runs: Sequence[StoredRun]) -> list[str]:
    """On one node, NCCL may name a network that it never has to use."""
    known = [run for run in runs if run.config.nodes > 1 and run.outcome.get("transport")]
    over_tcp = [run for run in known if has_tcp(str(run.outcome["transport"]))]
    if not over_tcp:
        return []
    names = [f"{run.config.implementation} on {run.config.workers} workers" for run in over_tcp]
    return [
        f"NCCL used TCP between the nodes in {len(over_tcp):,} of "
        f"{counted(len(known), 'run')} on several nodes: {listed(list(dict.fromkeys(names)))}. If "
        "the cluster has a faster network, such as InfiniBand or Slingshot, these figures do not "
        "show what it can do. Check the site's modules and NCCL variables."
    ]


def tf32_in_effect(workload: ResultTables) -> Cell:
    """What the results record. Only if none does is it what the study asked for."""
    outcomes = [run.outcome for row in workload.configurations for run in workload.repeats(row)]
    recorded = {outcome.get("tf32") for outcome in outcomes if "tf32" in outcome}
    if len(recorded) > 1:
        return "in some runs"
    return recorded.pop() if recorded else workload.first_run.config.tf32


def tf32_sentences(workload: ResultTables) -> list[str]:
    """A title tells workloads apart by what was asked for, which may then mislead."""
    if workload.label.workload_settings.get("tf32") and tf32_in_effect(workload) is False:
        return ["The study asked for TF32, but it was not in effect on this device."]
    return []


def gpu_figures(workload: ResultTables) -> list[Table | Text]:
    """The table is left out if no run has any of its figures."""
    rows: list[dict[str, Cell]] = []
    for row in workload.configurations:
        repeats = workload.repeats(row)
        utilisation = _mean([run.outcome.get("gpu_utilisation") for run in repeats])
        watts = _mean([run.outcome.get("power_watts") for run in repeats])
        cells: dict[str, Cell] = {
            "transport": transport(repeats),
            "GPU utilisation": None if utilisation is None else percentage(utilisation),
            "W per GPU": None if watts is None else figure(watts),
        }
        if any(cells.values()):
            rows.append({"implementation": row.series, "workers": row.workers, **cells})
    if not rows:
        return []
    table = Table(rows, f"GPUs {workload.label.title}")
    has_utilisation = any(row["GPU utilisation"] for row in rows)
    return [table, Text(UTILISATION_NOTE)] if has_utilisation else [table]


def _mean(figures: Sequence[float | None]) -> float | None:
    known = [value for value in figures if value is not None]
    return mean(known) if known else None
