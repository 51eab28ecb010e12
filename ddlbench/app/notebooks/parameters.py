"""Which of a notebook's variables are its parameters.

People save values in notebooks, and papermill only adds a cell after those. So the variables alone
do not tell what was asked for. The cells that have run do, and IPython keeps them in `In`.
"""

import ast
import contextlib
import io
import tokenize
from dataclasses import dataclass, field, replace
from typing import Any

from ddlbench.app import kernel
from ddlbench.core import spelling
from ddlbench.core.errors import InputError, unknown
from ddlbench.study.parameters import KEYS, Study

#: A notebook's `globals()`.
Namespace = dict[str, Any]
#: The parameters of the notebooks that are not study keys.
_OWN_NAMES = ("out", "study_file", "more_folders", "detach", "public")
_ALL_NAMES = (*KEYS, *_OWN_NAMES)
#: A parameter cell starts with these words, and so does the cell that papermill adds.
_HEADING = "# Parameters"
_RESTORED_HEADING = f"{_HEADING}, whose heading was deleted\n"


@dataclass(frozen=True, kw_only=True)
class Parameters:
    #: The study keys that are set, in their usual spelling.
    keys: dict[str, Any]
    study_file: str | None
    out: str | None
    detach: Any
    more_folders: Any
    public: Any
    #: Whether papermill was given any study key.
    has_injected_keys: bool = False
    #: The variables that the notebook itself sets, and that do not count.
    ignored: dict[str, Any] = field(default_factory=dict)

    @property
    def is_whole_study(self) -> bool:
        return _is_whole_study({**self.keys, "study_file": self.study_file})


def read(namespace: Namespace) -> Parameters:
    """A misspelt parameter is an error here, because papermill only warns of it."""
    cells = namespace.get("In", [])
    own = _own_values(namespace, cells)
    binding = kernel.binding_parameters() if cells else None
    injected = binding or _injected_values(namespace, cells)
    if binding:
        values = binding
    elif _is_whole_study(injected) or (injected and _papermill_has_a_file()):
        # The folders are no part of a study, so those that are saved still count.
        places = {name: own.get(name) for name in ("out", "more_folders", "public")}
        values = places | injected
    else:
        values = own | injected

    ignored = {name: own[name] for name in (*KEYS, "study_file", "detach") if name in own}
    return replace(
        from_values(values),
        has_injected_keys=any(name not in _OWN_NAMES for name in injected),
        ignored={
            name: value
            for name, value in ignored.items()
            if name not in values and (name != "detach" or value)
        },
    )


def from_values(values: dict[str, Any]) -> Parameters:
    keys = {name: it for name, it in values.items() if name not in _OWN_NAMES and it is not None}
    for name in keys:
        if spelling.match(name, KEYS) is None:
            raise InputError(unknown("parameter", name, _ALL_NAMES))
    return Parameters(
        keys=Study.by_key(keys),
        study_file=_path(values.get("study_file")),
        out=_path(values.get("out")),
        detach=values.get("detach") or False,
        more_folders=values.get("more_folders") or [],
        public=values.get("public") or False,
    )


def last_parameter_cell(namespace: Namespace) -> str | None:
    """The source of the notebook's own parameter cell, as it last ran."""
    cells = namespace.get("In", [])
    own = [number for number in _parameter_cells(cells) if not _is_injected(cells, number)]
    return cells[own[-1]].removeprefix(_RESTORED_HEADING) if own else None


def with_headings(namespace: Namespace) -> Namespace:
    """For the first notebook, whose parameter cell may have been typed over, heading and all.

    In each pass through the notebook, that is the first cell that sets `out`.
    """
    cells = []
    has_parameter_cell = False
    for cell in namespace.get("In", []):
        if not (has_parameter_cell or cell.startswith(_HEADING)) and "out" in _assignments(cell):
            cell = _RESTORED_HEADING + cell
        has_parameter_cell |= cell.startswith(_HEADING)
        if "choose_study(" in cell:
            has_parameter_cell = False
        cells.append(cell)
    return namespace | {"In": cells}


def _parameter_cells(cells: list[str]) -> list[int]:
    return [number for number, cell in enumerate(cells) if cell.startswith(_HEADING)]


def _path(value: Any) -> str | None:
    return None if spelling.is_blank(value) else str(value)


def _is_whole_study(values: dict[str, Any]) -> bool:
    names = ("study_file", "implementations", "datasets", "models")
    return any(spelling.match(name, names) for name, it in values.items() if it is not None)


def _own_values(namespace: Namespace, cells: list[str]) -> dict[str, Any]:
    """The variables that are named like parameters, and all those of the last parameter cell."""
    names = dict.fromkeys(_ALL_NAMES)
    if numbers := _parameter_cells(cells):
        *earlier, last = numbers
        names |= dict.fromkeys(_assignments(cells[last]))
        if not _is_injected(cells, last):
            # A variable outlives its line, if that is deleted and the cell is run again.
            once_set = {name for number in earlier for name in _assignments(cells[number])}
            still_set = {name for cell in cells[last:] for name in _assignments(cell)}
            for name in once_set - still_set:
                names.pop(name, None)
    return {name: namespace[name] for name in names if namespace.get(name) is not None}


def _injected_values(namespace: Namespace, cells: list[str]) -> dict[str, Any]:
    """What papermill was given. A later cell may have changed the variables, but not this."""
    numbers = _parameter_cells(cells)
    if not numbers or not _is_injected(cells, numbers[-1]):
        return {}
    values = {}
    for name, expression in _assignments(cells[numbers[-1]]).items():
        try:
            values[name] = ast.literal_eval(expression)
        except ValueError:
            values[name] = namespace.get(name)
    return values


def _is_injected(cells: list[str], number: int) -> bool:
    """papermill's cell follows another, and has no comment but the heading. Ours have more."""
    comments = []
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        tokens = tokenize.generate_tokens(io.StringIO(cells[number]).readline)
        comments = [token.string for token in tokens if token.type == tokenize.COMMENT]
    return comments == [_HEADING] and any(cells[:number])


def _assignments(cell: str) -> dict[str, ast.expr]:
    try:
        statements = ast.parse(cell).body
    except SyntaxError:
        return {}  # It did not run.
    return {
        target.id: statement.value
        for statement in statements
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }


def _papermill_has_a_file() -> bool:
    """Only papermill's command line tells the keys of a file, given with -f, from those of -p."""
    return any(
        word.startswith(("-f", "--parameters_file")) for word in kernel.papermill_arguments()
    )
