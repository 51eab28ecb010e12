"""The answer for each workload: what to use, how sure that is, and what was left out.

answer_text.py puts it into words, and answer_file.py into answer.json.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import geometric_mean

from ddlbench.analysis import labels, learning, phrases
from ddlbench.analysis.contrasts import Sample
from ddlbench.analysis.decision import EQUIVALENT, UNDECIDED, Decision, Lead
from ddlbench.analysis.estimates import (
    RATE,
    SCORE,
    SPEED_UP,
    TARGET_SPEED_UP,
    TIME_TO_TARGET,
    EstimateRow,
    rows_in,
)
from ddlbench.analysis.learning import Learning
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import UNFINISHED, StoredRun
from ddlbench.analysis.runs_table import split_runs
from ddlbench.analysis.statistics import Estimate
from ddlbench.core.folder import Repeating, planned_repeating
from ddlbench.core.options import COLLECTIVES, Role

#: Why a configuration that compresses its gradients is not ranked by throughput.
LOSSY_WITHOUT_TARGET = (
    "lossy compression may need more steps, so it is ranked only by time to a target; to rank it, "
    "run the study with a target, on real data"
)
LOSSY_SHORT_OF_TARGET = (
    "lossy compression is ranked only by time to the target, which nothing reached in every "
    "repeat; add epochs, or lower the target"
)


@dataclass(frozen=True, kw_only=True)
class LeftOut:
    """A configuration that is not in the ranking."""

    name: str
    run: StoredRun
    reason: str
    #: Whether its finished repeats have a higher throughput than any ranked configuration.
    is_ahead: bool = False
    #: Whether running the study again could yet make it the answer.
    may_yet_win: bool = False


@dataclass(frozen=True, kw_only=True)
class Answer:
    title: str
    #: Any run of the workload.
    run: StoredRun
    repeating: Repeating
    #: The measure that it is ranked by: `TIME_TO_TARGET` or `RATE`.
    measure: str = RATE
    #: The contenders' rows of that measure. The decision knows them by their positions here.
    contenders: Sequence[EstimateRow] = ()
    #: These are None if nothing can be ranked.
    decision: Decision | None = None
    workload: ResultTables | None = None
    left_out: Sequence[LeftOut] = ()
    #: The tables of the whole report. Inference is compared across precisions in those.
    report: ResultTables | None = None

    @property
    def verdict(self) -> str:
        if self.decision is None or any(entry.may_yet_win for entry in self.left_out):
            return UNDECIDED
        return self.decision.verdict

    @property
    def choice(self) -> int:
        """Of the leader and its equivalents, the one that needs the fewest workers. Among those,
        one that is not lossy."""
        assert self.decision
        best = [self.decision.leader, *self.decision.rivals(EQUIVALENT)]
        best.sort(key=lambda index: self.contenders[index].first_run.is_lossy)
        return min(best, key=lambda index: self.contenders[index].workers)

    @property
    def recommended(self) -> EstimateRow | None:
        return self.contenders[self.choice] if self.decision else None

    @property
    def nearest_rival(self) -> tuple[EstimateRow, Lead] | None:
        """The fastest of the others, and the recommended configuration's lead over it."""
        if self.decision is None or len(self.contenders) < 2:
            return None
        choice = self.choice
        rival = next(index for index in self.decision.order if index != choice)
        return self.contenders[rival], self.decision.lead(choice, rival)

    @property
    def lead_over_baseline(self) -> Estimate | None:
        """The recommended configuration's speed-up. Over a baseline that is in the ranking, it has
        the interval that the verdict rests on, which may be wider than that in the tables."""
        if not (self.decision and self.workload and (best := self.recommended)):
            return None
        ranked = [row.configuration for row in self.contenders]
        if best.reference in ranked and best.reference != best.configuration:
            return self.decision.lead(self.choice, ranked.index(best.reference)).ratio
        measure = TARGET_SPEED_UP if self.measure == TIME_TO_TARGET else SPEED_UP
        return self.workload.row(best.configuration, measure).estimate

    @property
    def repeats_needed(self) -> int | None:
        """How many repeats of the leader and its undecided rivals would decide it, if known."""
        if self.decision is None:
            return None
        needed = [self.decision.repeats_needed(it) for it in self.decision.rivals(UNDECIDED)]
        known = [count for count in needed if count]
        return max(known) if known and len(known) == len(needed) else None

    @property
    def learning(self) -> Learning | None:
        if not (self.workload and (recommended := self.recommended)):
            return None
        score = self.workload.row(recommended.configuration, SCORE)
        return learning.compared(score, learning.reference_of(self.workload))


