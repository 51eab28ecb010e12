"""Whether one configuration learns as well as another, judged by their final held-out scores."""

from dataclasses import dataclass

from ddlbench.analysis import statistics
from ddlbench.analysis.estimates import SCORE, EstimateRow
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.statistics import Estimate
from ddlbench.core.tasks import RunTask
from ddlbench.implementations.descriptions import BASELINE, IMPLEMENTATIONS

AS_WELL, WORSE, UNDECIDED, NOT_MEASURED = "as well", "worse", "undecided", "not measured"
#: A loss of less than one point of accuracy, or of less than 2% of another score, does not matter.
ACCURACY_TOLERANCE = 0.01
RELATIVE_TOLERANCE = 0.02
#: Losing this many times the tolerance in every repeat needs no interval to be believed.
FAR = 5


@dataclass(frozen=True, kw_only=True)
class Learning:
    verdict: str
    score: EstimateRow
    #: The score that it is compared with. It may be its own.
    reference: EstimateRow
    #: Its score minus the reference's, over the repeats that both have. Those share their seeds.
    difference: Estimate | None = None
    is_far_worse: bool = False


def is_stale(run: StoredRun) -> bool:
    """Whether this finished run computed its gradients with weights that had since been updated."""
    description = IMPLEMENTATIONS.get(run.config.implementation)
    stages = len((run.outcome.get("layout") or "").split("-"))
    return description is not None and description.rule.delay(stages) > 0


def reference_of(workload: ResultTables) -> EstimateRow:
    """The score of the serial program. If that is not ranked, the best score stands in for it.

    Lossy compression has to be judged against exact gradients, and never the other way round.
    """
    scores = [workload.row(row.configuration, SCORE) for row in workload.ranked]
    baseline = next(score for score in scores if score.is_own_reference or score.reference is None)
    measured = [score for score in scores if score.estimate]
    if not measured or (baseline.implementation == BASELINE and baseline.estimate):
        return baseline
    exact = [score for score in measured if not score.first_run.is_lossy]
    return min(exact or measured, key=lambda score: _sign_of_a_loss(score.first_run) * score.value)


def _sign_of_a_loss(run: StoredRun) -> int:
    assert isinstance(run.task, RunTask)
    return -1 if run.task.data.higher_is_better else 1


def compared(score: EstimateRow, reference: EstimateRow) -> Learning:
    run = score.first_run
    # Runs that stop at the target all end on about the same score.
    if not (score.estimate and reference.estimate) or run.config.stop_at_target:
        return Learning(verdict=NOT_MEASURED, score=score, reference=reference)
    if score.configuration == reference.configuration:
        verdict = AS_WELL if score.implementation == BASELINE else NOT_MEASURED
        return Learning(verdict=verdict, score=score, reference=reference)
    ours, theirs = _by_repeat(score), _by_repeat(reference)
    differences = [ours[repeat] - theirs[repeat] for repeat in ours if repeat in theirs]
    if not differences:
        return Learning(verdict=UNDECIDED, score=score, reference=reference)

    losses = [_sign_of_a_loss(run) * difference for difference in differences]
    loss = statistics.mean(losses)
    tolerance = RELATIVE_TOLERANCE * abs(reference.value)
    if run.metric == "accuracy":
        tolerance = ACCURACY_TOLERANCE
    is_far_worse = min(losses) > FAR * tolerance
    if is_far_worse or (loss.low > 0 and loss.value > tolerance):
        verdict = WORSE
    else:
        verdict = AS_WELL if loss.high <= tolerance else UNDECIDED
    return Learning(
        verdict=verdict,
        score=score,
        reference=reference,
        difference=statistics.mean(differences),
        is_far_worse=is_far_worse,
    )


def _by_repeat(score: EstimateRow) -> dict[int, float]:
    """With `each_node`, a repeat has several runs. They count as their mean."""
    scores: dict[int, list[float]] = {}
    for repeat, value in zip(score.observed_in, score.observations, strict=True):
        scores.setdefault(repeat, []).append(value)
    return {repeat: sum(values) / len(values) for repeat, values in scores.items()}
