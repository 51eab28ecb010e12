"""Records without accounts, hosts and paths, for a report that is to be published.

Everything here is an allow-list, so that a new field, variable or message cannot leak by being
overlooked. Numbers are published. A text is published only if it is of a kind that is named here.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any, cast

from ddlbench.analysis.phrases import LEFT_OUT, own_part
from ddlbench.analysis.results import COLUMNS, StoredRun
from ddlbench.core import options, spelling, verdicts
from ddlbench.core.config import Config, Value, dataset_label
from ddlbench.core.outcomes import Environment, Outcome, Verdict
from ddlbench.core.tasks import RunTask, TrainerTask
from ddlbench.implementations.descriptions import IMPLEMENTATIONS, all_options
from ddlbench.workloads.catalog import HUB_PREFIX, TIMM_PREFIX

#: The reason for any other status is Slurm's or a failed rank's, and is left out entirely.
_STATUSES_WITH_OWN_REASONS = ("unsupported", "diverged")
#: These fields of an outcome hold only numbers, digests and ddlbench's own keywords.
_PLAIN_FIELDS = (
    "status",
    "commit",
    "model_revision",
    "bleu_signature",
    "environment_id",
    "platform_id",
    "data_fingerprint",
    "tuning",
    "layout",
    "cuts",
    "memory_kind",
    "stages",
    "measurements",
    "restarts",
    "samples_source",
    "provider",
)
_MESSAGE_FIELDS = ("disturbed", "repeated_because", "samples_note", "score_reason")
#: A network plug-in may give itself any name, so only these parts of a transport are published.
_PLAIN_TRANSPORT = re.compile(
    r"(P2P|SHM|NVLS|COLLNET|NET)(/(Socket|IB|IBext(_v\d+)?|(AWS )?Libfabric|OFI|UCX|SHARP))?\b"
    r"( \((cxi|efa|verbs|opx|psm[23]|tcp|sockets)\))?"
)
_PLAIN_VERDICT_FIELDS = ("implementation", "layout", "checked")
#: The parts of an environment that name hardware, or choose among a library's own keywords.
_PLAIN_ENVIRONMENT = re.compile(
    r"site|cpu|gpu|worker|NCCL_(ALGO|PROTO|DEBUG|NET|P2P_LEVEL|NET_GDR_LEVEL)"
    r"|OMP_(PROC_BIND|PLACES|SCHEDULE|WAIT_POLICY)|KMP_AFFINITY|FI_PROVIDER|UCX_TLS"
    r"|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|CUDA_MODULE_LOADING|CUBLAS_WORKSPACE_CONFIG"
)
#: Whoever builds a kernel or a package may add any words to its version.
_VERSION = re.compile(r"\d+(\.\d+)*(\.?(a|b|rc|dev|post)\d+)*(\+(cpu|cu\d+|rocm[\d.]+)\b)?")
_SWITCH = re.compile(r"-?\d+[kmg]?|true|false|on|off|yes|no", re.IGNORECASE)
_IDENTIFIES = re.compile("HOST|ADDR|URL|USER|ACCOUNT|ID$")
#: The study keys whose values may be paths. The last part of each is its name in the report.
_NAMING_KEYS = ("site", "models", "model", "datasets", "dataset", "tokenizer", "weights")
_HIDDEN_SETTING = "(left out)"


def public_runs(runs: Sequence[StoredRun], study_names: Mapping[str, str]) -> list[StoredRun]:
    """`study_names` gives the public name of each study."""
    nodes = sorted({run.node for run in runs if run.node})
    node_names = {node: f"node {number}" for number, node in enumerate(nodes, 1)}
    # A dataset or model has more of its path in its name if the last part alone is ambiguous.
    names = {name for run in runs for name in (run.dataset, run.model)}
    paths = sorted(name for name in names - set(map(_published_name, runs)) if "/" in name)
    aliases = {path: f"{_last_part(path)} (own {n})" for n, path in enumerate(paths, 1)}
    hidden = sorted({value for run in runs for value in _private_settings(run.config).values()})
    setting_names = {value: f"{_HIDDEN_SETTING} {n}" for n, value in enumerate(hidden, 1)}
    published = []
    for run in runs:
        renamed = replace(
            run,
            study=study_names[run.study],
            model=aliases.get(run.model, run.model),
            dataset=aliases.get(run.dataset, run.dataset),
            node=node_names[run.node] if run.node else None,
        )
        if private := _private_settings(run.config):
            stand_ins = {name: setting_names[value] for name, value in private.items()}
            config = replace(run.config, extra={**run.config.extra, **stand_ins})
            renamed = replace(renamed, task=replace(run.task, config=config))
        notes = [public_message(note, renamed) for note in run.data_notes]
        published.append(
            replace(
                renamed,
                outcome=_public_outcome(renamed),
                verdict=_public_verdict(renamed),
                data_notes=[note for note in notes if note != LEFT_OUT],
            )
        )
    return published


def _published_name(run: StoredRun) -> str | None:
    """The name of a model from the hub or from timm has a slash, but it is no path."""
    library = run.task.model.library if isinstance(run.task, RunTask) else None
    return run.model if library and not library.name.startswith("/") else None


def public_message(message: str, run: StoredRun) -> str:
    """What may be published of a message about this run, which has its public names already."""
    config = run.config
    message = message.replace(config.model, run.model).replace(config.dataset, run.dataset)
    names = [run.model, run.dataset, run.site, config.implementation, *IMPLEMENTATIONS]
    names += options.LOSSY_COMPRESSIONS
    return own_part(message, [*names, *options.OPTIONS, *options.ALL_PHASES])


def has_hidden_settings(config: Config) -> bool:
    """A cost model must not be asked about such a configuration, whose values are not real."""
    return any(str(value).startswith(_HIDDEN_SETTING) for value in config.extra.values())


def _private_settings(config: Config) -> dict[str, str]:
    return {name: str(it) for name, it in config.extra.items() if not _is_public_setting(name, it)}


def _is_public_setting(name: str, value: Value) -> bool:
    """A plug-in's option may take any text, unless it is a choice among fixed names."""
    if name == options.SCRIPT.name:
        return False  # Its arguments may hold paths, accounts and tokens.
    if name in options.OPTIONS or _is_numeric(value):
        return True
    option = all_options().get(name)
    parse = option.parse if option else None
    return isinstance(parse, spelling.Choice) and str(value) in parse.names


