"""What the results say about one workload beside its answer, in sentences and in one table."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from ddlbench.analysis import equipment, inference, scripts, statistics, windows
from ddlbench.analysis.estimates import (
    LATENCIES,
    SCORE,
    SPEED_UP,
    TIME_TO_TARGET,
    TOKEN_RATE,
    EstimateRow,
)
from ddlbench.analysis.labels import joined, listed
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.statistics import Estimate
from ddlbench.analysis.tables import Cell, Number, Table, Text, figure, percentage, with_interval
from ddlbench.core.options import INFERENCE
from ddlbench.core.tasks import RunTask, ScriptTask
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

#: More workers pay off if they bring at least this share of the gain that ideal scaling would.
#: The last sentence of `_scaling` says it in words.
PAYING_SHARE = 0.25
_LOSSY = (
    "Lossy compression changes the updates, so its throughput does not show how soon it learns."
)


def sentences(workload: ResultTables, contenders: Sequence[EstimateRow]) -> list[str]:
    """`contenders` are the configurations that the answer ranks."""
    candidates = [
        _scaling(workload, contenders),
        *_disturbances(workload),
        _software_differences(workload),
        _read_ahead_warning(workload),
        *windows.sentences(workload.repeats_by_name(workload.configurations)),
        *equipment.tf32_sentences(workload),
    ]
    return [sentence for sentence in candidates if sentence]


def table(workload: ResultTables) -> Table:
    rows = [_table_row(workload, rate) for rate in workload.configurations]
    return Table(rows, f"figures {workload.label.title}")


def baseline_note(workload: ResultTables) -> list[Text]:
    if not workload.ranked:
        return []
    note = f"Speed-ups are in throughput, against {workload.baseline_name}."
    if workload.ranked[0].reference is None:
        note = "There are no speed-ups, because a lossy configuration is never their baseline."
    is_lossy = any(row.first_run.is_lossy for row in workload.configurations)
    return [Text(joined(note, _LOSSY if is_lossy else None, separator=" "))]


def throughput_notes(workloads: Sequence[ResultTables]) -> list[Text]:
    """What has to be said beside the charts of throughput, which show one workload at a time."""
    flawed = [
        workload.label.title
        for workload in workloads
        if any(windows.notes(workload.repeats(row)) for row in workload.configurations)
    ]
    unequal = [
        workload.label.title
        for workload in workloads
        if equipment.have_unequal_loaders(workload.configurations)
    ]
    notes = []
    if any(row.first_run.is_lossy for it in workloads for row in it.configurations):
        notes.append(_LOSSY)
    if flawed:
        notes.append(f"For {listed(flawed)}, some timed windows or warm-ups were too short.")
    if unequal:
        notes.append(
            f"For {listed(unequal)}, the configurations had different numbers of cores to read "
            "and decode the inputs."
        )
    return [Text(" ".join([*notes, "See All figures."]))] if notes else []


def _table_row(workload: ResultTables, rate: EstimateRow) -> dict[str, Cell]:
    def estimate(measure: str) -> Estimate | None:
        return workload.row(rate.configuration, measure).estimate

    repeats = workload.repeats(rate)
    row: dict[str, Cell] = {
        "implementation": rate.series,
        "workers": rate.workers,
        "runs": _runs(rate),
        "samples/s": with_interval(rate.estimate),
        **(scripts.cells(repeats) if isinstance(rate.first_run.task, ScriptTask) else {}),
        "tokens/s": with_interval(estimate(TOKEN_RATE)),
        **_arithmetic(workload.repeats(rate)),
        "loader cores": equipment.loader_cores(rate),
    }
    if rate.label.phase == INFERENCE:
        row["batch per worker"] = inference.batch_per_worker(rate.first_run)
    for percentile, measure in LATENCIES.items():
        seconds = estimate(measure)
        row[f"p{percentile} ms"] = with_interval(seconds.times(1000)) if seconds else None
    row["speed-up"] = with_interval(estimate(SPEED_UP))

    metric = workload.first_run.metric
    initial = [run.outcome.get("initial_score") for run in workload.repeats(rate)]
    if known := [score for score in initial if score is not None]:
        before = statistics.mean_score(known, metric)
        row[f"initial {metric}"] = with_interval(before, percent=metric == "accuracy")
    final = f"final {metric}"
    if rate.label.phase == INFERENCE:
        metric = rate.first_run.metric
        final = f"held-out {metric}"
    row[final] = with_interval(estimate(SCORE), percent=metric == "accuracy")
    time = workload.row(rate.configuration, TIME_TO_TARGET)
    has_target = rate.first_run.config.target is not None
    time_or_count = with_interval(time.estimate) or _reached(time)
    row["seconds to target"] = time_or_count if has_target else None

    diverged = sum(run.status == "diverged" for run in workload.repeats(rate))
    row["note"] = joined(
        _caveat(workload, rate),
        inference.loss_of_precision(rate.first_run),
        f"{diverged} diverged" if diverged else None,
        *windows.notes(workload.repeats(rate)),
        separator="; ",
    )
    return row


def _arithmetic(repeats: Sequence[StoredRun]) -> dict[str, Cell]:
    """Language models are usually compared by these. MFU is the model FLOPs utilisation."""

    def mean_of(name: Literal["flops_per_second", "share_of_peak"]) -> float | None:
        values = [value for run in repeats if (value := run.outcome.get(name))]
        return statistics.geometric_mean(values).value if values else None

    if not any(run.outcome.get("tokens_per_second") for run in repeats):
        return {}
    flops, share = mean_of("flops_per_second"), mean_of("share_of_peak")
    return {
        "TFLOP/s": figure(flops / 1e12) if flops else None,
        "MFU": percentage(share) if share else None,
    }


def _runs(rate: EstimateRow) -> Cell:
    if rate.finished == rate.planned:
        return rate.finished
    text = f"{rate.finished} of {rate.planned}"
    return Number(text, rate.finished, note=f"of {rate.planned} planned")


def _caveat(workload: ResultTables, rate: EstimateRow) -> str | None:
    """A verdict that is not a pass is shown with its reason, unless `verify` was off."""
    for run in workload.repeats(rate):
        if run.differs_from_serial:
            return joined(rate.caveat, run.verified_reason, separator=": ")
    for run in workload.repeats(rate):
        if run.lacks_verification:
            return joined(rate.caveat, f"not verified: {run.verified_reason}", separator="; ")
    return rate.caveat


def _disturbances(workload: ResultTables) -> list[str]:
    standing, repeated = [], []
    for row in workload.configurations:
        for run in workload.repeats(row):
            name = f"repeat {run.task.repeat} of {row.label.name}"
            if run.disturbance:
                standing.append(f"{name} ({run.disturbance})")
            elif run.outcome.get("repeated_because"):
                repeated.append(name)
    found = []
    if standing:
        found.append(f"Disturbed, and therefore shown but not ranked: {listed(standing)}.")
    if repeated:
        found.append(f"Repeated, because the first attempt was disturbed: {listed(repeated)}.")
    return found


def _reached(time: EstimateRow) -> str:
    return f"{len(time.observations)} of {time.planned} reached"


class _Growth(NamedTuple):
    """The change from one size of a series to the next."""

    fewer: int
    more: int
    #: The ratio of the two rates.
    gain: Estimate

    @property
    def needed_gain(self) -> float:
        return 1 + PAYING_SHARE * (self.more / self.fewer - 1)


def _growths(workload: ResultTables, series: str) -> list[_Growth]:
    """A series starts from `pytorch`. Sizes with only one repeat cannot be judged."""
    sizes = [row for row in workload.ranked if row.series == series]
    sizes.sort(key=lambda row: row.workers)
    reference = workload.reference_of(sizes[0])
    if workload.baselines and reference and reference.workers < sizes[0].workers:
        sizes.insert(0, reference)
    return [
        _Growth(small.workers, large.workers, workload.ratio(large, small))
        for small, large in pairwise(sizes)
        if min(len(small.observations), len(large.observations)) > 1
    ]


def _scaling(workload: ResultTables, contenders: Sequence[EstimateRow]) -> str:
    stopping = []
    paying = []
    helping = []
    unclear = []
    for series in dict.fromkeys(row.series for row in contenders):
        growths = _growths(workload, series)
        # Workers have stopped paying off only if no larger size is shown to pay off again.
        paid = [index for index, step in enumerate(growths) if step.gain.low > step.needed_gain]
        later = growths[paid[-1] + 1 :] if paid else growths
        short = next((step for step in later if step.gain.high < step.needed_gain), None)
        if short:
            gain = f"{short.more} give {with_interval(short.gain)} times the rate"
            stopping.append(f"beyond {short.fewer} for {series}, where {gain}")
        elif later and all(step.gain.low > 1 for step in later):
            helping.append(f"{series} (up to {later[-1].more})")
        elif later:
            unclear.append(f"{series} beyond {later[0].fewer}")
        elif growths:
            paying.append(f"{series} (up to {growths[-1].more})")

    verdicts = []
    if stopping:
        verdicts.append(f"Adding workers stops paying off {'; '.join(stopping)}.")
    if paying:
        verdicts.append(f"Adding workers still pays off for {listed(paying)}.")
    if helping:
        verdicts.append(f"Adding workers speeds up {listed(helping)}, though perhaps not by much.")
    if unclear:
        names = listed(unclear, "or")
        verdicts.append(f"The repeats cannot tell whether more workers pay off for {names}.")
    if verdicts:
        verdicts.append(
            "This is about throughput alone: workers pay off if they bring a quarter of the ideal "
            "gain."
        )
    return " ".join(verdicts)


def _software_differences(workload: ResultTables) -> str | None:
    environments = [row.first_run.environment for row in workload.configurations]
    frameworks = {description.package for description in IMPLEMENTATIONS.values()} | {"mpi"}
    frameworks |= {name for it in IMPLEMENTATIONS.values() for name in it.other_packages}
    differing = []
    for key in sorted({key for environment in environments for key in environment}):
        # Only the runs of a framework record its version, so its absence is no difference.
        values = {
            environment.get(key)
            for environment in environments
            if key in environment or key not in frameworks
        }
        if len(values) > 1:
            differing.append(key)
    if not differing:
        return None
    return f"These runs did not all have the same {listed(differing)}; see Methods."


def _read_ahead_warning(workload: ResultTables) -> str | None:
    task = workload.first_run.task
    steps = task.config.steps
    ahead = task.data.read_ahead(task.config.threads) if isinstance(task, RunTask) else 0
    if not steps or steps >= 10 * ahead:
        return None
    return (
        f"Up to {ahead} of the {steps} timed batches may have been read during warm-up, which "
        f"would make these rates too high. Use {10 * ahead} steps or more."
    )
