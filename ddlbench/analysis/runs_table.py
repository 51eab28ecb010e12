"""The runs table: one row for each planned run, numbered and named for a report.

It has every result column (see docs/results.md), and these:

    stored         the `StoredRun`, which leads to the run's task and files
    is_finished    whether it ran to its end, even if it diverged
    configuration  a number shared by the finished repeats of one configuration in one study and
                   one environment. A run that was cut off but left a curve has one to itself
    workload       a number shared by the configurations that did equal work on one platform.
                   Only these are ranked together and share a baseline
    label          the `Label` that names its configuration and its workload

Both numbers count in the order of the report. They are `NOT_SHOWN` for a run that has neither a
result nor a curve.

The columns of measured fractions are floats, with NaN for a blank. All the other result columns
hold Python objects, so that pandas turns neither None into NaN nor an integer into a float.
"""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from ddlbench.analysis import results
from ddlbench.analysis.labels import Label, always_named, setting_names, settings_of
from ddlbench.analysis.results import StoredRun, column_of
from ddlbench.core.options import STEPS, Role
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.own_keys import changes

NOT_SHOWN = -1
#: Workloads that differ in these alone share a chart, but neither a baseline nor a ranking.
_ORIGIN = ["study", "site", "platform_id"]


def runs_table(stored: Sequence[StoredRun]) -> pd.DataFrame:
    rows = results.rows_of(stored)
    runs = pd.DataFrame(rows, columns=results.columns_of(rows), dtype=object)
    runs = runs.astype(dict.fromkeys(results.FLOAT_COLUMNS, float))
    is_finished = pd.Series([run.is_finished for run in stored], dtype=bool)
    runs = _with_columns(runs, stored=pd.Series(stored, dtype=object), is_finished=is_finished)

    first_of = _first_run_of_configuration(runs)
    firsts = _in_report_order(runs.loc[first_of.unique()])
    numbers = pd.Series(range(len(firsts)), index=firsts.index)
    labels = dict(zip(firsts.index, _labels(firsts), strict=True))
    return _with_columns(
        runs,
        configuration=first_of.map(numbers).reindex(runs.index, fill_value=NOT_SHOWN),
        workload=first_of.map(firsts["workload"]).reindex(runs.index, fill_value=NOT_SHOWN),
        label=pd.Series(
            [labels.get(first_of.get(row)) or _plain_label(run) for row, run in enumerate(stored)],
            dtype=object,
        ),
    )


def split(table: pd.DataFrame, *columns: str) -> list[pd.DataFrame]:
    """The rows that agree in these columns, in the order in which they first appear."""
    return [part for _, part in table.groupby(_group_numbers(table, columns))]


def split_runs(runs: pd.DataFrame, *columns: str) -> list[list[StoredRun]]:
    """Like `split`, but it gives the stored runs. That is much quicker for many small groups."""
    return list(runs["stored"].groupby(_group_numbers(runs, columns)).agg(list))


def _group_numbers(table: pd.DataFrame, columns: Sequence[str]) -> pd.Series:
    """By default pandas would sort the groups, and drop the rows that have a blank key."""
    return table.groupby(list(columns), sort=False, dropna=False).ngroup()


def _with_columns(table: pd.DataFrame, **columns: pd.Series) -> pd.DataFrame:
    """`assign` would warn here, because the table has so many columns."""
    return pd.concat([table, pd.DataFrame(columns, index=table.index)], axis="columns")


def _first_run_of_configuration(runs: pd.DataFrame) -> pd.Series:
    """For each run that is shown, the index of the first run that is pooled with it."""
    finished = runs[runs["is_finished"]]
    pools = _group_numbers(finished, ["study", "config_id", "environment_id"])
    first_of_pool = finished.index.to_series().groupby(pools).transform("first")
    started = runs[~runs["is_finished"] & runs["platform_id"].notna()]
    cut_off = [row for row, run in started["stored"].items() if run.curve_file.exists()]
    return pd.concat([first_of_pool, pd.Series(cut_off, index=cut_off, dtype=int)])


def _columns(runs: pd.DataFrame, *roles: Role) -> list[str]:
    return [column_of(name) for name in _settings(runs, *roles)]


def _settings(runs: pd.DataFrame, *roles: Role) -> list[str]:
    return setting_names([run.config for run in runs["stored"]], *roles)


def _subject_columns(runs: pd.DataFrame) -> list[str]:
    """The columns that name a workload: its phase, its model and its data."""
    return [column for column in _columns(runs, Role.SUBJECT) if column != "implementation"]


