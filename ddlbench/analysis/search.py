"""The report's section on a search: what it spent, what it tried, and what it did not and why."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from ddlbench.analysis import labels
from ddlbench.analysis.labels import counted, joined, listed
from ddlbench.analysis.phrases import own_part
from ddlbench.analysis.tables import Cell, Table, Text, figure, predicted
from ddlbench.core import folder as folders
from ddlbench.core import search_record
from ddlbench.core.config import Config, Value, dataset_label
from ddlbench.core.options import OPTIONS
from ddlbench.core.search_record import NotTried, Tried, WorkloadSearch
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

_LONGEST_REASON = 200


def section(study: Path, public: bool = False) -> list[Text | Table]:
    """It is empty unless a search has chosen the study's configurations."""
    repeating = folders.planned_repeating(study)
    if not repeating.is_autotuned:
        return []
    record = search_record.read(study)
    parts: list[Text | Table] = [Text(search_record.spending_in_words(record))]
    if shortfall := search_record.shortfall_in_words(record):
        parts.append(Text(shortfall, "strong"))
    # Under `repeats: auto`, the answer says this.
    if repeating.why_stopped and not repeating.has_auto_repeats:
        parts.append(Text(f"Some finalists lack repeats. {repeating.why_stopped}"))
    publish = _published if public else str
    for workload in record["workloads"]:
        title = _title(workload, public)
        parts += [Text(title, "h3"), Text(_summary(workload, blames_budget=not shortfall))]
        if rows := [_tried_row(it, publish, public) for it in workload["tried"]]:
            parts.append(Table(rows, f"tried, {title}"))
        if rows := _not_tried_rows(workload["not_tried"], publish):
            parts.append(Table(rows, f"not tried, {title}"))
    return parts


def caution(study: Path, config: Config) -> str:
    """What an answer has to admit about the search that chose its contenders."""
    own = _searches_of(study, config)
    left = sum(workload["promising_left"] for workload in own)
    trials = sum(bool(it["trial_rate"]) for workload in own for it in workload["tried"])
    basis = f"after {counted(trials, 'short trial')}" if trials else "without any trial"
    text = f"A search chose what was run, {basis}."
    if shortfall := search_record.shortfall_in_words(search_record.read(study)):
        return f"{text} {shortfall}"
    if not left:
        return text
    return f"{text} Its budget left {counted(left, 'promising configuration')} untried."


def sizes(study: Path, config: Config) -> set[int]:
    """The numbers of workers that the search had to choose from for this workload."""
    own = _searches_of(study, config)
    tried = {entry["workers"] for workload in own for entry in workload["tried"]}
    return tried.union(*(group["workers"] for workload in own for group in workload["not_tried"]))


def _searches_of(study: Path, config: Config) -> list[WorkloadSearch]:
    subject = config.model, dataset_label(config.dataset, config.synthetic)
    return [
        workload
        for workload in search_record.read(study)["workloads"]
        if (workload["model"], workload["dataset"]) == subject
        and all(config.settings().get(key) == it for key, it in workload["settings"].items())
    ]


def _summary(workload: WorkloadSearch, blames_budget: bool) -> str:
    tried = workload["tried"]
    total = len(tried) + sum(group["count"] for group in workload["not_tried"])
    finalists = sum(entry["is_finalist"] for entry in tried)
    text = (
        f"Of {counted(total, 'configuration')}, it launched {len(tried):,}, and gave the study's "
        f"real runs to {finalists:,}."
    )
    if not blames_budget:
        return text
    if workload["promising_left"]:
        text += (
            f" Another {workload['promising_left']:,} could have won. To try more of them, raise "
            "the budget and run the study again."
        )
    elif not finalists and any(not entry["problem"] for entry in tried):
        text += " The budget does not allow a real run. Raise it, and run the study again."
    return text


def _title(workload: WorkloadSearch, public: bool) -> str:
    names = [workload["model"], workload["dataset"]]
    if public:
        names = [PureWindowsPath(name).name for name in names]
    return labels.bracketed(" on ".join(names), _in_words(workload["settings"], public))


def _in_words(settings: dict[str, Value], public: bool) -> str:
    """A plug-in's own option may hold any text."""
    shown = {name: it for name, it in settings.items() if name in OPTIONS or not public}
    return labels.in_words({name: labels.as_setting(it) for name, it in shown.items()})


def _published(message: str) -> str:
    return own_part(message, [*IMPLEMENTATIONS, *OPTIONS, "failed", "timeout", "diverged"])


def _tried_row(entry: Tried, publish: Callable[[str], str], public: bool) -> dict[str, Cell]:
    outcome = "finalist" if entry["is_finalist"] else "not a finalist"
    if problem := entry["problem"]:
        reason = entry["reason"] and publish(entry["reason"])[:_LONGEST_REASON]
        outcome = joined(problem.replace("_", " "), reason, separator=": ")
    return {
        "tried": labels.bracketed(entry["implementation"], _in_words(entry["settings"], public)),
        "workers": entry["workers"],
        "predicted samples/s": _predicted(entry["predicted_rate"]),
        "trial's samples/s": figure(entry["trial_rate"]) if entry["trial_rate"] else None,
        "outcome": outcome,
    }


def _not_tried_rows(groups: list[NotTried], publish: Callable[[str], str]) -> list[dict[str, Cell]]:
    by_reason = defaultdict(list)
    for group in sorted(groups, key=lambda it: -(it["best_predicted_rate"] or 0)):
        by_reason[publish(group["reason"])].append(group)
    return [
        {
            "not tried": ", ".join(dict.fromkeys(it["implementation"] for it in members)),
            "workers": listed(
                [str(it) for it in sorted({w for m in members for w in m["workers"]})]
            ),
            "configurations": sum(it["count"] for it in members),
            "best predicted samples/s": _predicted(members[0]["best_predicted_rate"]),
            "why": reason,
        }
        for reason, members in by_reason.items()
    ]


def _predicted(rate: float | None) -> Cell:
    return predicted(figure(rate)) if rate else None
