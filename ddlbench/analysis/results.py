"""Reads the runs that are stored in study folders, and gives one row of results for each.

`ddlbench results` and `ddlbench status` must start quickly, so only the loaders import pandas.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ddlbench.analysis import windows
from ddlbench.analysis.labels import Setting, as_setting
from ddlbench.analysis.tables import csv_text
from ddlbench.analysis.verdicts import NOT_ASKED_FOR, StudyVerdicts
from ddlbench.core import compression, paths, records, replacement, script
from ddlbench.core import folder as folders
from ddlbench.core.config import FIELDS, Config, dataset_label
from ddlbench.core.errors import InputError
from ddlbench.core.mesh import Mesh
from ddlbench.core.outcomes import CurvePoint, Environment, Outcome, Verdict
from ddlbench.core.tasks import CollectivesTask, MemoryTask, RunTask, ScriptTask, Task, load_task

if TYPE_CHECKING:
    import pandas as pd

SomeTask = TypeVar("SomeTask", bound=Task)
#: A run with one of these statuses has not had its chance yet. Any other is its outcome.
UNFINISHED = ("pending", "running", "cancelled")
#: One run's results by column. docs/results.md explains the columns.
Row = dict[str, Setting]

_LEADING_COLUMNS = """
    run_id config_id environment_id implementation dataset model workers nodes global_batch
    repeat status reason samples timed_seconds samples_per_second step_seconds train_loss accuracy
    eval_samples seconds_to_target parameters peak_memory_bytes job_id memory_kind memory_run_bytes
    peak_reserved_bytes oversubscribed verified samples_to_target updates metric tuning layout cuts
    stage_busy_seconds stage_idle_seconds stage_peak_memory_bytes stage_sent_bytes
    study site node hosts interface seed platform_id commit ended_at asked_layout asked_cuts
"""
_FLOAT_COLUMNS = """
    timed_seconds samples_per_second step_seconds train_loss accuracy seconds_to_target
    training_seconds setup_seconds eval_seconds data_wait_seconds eval_loss score target
    flops_per_second share_of_peak gpu_utilisation power_watts energy_joules joules_to_target
    loss_scale tokens_per_second perplexity latency_p50_seconds latency_p95_seconds
    latency_p99_seconds
"""
FLOAT_COLUMNS = _FLOAT_COLUMNS.split()
#: These come last, so that the released columns keep their places.
_ADDED_COLUMNS = [
    "verified_reason",
    "disturbed",
    "repeated_because",
    "restarts",
    "short_window",
    "loader_cores",
    "transport",
    "asked_tf32",
    "initial_score",
    "model_revision",
    "samples_per_step",
    "samples_per_epoch",
    "samples_source",
    "samples_note",
    "bleu",
    "bleu_signature",
    "score_reason",
    "engine",
    "provider",
    "int8_share",
]
#: The columns that every table of results has. Those of plug-ins' own options follow them.
COLUMNS = list(dict.fromkeys([*_LEADING_COLUMNS.split(), *FLOAT_COLUMNS, *FIELDS, *_ADDED_COLUMNS]))


@dataclass(frozen=True, kw_only=True)
class StoredRun:
    """One planned repeat, in whatever state its folder shows."""

    task: RunTask | CollectivesTask | ScriptTask
    task_folder: Path
    outcome: Outcome
    #: How it compared with serial training. It is None if there was nothing to compare.
    verdict: Verdict | None
    #: The peak memory of its configuration's memory run, if there was one on the same platform.
    memory_run_bytes: int | None

    # These are for showing. A public report replaces those that could give away a path or a host.
    study: str
    model: str
    dataset: str
    site: str
    node: str | None
    #: What preparing the dataset had to say about it.
    data_notes: list[str]
    #: Whether a search chose its settings, so that the user does not know them.
    is_searched: bool = False

    @property
    def config(self) -> Config:
        return self.task.config

    @property
    def verified(self) -> bool | None:
        return self.verdict["verified"] if self.verdict else None

    @property
    def verified_reason(self) -> str | None:
        return self.verdict.get("reason") if self.verdict else None

    @property
    def lacks_verification(self) -> bool:
        """Whether it should have been verified, and was not."""
        is_asked_for = self.verdict is not None and self.verified_reason not in NOT_ASKED_FOR
        return self.is_finished and is_asked_for and not self.verified

    @property
    def differs_from_serial(self) -> bool:
        """Whether it is known not to make the serial program's updates, by a fault or not."""
        return self.verified is False or bool(self.verdict and self.verdict.get("differs"))

    @property
    def is_lossy(self) -> bool:
        """Whether it compresses its gradients. `verified` then means that it kept to their rule."""
        return compression.is_lossy(self.config)

    @property
    def study_folder(self) -> Path:
        return self.task_folder.parents[1]

    @property
    def status(self) -> str:
        return self.outcome["status"]

    @property
    def reason(self) -> str | None:
        return self.outcome.get("reason")

    @property
    def is_finished(self) -> bool:
        return self.status in records.FINISHED

    @property
    def disturbance(self) -> str | None:
        """The evidence that its times include a pause which was not the run's own doing."""
        return self.outcome.get("disturbed")

    @property
    def environment(self) -> Environment:
        return self.outcome.get("environment", {})

    @property
    def global_batch(self) -> int | None:
        """The samples of a usual step. A script's are known only once it has run."""
        if isinstance(self.task, ScriptTask):
            return self.outcome.get("global_batch")
        return self.config.global_batch

    @property
    def samples_per_step(self) -> float | None:
        """The mean over the timed steps. In a script, an epoch's last step may be short."""
        if isinstance(self.task, RunTask):
            return self.config.global_batch if self.outcome.get("samples") else None
        return self.outcome.get("samples_per_step")

    @property
    def samples_per_epoch(self) -> int | None:
        """The size of the training set, if it is known."""
        if isinstance(self.task, RunTask):
            return self.task.data.train
        return self.outcome.get("samples_per_epoch")

    @property
    def metric(self) -> str | None:
        """What its `score` is, if it is evaluated at all."""
        is_evaluated = self.config.evals_per_epoch or self.outcome.get("score") is not None
        return self.task.data.metric if isinstance(self.task, RunTask) and is_evaluated else None

    @property
    def layout(self) -> str | None:
        """The layout that it ran in, or else asks for. None if it does not use that key."""
        return self.outcome.get("layout", self.config.layout) if self.config.layout else None

    @property
    def mesh(self) -> Mesh:
        """The stages of a finished run. Without a pipeline, one stage has all the workers."""
        return Mesh.from_layout(self.outcome["layout"], self.outcome["cuts"])

    @property
    def dataset_label(self) -> str:
        return dataset_label(self.dataset, self.config.synthetic)

    @property
    def subject(self) -> str:
        """As in "lenet on mnist (synthetic)"."""
        return f"{self.model} on {self.dataset_label}"

    @property
    def curve_file(self) -> Path:
        return self.task_folder / "metrics.jsonl"

    def read_curve(self) -> list[CurvePoint]:
        return cast(list[CurvePoint], records.read_lines(self.curve_file))


