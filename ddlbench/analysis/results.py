"""One row for each run."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddlbench.analysis.tables import csv_text
from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.config import FIELDS
from ddlbench.core.errors import InputError
from ddlbench.core.records import Record
from ddlbench.core.tasks import Task, load_task

if TYPE_CHECKING:
    import pandas as pd

_WORDS = """run_id config_id environment_id implementation dataset model workers nodes global_batch
repeat status reason samples timed_seconds samples_per_second step_seconds train_loss accuracy
eval_samples seconds_to_target parameters peak_memory_bytes job_id memory_kind memory_run_bytes
peak_reserved_bytes oversubscribed verified samples_to_target updates metric tuning layout cuts
stage_busy_seconds stage_idle_seconds stage_peak_memory_bytes stage_sent_bytes
study site node hosts interface seed platform_id commit ended_at asked_layout asked_cuts"""
_FRACTIONAL = """timed_seconds samples_per_second step_seconds train_loss accuracy seconds_to_target
training_seconds setup_seconds eval_seconds data_wait_seconds eval_loss score target
flops_per_second share_of_peak gpu_utilisation power_watts energy_joules joules_to_target
loss_scale tokens_per_second perplexity latency_p50_seconds latency_p95_seconds
latency_p99_seconds"""
COLUMNS = list(dict.fromkeys([*_WORDS.split(), *_FRACTIONAL.split(), *FIELDS]))
_PER_STAGE = ("busy_seconds", "idle_seconds", "peak_memory_bytes", "sent_bytes")


def tasks(
    study: str | Path, kind: str = "runs", earlier: bool = False
) -> Iterator[tuple[Path, Task, Record]]:
    """The study's tasks of one kind, with their outcomes. `earlier` adds past plans' too."""
    folder = Path(study).expanduser()
    paths = [folder / path for path in folders.plan(folder)["tasks"] if path.startswith(kind)]
    if earlier:
        paths = list(
            dict.fromkeys([*paths, *sorted(p.parent for p in folder.glob(f"{kind}/*/result.json"))])
        )
    for path in paths:
        try:
            yield path, load_task(path), folders.outcome(path)
        except FileNotFoundError as error:
            raise InputError(f"{error}; run the study again to restore it") from None


def verdicts(study: str | Path, specs: Iterable[Task] = ()) -> list[Record]:
    """Those that passed, and those that failed for one of these runs: not for one that has left."""
    named = {spec.verdict for spec in specs}
    files = sorted(Path(study).expanduser().glob("verdicts/*.json"))
    found = {f"verdicts/{file.name}": records.read(file) for file in files}
    return [v for name, v in found.items() if v and (v["verified"] or name in named)]


def launches(*studies: str | Path, earlier: bool = False) -> list[Record]:
    """The rows, each with its `folder`, `spec` and `outcome` too."""
    found: dict[tuple[str, object], Record] = {}
    for study, name in names(*studies).items():
        verified: dict[str, bool] = {}
        runs = list(tasks(study, earlier=earlier))
        for verdict in verdicts(study, (spec for _, spec, _ in runs)):
            own = verdict["implementation"]
            verified[own] = verified.get(own, True) and verdict["verified"]
        memory = {
            (spec.config.id, outcome.get("platform_id")): outcome.get("peak_memory_bytes")
            for _, spec, outcome in tasks(study, "memory")
        }
        for path, spec, outcome in runs:
            row = _row(spec, outcome, verified) | {"folder": path, "spec": spec, "outcome": outcome}
            row.update(
                study=name, memory_run_bytes=memory.get((spec.config.id, row["platform_id"]))
            )
            # A launch is one observation, however many copies of its folder are named.
            found.setdefault((spec.id, outcome.get("ended_at") or path), row)
    return list(found.values())


def names(*studies: str | Path) -> dict[Path, str]:
    """Each folder's own name, with its parent's or a number if another has the same."""
    paths = list(dict.fromkeys(Path(study).expanduser().resolve() for study in studies))
    for labels in ([p.name for p in paths], [f"{p.parent.name}/{p.name}" for p in paths]):
        if len(set(labels)) == len(paths):
            return dict(zip(paths, labels, strict=True))
    return {path: f"{path.name} {number}" for number, path in enumerate(paths, 1)}


def rows(*studies: str | Path, earlier: bool = False) -> list[Record]:
    return [{key: run[key] for key in COLUMNS} for run in launches(*studies, earlier=earlier)]


def _row(spec: Task, outcome: Record, verified: dict[str, bool]) -> Record:
    config = spec.config
    values: Record = config.settings() | outcome
    values.update(
        run_id=spec.id,
        config_id=config.id,
        nodes=config.nodes,
        global_batch=config.global_batch,
        repeat=spec.repeat,
        seed=spec.seed,
        site=spec.site,
        node=spec.node,
        hosts=_spaced(outcome.get("hosts")),
        metric=spec.data.metric if config.evals_per_epoch else None,
        verified=verified.get(config.implementation) if config.phase == "training" else None,
        layout=config.layout and values["layout"],
        cuts=_spaced(values["cuts"]),
        asked_layout=config.layout,
        asked_cuts=_spaced(config.cuts),
    )
    for key in _PER_STAGE:
        values[f"stage_{key}"] = _spaced([stage[key] for stage in outcome.get("stages", [])])
    return {column: values.get(column) for column in COLUMNS}


def _spaced(values: list[Any] | None) -> str | None:
    if not values or None in values:
        return None
    return " ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in values)


def to_csv(table: list[Record]) -> str:
    return csv_text([COLUMNS, *([row[column] for column in COLUMNS] for row in table)])


def load_results(*studies: str | Path) -> "pd.DataFrame":
    """One row for each run of these study folders. docs/results.md explains the columns."""
    import pandas as pd

    table = pd.DataFrame(rows(*studies), columns=COLUMNS)
    return table.astype(dict.fromkeys(_FRACTIONAL.split(), float))


def load_curves(*studies: str | Path) -> "pd.DataFrame":
    """One row for each evaluation of each run."""
    import pandas as pd

    keys = (
        "run_id config_id environment_id study implementation dataset model workers repeat status"
    )
    points = [
        {key: run[key] for key in keys.split()} | point
        for run in launches(*studies)
        for point in records.read_lines(run["folder"] / "metrics.jsonl")
    ]
    figures = "step epoch samples seconds joules train_loss eval_loss accuracy score"
    return pd.DataFrame(points, columns=[*keys.split(), *figures.split()])


def load_collectives(*studies: str | Path) -> "pd.DataFrame":
    """One row for each collective and message size of each run."""
    import pandas as pd

    keys = "run_id config_id environment_id study implementation backend workers nodes repeat"
    figures = "collective bytes seconds algorithm_bytes_per_second bus_bytes_per_second"
    points = [
        {key: run[key] for key in keys.split()} | point
        for run in launches(*studies)
        for point in run["outcome"].get("measurements", [])
    ]
    return pd.DataFrame(points, columns=[*keys.split(), *figures.split()])
