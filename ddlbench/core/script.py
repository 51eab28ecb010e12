"""The command of the `script` implementation: its words, and the values that are filled in.

No shell ever sees a command. Only its quoting is that of a shell.
"""

import re
import shlex
from collections.abc import Sequence

from ddlbench.core.config import Config
from ddlbench.core.options import SCRIPT

#: The name of the implementation, which is also that of its study key.
NAME = SCRIPT.name
#: What the results have in place of the name of a dataset.
DATASET = "its own data"
#: The keys that describe a script's run. The script itself decides what the others would.
KEYS = (
    "phase",
    "implementations",
    "script",
    "workers",
    "workers_per_node",
    "device",
    "threads",
    "batch_size",
    "scaling",
    "steps",
    "warmup_steps",
)
PLACEHOLDERS = ("workers", "nodes", "workers_per_node", "batch_size", "batch_size_per_worker")
_SETTINGS = (*KEYS, "implementation", "model", "dataset", "model_fingerprint")
_PLACEHOLDER = re.compile(rf"\{{({'|'.join(PLACEHOLDERS)})\}}")
_NEEDS_NO_QUOTES = re.compile(r"[\w@%+=:,./{}-]+")


def is_script(config: Config) -> bool:
    return config.implementation == NAME


def ignores(config: Config, setting: str) -> bool:
    """Whether this is a script's run, of which the setting's stored value would be untrue."""
    if not is_script(config):
        return False
    return setting not in _SETTINGS or (setting == "batch_size" and not config.batch_size)


def command_of(words: Sequence[str]) -> str:
    """The text that `shlex.split` turns back into these words."""
    return " ".join(it if _NEEDS_NO_QUOTES.fullmatch(it) else shlex.quote(it) for it in words)


def placeholders_in(command: str) -> set[str]:
    return {name for word in shlex.split(command)[1:] for name in _PLACEHOLDER.findall(word)}


def arguments(config: Config) -> list[str]:
    """What the script is given in this configuration."""
    values = {
        "workers": config.workers,
        "nodes": config.nodes,
        "workers_per_node": config.workers_per_node,
        "batch_size": config.batch_size,
        "batch_size_per_worker": config.global_batch // config.workers,
    }
    words = shlex.split(config.value_of(SCRIPT) or "")[1:]
    return [_PLACEHOLDER.sub(lambda match: str(values[match[1]]), word) for word in words]


def total_steps(config: Config) -> int:
    return config.warmup_steps + (config.steps or 0)


def refusal(config: Config) -> str | None:
    """Why a script cannot be run in this configuration."""
    if config.warmup_steps < 1:
        return "a script's first step cannot be told from its set-up; use warmup_steps: 1 or more"
    is_shared_out = "batch_size_per_worker" in placeholders_in(config.value_of(SCRIPT) or "")
    if is_shared_out and config.global_batch % config.workers:
        return (
            f"a batch of {config.global_batch} gives {config.workers} workers no whole number "
            "for {batch_size_per_worker}"
        )
    return None