def _is_numeric(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    return value is None or isinstance(value, int | float)


def _public_outcome(run: StoredRun) -> Outcome:
    outcome: dict[str, Any] = {"environment": _public_environment(run.environment)}
    for name, value in run.outcome.items():
        is_figure = name in COLUMNS and name != "job_id" and _is_numeric(value)
        if is_figure or name in _PLAIN_FIELDS:
            outcome[name] = value
        elif name in _MESSAGE_FIELDS and value:
            outcome[name] = public_message(str(value), run)
    if transport := run.outcome.get("transport"):
        outcome["transport"] = ", ".join(map(_public_transport, transport.split(", ")))
    if run.reason:
        is_own = run.status in _STATUSES_WITH_OWN_REASONS
        outcome["reason"] = public_message(run.reason, run) if is_own else LEFT_OUT
    return cast(Outcome, outcome)


def _public_transport(name: str) -> str:
    plain = _PLAIN_TRANSPORT.match(name)
    return plain[0] if plain else _HIDDEN_SETTING


def _public_environment(environment: Environment) -> Environment:
    return {key: None if it is None else _public_fact(key, it) for key, it in environment.items()}


def _public_fact(key: str, value: str | int) -> str | int:
    if _PLAIN_ENVIRONMENT.fullmatch(key):
        return value
    is_variable = key.isupper() and "_" in key
    if is_variable:
        return value if _SWITCH.fullmatch(str(value)) and not _IDENTIFIES.search(key) else LEFT_OUT
    version = _VERSION.match(str(value))
    return version[0] if version else LEFT_OUT


def _public_verdict(run: StoredRun) -> Verdict | None:
    if run.verdict is None:
        return None
    verdict: dict[str, Any] = {
        name: value
        for name, value in run.verdict.items()
        if name in _PLAIN_VERDICT_FIELDS or _is_numeric(value)
    }
    if "model" in run.verdict:
        verdict["model"] = f"{run.model} on {dataset_label(run.dataset, run.config.synthetic)}"
    if "settings" in run.verdict and isinstance(run.task, TrainerTask):
        verdict["settings"] = verdicts.blank(run.task, run.outcome)["settings"]
    if reason := run.verdict.get("reason"):
        # The reason of a check that crashed is that of a failed rank.
        has_crashed = "error" not in run.verdict and run.verdict["verified"] is False
        is_foreign = has_crashed or reason.startswith(verdicts.INCOMPLETE)
        verdict["reason"] = LEFT_OUT if is_foreign else public_message(reason, run)
    return cast(Verdict, verdict)


def study_text(text: str) -> str:
    """A study file without its data folder, and with every path cut down to its last part."""
    import yaml  # Only public reports need it, and `run` should start quickly.

    from ddlbench.study.stored import as_yaml

    try:
        keys = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        keys = None
    return as_yaml(_public_keys(keys)) if isinstance(keys, dict) else f"# {LEFT_OUT}\n"


def _public_keys(keys: dict[Any, Any]) -> dict[str, Any]:
    """The keys of a study, or those of one entry of its `exclude`."""
    known = [*all_options(), *_NAMING_KEYS, "implementation"]
    usual = {spelling.match(str(key), known): value for key, value in keys.items()}
    return {key: _public_value(key, it) for key, it in usual.items() if key and key != "data_dir"}


def _public_value(key: str, value: Any) -> Any:
    if _is_numeric(value) or key == options.COLUMNS.name:
        return value
    if isinstance(value, list):
        return [_public_value(key, item) for item in value]
    if isinstance(value, dict):
        return _public_keys(value)
    if key == options.EXCLUDE.name:
        return _HIDDEN_SETTING  # Somebody has typed its entries as one text.
    if key in _NAMING_KEYS and str(value).startswith((HUB_PREFIX, TIMM_PREFIX)):
        return value
    if key in _NAMING_KEYS:
        name = _last_part(str(value))
        return name if name == value else f"./{name}"
    return value if _is_public_setting(key, value) or key == "implementation" else _HIDDEN_SETTING


def _last_part(path: str) -> str:
    """A study may have either kind of separator, and so may this kind of path."""
    return PureWindowsPath(path).name
