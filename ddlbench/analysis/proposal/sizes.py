"""One workload at each size: its speed, its efficiency, and the cost of a whole training."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean, mean

from ddlbench.advisor.search import Question
from ddlbench.analysis import advice, labels, search
from ddlbench.analysis.answer import Answer
from ddlbench.analysis.estimates import EstimateRow
from ddlbench.analysis.predictions import check_predictions
from ddlbench.analysis.proposal import series
from ddlbench.analysis.proposal.request import Request
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import UNFINISHED, StoredRun
from ddlbench.analysis.statistics import Estimate
from ddlbench.core.config import Config
from ddlbench.core.errors import InputError
from ddlbench.core.options import TRAINING, Role
from ddlbench.core.outcomes import Prices
from ddlbench.core.tasks import RunTask

SECONDS_PER_HOUR = 3600


@dataclass(frozen=True, kw_only=True)
class Billing:
    """How a site charges."""

    prices: Prices
    #: The devices that a job of this configuration holds, if it lasts so many seconds. The run is
    #: one of the same workload.
    devices: Callable[[Config, StoredRun, float], int]
    #: The longest that any partition lets a job run, in seconds.
    longest_job: float | None = None
    #: What the reader has to know about where this comes from.
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class Size:
    config: Config
    name: str
    #: A run of it. For a predicted size, it is one of the measured size that is nearest.
    run: StoredRun
    #: Its rate. It is None for a predicted size.
    row: EstimateRow | None
    samples_per_step: float
    #: The bounds of a measured size are its 95% interval, and those of a predicted one its range.
    step_seconds: Estimate
    #: Why it shows nothing about scaling. It then has none of the figures below.
    caveat: str | None = None
    speed_up: Estimate | None = None
    efficiency: Estimate | None = None
    #: These three are for the whole training.
    steps: float | None = None
    hours: float | None = None
    charged_devices: int | None = None

    @property
    def rate(self) -> float:
        return self.samples_per_step / self.step_seconds.value

    @property
    def device_hours(self) -> float | None:
        return self.hours * self.charged_devices if self.hours and self.charged_devices else None


@dataclass(frozen=True, kw_only=True)
class Scaling:
    answer: Answer
    workload: ResultTables
    billing: Billing
    #: The smallest comes first in both.
    measured: list[Size]
    predicted: list[Size] = field(default_factory=list)
    #: The reason, by each number of workers that was wanted and has no row.
    missing: dict[int, str] = field(default_factory=dict)
    #: Why these sizes are not those of the recommended configuration, if they are not.
    remark: str | None = None

    @property
    def sound(self) -> list[Size]:
        """The measured sizes that count as evidence."""
        return [size for size in self.measured if not size.caveat]

    def utilisation(self, size: Size) -> float | None:
        runs = self.workload.repeats(size.row) if size.row else []
        shares = [it for run in runs if (it := run.outcome.get("gpu_utilisation")) is not None]
        return mean(shares) if shares else None

    def timed_seconds(self, size: Size) -> float | None:
        runs = self.workload.repeats(size.row) if size.row else []
        lengths = [it for run in runs if (it := run.outcome.get("timed_seconds"))]
        return geometric_mean(lengths) if lengths else None


def largest_efficient(sizes: Sequence[Size], threshold: float) -> Size | None:
    efficient = [it for it in sizes if it.efficiency and it.efficiency.value >= threshold]
    return max(efficient, key=lambda size: size.config.workers, default=None)


def scalings(
    answers: Sequence[Answer],
    runs: Sequence[StoredRun],
    asked: Request,
    billing_of: Callable[[StoredRun], Billing],
) -> tuple[list[Scaling], list[str]]:
    """One for each workload that can have one, and a sentence on each of the others."""
    training = [answer for answer in answers if answer.run.config.phase == TRAINING]
    if not training:
        raise InputError("a proposal needs runs of training, and this study has none")
    chosen = series.chosen_configuration(training, asked.config) if asked.config else None
    found, left_out = [], []
    for answer in training:
        if chosen and (not answer.workload or chosen not in answer.workload.configurations):
            continue
        if reason := _obstacle(answer, asked):
            left_out.append(f"{answer.title} {reason}")
        else:
            found.append(_scaling(answer, chosen, runs, asked, billing_of(answer.run)))
    if not found:
        raise InputError(left_out[0])
    return found, left_out


def _obstacle(answer: Answer, asked: Request) -> str | None:
    if not (answer.workload and answer.workload.ranked):
        reasons = labels.listed(list(dict.fromkeys(entry.reason for entry in answer.left_out)))
        return f"has no finished configuration that can be ranked ({reasons})"
    run = answer.workload.ranked[0].first_run
    if asked.tokens and not run.outcome.get("tokens_per_second"):
        return "has no count of tokens; give its length in epochs or steps"
    if asked.epochs and not all(row.first_run.samples_per_epoch for row in answer.workload.ranked):
        return "has a training set of unknown size; give its length in steps"
    return None


def _scaling(
    answer: Answer,
    chosen: EstimateRow | None,
    runs: Sequence[StoredRun],
    asked: Request,
    billing: Billing,
) -> Scaling:
    workload = answer.workload
    assert workload
    rows, remark = series.rows_by_size(answer, workload, chosen)
    smallest = next(row for row in rows if row.rank)
    measured = [_measured(workload, row, smallest) for row in rows]
    scaling = Scaling(
        answer=answer, workload=workload, billing=billing, measured=measured, remark=remark
    )

    missing = _unmeasured(scaling, runs)
    not_run = [workers for workers, run in missing.items() if _was_never_run(run)]
    wanted = sorted({*asked.workers, *not_run} - {row.workers for row in rows})
    reasons = {workers: _status_in_words(run) for workers, run in missing.items()}
    if answer.repeating.is_autotuned:
        searched = search.sizes(answer.run.study_folder, answer.run.config)
        unmeasured = searched - {row.workers for row in rows}
        reasons = dict.fromkeys(unmeasured, "the search has no run of that size") | reasons
    predicted = []
    for workers in wanted:
        size = _predicted(scaling, workers, asked.bandwidth)
        if isinstance(size, Size):
            predicted.append(size)
            reasons.pop(workers, None)
        else:
            no_prediction = f"it cannot be predicted, because {size}"
            reasons[workers] = labels.joined(reasons.get(workers), no_prediction, separator="; ")
    return replace(
        scaling,
        measured=[_with_cost(size, asked, billing) for size in measured],
        predicted=[_with_cost(size, asked, billing) for size in predicted],
        missing=dict(sorted(reasons.items())),
    )


def _unmeasured(scaling: Scaling, runs: Sequence[StoredRun]) -> dict[int, StoredRun]:
    """A planned run for each size of the same series that has no row."""
    largest = scaling.sound[-1].config
    names = labels.setting_names([largest], Role.SUBJECT, Role.WORKLOAD, Role.VARIANT)
    settings = labels.settings_of(largest, names)
    alike = [run for run in runs if labels.settings_of(run.config, names) == settings]
    shown = {size.config.workers for size in scaling.measured}
    return {run.config.workers: run for run in alike if run.config.workers not in shown}


def _was_never_run(run: StoredRun) -> bool:
    return run.status in (*UNFINISHED, "unsupported")


def _status_in_words(run: StoredRun) -> str:
    return labels.joined(run.status.replace("_", " "), run.reason, separator=": ")


# The figures.


def _measured(workload: ResultTables, row: EstimateRow, smallest: EstimateRow) -> Size:
    samples = mean(it for run in workload.repeats(row) if (it := run.samples_per_step))
    size = Size(
        config=row.first_run.config,
        name=row.series,
        run=row.first_run,
        row=row,
        samples_per_step=samples,
        step_seconds=Estimate(samples / row.value, samples / row.high, samples / row.low),
        caveat=row.caveat,
    )
    if row.caveat:
        return size
    speed_up = Estimate(1.0)
    if row.configuration != smallest.configuration:
        # A reader must be able to get the speed-up from the times, so no drift is allowed for.
        ratio = workload.ratio(row, smallest)
        speed_up = ratio.times(row.value / smallest.value / ratio.value)
    return replace(
        size, speed_up=speed_up, efficiency=speed_up.times(smallest.workers / row.workers)
    )


def _predicted(scaling: Scaling, workers: int, bandwidth: float | None) -> Size | str:
    """The prediction is corrected by its own error at the nearest measured size."""
    parallel = [size for size in scaling.sound if size.config.workers > 1] or scaling.sound
    nearest = min(parallel, key=lambda size: abs(math.log(size.config.workers / workers)))
    assert nearest.row
    question = Question(workers=(workers,), bandwidth=bandwidth)
    (entry,) = advice.rankings(scaling.workload.repeats(nearest.row), question)
    if entry.ranking is None:
        return entry.reason or "there is no profile"
    choice = next((it for it in entry.ranking.choices if it.config.workers == workers), None)
    checks = [it for it in check_predictions([scaling.workload]) if it.rate == nearest.row]
    if choice is None or not checks:
        # Of the two flags that `advise` has for a link, a proposal has only the first.
        reasons = (it.reason.removesuffix(" or --links") for it in entry.ranking.unpredicted)
        return next(reasons, f"{nearest.name} has no other size")
    if choice.config.scaling != nearest.config.scaling:
        return f"a batch of {nearest.config.global_batch:,} cannot be shared among so many"
    if not choice.prediction.fits:
        return "it would not fit in memory"
    prediction = choice.prediction
    seconds = Estimate(prediction.seconds, *prediction.seconds_range)
    seconds = seconds.times(1 / (1 + checks[0].time_error))
    smallest, samples = scaling.sound[0], choice.config.global_batch
    rates = Estimate(samples / seconds.value, samples / seconds.high, samples / seconds.low)
    speed_up = rates.times(1 / smallest.rate)
    layout = f"layout {choice.mesh.name}" if choice.config.layout else None
    return Size(
        config=choice.config,
        name=labels.bracketed(choice.config.implementation, layout) if layout else nearest.name,
        run=nearest.run,
        row=None,
        samples_per_step=samples,
        step_seconds=seconds,
        speed_up=speed_up,
        efficiency=speed_up.times(smallest.config.workers / workers),
    )


def _with_cost(size: Size, asked: Request, billing: Billing) -> Size:
    if size.caveat:
        return size
    steps = _steps(size, asked)
    seconds = steps * size.step_seconds.value
    devices = billing.devices(size.config, size.run, seconds)
    return replace(size, steps=steps, hours=seconds / SECONDS_PER_HOUR, charged_devices=devices)


def _steps(size: Size, asked: Request) -> float:
    run = size.run
    if asked.tokens:
        tokens_per_sample = (run.outcome["tokens_per_second"] or 0) / run.outcome[
            "samples_per_second"
        ]
        return math.ceil(round(asked.tokens / (tokens_per_sample * size.samples_per_step), 6))
    if asked.epochs:
        per_epoch = (run.samples_per_epoch or 0) / size.samples_per_step
        # ddlbench's trainers leave out an epoch's last samples if they do not fill a batch.
        return asked.epochs * (
            math.floor(per_epoch) if isinstance(run.task, RunTask) else per_epoch
        )
    assert asked.steps
    return asked.steps
