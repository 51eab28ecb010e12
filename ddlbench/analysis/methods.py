"""The methods section, written from the records."""

import shlex
import time
from pathlib import Path
from typing import Any

from ddlbench.analysis.summary import Workload
from ddlbench.analysis.tables import Table, Text, group
from ddlbench.core.records import Record

_SETTINGS = """device threads precision tf32 tuned scaling batch_size steps epochs lr
lr_batch optimizer clip sequence_length momentum weight_decay schedule parameters"""


def section(runs: list[Record], workloads: list[Workload], studies: dict[str, str]) -> list[Any]:
    """`studies` holds the text of each study file, by the name of its folder."""
    measured = [run for run in runs if run["environment_id"] and run["ended_at"]]
    parts: list[Any] = [Text(_summary(measured))] if measured else []
    settings = [
        {"workload": w.title}
        | {
            key.replace("lr_batch", "lr given for a batch of").replace("_", " "): w[key]
            for key in _SETTINGS.split()
        }
        for w in workloads
    ]
    if settings:
        shared = {k: v for k, v in settings[0].items() if all(row[k] == v for row in settings)}
        said = "; ".join(f"{k} {v}" for k, v in shared.items() if v is not None)
        parts.append(Text(f"Settings: {said}."))
        if len(settings) > 1:
            parts.append(
                Table([{k: row[k] for k in row if k not in shared} for row in settings], "settings")
            )
    parts += map(
        Text, sorted({f"{run['dataset']}: {note}." for run in runs for note in run["notes"]})
    )
    if measured:
        parts += [Text("Hardware and software", "h3"), _environments(measured)]
    for name, text in studies.items():
        file, out = (shlex.quote(path) for path in (f"./{Path(name).name}.yaml", f"results/{name}"))
        parts.append(Text("To reproduce it" if len(studies) == 1 else f"To reproduce {name}", "h3"))
        parts.append(Text(f"$ cat {file}\n{text}$ ddlbench run {file} --out {out}", "pre"))
    return parts


def _summary(runs: list[Record]) -> str:
    days = sorted({time.strftime("%Y-%m-%d", time.gmtime(run["ended_at"])) for run in runs})
    when = f"on {days[0]}" if len(days) == 1 else f"from {days[0]} to {days[-1]}"
    warmups = sorted({run["warmup_steps"] for run in runs})
    warmup = " to ".join(map(str, dict.fromkeys([warmups[0], warmups[-1]])))
    tuning = dict.fromkeys(
        step for run in runs for step in (run["tuning"] or "").split(", ") if step
    )
    commits = sorted({run["commit"] for run in runs if run["commit"]})
    hosts = sorted({host for run in runs for host in (run["hosts"] or "").split()})
    more = f" and {len(hosts) - 8} more" if len(hosts) > 8 else ""
    sentences = [
        f"The runs ended {when} (UTC), and each had {warmup} untimed warm-up steps.",
        hosts and f"They ran on {', '.join(hosts[:8])}{more}.",
        tuning and f"Tuning, wherever an implementation could take it: {', '.join(tuning)}.",
        commits and f"ddlbench was at commit {', '.join(commits)}.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def _environments(runs: list[Record]) -> Table:
    """A row for each value that anything had, saying which runs had it unless all did."""
    environments = group(runs, lambda run: run["environment_id"])
    facts: dict[tuple[str, Any], list[list[Record]]] = {}
    for same in environments:
        for key, value in same[0]["outcome"]["environment"].items():
            if value is not None:
                facts.setdefault((key, value), []).append(same)
    keys = list(dict.fromkeys(key for key, _ in facts))
    rows = []
    for (key, value), having in sorted(facts.items(), key=lambda fact: keys.index(fact[0][0])):
        users = [
            ", ".join(dict.fromkeys(run["implementation"] for run in same))
            + f" (environment {same[0]['environment_id']})"
            for same in having
        ]
        only = None if len(having) == len(environments) else "; ".join(users)
        rows.append({"what": key, "value": str(value), "only for": only})
    return Table(rows, "environment")
