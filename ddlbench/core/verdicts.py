"""Which verdict is about which run.

A verdict is named by everything that could change it: the model, the data, the implementation with
its options, the size, the cuts and the software. Runs that agree in all of those share it. So a run
finds its verdict from its own records, whether the check was made at once or much later.
"""

from pathlib import Path
from typing import cast

from ddlbench.core import records
from ddlbench.core.config import Config, Value
from ddlbench.core.options import INFERENCE
from ddlbench.core.outcomes import Outcome, Verdict
from ddlbench.core.tasks import TrainerTask

FOLDER = "verdicts"
INCOMPLETE = "the check did not finish"
#: A verdict does not name the settings that the report shows anyway, or those with these values.
_EVIDENT_SETTINGS = ("device", "backend", "layout")
_USUAL_SETTINGS = {
    "optimizer": "sgd",
    "accumulation": 1,
    "checkpoint": "never",
    "deferred_batch_norm": False,
    "tuned": True,
}


def subject_id(config: Config) -> str:
    """Configurations that differ only in their length or their rates have the same one."""
    settings: dict[str, Value] = {
        **config.verified_settings(),
        "implementation": config.implementation,
        "model": config.model,
        "model_fingerprint": config.model_fingerprint,
        "dataset": config.data_label,
        "data_fingerprint": config.data_fingerprint,
        "workers": config.workers,
        "workers_per_node": config.workers_per_node,
        "global_batch": config.global_batch,
        "microbatches": config.microbatches,
        "cuts": config.cuts,
        "memory_limit": config.memory_limit,
        "compile": config.compile,
        "has_momentum": config.momentum > 0,
        "has_weight_decay": config.weight_decay > 0,
    }
    if config.phase == INFERENCE:
        # Training is checked in a precision of the check's own, but an engine as it really runs.
        settings |= {it: config.settings().get(it) for it in ("precision", "tf32", "weights")}
    return records.digest(settings)


def path(task: TrainerTask, outcome: Outcome) -> str | None:
    """Where the verdict on this run is, or will be. It is None until the run has a result."""
    if "software_id" not in outcome or "layout" not in outcome:
        return None
    circumstances = [task.site, outcome["software_id"], outcome["layout"], outcome["cuts"]]
    name = records.digest([subject_id(task.config), *circumstances])
    return f"{FOLDER}/{task.config.implementation}-{name}.json"


def read(study: Path, task: TrainerTask, outcome: Outcome) -> Verdict | None:
    stored_at = path(task, outcome)
    return cast(Verdict | None, records.read(study / stored_at)) if stored_at else None


def blank(task: TrainerTask, outcome: Outcome) -> Verdict:
    """What a verification of this task is about, before it is known how it came out."""
    config = task.config
    unusual = [
        f"{name} {value}"
        for name, value in config.verified_settings().items()
        if name not in _EVIDENT_SETTINGS and value != _USUAL_SETTINGS.get(name)
    ]
    if config.microbatches:
        unusual.append(f"microbatches {config.microbatches}")
    if config.phase == INFERENCE:
        unusual.append(config.precision)
    if config.compile:
        unusual.append("compile")
    return Verdict(
        verified=None,
        reason=None,
        implementation=config.implementation,
        model=task.subject,
        workers=config.workers,
        layout=outcome.get("layout", config.layout) if config.layout else None,
        settings=", ".join(unusual),
        checked="nothing",
    )


def incomplete(task: TrainerTask, outcome: Outcome, cause: str | None) -> Verdict:
    """A check that crashed or ran out of time says nothing about the weights."""
    verdict = blank(task, outcome)
    verdict["reason"] = f"{INCOMPLETE}: {cause}"
    verdict["is_incomplete"] = True
    return verdict
