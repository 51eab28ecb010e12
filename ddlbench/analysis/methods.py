"""The methods section, written from the records."""

import shlex
import time
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from ddlbench.analysis import equipment
from ddlbench.analysis.labels import setting_names, setting_of
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.runs_table import split_runs
from ddlbench.analysis.tables import Cell, Table, Text
from ddlbench.core.options import INFERENCE, OPTIONS, Role

#: Every other setting of a workload is listed. These are left to the workloads' titles and to the
#: study file at the end of the section.
_UNLISTED_SETTINGS = (
    "data_fingerprint",
    "model_fingerprint",
    "compile",
    "evals_per_epoch",
    "target",
    "stop_at_target",
    "stage_data",
    "collectives",
    "max_message",
)
_SETTING_WORDS = {"lr_batch": "lr given for a batch of"}
#: Runs store the names of their tuning steps. These are shown under another name.
_TUNING_WORDS = {"kept heap": "allocator tuning"}
_LISTED_HOSTS = 8


def section(tables: ResultTables, study_files: Mapping[str, str]) -> list[Text | Table]:
    """`study_files` holds the text of each study file, by the name of its folder."""
    runs = tables.runs
    ended = runs[runs["environment_id"].notna() & runs["ended_at"].notna()]
    parts: list[Text | Table] = []
    if not ended.empty:
        parts.append(Text(_summary(list(ended["stored"]))))
    parts += _settings(tables.workloads)
    notes = {f"{run.dataset}: {note}." for run in runs["stored"] for note in run.data_notes}
    parts += [Text(note) for note in sorted(notes)]
    if not ended.empty:
        parts += [Text("Hardware and software", "h3"), _environments(ended)]
    for name, text in study_files.items():
        heading = "To reproduce it" if len(study_files) == 1 else f"To reproduce {name}"
        file = shlex.quote(f"./{Path(name).name}.yaml")
        out = shlex.quote(f"results/{name}")
        commands = f"$ cat {file}\n{text}$ ddlbench run {file} --out {out}"
        parts += [Text(heading, "h3"), Text(commands, "pre")]
    return parts


def _summary(runs: list[StoredRun]) -> str:
    days = sorted(time.strftime("%Y-%m-%d", time.gmtime(run.outcome["ended_at"])) for run in runs)
    when = f"on {days[0]}" if days[0] == days[-1] else f"from {days[0]} to {days[-1]}"
    warmups = sorted({run.config.warmup_steps for run in runs})
    warmup = str(warmups[0]) if len(warmups) == 1 else f"{warmups[0]} to {warmups[-1]}"
    sentences = [f"The runs ended {when} (UTC), and each had {warmup} untimed warm-up steps."]

    if hosts := sorted({host for run in runs for host in run.outcome.get("hosts") or []}):
        unlisted = len(hosts) - _LISTED_HOSTS
        more = f" and {unlisted} more" if unlisted > 0 else ""
        sentences.append(f"They ran on {', '.join(hosts[:_LISTED_HOSTS])}{more}.")
    steps = [step for run in runs for step in (run.outcome.get("tuning") or "").split(", ") if step]
    if steps:
        tuning = ", ".join(_TUNING_WORDS.get(step, step) for step in dict.fromkeys(steps))
        sentences.append(f"This tuning was applied wherever an implementation allows it: {tuning}.")
    if commits := sorted({commit for run in runs if (commit := run.outcome.get("commit"))}):
        sentences.append(f"ddlbench was at commit {', '.join(commits)}.")
    return " ".join(sentences)


def _settings(workloads: list[ResultTables]) -> list[Text | Table]:
    """A sentence with the settings that all workloads share, and a table of the others."""
    configs = [workload.first_run.config for workload in workloads]
    names = setting_names(configs, Role.WORKLOAD)
    rows = [_settings_row(workload, names) for workload in workloads]
    if not rows:
        return []
    shared = {
        name: value for name, value in rows[0].items() if all(row[name] == value for row in rows)
    }
    words = "; ".join(f"{name} {value}" for name, value in shared.items() if value is not None)
    parts: list[Text | Table] = [Text(f"Settings: {words}.")]
    if len(rows) > 1:
        others = [{name: row[name] for name in row if name not in shared} for row in rows]
        parts.append(Table(others, "settings"))
    return parts


def _settings_row(workload: ResultTables, names: list[str]) -> dict[str, Cell]:
    run = workload.first_run
    row: dict[str, Cell] = {"workload": workload.label.title}
    for name in names:
        if name not in _UNLISTED_SETTINGS:
            # Inference stores an optimiser and a rate of 0, which it never uses.
            option = OPTIONS.get(name)
            is_unused = run.config.phase == INFERENCE and option and INFERENCE not in option.phases
            value = None if is_unused else setting_of(run.config, name)
            row[_SETTING_WORDS.get(name, name.replace("_", " "))] = value
    row["tf32"] = equipment.tf32_in_effect(workload)
    row["parameters"] = run.outcome.get("parameters")
    row["model revision"] = run.outcome.get("model_revision")
    signatures = {it.outcome.get("bleu_signature") for it in workload.runs["stored"]}
    row["sacrebleu's signature"] = " or ".join(sorted(filter(None, signatures))) or None
    return row


def _environments(runs: pd.DataFrame) -> Table:
    """A row for each value that any run had. It says which runs had it, unless all did."""
    environments = split_runs(runs, "environment_id")
    users: dict[str, dict[Cell, list[str]]] = {}
    for members in environments:
        implementations = ", ".join(dict.fromkeys(run.config.implementation for run in members))
        user = f"{implementations} (environment {members[0].outcome['environment_id']})"
        for key, value in members[0].environment.items():
            if value is not None:
                users.setdefault(key, {}).setdefault(value, []).append(user)
    rows: list[dict[str, Cell]] = [
        {
            "what": key,
            "value": str(value),
            "only for": "; ".join(names) if len(names) < len(environments) else None,
        }
        for key, by_value in users.items()
        for value, names in by_value.items()
    ]
    return Table(rows, "environment")
