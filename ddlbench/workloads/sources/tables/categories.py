"""A column of categories, such as cities, as one input of 0 or 1 for each category."""

import numpy as np

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.tables.rows import Rows, plain_name
from ddlbench.workloads.sources.tables.selection import TRAIN, Selection

MOST_CATEGORIES = 1000


def of_training_set(selection: Selection, columns: list[str]) -> dict[str, list[str]]:
    """Each column's categories, in alphabetical order. An empty cell is a category too."""
    if not columns:
        return {}
    seen: dict[str, set[str]] = {name: set() for name in columns}
    for table, rows, row_splits in selection.batches(columns):
        for name in columns:
            seen[name].update(_plain_names(rows, name)[row_splits == TRAIN].tolist())
            if len(seen[name]) > MOST_CATEGORIES:
                raise InputError(
                    f'{table.where}: column "{name}" has more than {MOST_CATEGORIES:,} categories; '
                    "leave it out, by naming the others as in columns: {input: [a, b]}"
                )
    return {name: sorted(categories) for name, categories in seen.items()}


def one_hot(rows: Rows, column: str, categories: list[str]) -> np.ndarray:
    """A category that the training set lacks gives a row of zeros."""
    return _plain_names(rows, column)[:, np.newaxis] == np.array(categories)


def _plain_names(rows: Rows, column: str) -> np.ndarray:
    names, positions = np.unique(rows.as_names(column), return_inverse=True)
    return np.array([plain_name(name) for name in names.tolist()])[positions]
