"""The estimates table: one row for each configuration and measure. `EstimateRow` has its columns.

Every configuration has a row for every measure. Where there is no estimate, `value` is NaN.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from ddlbench.analysis import statistics
from ddlbench.analysis.contrasts import Contrasts, Sample
from ddlbench.analysis.labels import Label, listed
from ddlbench.analysis.results import UNFINISHED, StoredRun
from ddlbench.analysis.runs_table import NOT_SHOWN, split_runs
from ddlbench.analysis.statistics import Estimate
from ddlbench.core.records import FINISHED
from ddlbench.implementations.descriptions import BASELINE, IMPLEMENTATIONS

#: The geometric mean of the finished repeats that have a rate.
RATE = "samples_per_second"

# These are means too, but they are blank if any finished repeat lacks the figure. A mean of the
# repeats that reached the target, for example, would look better than the truth. For that
# reason, the two figures of the target are also blank if a repeat timed out or failed.
TOKEN_RATE = "tokens_per_second"
TIME_TO_TARGET = "seconds_to_target"
ENERGY_TO_TARGET = "joules_to_target"
LATENCIES = {percentile: f"latency_p{percentile}_seconds" for percentile in (50, 95, 99)}
#: This is an arithmetic mean. The others are geometric.
SCORE = "score"

#: The largest of the repeats' peaks. It has no interval.
PEAK_MEMORY = "peak_bytes"

# These compare a ranked configuration with its workload's baseline.
SPEED_UP = "speed_up"
EFFICIENCY = "efficiency"
TARGET_SPEED_UP = "target_speed_up"

_MEASURED = (RATE, TOKEN_RATE, TIME_TO_TARGET, ENERGY_TO_TARGET, *LATENCIES.values(), SCORE)
MEASURES = (*_MEASURED, PEAK_MEMORY, SPEED_UP, EFFICIENCY, TARGET_SPEED_UP)


class EstimateRow(NamedTuple):
    """One measure of one configuration."""

    #: These two numbers are those of the runs table. They are `NOT_SHOWN` if no repeat finished.
    workload: int
    configuration: int
    study: str
    config_id: str
    environment_id: str | None
    model: str
    dataset: str
    implementation: str
    workers: int
    #: The title of its workload, and the name of the series that joins its sizes.
    title: str
    series: str

    measure: str
    value: float
    #: The 95% interval. It is NaN if there is only one repeat.
    low: float
    high: float
    #: The repeats that the study planned, and those that finished in this environment.
    planned: int
    finished: int
    #: How many of the planned repeats are pending, running or cancelled.
    unfinished: int
    #: The status of each planned repeat that ended without a result, such as `timeout`.
    lost: tuple[str, ...]
    #: The figure of each finished repeat that has one. It is empty for a comparison.
    observations: tuple[float, ...]
    #: The number of the repeat that gave each of those.
    observed_in: tuple[int, ...]

    #: Why it gets neither a rank nor a speed-up.
    caveat: str | None
    #: Its place by rate within its workload, from 1.
    rank: int | None
    #: The workload's baseline, which its speed-up is measured against. That may be itself.
    #: There is none if everything that is ranked is lossy.
    reference: int | None
    label: Label
    #: The repeats share their settings, so the first one stands for all.
    first_run: StoredRun

    @property
    def estimate(self) -> Estimate | None:
        return None if math.isnan(self.value) else Estimate(self.value, self.low, self.high)

    @property
    def sample(self) -> Sample:
        return Sample(self.observations, self.observed_in)

    @property
    def is_own_reference(self) -> bool:
        return self.reference == self.configuration


_NUMBER_TYPES = {
    name: kind for name, kind in EstimateRow.__annotations__.items() if kind in (int, float)
}


def estimates_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Pools the repeats in a runs table. The rows are in the order of the report."""
    finished = runs[runs["is_finished"]].sort_values("configuration", kind="stable")
    observations = _observations(finished)
    statuses = runs.groupby(["study", "config_id"])["status"].agg(list).to_dict()

    by_workload: dict[int, list[dict[str, EstimateRow]]] = {}
    firsts = finished.drop_duplicates("configuration")[["workload", "configuration", "label"]]
    for (workload, configuration, label), repeats in zip(
        firsts.itertuples(index=False), split_runs(finished, "configuration"), strict=True
    ):
        first = repeats[0]
        blank = _blank_row(first, label, statuses[first.study, first.config.id])
        blank = blank._replace(
            workload=workload,
            configuration=configuration,
            finished=len(repeats),
            caveat=_caveat(repeats) or _losses(blank),
        )
        measures = {
            measure: _measured(blank, measure, observations[measure].get(configuration))
            for measure in (*_MEASURED, PEAK_MEMORY)
        }
        by_workload.setdefault(workload, []).append(measures)

    rows = [row for workload in by_workload.values() for row in _with_comparisons(workload)]
    for first, label in _never_finished(runs):
        blank = _blank_row(first, label, statuses[first.study, first.config.id])
        rows += [blank._replace(measure=measure) for measure in MEASURES]
    return pd.DataFrame(rows, columns=EstimateRow._fields, dtype=object).astype(_NUMBER_TYPES)


