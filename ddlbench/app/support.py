"""The manual's two reference tables, made from the code: the implementations and the study keys."""

from dataclasses import replace
from typing import Any

from ddlbench.analysis.tables import Table
from ddlbench.core.config import Config
from ddlbench.core.options import COMPRESSION, INFERENCE, LOSSY_COMPRESSIONS, Option
from ddlbench.implementations.descriptions import IMPLEMENTATIONS, Description, all_options


def implementations_table() -> Table:
    """What each implementation can do, found by asking its description."""
    return Table([_abilities(description) for description in IMPLEMENTATIONS.values()])


def _abilities(description: Description) -> dict[str, str]:
    config = Config(
        implementation=description.name,
        phase=description.phases[0],
        device="cuda",
        workers=2,
        workers_per_node=2,
        batch_size=64,
        microbatches=2,
        warmup_steps=5,
    )

    def accepts(changed: Config) -> str:
        return "no" if description.refusal(changed) else "yes"

    compressions = [
        method
        for method in LOSSY_COMPRESSIONS
        if COMPRESSION.name in description.option_names
        and not description.refusal(config.with_value(COMPRESSION, method))
    ]
    # A script chooses its own precision, compilation and clipping.
    trains = description.trains
    runs_a_model = trains or INFERENCE in description.phases
    return {
        "name": description.name,
        "engine": description.summary,
        "phases": ", ".join(description.phases),
        "across nodes": "no" if description.one_worker or description.one_process else "yes",
        "fp16": accepts(replace(config, precision="fp16")) if runs_a_model else "",
        "compile": accepts(replace(config, compile=True)) if runs_a_model else "",
        "clip": accepts(replace(config, clip=1)) if trains else "",
        "compression": (", ".join(compressions) or "no") if trains else "",
        "its own keys": ", ".join(description.option_names),
    }


def keys_in_markdown() -> str:
    """Every study key. The help texts are Markdown already, so they are not escaped."""
    options = all_options().values()
    lines = ["### Keys that describe a run", "", *_HEADING]
    lines += [_key_row(option) for option in options if option.multiplies]
    lines += ["", "### Keys of the whole study", "", *_HEADING]
    lines += [_key_row(option) for option in options if not option.multiplies]
    return "\n".join(lines) + "\n"


_HEADING = ("| Key | Default | Meaning |", "|---|---|---|")


def _key_row(option: Option[Any]) -> str:
    default = option.default
    if isinstance(default, bool):
        shown = f"`{str(default).lower()}`"
    elif isinstance(default, float):
        shown = f"`{default:g}`"
    else:
        shown = "" if default is None else f"`{default}`"
    return f"| `{option.name}` | {shown} | {option.help} |"
