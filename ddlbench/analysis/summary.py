"""The viewer imports this until it calls `sections.live_figures`."""

from ddlbench.analysis.result_tables import ResultTables
from ddlbench.core.records import Record


def workloads(launches: list[Record]) -> ResultTables:
    return ResultTables.of([launch["stored"] for launch in launches])