def answers(tables: ResultTables) -> list[Answer]:
    """One for each workload of training or inference. Those without any result come last."""
    repeating_in = cache(planned_repeating)
    without_result = _without_result(tables)
    used = set()
    result = []
    for workload in tables.workloads:
        run = workload.first_run
        used.add(key := _workload_key(run))
        answer = _answer(workload, repeating_in(run.study_folder))
        missing = _missing(without_result.get(key, []), workload.configurations)
        result.append(replace(answer, left_out=[*answer.left_out, *missing], report=tables))
    for key, configurations in without_result.items():
        if key not in used:
            run = configurations[0][0]
            title = _title_without_result(run, tables)
            repeating = repeating_in(run.study_folder)
            left_out = _missing(configurations, [])
            result.append(Answer(title=title, run=run, repeating=repeating, left_out=left_out))
    return result


def _answer(workload: ResultTables, repeating: Repeating) -> Answer:
    reasons = _reasons_to_leave_out(workload)
    eligible = [row.configuration for row in workload.ranked if row.configuration not in reasons]
    times = [workload.row(number, TIME_TO_TARGET) for number in eligible]
    measure = TIME_TO_TARGET if any(time.estimate for time in times) else RATE
    for number in eligible:
        is_stale = learning.is_stale(workload.row(number, RATE).first_run)
        if repeating.is_autotuned and is_stale and measure == RATE:
            reasons[number] = "its weights are stale, and nothing has reached the target"
        elif reason := _reason_in_learning(workload, number, measure):
            reasons[number] = reason
        elif measure == RATE and workload.row(number, RATE).first_run.is_lossy:
            has_target = workload.first_run.config.target is not None
            reasons[number] = LOSSY_SHORT_OF_TARGET if has_target else LOSSY_WITHOUT_TARGET

    contenders = [workload.row(number, measure) for number in eligible if number not in reasons]
    samples = [_speeds(row) for row in contenders]
    decision = Decision(samples, repeating.margin, repeating.has_auto_repeats) if samples else None
    best_rate = max((workload.row(row.configuration, RATE).value for row in contenders), default=0)
    # A time-out speaks against a configuration, unless a search has rationed its time. A crash may
    # have been bad luck.
    retried = {"failed", "timeout"} if repeating.is_autotuned else {"failed"}
    left_out = []
    for row in workload.configurations:
        if reason := reasons.get(row.configuration):
            is_ahead = row.value > best_rate
            is_promising = _is_promising(workload, row, contenders, repeating.margin)
            left_out.append(
                LeftOut(
                    name=row.label.name,
                    run=row.first_run,
                    reason=reason,
                    is_ahead=is_ahead and bool(contenders),
                    may_yet_win=is_promising and set(row.lost) <= retried and bool(row.lost),
                )
            )
    return Answer(
        title=workload.label.title,
        run=workload.first_run,
        repeating=repeating,
        measure=measure,
        contenders=contenders,
        decision=decision,
        workload=workload,
        left_out=left_out,
    )


def _is_promising(
    workload: ResultTables, rate: EstimateRow, contenders: list[EstimateRow], margin: float
) -> bool:
    """Whether its finished repeats are ahead of the contenders, or within the margin of them."""
    times = workload.row(rate.configuration, TIME_TO_TARGET).observations
    if contenders and contenders[0].measure == TIME_TO_TARGET:
        shortest = min(row.value for row in contenders)
        return bool(times) and geometric_mean(times) < shortest * (1 + margin)
    if times:
        return True  # It has reached the target, and the contenders are ranked only by throughput.
    highest = max((row.value for row in contenders), default=0)
    return not rate.first_run.is_lossy and rate.value * (1 + margin) > highest


