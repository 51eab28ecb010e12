"""Read-only views of the tables, in the shape that the released reference notebook uses.

Users have edited copies of that notebook, and those must keep running. Nothing in ddlbench uses
these views. scaling.py and predicted.py give the two functions their released import paths.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ddlbench.analysis.charts import points, predictions
from ddlbench.analysis.estimates import SPEED_UP, EstimateRow
from ddlbench.analysis.figures import ChartRow
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import rows_of
from ddlbench.analysis.statistics import Estimate


@dataclass(frozen=True)
class PoolView:
    """One configuration. `pool["workers"]` gives any result column of its first run."""

    tables: ResultTables
    row: EstimateRow

    def __getitem__(self, column: str) -> Any:
        return rows_of([self.row.first_run])[0][column]

    @property
    def name(self) -> str:
        return self.row.label.name

    @property
    def rates(self) -> list[float]:
        return list(self.row.observations)

    @property
    def rate(self) -> Estimate | None:
        return self.row.estimate

    @property
    def speed_up(self) -> Estimate | None:
        return self.tables.row(self.row.configuration, SPEED_UP).estimate


@dataclass(frozen=True)
class WorkloadView:
    """One workload. `workload["model"]` gives any result column of its first run."""

    tables: ResultTables

    def __getitem__(self, column: str) -> Any:
        return self.pools[0][column]

    @property
    def title(self) -> str:
        return self.tables.label.title

    @property
    def pools(self) -> list[PoolView]:
        return [PoolView(self.tables, row) for row in self.tables.configurations]

    @property
    def ranked(self) -> list[PoolView]:
        return [PoolView(self.tables, row) for row in self.tables.ranked]


def point(workload: WorkloadView, pool: PoolView, estimate: Estimate) -> ChartRow:
    value, low, high = estimate
    return points.point(pool.row._replace(value=value, low=low, high=high))


def section(workloads: Sequence[WorkloadView]) -> list[Any]:
    return predictions.section([workload.tables for workload in workloads])