def rows_in(estimates: pd.DataFrame) -> list[EstimateRow]:
    """Any selection of the table's rows, in a form whose fields mypy can check."""
    cells = estimates[list(EstimateRow._fields)].to_numpy(dtype=object)
    return [EstimateRow(*row) for row in cells]


def _observations(finished: pd.DataFrame) -> dict[str, dict[int, Sample]]:
    """The repeats' figures, by measure and by configuration."""
    columns = {measure: finished[measure] for measure in _MEASURED}
    # A timed run on the CPU keeps the memory that it has freed. Only a memory run shows its need.
    is_on_gpu = finished["device"] == "cuda"
    peaks = finished["peak_memory_bytes"].where(is_on_gpu, finished["memory_run_bytes"])
    # Reaching the target on the way to diverging is not reaching it.
    for measure in (TIME_TO_TARGET, ENERGY_TO_TARGET):
        columns[measure] = columns[measure].where(finished["status"] == "ok")
    columns[PEAK_MEMORY] = peaks.astype(float)
    return {measure: _samples(column, finished) for measure, column in columns.items()}


def _samples(column: pd.Series, finished: pd.DataFrame) -> dict[int, Sample]:
    known = column.dropna()
    values = known.groupby(finished["configuration"]).agg(tuple).to_dict()
    repeats = finished["repeat"][known.index].groupby(finished["configuration"]).agg(tuple)
    return {number: Sample(values[number], its) for number, its in repeats.items()}


def _never_finished(runs: pd.DataFrame) -> Iterator[tuple[StoredRun, Label]]:
    """One run of each configuration that has no finished repeat."""
    has_result = runs.groupby(["study", "config_id"])["is_finished"].transform("any")
    firsts = runs[~has_result].drop_duplicates(["study", "config_id"])
    return zip(firsts["stored"], firsts["label"], strict=True)


def _blank_row(first: StoredRun, label: Label, statuses: list[str]) -> EstimateRow:
    """`statuses` are those of all the planned repeats."""
    return EstimateRow(
        workload=NOT_SHOWN,
        configuration=NOT_SHOWN,
        study=first.study,
        config_id=first.config.id,
        environment_id=first.outcome.get("environment_id"),
        model=label.model,
        dataset=label.dataset,
        implementation=label.implementation,
        workers=label.workers,
        title=label.title,
        series=label.series(),
        measure="",
        value=math.nan,
        low=math.nan,
        high=math.nan,
        planned=len(statuses),
        finished=0,
        unfinished=sum(status in UNFINISHED for status in statuses),
        lost=tuple(status for status in statuses if status not in (*FINISHED, *UNFINISHED)),
        observations=(),
        observed_in=(),
        caveat=None,
        rank=None,
        reference=None,
        label=label,
        first_run=first,
    )


def _caveat(repeats: Sequence[StoredRun]) -> str | None:
    if any(run.verified is False for run in repeats):
        return "failed verification"
    if any(run.differs_from_serial for run in repeats):
        return "not the serial program's updates"
    if any(run.outcome.get("oversubscribed") for run in repeats):
        return "more workers than cores"
    if any(run.disturbance for run in repeats):
        return "a repeat was disturbed"
    config = repeats[0].config
    description = IMPLEMENTATIONS.get(config.implementation)
    if description and description.one_process and description.is_pipeline:
        engine = description.package or description.name
        return f"{engine}'s stages take turns on the CPU" if config.device == "cpu" else None
    return None


