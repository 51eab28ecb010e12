"""Planning the runs of a user's script. The script is read here, but never run."""

import difflib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from ddlbench.core import options, records, script
from ddlbench.core.config import Config
from ddlbench.core.data import Code
from ddlbench.core.errors import InputError
from ddlbench.study import defaults
from ddlbench.study.expansion import Combination
from ddlbench.study.parameters import KEYS, Study
from ddlbench.study.sites import Site
from ddlbench.workloads import usercode

NOT_VERIFIABLE = "a script cannot be verified, because ddlbench does not know its model or its data"
NOT_PREDICTABLE = "a script cannot be predicted, because ddlbench does not know its model"
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
#: A JSON file may as well be something that the script writes, so it needs one of these hints.
_NAMES_SETTINGS = re.compile("config|cfg|deepspeed", re.IGNORECASE)
#: These keys of the whole study ask for something that only ddlbench's own trainers can give.
_EXTRAS = ("save_weights", "memory_run", "profile")


def is_only_script(study: Study) -> bool:
    return study.implementations == [script.NAME]


def check(study: Study) -> None:
    """`Study` cannot check these, because it also holds a file's keys before `--set` adds more."""
    is_listed = script.NAME in study.implementations
    if study.script and not is_listed:
        raise InputError("the key script is set, but implementations does not list script; add it")
    if not is_listed:
        return
    if not study.script:
        raise InputError(
            "the script implementation needs the key script, as in "
            "`script: train.py --batch-size {batch_size}`"
        )
    for key in options.CONVERGENCE_KEYS:
        if getattr(study, key):
            raise InputError(f"a script is only timed, so it cannot have {key}; use steps instead")
    for name in sorted(script.placeholders_in(study.script[0])):
        if name.startswith("batch_size") and not study.batch_size:
            raise InputError(f"script has {{{name}}}, so the study needs a batch_size")


def code_of(study: Study) -> Code:
    """The script, the files beside it that it imports, and the settings that it is given."""
    path, *arguments = shlex.split(study.script[0])
    code = usercode.locate(f"{path}:__main__")
    settings = _settings_files(arguments, Path(path).parent)
    files = code.files | {str(file): records.file_digest(file) for file in settings}
    return replace(code, files=files, packages=usercode.as_observed(code).packages)


def _settings_files(arguments: Sequence[str], folder: Path) -> Iterator[Path]:
    for before, word in pairwise(["", *arguments]):
        file = folder / word.rpartition("=")[2]
        is_hinted = _NAMES_SETTINGS.search(f"{before} {word.rpartition('=')[0]} {file.name}")
        is_settings = file.suffix in _SETTINGS_SUFFIXES or (file.suffix == ".json" and is_hinted)
        if is_settings and len(file.name.encode()) < 256 and file.is_file():
            yield file


def configure(keys: Combination, site: Site, study: Study, code: Code) -> Config:
    """The script's folder is left out of the configuration, so that the script can be moved."""
    path, *arguments = shlex.split(study.script[0])
    name = Path(path).name
    used = Combination({key: value for key, value in keys.values.items() if key in script.KEYS})
    return replace(
        defaults.configure_machine(used, site),
        model=name,
        model_fingerprint=code.fingerprint,
        dataset=script.DATASET,
        steps=keys.get(options.STEPS, defaults.DEFAULT_STEPS[options.TRAINING]),
        warmup_steps=keys.get(options.WARMUP_STEPS, defaults.DEFAULT_WARMUP_STEPS),
    ).with_value(options.SCRIPT, script.command_of([name, *arguments]))


def notes(study: Study) -> list[str]:
    """What the user might otherwise believe to apply to the script."""
    if not study.script:
        return []
    sentences = [
        "The script brings its own model and data, so its runs are not of equal work. They are "
        "not verified, and are ranked only against each other."
    ]
    ignored = [key for key in _EXTRAS if getattr(study, key)]
    if is_only_script(study):
        ignored += [key for key in study.given() if KEYS[key].multiplies and key not in script.KEYS]
    if ignored:
        sentences.append(f"WARNING: these keys do not apply to the script: {', '.join(ignored)}.")
    for name in dict.fromkeys(re.findall(r"\{([\w -]+)\}", study.script[0])):
        similar = difflib.get_close_matches(name.lower(), script.PLACEHOLDERS, n=1, cutoff=0.8)
        if similar and name not in script.PLACEHOLDERS:
            sentences.append(
                f"WARNING: {{{name}}} is given to the script as it is; "
                f"did you mean {{{similar[0]}}}?"
            )
    return sentences
