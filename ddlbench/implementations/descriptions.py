"""Every implementation by name, with those of plug-ins. This module loads no torch."""

import re
import warnings
from importlib.metadata import entry_points
from typing import Any

from ddlbench.core import options as study_keys
from ddlbench.core.config import FIELDS
from ddlbench.core.options import Option
from ddlbench.implementations.built_in import BASELINE, BUILT_IN, fsdp_mesh
from ddlbench.implementations.description import Description, mesh_of_layout

__all__ = [
    "BASELINE",
    "IMPLEMENTATIONS",
    "OPTIONS",
    "Description",
    "all_options",
    "fsdp_mesh",
    "mesh_of_layout",
]

#: The study keys that only the implementations that list them use.
OPTIONS = tuple(name for name, option in study_keys.OPTIONS.items() if not option.is_general)
#: Every implementation by name, including those that other packages add.
IMPLEMENTATIONS = {description.name: description for description in BUILT_IN}


def all_options() -> dict[str, Option[Any]]:
    """Every study key by name: ddlbench's own, and then those that implementations declare."""
    declared = {
        option.name: option
        for description in IMPLEMENTATIONS.values()
        for option in description.own_options
    }
    return study_keys.OPTIONS | declared


#: A study key is also a parameter of the notebooks and an attribute of `Study`, which have these
#: names for other things. pydantic reserves every name that begins with "model_".
_NOTEBOOK_PARAMETERS = ("out", "detach", "public", "study_file", "more_folders")
_STUDY_METHODS = (
    "load",
    "given",
    "to_yaml",
    "by_key",
    "from_values",
    "has_auto_repeats",
    "first_repeats",
)
_PYDANTIC_METHODS = (
    "construct",
    "copy",
    "dict",
    "from_orm",
    "json",
    "parse_file",
    "parse_obj",
    "parse_raw",
    "schema",
    "schema_json",
    "update_forward_refs",
    "validate",
)


def _add_plug_in(description: Description) -> None:
    if IMPLEMENTATIONS.get(description.name, description) is not description:
        raise ValueError(f'the name "{description.name}" is taken')
    # Several implementations may share one Option object, but two options cannot share a name.
    known = [*study_keys.OPTIONS.values()]
    for other in IMPLEMENTATIONS.values():
        known += [option for option in other.options if isinstance(option, Option)]
    taken = {*all_options(), *FIELDS, *_NOTEBOOK_PARAMETERS, *_STUDY_METHODS, *_PYDANTIC_METHODS}
    for option in description.options:
        if not isinstance(option, Option) or option in known:
            continue
        if option.name in taken or option.name.startswith("model_"):
            raise ValueError(f'the name of its option "{option.name}" is taken')
        if not re.fullmatch(r"[a-z][a-z0-9_]*", option.name):
            raise ValueError(f'name its option "{option.name}" in lower case, as in bucket_mb')
        taken.add(option.name)
    IMPLEMENTATIONS[description.name] = description


for _entry_point in entry_points(group="ddlbench.implementations"):
    try:
        _add_plug_in(_entry_point.load())
    except Exception as error:  # A fault in another package must not stop every command.
        warnings.warn(
            f"the implementation {_entry_point.value} was not added: {error}", stacklevel=1
        )
