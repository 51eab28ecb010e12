"""What a test of collectives found, in sentences and in a table."""

from dataclasses import dataclass

from ddlbench.analysis import equipment, statistics
from ddlbench.analysis.estimates import EstimateRow
from ddlbench.analysis.labels import bracketed, counted, in_words
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.statistics import Estimate
from ddlbench.analysis.tables import Cell, Table, figure, with_interval
from ddlbench.core.outcomes import CollectiveTiming


@dataclass(frozen=True, kw_only=True)
class MessageEstimates:
    """The geometric means of the repeats of one operation at one message size."""

    bytes: int
    repeats: int
    milliseconds: Estimate
    #: Both bandwidths are in MB/s.
    algorithm_bandwidth: Estimate
    bus_bandwidth: Estimate


def operations(tables: ResultTables, row: EstimateRow) -> dict[str, list[MessageEstimates]]:
    """The operations that one configuration timed, each from its smallest message upwards."""
    timings: dict[str, dict[int, list[CollectiveTiming]]] = {}
    for run in tables.repeats(row):
        for timing in run.outcome["measurements"]:
            by_size = timings.setdefault(timing["collective"], {})
            by_size.setdefault(timing["bytes"], []).append(timing)
    return {
        operation: [_pooled(repeats) for repeats in by_size.values()]
        for operation, by_size in timings.items()
    }


def _pooled(repeats: list[CollectiveTiming]) -> MessageEstimates:
    seconds = [timing["seconds"] for timing in repeats]
    algorithm_rates = [timing["algorithm_bytes_per_second"] for timing in repeats]
    bus_rates = [timing["bus_bytes_per_second"] for timing in repeats]
    return MessageEstimates(
        bytes=repeats[0]["bytes"],
        repeats=len(repeats),
        milliseconds=statistics.geometric_mean(seconds).times(1e3),
        algorithm_bandwidth=statistics.geometric_mean(algorithm_rates).times(1e-6),
        bus_bandwidth=statistics.geometric_mean(bus_rates).times(1e-6),
    )


def engine(row: EstimateRow) -> str:
    """As in "horovod over gloo"."""
    label = row.label
    name = f"{row.implementation} over {row.first_run.config.backend}"
    # `placement` tells the numbers of workers per node apart.
    variant = in_words(label.variant_settings, without=["backend", "workers_per_node"])
    return bracketed(name, variant, label.environment, label.origin)


def placement(row: EstimateRow) -> str:
    return f"{row.workers} workers on {counted(row.first_run.config.nodes, 'node')}"


def table(workload: ResultTables) -> Table:
    rows: list[dict[str, Cell]] = []
    for row in workload.configurations:
        for operation, messages in operations(workload, row).items():
            smallest, largest = messages[0], messages[-1]
            largest_size = _size(largest.bytes)
            rows.append(
                {
                    "engine": engine(row),
                    "on": placement(row),
                    "collective": operation,
                    "smallest message, ms": with_interval(smallest.milliseconds),
                    f"bus MB/s at {largest_size}": with_interval(largest.bus_bandwidth),
                    "transport": equipment.transport(workload.repeats(row)),
                    "note": row.caveat,
                }
            )
    return Table(rows, "collectives")


def _size(count: int) -> str:
    if count < 2**10:
        return f"{count} B"
    return f"{figure(count / 2**10)} KiB" if count < 2**20 else f"{figure(count / 2**20)} MiB"


def sentences(workload: ResultTables) -> list[str]:
    """One sentence for each configuration, about the first operation that it timed."""
    summaries = []
    for row in workload.configurations:
        for operation, messages in list(operations(workload, row).items())[:1]:
            summaries.append(
                f"With {engine(row)} and {placement(row)}, the smallest {operation} takes "
                f"{with_interval(messages[0].milliseconds)} ms, and the largest has a bus "
                f"bandwidth of {with_interval(messages[-1].bus_bandwidth)} MB/s."
            )
    return summaries
