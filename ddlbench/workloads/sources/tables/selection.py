"""The rows of a dataset's tables, each with the split that it goes to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.tables.roles import column_called
from ddlbench.workloads.sources.tables.rows import Rows, Table

TRAIN, HELD_OUT, UNUSED = 0, 1, 2


def batches_of(table: Table, columns: list[str]) -> Iterator[Rows]:
    """These columns under these names, although this shard may spell them in another case."""
    own_names = {}
    for name in columns:
        own_name = column_called(name, table)
        if own_name is None:
            raise InputError(f'{table.where} has no column "{name}", which the training set has')
        own_names[name] = own_name
    for rows in table.batches(list(own_names.values())):
        yield replace(rows, columns={name: rows.columns[own] for name, own in own_names.items()})


@dataclass(frozen=True)
class Selection:
    tables: list[Table]
    #: TRAIN, HELD_OUT or UNUSED, for each row of the tables in turn.
    splits: np.ndarray

    def batches(self, columns: list[str]) -> Iterator[tuple[Table, Rows, np.ndarray]]:
        """Each batch of rows, with its table and the split of each row."""
        start = 0
        for table in self.tables:
            for rows in batches_of(table, columns):
                yield table, rows, self.splits[start : start + len(rows)]
                start += len(rows)
