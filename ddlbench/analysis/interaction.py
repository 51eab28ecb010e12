"""Completes the tooltips and legends of a chart from `in_panels`, so that no chart has to."""

import json
from typing import Any

from ddlbench.analysis.views import VIEW, VegaLite, menu_labels

#: A tooltip's field that has any other key, such as an aggregate, is left to Vega-Lite.
_PLAIN_KEYS = {"field", "type", "title", "format"}


def omit_blanks_from_tooltips(chart: VegaLite) -> None:
    """Vega-Lite would show "null" for the interval of a single repeat, for example."""
    for layer in chart["spec"]["layer"]:
        fields = layer.get("encoding", {}).get("tooltip")
        if isinstance(fields, list) and all(field.keys() <= _PLAIN_KEYS for field in fields):
            del layer["encoding"]["tooltip"]
            lines = ", ".join(map(_tooltip_line, fields))
            layer["mark"]["tooltip"] = {"expr": f"merge({lines})"}


def _tooltip_line(field: dict[str, Any]) -> str:
    value = f"datum[{json.dumps(field['field'])}]"
    title = json.dumps(field.get("title") or field["field"])
    shown = f"format({value}, {json.dumps(field['format'])})" if "format" in field else value
    return f"isValid({value}) && {value} !== '' ? {{{title}: {shown}}} : {{}}"


def follow_the_menu_in_legends(chart: VegaLite) -> None:
    """A legend lists only what the chosen view draws.

    A click on an entry holds in the other views too, except in those that it would leave empty.
    """
    views = len(menu_labels(chart))
    selections = [
        parameter for parameter in chart.get("params", []) if parameter.get("bind") == "legend"
    ]
    for selection in selections if views else []:
        name = selection["name"]
        (field,) = selection["select"]["fields"]
        entries: list[dict[object, None]] = [{} for _ in range(views)]
        for row in chart["datasets"]["rows"]:
            if field in row:
                entries[row[VIEW]][row[field]] = None
        if all(view == entries[0] for view in entries):
            continue
        chart["params"].append({"name": f"{name}_entries", "value": list(map(list, entries))})
        in_view = f"{name}_entries[{VIEW}]"
        is_absent = f"{name}.{field} && indexof({in_view}, {name}.{field}[0]) < 0"
        for layer in chart["spec"]["layer"]:
            for transform in layer.get("transform", []):
                if transform.get("filter") == {"param": name}:
                    transform["filter"] = {"or": [{"param": name}, is_absent]}
            for encoding in layer.get("encoding", {}).values():
                if (
                    isinstance(encoding, dict)
                    and "legend" in encoding
                    and encoding["field"] == field
                ):
                    encoding["legend"]["values"] = {"expr": in_view}
