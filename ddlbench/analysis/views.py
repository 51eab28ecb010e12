"""Divides a chart into views, of which it shows one at a time. A menu chooses among them.

Each model and dataset that has rows is a view. One that would be too crowded to read, as in a sweep
of 100 values, is divided again: by workload first, and then into parts.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ddlbench.analysis.labels import joined

#: One row of a chart's data, as Vega-Lite reads it. Each has at least the fields of a `Panel`.
ChartRow = dict[str, Any]
#: A chart, as Vega-Lite's JSON.
VegaLite = dict[str, Any]
#: The name of the menu's parameter, and of the field that numbers each row's view.
VIEW = "view"


class _Limit(NamedTuple):
    """A view with more than `most` values of this field is divided into parts of `per_part`."""

    field: str
    most: int
    per_part: int


_PANELS = _Limit("panel", most=6, per_part=6)
#: The variants of an implementation share its colour, and there are eight shapes.
_SERIES = _Limit("series", most=16, per_part=8)
_NAMES = _Limit("name", most=40, per_part=30)


class View(NamedTuple):
    label: str
    #: Its model and dataset. The report's charts follow each other's menus by this.
    subject: str
    #: Each row, by its place among all the chart's rows.
    rows: dict[int, ChartRow]


def views_in(rows: Sequence[ChartRow], has_row_names: bool = False) -> list[View]:
    """`has_row_names` says that the chart grows taller with every `name`."""
    views = []
    by_subject = _grouped(dict(enumerate(rows)), lambda row: (row["model"], row["dataset"]))
    for (model, dataset), subject_rows in by_subject.items():
        subject = joined(model, dataset, separator=" on ")
        views += _by_workload(View(subject, subject, subject_rows))
    for limit in (_PANELS, _NAMES if has_row_names else _SERIES):
        views = [part for view in views for part in _in_parts(view, limit)]
    return views


def _grouped(
    rows: dict[int, ChartRow], key: Callable[[ChartRow], Any]
) -> dict[Any, dict[int, ChartRow]]:
    groups: dict[Any, dict[int, ChartRow]] = {}
    for place, row in rows.items():
        groups.setdefault(key(row), {})[place] = row
    return groups


def _by_workload(view: View) -> list[View]:
    """The first line of a panel's heading names its workload."""
    if len({row["panel"] for row in view.rows.values()}) <= _PANELS.most:
        return [view]
    workloads = _grouped(view.rows, lambda row: row["panel"].partition("\n")[0])
    return [View(heading, view.subject, rows) for heading, rows in workloads.items()]


def _in_parts(view: View, limit: _Limit) -> Iterator[View]:
    groups = _grouped(view.rows, lambda row: row.get(limit.field))
    # These rows belong to no series, like those of ideal scaling, so every part shows them.
    shared = groups.pop(None, {})
    values = list(groups)
    if len(values) <= limit.most:
        yield view
        return
    starts = range(0, len(values), limit.per_part)
    for number, start in enumerate(starts, 1):
        members = values[start : start + limit.per_part]
        rows = {place: row for value in members for place, row in groups[value].items()}
        first = members[0].rpartition("\n")[2]
        label = joined(view.label, f"part {number} of {len(starts)}, from {first}", separator=": ")
        yield View(label, view.subject, rows | shared)


def menu_labels(chart: VegaLite) -> list[str]:
    """The label of each view. It is empty if the chart has no menu."""
    for parameter in chart.get("params", []):
        if parameter["name"] == VIEW and "rows" in chart.get("datasets", {}):
            return list(parameter.get("bind", {}).get("labels", []))
    return []


def only_view(chart: VegaLite, number: int) -> VegaLite:
    """The chart with this view chosen, and without the rows of the others."""
    if not menu_labels(chart):
        return chart
    parameters = [
        parameter | {"value": number} if parameter["name"] == VIEW else parameter
        for parameter in chart["params"]
    ]
    rows = [row for row in chart["datasets"]["rows"] if row[VIEW] == number]
    return chart | {"params": parameters, "datasets": {"rows": rows}}