def stored_tasks(
    study: str | Path, task_class: type[SomeTask], earlier: bool = False
) -> list[tuple[SomeTask, Outcome]]:
    """The study's tasks of one class, with their outcomes. `earlier` adds those of past plans."""
    return [
        (task, outcome)
        for _, task, outcome in _read_tasks(paths.expanded(study), task_class.subfolder, earlier)
        if isinstance(task, task_class)
    ]


def _read_tasks(
    study: Path, subfolder: str, earlier: bool = False
) -> Iterator[tuple[Path, Task, Outcome]]:
    planned = folders.plan(study)["tasks"]
    task_folders = [study / path for path in planned if path.startswith(f"{subfolder}/")]
    if earlier:
        ended = sorted(file.parent for file in study.glob(f"{subfolder}/*/result.json"))
        task_folders = list(dict.fromkeys([*task_folders, *ended]))
    for task_folder in task_folders:
        try:
            task = load_task(task_folder)
        except FileNotFoundError as error:
            raise InputError(f"{error}; run the study again to restore it") from None
        yield task_folder, task, folders.outcome(task_folder)


def study_names(*studies: str | Path) -> dict[Path, str]:
    """Each folder's name. If two are alike, all get their parent's name too, or else a number."""
    distinct = list(dict.fromkeys(map(paths.absolute, studies)))
    short = [path.name for path in distinct]
    with_parent = [f"{path.parent.name}/{path.name}" for path in distinct]
    for names in (short, with_parent):
        if len(set(names)) == len(distinct):
            return dict(zip(distinct, names, strict=True))
    return {path: f"{path.name} {number}" for number, path in enumerate(distinct, 1)}


def stored_runs(*studies: str | Path, earlier: bool = False) -> list[StoredRun]:
    """The planned runs of these study folders.

    `earlier` adds the ended runs of past plans, and the results that later ones have replaced.
    """
    distinct: dict[tuple[str, object], StoredRun] = {}
    for study, name in study_names(*studies).items():
        for run in _runs_of(study, name, earlier):
            # A launch is one observation, however many copies of its folder are named.
            launch = (run.task.id, run.outcome.get("ended_at") or run.task_folder)
            distinct.setdefault(launch, run)
    return list(distinct.values())


def _runs_of(study: Path, name: str, earlier: bool) -> Iterator[StoredRun]:
    stored = list(_read_tasks(study, RunTask.subfolder, earlier))
    verdicts = StudyVerdicts(study, [task for _, task, _ in stored])
    is_searched = folders.planned_repeating(study).is_autotuned
    memory_peaks = {
        (task.config.id, outcome.get("platform_id")): outcome.get("peak_memory_bytes")
        for task, outcome in stored_tasks(study, MemoryTask)
    }
    for task_folder, task, outcome in stored:
        assert isinstance(task, RunTask | CollectivesTask | ScriptTask)
        config = task.config
        run = StoredRun(
            task=task,
            task_folder=task_folder,
            outcome=outcome,
            verdict=verdicts.of(task, outcome),
            memory_run_bytes=memory_peaks.get((config.id, outcome.get("platform_id"))),
            study=name,
            model=config.model,
            dataset=config.dataset,
            site=task.site,
            node=task.node,
            is_searched=is_searched,
            data_notes=task.data.notes if isinstance(task, RunTask) else [],
        )
        yield run
        for replaced in replacement.replaced_results(task_folder) if earlier else []:
            replaced["reason"] = "a later result of the same run has replaced this one"
            yield replace(run, outcome=replaced, verdict=verdicts.of(task, replaced))


