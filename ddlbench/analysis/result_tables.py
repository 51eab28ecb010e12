"""The two tables that every finding, table and chart is made from, and ways to look into them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from ddlbench.analysis.contrasts import Contrasts
from ddlbench.analysis.estimates import RATE, EstimateRow, estimates_table, rows_in
from ddlbench.analysis.labels import Label
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.runs_table import runs_table, split, split_runs
from ddlbench.analysis.statistics import Estimate
from ddlbench.core.options import COLLECTIVES
from ddlbench.implementations.descriptions import BASELINE


@dataclass(frozen=True, eq=False)
class ResultTables:
    """The tables of a whole report, or their rows for one workload."""

    #: runs_table.py explains its columns.
    runs: pd.DataFrame
    #: `EstimateRow` explains its columns.
    estimates: pd.DataFrame

    @classmethod
    def of(cls, stored: Sequence[StoredRun]) -> "ResultTables":
        runs = runs_table(stored)
        return cls(runs, estimates_table(runs))

    @property
    def workloads(self) -> list["ResultTables"]:
        """The tables of each training or inference workload that has a finished run."""
        return [part for part in self._by_workload if part.label.phase != COLLECTIVES]

    @property
    def collectives(self) -> list["ResultTables"]:
        """The same for the tests of collectives."""
        return [part for part in self._by_workload if part.label.phase == COLLECTIVES]

    @property
    def configurations(self) -> list[EstimateRow]:
        """Each configuration that has a finished run, as the row of its rate. That may be blank."""
        return list(self._rows.get(RATE, {}).values())

    def rows(self, measure: str) -> list[EstimateRow]:
        """The configurations that have an estimate of this measure."""
        return [row for row in self._rows.get(measure, {}).values() if row.estimate]

    def row(self, configuration: int, measure: str) -> EstimateRow:
        return self._rows[measure][configuration]

    def reference_of(self, row: EstimateRow) -> EstimateRow | None:
        """The rate of the configuration that this one's speed-up is measured against."""
        return None if row.reference is None else self.row(row.reference, RATE)

    def repeats(self, row: EstimateRow) -> list[StoredRun]:
        """The finished runs that this row pools."""
        return self._repeats[row.configuration]

    def repeats_by_name(self, rows: Sequence[EstimateRow]) -> dict[str, list[StoredRun]]:
        """For rows of one workload, where no two configurations have the same name."""
        return {row.label.name: self.repeats(row) for row in rows}

    # The next six are for the tables of one workload.

    @property
    def label(self) -> Label:
        """The label of its first configuration. All its labels agree about the workload."""
        return self.configurations[0].label

    @property
    def first_run(self) -> StoredRun:
        """All its runs agree with this one in the settings that make a workload."""
        return self.configurations[0].first_run

    @property
    def ranked(self) -> list[EstimateRow]:
        """The rates that can be compared fairly, from the highest to the lowest."""
        by_rank = {row.rank: row for row in self.configurations if row.rank}
        return [by_rank[rank] for rank in sorted(by_rank)]

    @property
    def baselines(self) -> list[EstimateRow]:
        return [row for row in self.ranked if row.implementation == BASELINE]

    @property
    def baseline_name(self) -> str:
        """The one configuration that all its speed-ups are measured against."""
        baseline = self.reference_of(self.ranked[0]) if self.ranked else None
        return baseline.label.name_with_origin if baseline else "no baseline"

    def ratio(self, above: EstimateRow, below: EstimateRow) -> Estimate:
        """The ratio of the rates of two ranked configurations."""
        assert above.rank and below.rank
        return self._contrasts.between(above.rank - 1, below.rank - 1).ratio()

    @cached_property
    def _contrasts(self) -> Contrasts:
        return Contrasts([row.sample for row in self.ranked])

    @cached_property
    def _by_workload(self) -> list["ResultTables"]:
        runs = dict(iter(self.runs.groupby("workload")))
        with_results = self.estimates[self.estimates["finished"] > 0]
        return [
            ResultTables(runs[estimates["workload"].iloc[0]], estimates)
            for estimates in split(with_results, "workload")
        ]

    @cached_property
    def _rows(self) -> dict[str, dict[int, EstimateRow]]:
        """The rows by measure and configuration. pandas is slow to look up one row at a time."""
        rows: dict[str, dict[int, EstimateRow]] = {}
        for row in rows_in(self.estimates):
            if row.finished:
                rows.setdefault(row.measure, {})[row.configuration] = row
        return rows

    @cached_property
    def _repeats(self) -> dict[int, list[StoredRun]]:
        numbers = self.runs["configuration"].unique()
        return dict(zip(numbers, split_runs(self.runs, "configuration"), strict=True))