def _speeds(row: EstimateRow) -> Sample:
    if row.measure == TIME_TO_TARGET:
        return Sample([1 / seconds for seconds in row.observations], row.observed_in)
    return row.sample


def _reasons_to_leave_out(workload: ResultTables) -> dict[int, str]:
    reasons = {}
    for row in workload.configurations:
        diverged = sum(run.status == "diverged" for run in workload.repeats(row))
        if diverged:
            reasons[row.configuration] = f"it diverged in {diverged} of {row.planned} repeats"
        elif not row.rank:
            reasons[row.configuration] = row.caveat or "no run has a rate"
    return reasons


def _reason_in_learning(workload: ResultTables, configuration: int, measure: str) -> str | None:
    time = workload.row(configuration, TIME_TO_TARGET)
    if measure == TIME_TO_TARGET and not time.estimate:
        return f"it reached the target in {len(time.observations)} of {time.planned} repeats"
    score = workload.row(configuration, SCORE)
    compared = learning.compared(score, learning.reference_of(workload))
    # Reaching the target is the user's own test of learning, which a small loss does not overrule.
    if compared.is_far_worse or (compared.verdict == learning.WORSE and measure == RATE):
        return f"it learns worse than {compared.reference.label.name}"
    return None


def _workload_key(run: StoredRun) -> tuple[object, ...]:
    """A run without a result has no platform, so only its settings can say where it belongs."""
    names = labels.setting_names([run.config], Role.SUBJECT, Role.WORKLOAD)
    settings = labels.settings_of(run.config, [it for it in names if it != "implementation"])
    return run.study, *settings.items()


def _without_result(tables: ResultTables) -> dict[tuple[object, ...], list[list[StoredRun]]]:
    """By workload, the runs of each configuration that has no finished repeat."""
    runs = tables.runs
    has_result = runs.groupby(["study", "config_id"])["is_finished"].transform("any").astype(bool)
    by_workload: dict[tuple[object, ...], list[list[StoredRun]]] = {}
    for repeats in split_runs(runs[~has_result], "study", "config_id"):
        if repeats[0].config.phase != COLLECTIVES:
            by_workload.setdefault(_workload_key(repeats[0]), []).append(repeats)
    return by_workload


def _missing(configurations: list[list[StoredRun]], others: list[EstimateRow]) -> list[LeftOut]:
    alike: dict[tuple[str, int], list[StoredRun]] = {}
    for run in [repeats[0] for repeats in configurations] + [row.first_run for row in others]:
        alike.setdefault((run.config.implementation, run.config.workers), []).append(run)
    differing = {
        key: labels.differing([run.config for run in runs], Role.VARIANT, Role.SIZED_VARIANT)
        for key, runs in alike.items()
    }
    entries = []
    for repeats in configurations:
        run = min(repeats, key=lambda run: run.status in UNFINISHED)
        config = run.config
        settings = labels.describe(config, differing[config.implementation, config.workers])
        series = labels.bracketed(config.implementation, settings)
        is_unfinished = run.status in UNFINISHED
        detail = None if run.reason == phrases.LEFT_OUT else run.reason
        reason = labels.joined(run.status.replace("_", " "), detail, separator=": ")
        entries.append(
            LeftOut(
                name=f"{series} on {labels.counted(config.workers, 'worker')}",
                run=run,
                reason="it has not finished a run" if is_unfinished else reason,
                may_yet_win=is_unfinished and not (run.is_lossy and config.target is None),
            )
        )
    return entries


def _title_without_result(run: StoredRun, tables: ResultTables) -> str:
    firsts = [row.first_run for row in rows_in(tables.estimates[tables.estimates.measure == RATE])]
    configs = [other.config for other in firsts if other.subject == run.subject]
    settings = labels.describe(run.config, labels.differing(configs, Role.WORKLOAD))
    phase = run.config.phase if len({config.phase for config in configs}) > 1 else None
    study = run.study if len({other.study for other in firsts}) > 1 else None
    return labels.bracketed(run.subject, phase, settings, study)
