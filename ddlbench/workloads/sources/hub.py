"""The files of a model or a tokenizer, in a local folder or on the Hugging Face hub.

Downloads go to the hub's own cache, which HF_HOME moves. Only planning imports this.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.errors import InputError, one_line
from ddlbench.workloads.catalog import HUB_PREFIX
from ddlbench.workloads.observation import digest_of_files

#: Settings and vocabularies. Files in subfolders are other formats of the same model.
_SMALL_FILE = re.compile(r"[^/]*\.(json|txt|model|spm|tiktoken|codes)")
_CODE_FILE = re.compile(r"[^/]*\.py")
#: The first of these that a model has is used. Each may be split into files that an index lists.
_CHECKPOINTS = ("model.safetensors", "pytorch_model.bin")
_TOKENIZER_FILE = re.compile(r"tokenizer\.json|vocab\.(json|txt)|.*\.(model|spm|tiktoken)")


@dataclass(frozen=True, kw_only=True)
class Repository:
    #: Its name on the hub, or else its folder.
    name: str
    folder: str
    #: The commit on the hub. It is None for a local folder.
    revision: str | None
    #: Those of its settings, vocabularies and code that are in the folder.
    small_files: list[str]
    #: The files of its weights, which `fetch` has yet to download.
    weight_files: list[str]

    @property
    def has_tokenizer(self) -> bool:
        # A tokenizer of bytes has nothing but its settings.
        names = self.small_files
        return "tokenizer_config.json" in names or any(map(_TOKENIZER_FILE.fullmatch, names))

    def fingerprint(self, with_weights: bool) -> str:
        if self.revision:
            return records.digest([self.name, self.revision, with_weights])
        return digest_of_files(self.folder, self.files(with_weights))

    def files(self, with_weights: bool) -> list[str]:
        return [*self.small_files, *(self.weight_files if with_weights else [])]

    def has(self, names: Iterable[str]) -> bool:
        return all(Path(self.folder, name).is_file() for name in names)

    def fetch(self, names: Iterable[str]) -> None:
        for name in names:
            if not self.has([name]) and self.revision is None:
                raise InputError(f"{self.folder} lacks {name}, which its index lists")
            if not self.has([name]):
                print(f"Downloading {name} of {self.name}.", file=sys.stderr, flush=True)
                _download(self.name, name, self.revision)


def locate(entry: str, first_file: str, with_code: bool, revision: str | None = None) -> Repository:
    """`entry` is hf://NAME, hf://NAME@REVISION or a folder. Its small files are downloaded.

    `first_file` is one that it must have. A `revision` that is given overrides the entry's.
    """
    if entry.startswith(HUB_PREFIX):
        name, _, asked_revision = entry.removeprefix(HUB_PREFIX).partition("@")
        folder = _download(name, first_file, revision or asked_revision or None).parent
        revision = folder.name
        files = _files_on_hub(name, folder)
    else:
        name, folder, revision = entry, Path(entry), None
        files = [file.name for file in folder.iterdir() if file.is_file()]
    small_files = sorted(
        file for file in files if _SMALL_FILE.fullmatch(file) or (with_code and _is_code(file))
    )
    if revision:
        for file in small_files:
            _download(name, file, revision)
    return Repository(
        name=name,
        folder=str(folder),
        revision=revision,
        small_files=small_files,
        weight_files=_weight_files(folder, files),
    )


def _is_code(file: str) -> bool:
    return _CODE_FILE.fullmatch(file) is not None


def _files_on_hub(name: str, cached: Path) -> list[str]:
    """Without the hub, these are the files in the cache."""
    import huggingface_hub

    with suppress(InputError), _reporting(name):
        return huggingface_hub.list_repo_files(name, revision=cached.name)
    files = [file.name for file in cached.iterdir()]
    # Weights that were never downloaded must not make it a model that has none.
    return files if _weight_files(cached, files) else [*files, _CHECKPOINTS[0]]


def _weight_files(folder: Path, files: list[str]) -> list[str]:
    for checkpoint in _CHECKPOINTS:
        if checkpoint in files:
            return [checkpoint]
        if (index := f"{checkpoint}.index.json") in files:
            try:
                return sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))
            except (ValueError, KeyError) as error:
                raise InputError(f"{folder / index} is damaged ({one_line(error)})") from None
    return []


def _download(name: str, file: str, revision: str | None) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub

    with _reporting(name, file):
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision)).absolute()


@contextmanager
def _reporting(name: str, file: str = "the list of its files") -> Iterator[None]:
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError:
        problem = f"is gated; accept its terms at {constants.ENDPOINT}/{name}, and then {log_in}"
    except errors.RepositoryNotFoundError:
        problem = f"is not on the hub; check its name, or if it is private, {log_in}"
    except errors.RevisionNotFoundError:
        problem = "has no such revision"
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__
        if isinstance(cause, errors.HfHubHTTPError):
            problem = f"was refused by the hub (HTTP {cause.response.status_code}); check its name"
            problem += f", or if it is gated or private, {log_in}"
        else:
            why = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the hub is out of reach"
            problem = (
                f"has no {file} in the cache {constants.HF_HUB_CACHE}, and {why}; run "
                f"`hf download {name}` where there is a network, or name a local folder"
            )
    except errors.EntryNotFoundError:
        problem = f"has no {file}"
    except Exception as error:
        problem = f"could not be downloaded: {one_line(error)}"
    else:
        return
    raise InputError(f"{HUB_PREFIX}{name} {problem}")
