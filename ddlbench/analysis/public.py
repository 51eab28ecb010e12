"""Records without accounts, hosts and paths, for a report that is to be published.

A message from Slurm or from a failed rank can hold any of those in any form, so all of it is
left out.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import cast

from ddlbench.analysis.results import COLUMNS, StoredRun
from ddlbench.core.config import dataset_label
from ddlbench.core.outcomes import Environment, Outcome, Verdict
from ddlbench.core.verdicts import INCOMPLETE

LEFT_OUT = "(left out of a public report)"
#: A path may contain spaces, so nothing tells where it ends.
_FROM_A_PATH_ON = re.compile(r"""(?:^|(?<=[\s"'(=]))[~/]\S.*""", re.DOTALL)
#: A fault quotes a line of the user's code, and the message of its error.
_FROM_A_FAULT_ON = re.compile(r"(?<= failed)(?: at |: ).*", re.DOTALL)
#: ddlbench writes the reasons for these statuses itself.
_STATUSES_WITH_SAFE_REASONS = ("unsupported", "diverged")
#: Only these fields of an outcome are kept, so that a new one cannot leak by being overlooked.
_PUBLIC_FIELDS = {*COLUMNS, "stages", "measurements"} - {"hosts", "job_id"}


def public_runs(runs: Sequence[StoredRun], study_names: Mapping[str, str]) -> list[StoredRun]:
    """`study_names` gives the public name of each study."""
    nodes = sorted({run.node for run in runs if run.node})
    node_names = {node: f"node {number}" for number, node in enumerate(nodes, 1)}
    # A dataset or model has more of its path in its name if the last part alone is ambiguous.
    paths = sorted({name for run in runs for name in (run.dataset, run.model) if "/" in name})
    aliases = {path: f"{PurePath(path).name} (own {n})" for n, path in enumerate(paths, 1)}
    return [
        replace(
            run,
            outcome=_public_outcome(run, aliases),
            verdict=_public_verdict(run, aliases),
            study=study_names[run.study],
            model=aliases.get(run.model, run.model),
            dataset=aliases.get(run.dataset, run.dataset),
            node=node_names[run.node] if run.node else None,
            data_notes=[_cut_at_path(note) for note in run.data_notes],
        )
        for run in runs
    ]


def _public_outcome(run: StoredRun, aliases: Mapping[str, str]) -> Outcome:
    kept = {name: value for name, value in run.outcome.items() if name in _PUBLIC_FIELDS}
    outcome = cast(Outcome, kept)
    outcome["environment"] = _public_environment(run.environment)
    if run.reason:
        is_safe = run.status in _STATUSES_WITH_SAFE_REASONS
        reason = _cut_at_path(_FROM_A_FAULT_ON.sub("", run.reason)) if is_safe else LEFT_OUT
        for path, alias in aliases.items():
            reason = reason.replace(path, alias)
        outcome["reason"] = reason
    return outcome


def _public_environment(environment: Environment) -> Environment:
    return {
        key: LEFT_OUT if re.search("HOST|ADDR|URL", key) or "/" in str(value) else value
        for key, value in environment.items()
    }


def _public_verdict(run: StoredRun, aliases: Mapping[str, str]) -> Verdict | None:
    """The reason of a check that crashed, or could not run in fp64, quotes an error's message."""
    if run.verdict is None:
        return None
    verdict = run.verdict.copy()
    if "model" in verdict:
        dataset = dataset_label(aliases.get(run.dataset, run.dataset), run.config.synthetic)
        verdict["model"] = f"{aliases.get(run.model, run.model)} on {dataset}"
    if reason := verdict.get("reason"):
        has_crashed = "error" not in verdict and verdict["verified"] is False
        if has_crashed or reason.startswith(INCOMPLETE):
            reason = LEFT_OUT
        verdict["reason"] = _cut_at_path(re.sub(r"(?<=in fp64) \(.*", "", reason))
    return verdict


def study_text(text: str) -> str:
    """A study file without its data folder, and with every path cut down to its last part."""
    import yaml  # Only public reports need it, and `run` should start quickly.

    study = _without_paths(yaml.safe_load(text))
    return yaml.safe_dump(study, sort_keys=False, default_flow_style=None, allow_unicode=True)


def _without_paths(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items() if key != "data_dir"}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    return f"./{PurePath(value).name}" if isinstance(value, str) and "/" in value else value


def _cut_at_path(text: str) -> str:
    return _FROM_A_PATH_ON.sub("...", text)
