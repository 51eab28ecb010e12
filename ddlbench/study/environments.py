"""Where a worker's Python comes from: an interpreter, a conda environment or a container image."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from ddlbench.core import spelling
from ddlbench.study import files

#: Giving any of these replaces all that were inherited.
INTERPRETER_KEYS = ("python", "conda", "image")


def word(value: Any) -> str:
    if not re.fullmatch(r"[\w.,:+@/=^-]+", spelt := spelling.text(value)):
        raise ValueError(f'"{value}" must be one word, with no spaces or quotes')
    return spelt


def lines(value: Any) -> list[str]:
    entries = value if isinstance(value, list) else [value]
    if mapping := next((entry for entry in entries if isinstance(entry, dict)), None):
        raise ValueError(f"YAML reads {mapping} as a key and a value; put the line in quotes")
    return [spelling.text(entry) for entry in entries if not spelling.is_blank(entry)]


def _modules(value: Any) -> list[str]:
    return [word(name) for line in lines(value) for name in re.split(r"[,\s]+", line) if name]


def _variables(value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError("must hold lines of `NAME: value`")
    if odd := [name for name in value if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)]:
        raise ValueError(f'"{odd[0]}" is not the name of a variable')
    return {name: spelling.text(text) for name, text in value.items()}


def program(value: Any) -> str:
    """A name on the job's PATH, or a path. Links stay: a virtual environment's python is one."""
    path = Path(spelt := spelling.text(value)).expanduser()
    return str((spelling.BASE.get() or Path.cwd()) / path) if "/" in spelt else spelt


def _conda(value: Any) -> str:
    """An environment's folder. conda and mamba list theirs in one file, so neither need be run."""
    listing = Path.home() / ".conda" / "environments.txt"
    known = listing.read_text().splitlines() if listing.exists() else []
    named = [Path(folder) for folder in known if Path(folder).name == spelling.text(value)]
    for folder in [spelling.path(value), *named]:
        if (folder / "bin" / "python").exists():
            return str(folder)
    raise ValueError(f'"{value}" is not a conda environment with Python; give its folder')


def _image(value: Any) -> str:
    if not (path := spelling.path(value)).exists():
        raise ValueError(f"{path} does not exist")
    return str(path)


Word = Annotated[str, BeforeValidator(word)]
Lines = Annotated[list[str], BeforeValidator(lines)]


class Environment(files.Parameters):
    python: Annotated[str, BeforeValidator(program)] | None = None
    conda: Annotated[str, BeforeValidator(_conda)] | None = None
    image: Annotated[str, BeforeValidator(_image)] | None = None
    modules: Annotated[list[str], BeforeValidator(_modules)] = []
    setup: Lines = []
    env: Annotated[dict[str, str], BeforeValidator(_variables)] = {}

    @model_validator(mode="after")
    def _has_one_python(self) -> Self:
        if self.conda and (self.python or self.image):
            raise ValueError("conda brings its own Python; leave out python and image")
        return self

    @property
    def names_a_python(self) -> bool:
        return any(getattr(self, key) for key in INTERPRETER_KEYS)
