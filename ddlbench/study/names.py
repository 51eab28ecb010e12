"""Checking the names and paths of sites, implementations, datasets and models."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ddlbench.core import options, spelling
from ddlbench.core.errors import unknown
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.study import script_command, sites, weight_files
from ddlbench.workloads import catalog


@dataclass(frozen=True)
class Names:
    """The values of a key that names something."""

    #: Gives the usual spelling of a name, or an absolute path. Raises ValueError otherwise.
    resolve: Callable[[Any], str]
    #: What `all` stands for.
    all: Sequence[str] = ()


def _site(value: Any) -> str:
    typed = spelling.text(value)
    known = sites.names()
    if name := spelling.match(typed, known):
        return name
    if spelling.path(typed).is_file():
        return str(spelling.path(typed))
    raise _not_found("site", typed, known)


def _dataset(value: Any) -> str:
    typed = spelling.text(value)
    if name := spelling.match(typed, catalog.DATASETS):
        return name
    if spelling.path(typed).exists():
        return str(spelling.path(typed))
    if factory := _factory(typed):
        return factory
    if re.search(r"[*{]", typed):
        raise ValueError(f'"{typed}" is a pattern; name the folder that holds the shards')
    raise _not_found("dataset", typed, list(catalog.DATASETS))


def _model(value: Any) -> str:
    typed = spelling.text(value)
    if name := _on_hub(typed) or _in_timm(typed):
        return name
    # A folder may have the name of a built-in model. It is then written as ./NAME.
    if "/" in typed and (folder := _model_folder(typed)):
        return folder
    if name := spelling.match(typed, catalog.BUILT_IN_MODELS) or _factory(typed):
        return name
    if name := spelling.match(typed, torchvision_names_in_source()) or _model_folder(typed):
        return name
    if name := spelling.match(typed, catalog.OTHER_MODEL_NAMES):
        return catalog.OTHER_MODEL_NAMES[name]
    if re.search(r"[/\\]", typed) or spelling.path(typed).exists():
        raise ValueError(_why_not_a_model(typed))
    # This import takes seconds, so it waits until every other kind of name has been ruled out.
    from ddlbench.workloads.models import torchvision_names

    return spelling.choice("model", [*catalog.BUILT_IN_MODELS, *torchvision_names()])(typed)


def _on_hub(typed: str) -> str | None:
    """The address of a model's page is read as its name."""
    match = re.fullmatch(r"(?i:hf://|https://(?:huggingface|hf)\.co/)(.*?)(?:/tree/main)?/?", typed)
    if match and not re.fullmatch(r"([\w.-]+/)?[\w.-]+(@\S+)?", match[1]):
        raise ValueError(f'"{typed}" is not like hf://OWNER/NAME or hf://OWNER/NAME@REVISION')
    return catalog.HUB_PREFIX + match[1] if match else None


def _in_timm(typed: str) -> str | None:
    match = re.fullmatch(r"(?i:timm://)(?:timm/)?(.*)", typed)
    return catalog.TIMM_PREFIX + match[1] if match else None


def _model_folder(typed: str) -> str | None:
    path = spelling.path(typed)
    folder = path.parent if path.name == "config.json" else path
    return str(folder) if os.path.isfile(folder / "config.json") else None  # noqa: PTH113


def _why_not_a_model(typed: str) -> str:
    path = spelling.path(typed)
    if (path / "adapter_config.json").is_file():
        return f"{path} holds only an adapter; merge it into its base model, and save that"
    if path.is_dir():
        return f"{path} has no config.json, which the folder of a Hugging Face model has"
    if path.exists():
        return f"{path} is a file; name the folder that has its config.json"
    is_like_a_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", typed)
    advice = f"; for a model on the hub, write {catalog.HUB_PREFIX}{typed}"
    return f"{path} does not exist{advice if is_like_a_name else ''}"


def _tokenizer(value: Any) -> str:
    typed = spelling.text(value)
    if name := _on_hub(typed) or spelling.match(typed, [options.WORDS]):
        return name
    path = spelling.path(typed)
    folder = path.parent if path.name == "tokenizer.json" and path.is_file() else path
    if not folder.is_dir():
        raise ValueError(f'"{typed}" is not a folder, {options.WORDS}, or hf://NAME')
    return str(folder)


def is_factory(entry: str) -> bool:
    """Whether this entry of `models`, once it is resolved, names a user's function."""
    return re.fullmatch(r"(.*\.py|\w+(\.\w+)*):[^/]*", entry) is not None


@cache
def torchvision_names_in_source() -> list[str]:
    """Importing torchvision to list its models would keep torch in the driver's memory for good."""
    package = find_spec("torchvision")
    if package is None or package.origin is None:
        return []
    sources = [file.read_bytes() for file in Path(package.origin).parent.glob("models/*.py")]
    registered = re.compile(rb"^@register_model\(\)$.*?^def (\w+)", re.MULTILINE | re.DOTALL)
    return sorted(name.decode() for source in sources for name in registered.findall(source))


def _factory(typed: str) -> str | None:
    """`file.py:factory` with an absolute path, or `package.module:factory`, or else None."""
    if typed.endswith(".py"):
        raise ValueError(f'"{typed}" needs the name of a function: {typed}:factory')
    file, _, function = typed.rpartition(":")
    if file.endswith(".py"):
        if not spelling.path(file).is_file():
            raise ValueError(f"{spelling.path(file)} does not exist")
        return f"{spelling.path(file)}:{function}"
    return typed if re.fullmatch(r"\w+(\.\w+)*:\w+", typed) else None


def _not_found(kind: str, typed: str, known: list[str]) -> ValueError:
    looks_like_a_path = re.search(r"[./\\]", typed)
    if looks_like_a_path:
        return ValueError(f"{spelling.path(typed)} does not exist")
    return ValueError(unknown(kind, typed, known))


_TRAINERS = [name for name, it in IMPLEMENTATIONS.items() if it.trains and it.is_in_all]
#: By the name of the study key.
NAMES = {
    options.SITE.name: Names(_site),
    options.IMPLEMENTATIONS.name: Names(
        spelling.choice("implementation", IMPLEMENTATIONS), all=_TRAINERS
    ),
    options.DATASETS.name: Names(_dataset, all=catalog.IMAGE_DATASETS),
    options.MODELS.name: Names(_model, all=catalog.MODELS),
    options.SCRIPT.name: Names(script_command.resolve),
    options.WEIGHTS.name: Names(weight_files.resolve),
    options.TOKENIZER.name: Names(_tokenizer),
}
