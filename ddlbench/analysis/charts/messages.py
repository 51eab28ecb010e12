"""The latency and bandwidth of collective operations against the size of the message."""

from collections.abc import Callable
from typing import Literal

from ddlbench.analysis import collectives
from ddlbench.analysis.charts import points
from ddlbench.analysis.collectives import MessageEstimates
from ddlbench.analysis.figures import ChartRow, Figure, Panel
from ddlbench.analysis.labels import bracketed, in_words
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.statistics import Estimate


def figures(tables: ResultTables) -> list[Figure]:
    messages = _messages(tables)

    def draw(
        quantity: str,
        unit: str,
        y_scale: Literal["linear", "log"],
        estimate_of: Callable[[MessageEstimates], Estimate],
    ) -> list[Figure]:
        return points.draw(
            [row | estimate_of(message)._asdict() for row, message in messages],
            title=f"{quantity.capitalize()} against message size",
            subtitle=f"{points.GEOMETRIC_MEANS} The values that arrived were checked.",
            x="message size",
            y=f"{quantity} ({unit})",
            columns=2,
            x_is_bytes=True,
            y_scale=y_scale,
        )

    return [
        *draw("latency", "ms", "log", lambda message: message.milliseconds),
        *draw("algorithm bandwidth", "MB/s", "linear", lambda message: message.algorithm_bandwidth),
        *draw("bus bandwidth", "MB/s", "linear", lambda message: message.bus_bandwidth),
    ]


def _messages(tables: ResultTables) -> list[tuple[ChartRow, MessageEstimates]]:
    """Each message's estimates, and its point as yet without a value."""
    messages = []
    for row in [row for workload in tables.collectives for row in workload.configurations]:
        engine = collectives.engine(row)
        settings = in_words(row.label.workload_settings)
        for operation, sizes in collectives.operations(tables, row).items():
            heading = f"{bracketed(operation, settings)}\n{collectives.placement(row)}"
            for message in sizes:
                point: ChartRow = {
                    **Panel(model="", dataset="", panel=heading),
                    "implementation": row.implementation,
                    "series": engine,
                    "name": engine,
                    "repeats": message.repeats,
                    "x": message.bytes,
                    "note": "",
                }
                messages.append((point, message))
    return messages
