"""The controls for a study's keys. Whatever has no control of its own is kept as YAML."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from ddlbench.app.explore.display import LABELLED, row
from ddlbench.core import script, spelling
from ddlbench.core.errors import InputError
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.study import files, sites, stored
from ddlbench.study.parameters import KEYS, Study
from ddlbench.workloads import catalog

_FIRST_STUDY = {
    "implementations": ["pytorch", "ddp"],
    "models": "lenet",
    "datasets": "mnist-5k",
    "workers": [1, 2],
    "epochs": 2,
    "repeats": 3,
}
#: The keys that have a text box, each with what it shows while it is empty.
_HINTS = {
    "workers": "1",
    "site": "local",
    "epochs": "for learning",
    "steps": "or for speed",
    "batch_size": "the dataset's",
    "repeats": "3, or auto",
    "margin": "5%",
    "budget": "as in 2h",
}
#: A value of these keys is shown in the first unit that makes it a whole number.
_UNITS = {"margin": {"%": 0.01}, "budget": {"h": 3600.0, "min": 60.0, "s": 1.0}}


class _Names:
    """Checkboxes for the usual values of a key, and perhaps a text box for any others."""

    def __init__(self, key: str, usual: Iterable[str], hint: str | None = None) -> None:
        self.checkboxes = {name: widgets.Checkbox(description=name, indent=False) for name in usual}
        self.others = widgets.Text(
            description=f"other {key}",
            placeholder=hint or "",
            style=LABELLED | {"description_width": "7.5em"},
            layout=widgets.Layout(width="98%"),
        )
        self.controls = [*self.checkboxes.values(), *([self.others] if hint else [])]
        heading = widgets.Label(key.capitalize())
        self.box = widgets.Box([heading, *self.controls]).add_class("ddlbench-names")
        self.box.add_class("ddlbench-group")
        #: The names as the study that was opened has them. Runs are listed in that order.
        self._order: list[str] = []

    def names(self) -> list[str]:
        names = [name for name, checkbox in self.checkboxes.items() if checkbox.value]
        if typed := self.others.value.strip():
            names += spelling.items(typed)
        kept = [name for name in self._order if name in names]
        return kept + [name for name in names if name not in kept]

    def show(self, value: Any) -> bool:
        """Returns whether the controls can hold this value. If not, they are left empty."""
        self._order = [str(name) for name in _as_list(value)]
        others = [name for name in self._order if name not in self.checkboxes]
        self._tick(self._order, ", ".join(others))
        if self.names() == self._order and (self.others in self.controls or not others):
            return True
        self._tick([], "")
        return False

    def _tick(self, names: list[str], others: str) -> None:
        for name, checkbox in self.checkboxes.items():
            checkbox.value = name in names
        self.others.value = others


class Form:
    def __init__(self, on_change: Callable[..., None]) -> None:
        models = dict.fromkeys([*catalog.LENETS, *catalog.MODELS, *catalog.LANGUAGE_MODELS])
        models |= dict.fromkeys([*catalog.TRANSLATORS, *catalog.ROW_MODELS])
        self.groups = {
            "implementations": _Names("implementations", IMPLEMENTATIONS),
            "models": _Names("models", models, "alexnet, net.py:factory"),
            "datasets": _Names("datasets", catalog.DATASETS, "a folder, an archive, a table"),
        }
        self.fields = {key: _field(key, hint) for key, hint in _HINTS.items()}
        self.synthetic = widgets.Checkbox(
            description="synthetic data of the dataset's shape", indent=False
        )
        self.other_keys = widgets.Textarea(
            description="other keys",
            placeholder="lr: 0.01",
            rows=3,
            style=LABELLED,
            layout=widgets.Layout(width="98%"),
        )
        self.groups["datasets"].box.children += (self.synthetic,)
        fields = row([*self.fields.values(), self.other_keys]).add_class("ddlbench-group")
        self.box = widgets.VBox([*(group.box for group in self.groups.values()), fields])
        #: The keys of the study that was opened, in its order.
        self._opened: list[str] = []
        self.show(_FIRST_STUDY)

        controls = [control for group in self.groups.values() for control in group.controls]
        for control in (*controls, *self.fields.values(), self.synthetic, self.other_keys):
            control.observe(on_change, "value")

    def keys(self) -> dict[str, Any]:
        """The keys as they are typed. `Study` has yet to check their values."""
        keys: dict[str, Any] = {key: it.names() for key, it in self.groups.items() if it.names()}
        keys |= {key: it.value for key, it in self.fields.items() if it.value.strip()}
        if self.synthetic.value:
            keys["synthetic"] = True
        with files.naming("other keys"):
            typed = files.parse(self.other_keys.value) or {}
            if not isinstance(typed, dict):
                raise InputError("must be lines of `key: value`")
            others = Study.by_key(typed)
            if twice := sorted(keys.keys() & others.keys()):
                raise InputError(f"{twice[0]} is also set in the form above; keep one of the two")
        keys |= others
        is_only_script = keys.get("implementations") == [script.NAME]
        for key in self.groups:
            # A study that has never named any, such as a test of collectives, need not.
            if key in self._opened and key not in keys and not is_only_script:
                raise InputError(f"choose at least one of the {key}")
        return {key: keys[key] for key in self._opened if key in keys} | keys

    def show(self, keys: dict[str, Any]) -> None:
        """Replace all that the form holds with these keys."""
        keys = {key: _with_short_paths(key, value) for key, value in keys.items()}
        self._opened = list(keys)
        others = dict(keys)
        for key, group in self.groups.items():
            if group.show(keys.get(key)):
                others.pop(key, None)
        for key, field in self.fields.items():
            field.value = _as_typed(key, keys.get(key))
            if field.value:
                del others[key]
        self.synthetic.value = keys.get("synthetic") is True
        if self.synthetic.value:
            del others["synthetic"]
        self.other_keys.value = stored.as_yaml(others) if others else ""
        self.other_keys.rows = min(max(self.other_keys.value.count("\n") + 1, 3), 12)


def _field(key: str, hint: str) -> widgets.Text:
    traits = {
        "description": key.replace("_", " "),
        "placeholder": hint,
        "tooltip": KEYS[key].help.replace("`", ""),
        "style": LABELLED,
        "layout": widgets.Layout(width="48.5%"),
    }
    if key == "site":
        return widgets.Combobox(options=sites.names(), **traits)
    return widgets.Text(**traits)


def _with_short_paths(key: str, value: Any) -> Any:
    """A stored study has absolute paths, of which a text box would show only the start."""
    if key not in ("site", "models", "datasets"):
        return value
    if isinstance(value, list):
        return [_with_short_paths(key, item) for item in value]
    short = str(value).removeprefix(f"{Path.cwd()}/")
    # Without a dot or a slash, it could be taken for the name of something built in.
    return short if "." in short or "/" in short else value


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _as_typed(key: str, value: Any) -> str:
    """The text that stands for this value in a text box. It is empty if there is none."""
    words = [str(item) for item in _as_list(value)]
    if key in _UNITS and isinstance(value, float):
        for unit, size in _UNITS[key].items():
            text = f"{value / size:.0f}{unit}"
            with suppress(ValueError):
                if KEYS[key].parse(text) == value:
                    return text
    if not KEYS[key].multiplies:
        return words[0] if len(words) == 1 else ""
    text = ", ".join(words)
    with suppress(ValueError):
        if KEYS[key].split(text) == words:
            return text
    return ""
