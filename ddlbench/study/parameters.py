"""`Study`: the keys of a study file, a notebook's parameters, `--set` or a call from Python."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, create_model, model_validator

from ddlbench.core import options, paths, spelling
from ddlbench.core.errors import InputError, unknown
from ddlbench.core.options import CONVERGENCE_KEYS, Option
from ddlbench.core.resources import SHIPPED, shipped_yaml
from ddlbench.implementations.descriptions import all_options
from ddlbench.study import files, stored
from ddlbench.study.names import NAMES

MAX_RUNS = 10_000
#: Two launches are the fewest that say anything about the noise.
FIRST_AUTOMATIC_REPEATS = 2
#: Without a `budget`, `repeats: auto` launches no configuration more often than this.
MOST_AUTOMATIC_REPEATS = 50
#: Every study key by name, including the options of plug-ins.
KEYS = all_options()
#: One entry of `exclude`: for some keys, the values that a run must have to be left out.
Exclusion = dict[str, list[Any]]


def _read_list(
    option: Option[Any], parse: Callable[[Any], Any], everything: Sequence[str], typed: Any
) -> list[Any]:
    """One value or several, without repetitions. `everything` is what `all` stands for."""
    items = option.split(typed)
    if not items:
        raise ValueError("is empty")
    if len(items) > MAX_RUNS:
        raise ValueError(f"has more than {MAX_RUNS:,} values")
    values: list[Any] = []
    for item in items:
        if everything and str(item).lower() == "all":
            values.extend(everything)
        else:
            values.append(parse(item))
    return list({repr(value): value for value in values}.values())


def _read_exclusions(typed: Any) -> list[Exclusion]:
    entries = files.parse(typed) if isinstance(typed, str) else typed
    if not isinstance(entries, list | tuple):
        entries = [entries]
    return [_read_exclusion(entry) for entry in entries]


def _read_exclusion(entry: Any) -> Exclusion:
    if not isinstance(entry, dict) or not entry:
        raise ValueError(
            f"each entry must be like {{implementation: gpipe, workers: 4}}, not {entry}"
        )
    # An entry may say `model` for `models`, since it usually names only one.
    plural = {
        f"{key}s" if f"{key}s".lower() in KEYS else str(key): value for key, value in entry.items()
    }
    exclusion = Study(**plural).model_dump(exclude_unset=True)
    for key in exclusion:
        if not KEYS[key].multiplies:
            raise ValueError(f"{key} is the same for all runs, so it cannot pick some out")
    if len(exclusion) < len(entry):
        raise ValueError(f"{entry} has a key with no value")
    return exclusion


def _read_columns(typed: Any) -> Any:
    """papermill's -p, and a form's text box, give the mapping as a string."""
    return options.COLUMNS.parse(files.parse(typed) if isinstance(typed, str) else typed)


def _field(option: Option[Any]) -> tuple[Any, Any]:
    """The type and the default of a key, as pydantic takes them."""
    names = NAMES.get(option.name)
    parse = names.resolve if names else option.parse
    read: Callable[[Any], Any] = parse
    default = option.default
    if option is options.EXCLUDE:
        read, default = _read_exclusions, []
    elif option is options.COLUMNS:
        read = _read_columns
    elif option is options.COLLECTIVE_OPERATIONS:
        read = partial(_read_list, option, parse, options.OPERATIONS)
        default = list(options.OPERATIONS)
    elif option.multiplies:
        read = partial(_read_list, option, parse, names.all if names else ())
        default = None if option.default is None else [option.default]
    # The lambda hides the parser's signature, which pydantic would inspect.
    return Annotated[Any, BeforeValidator(lambda typed: read(typed))], default


if TYPE_CHECKING:

    class _Keys(files.Parameters):
        def __getattr__(self, key: str) -> Any: ...

else:
    _Keys = create_model(
        "_Keys", __base__=files.Parameters, **{name: _field(key) for name, key in KEYS.items()}
    )


class Study(_Keys):
    """A flat set of keys, each of which is an attribute. docs/studies.md explains them.

    A key that describes a run holds a list, or None if planning is to choose. Lists multiply.
    """

    def __init__(self, /, **keys: Any) -> None:
        """Raises `InputError` if a key is unknown or a value cannot be used."""
        super().__init__(**keys)

    @model_validator(mode="after")
    def _check_that_keys_agree(self) -> Self:
        for key in CONVERGENCE_KEYS:
            if self.steps and getattr(self, key):
                raise ValueError(f"steps makes a speed run and {key} a convergence run; keep one")
        if "collectives" in self.model_fields_set and options.COLLECTIVES not in self.phase:
            raise ValueError("collectives are measured only with phase: collectives")
        return self

    @classmethod
    def load(cls, source: str | Path, /, **changes: Any) -> Self:
        """Read a study file or a shipped study, and apply `changes` to it.

        Paths in a user's file are relative to that file. Paths in `changes` and in shipped studies
        are relative to the working folder.
        """
        path = _study_file(source)
        return cls._from_file(path, files.read(path), changes)

    @classmethod
    def _from_file(cls, path: Path, keys: dict[str, Any], changes: dict[str, Any]) -> Self:
        changes = cls.by_key(changes)
        with files.naming(path.name):
            keys = cls.by_key(keys)
        replaced = {*changes, *_keys_displaced_by(changes, keys)}
        kept = {key: value for key, value in keys.items() if key not in replaced}
        folder = path.resolve().parent
        study = cls.from_values(kept, path, None if folder == SHIPPED / "studies" else folder)
        return cls(**study.given() | changes)

    @property
    def has_auto_repeats(self) -> bool:
        is_left_to_search = self.autotune and "repeats" not in self.model_fields_set
        return bool(self.repeats == options.AUTO or is_left_to_search)

    @property
    def first_repeats(self) -> int:
        """How many times every configuration is run, whatever `repeats: auto` adds later."""
        return FIRST_AUTOMATIC_REPEATS if self.has_auto_repeats else int(self.repeats)

    def given(self) -> dict[str, Any]:
        """The keys that were set, in a form that reads back as the same study from anywhere."""
        given = self.model_dump(exclude_unset=True)
        for key, values in given.items():
            if KEYS[key].multiplies and len(values) == 1 and not isinstance(values[0], list):
                given[key] = values[0]
        return given

    def to_yaml(self) -> str:
        return stored.as_yaml(self.given() or {"site": self.site})


def study_in(folder: Path, changes: dict[str, Any]) -> Study | None:
    """The study that a folder holds, with `changes`. A later edit of its study.yaml counts."""
    file = folder / "study.yaml"
    if stored.is_edited(folder):
        return Study.load(file, **changes)
    text = stored.planned_text(folder)
    return Study._from_file(file, files.parse(text), changes) if text else None


def _study_file(source: str | Path) -> Path:
    path = paths.expanded(source)
    try:
        if path.is_file():
            return path
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror}") from None
    shipped = shipped_yaml("studies")
    if name := spelling.match(str(source).removesuffix(".yaml"), shipped):
        return shipped[name]
    if path.is_dir():
        raise InputError(f"{source} is a folder; name a study file")
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"{source} does not exist")
    raise InputError(unknown("study", str(source), shipped))


def _keys_displaced_by(changes: dict[str, Any], in_file: dict[str, Any]) -> tuple[str, ...]:
    """Asking for a speed run drops the file's keys for a convergence run, and the reverse.

    Asking for a number of repeats drops its budget, unless a search may need that.
    """
    given = {key for key, value in changes.items() if not spelling.is_blank(value)}
    displaced: tuple[str, ...] = ()
    if "steps" in given:
        displaced = CONVERGENCE_KEYS
    elif given & set(CONVERGENCE_KEYS):
        displaced = ("steps",)
    is_fixed = "repeats" in given and not spelling.match(str(changes["repeats"]), [options.AUTO])
    if is_fixed and "autotune" not in in_file | changes:
        displaced += ("budget",)
    return displaced