def _losses(row: EstimateRow) -> str | None:
    """The repeats that finish may be only the lucky ones, so their mean would flatter it."""
    if not row.lost:
        return None
    statuses = listed([status.replace("_", " ") for status in dict.fromkeys(row.lost)], "or")
    return f"{len(row.lost)} of {row.planned} repeats ended as {statuses}"


def _measured(blank: EstimateRow, measure: str, sample: Sample | None) -> EstimateRow:
    if sample is None:
        return blank._replace(measure=measure)
    observations = tuple(sample.values)
    row = blank._replace(
        measure=measure, observations=observations, observed_in=tuple(sample.repeats)
    )
    if measure in (TIME_TO_TARGET, ENERGY_TO_TARGET) and row.lost:
        return row
    if measure == PEAK_MEMORY:
        return _with_estimate(row, Estimate(max(observations)))
    if measure != RATE and len(observations) < row.finished:
        return row
    if measure == SCORE:
        return _with_estimate(row, statistics.mean_score(observations, row.first_run.metric))
    return _with_estimate(row, statistics.geometric_mean(observations))


def _with_estimate(row: EstimateRow, estimate: Estimate) -> EstimateRow:
    return row._replace(value=estimate.value, low=estimate.low, high=estimate.high)


def _with_comparisons(workload: list[dict[str, EstimateRow]]) -> Iterator[EstimateRow]:
    """Adds ranks and speed-ups to one workload, which has each configuration's rows by measure."""
    ranked = [rows for rows in workload if rows[RATE].estimate and not rows[RATE].caveat]
    rates = [rows[RATE] for rows in ranked]
    ranks: dict[int, int] = {}
    comparisons: dict[str, dict[int, Estimate]] = {SPEED_UP: {}, EFFICIENCY: {}}
    reference = None
    times = [rows[TIME_TO_TARGET] for rows in ranked if rows[TIME_TO_TARGET].estimate]
    if rates:
        means = Contrasts([rate.sample for rate in rates]).means
        order = sorted(range(len(rates)), key=lambda index: -means[index])
        ranks = {rates[index].configuration: rank for rank, index in enumerate(order, 1)}
    # What a lossy configuration does in a step is not the same work, so it is never the baseline.
    if exact := [rate for rate in rates if not rate.first_run.is_lossy]:
        exact.sort(key=lambda rate: ranks[rate.configuration])
        baseline = min(exact, key=_distance_from_serial)
        reference = baseline.configuration
        speed_ups = comparisons[SPEED_UP] = _speed_ups(rates, reference)
        for rate in rates:
            ideal = rate.workers / baseline.workers
            comparisons[EFFICIENCY][rate.configuration] = speed_ups[rate.configuration].times(
                1 / ideal
            )
    comparisons[TARGET_SPEED_UP] = _speed_ups(times, reference)

    for measures in workload:
        number = measures[RATE].configuration
        rows = list(measures.values())
        for measure, estimates in comparisons.items():
            row = measures[RATE]._replace(measure=measure, observations=(), observed_in=())
            rows.append(_with_estimate(row, estimates.get(number, Estimate(math.nan))))
        for row in rows:
            yield row._replace(
                rank=ranks.get(number), reference=reference if number in ranks else None
            )


def _distance_from_serial(rate: EstimateRow) -> tuple[bool, int, int]:
    """The baseline is plain `pytorch`, or else has the fewest workers. The fastest wins a tie."""
    config = rate.first_run.config
    detours = [config.recomputes, (config.accumulation or 1) > 1]
    return rate.implementation != BASELINE, rate.workers, sum(detours)


def _speed_ups(rows: list[EstimateRow], reference: int | None) -> dict[int, Estimate]:
    """By configuration. The rows are all rates or all times. The baseline may have no time."""
    numbers = [row.configuration for row in rows]
    if reference not in numbers:
        return {}
    contrasts = Contrasts([row.sample for row in rows])
    baseline = numbers.index(reference)
    speed_ups = {}
    for index, row in enumerate(rows):
        above, below = (index, baseline) if row.measure == RATE else (baseline, index)
        is_baseline = index == baseline
        ratio = Estimate(1.0) if is_baseline else contrasts.between(above, below).ratio()
        speed_ups[row.configuration] = ratio
    return speed_ups