def column_of(setting: str) -> str:
    """The result column that holds what the study asked for."""
    if setting in FIELDS:
        return f"asked_{setting}" if f"asked_{setting}" in COLUMNS else setting
    # A plug-in's own option must not hide one of ddlbench's columns.
    return f"option_{setting}" if setting in COLUMNS else setting


def rows(*studies: str | Path, earlier: bool = False) -> list[Row]:
    """One row for each run of these study folders."""
    return rows_of(stored_runs(*studies, earlier=earlier))


def rows_of(runs: Sequence[StoredRun]) -> list[Row]:
    """All the rows have the same columns, so a plug-in's option is blank in others' runs."""
    options = sorted({name for run in runs for name in run.config.extra})
    return [
        _row(run) | {column_of(name): as_setting(run.config.extra.get(name)) for name in options}
        for run in runs
    ]


def _row(run: StoredRun) -> Row:
    task, config, outcome = run.task, run.config, run.outcome
    # What the run recorded, such as its layout, cuts and TF32, replaces what the study asked for.
    values: dict[str, Any] = {
        name: None if script.ignores(config, name) else getattr(config, name) for name in FIELDS
    }
    values.update(outcome)
    values.update(
        run_id=task.id,
        config_id=config.id,
        nodes=config.nodes,
        global_batch=run.global_batch,
        samples_per_step=run.samples_per_step,
        samples_per_epoch=run.samples_per_epoch,
        repeat=task.repeat,
        seed=task.seed,
        study=run.study,
        model=run.model,
        dataset=run.dataset,
        site=run.site,
        node=run.node,
        hosts=_spaced(outcome.get("hosts")),
        metric=run.metric,
        verified=run.verified,
        verified_reason=run.verified_reason,
        memory_run_bytes=run.memory_run_bytes,
        layout=run.layout,
        cuts=_spaced(values["cuts"]),
        asked_layout=config.layout,
        asked_cuts=_spaced(config.cuts),
        asked_tf32=config.tf32,
        short_window=windows.flag(run),
    )
    stages = outcome.get("stages", [])
    for key in ("busy_seconds", "idle_seconds", "peak_memory_bytes", "sent_bytes"):
        values[f"stage_{key}"] = _spaced([stage.get(key) for stage in stages])
    return {column: values.get(column) for column in COLUMNS}


def _spaced(values: Sequence[object] | None) -> str | None:
    """A list as one cell. It is blank unless every value is known."""
    if not values or None in values:
        return None
    return " ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in values)


def columns_of(table: Sequence[Row]) -> list[str]:
    return list(table[0]) if table else COLUMNS


def to_csv(table: Sequence[Row]) -> str:
    return csv_text([columns_of(table), *(row.values() for row in table)])


def load_results(*studies: str | Path) -> "pd.DataFrame":
    """One row for each run of these study folders. docs/results.md explains the columns."""
    import pandas as pd

    table = rows(*studies)
    frame = pd.DataFrame(table, columns=columns_of(table))
    floats = [*FLOAT_COLUMNS, "initial_score", "samples_per_step", "bleu", "int8_share"]
    return frame.astype(dict.fromkeys(floats, float))


def load_curves(*studies: str | Path) -> "pd.DataFrame":
    """One row for each evaluation of each run."""
    about_run = "run_id config_id environment_id study implementation dataset model workers"
    figures = "step epoch samples seconds joules train_loss eval_loss accuracy score"
    points = [(run, run.read_curve()) for run in stored_runs(*studies)]
    return _frame_of_points(points, [*about_run.split(), "repeat", "status"], figures.split())


def load_collectives(*studies: str | Path) -> "pd.DataFrame":
    """One row for each collective and message size of each run."""
    about_run = "run_id config_id environment_id study implementation backend workers nodes repeat"
    figures = "collective bytes seconds algorithm_bytes_per_second bus_bytes_per_second"
    points = [(run, run.outcome.get("measurements", [])) for run in stored_runs(*studies)]
    return _frame_of_points(points, about_run.split(), figures.split())


def _frame_of_points(
    points_of_runs: Sequence[tuple[StoredRun, Sequence[Any]]],
    run_columns: list[str],
    point_columns: list[str],
) -> "pd.DataFrame":
    import pandas as pd

    table = []
    for run, points in points_of_runs:
        row = _row(run)
        about_run = {column: row[column] for column in run_columns}
        table += [about_run | point for point in points]
    return pd.DataFrame(table, columns=[*run_columns, *point_columns])