def _in_report_order(firsts: pd.DataFrame) -> pd.DataFrame:
    """Numbers the workloads, and keeps those of one model and dataset together."""
    subject = _subject_columns(firsts)
    firsts = firsts.loc[_group_numbers(firsts, subject).sort_values(kind="stable").index]
    workload = _group_numbers(firsts, [*subject, *_columns(firsts, Role.WORKLOAD), *_ORIGIN])
    return _with_columns(firsts, workload=workload).sort_values("workload", kind="stable")


def _labels(firsts: pd.DataFrame) -> list[Label]:
    """Each row of `firsts` stands for one configuration."""
    if firsts.empty:
        return []
    workload_names = _settings(firsts, Role.WORKLOAD)
    variant_names = _settings(firsts, Role.VARIANT, Role.SIZED_VARIANT)
    of_workload = _columns_that_name_workloads(firsts)
    of_variant = _columns_that_name_variants(firsts)
    origins = firsts[_columns_that_name_origins(firsts)].to_numpy(dtype=object)

    labels = []
    for run, in_workload, in_variant, origin in zip(
        firsts["stored"],
        of_workload.to_dict("records"),
        of_variant.to_dict("records"),
        origins,
        strict=True,
    ):
        workload_settings = [name for name in workload_names if in_workload[column_of(name)]]
        chosen = _chosen_by_search(run).union(always_named(run.config))
        variant_settings = [it for it in variant_names if in_variant[column_of(it)] or it in chosen]
        label = replace(
            _plain_label(run),
            workload_settings=settings_of(run.config, workload_settings),
            variant_settings=settings_of(run.config, variant_settings),
            environment=run.outcome.get("environment_id") if in_variant["environment_id"] else None,
            origin=", ".join(map(str, origin)),
        )
        labels.append(label)
    return labels


def _chosen_by_search(run: StoredRun) -> set[str]:
    """These are named even if all the finalists share them. The cuts follow from the others."""
    if not run.is_searched or run.config.implementation not in IMPLEMENTATIONS:
        return set()
    return set(changes(run.config)) - {"cuts", "cutter"}


def _varies(table: pd.DataFrame, columns: list[str], within: list[str]) -> pd.DataFrame:
    """Whether each column has several values among the rows that agree in `within`."""
    groups = table[columns].groupby(_group_numbers(table, within))
    return groups.transform("nunique", dropna=False) > 1


def _columns_that_name_workloads(firsts: pd.DataFrame) -> pd.DataFrame:
    """For each configuration, whether each workload's column is part of the title of its workload.

    On a GPU, the default `steps` follows from the batch size and the precision. If it were always
    named, a chart against one of those would have a panel for each point.
    """
    subject = _subject_columns(firsts)
    chosen = [column for column in _columns(firsts, Role.WORKLOAD) if column != STEPS.name]
    varies_alone = _varies(firsts, [STEPS.name], within=[*subject, *chosen])
    anywhere = varies_alone.groupby(_group_numbers(firsts, subject)).transform("any")
    return _varies(firsts, chosen, within=subject).join(anywhere)


def _columns_that_name_variants(firsts: pd.DataFrame) -> pd.DataFrame:
    """For each configuration, whether each variant's column is part of the name of its series.

    A setting that follows from the number of workers, such as the micro-batches, would give every
    size a series of its own. So it is named only if it differs where everything else is equal.
    The same goes for the environment.
    """
    implementation = [*_subject_columns(firsts), "implementation"]
    chosen = _columns(firsts, Role.VARIANT)
    following = [*_columns(firsts, Role.SIZED_VARIANT), "environment_id"]
    everything_else = [*implementation, "workload", "workers", *chosen]
    varies_alone = _varies(firsts, following, within=everything_else)
    anywhere = varies_alone.groupby(_group_numbers(firsts, implementation)).transform("any")
    return _varies(firsts, chosen, within=implementation).join(anywhere)


def _columns_that_name_origins(firsts: pd.DataFrame) -> list[str]:
    """The first of `_ORIGIN` that varies, and the platform too if that does not yet settle it."""
    columns = [column for column in _ORIGIN if firsts[column].nunique(dropna=False) > 1][:1]
    if columns and _varies(firsts, ["platform_id"], within=columns)["platform_id"].any():
        columns.append("platform_id")
    return columns


def _plain_label(run: StoredRun) -> Label:
    """A run's label before it is compared with the others."""
    config = run.config
    remarks = []
    if config.workers > 1 and run.layout == str(config.workers):
        remarks.append("plain data parallelism")  # The pipeline has only one stage.
    if not run.is_finished:
        remarks.append("unfinished")
    return Label(
        model=run.model,
        dataset=run.dataset_label,
        phase=config.phase,
        implementation=config.implementation,
        workers=config.workers,
        variant_settings=always_named(config),
        remarks=tuple(remarks),
    )
