"""Judging how well a configuration learns: its final score, and whether it reaches the target.

Repeats with equal seeds start from the same weights and see the same batches. Their scores are
often identical, although those of different seeds are not, so they are compared in pairs.
"""

import math
from statistics import fmean

from ddlbench.analysis import statistics
from ddlbench.analysis.compare.judgement import Judgement
from ddlbench.analysis.compare.matching import Match, ok, pairs, tried, unpaired
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.statistics import Estimate, welch_difference
from ddlbench.analysis.tables import figure
from ddlbench.core.tasks import RunTask

#: A mean score that is worse than the worst old one by this share of it needs no interval.
LARGE_FALL = 0.2
#: A repeat without a pair cannot pass if it is worse than the worst old one by this share of it.
OUTLIER = 0.5
_HOW_TO_PAIR = "give both studies the same `seed` and `repeats`"


def judgements(match: Match, threshold: float) -> list[Judgement]:
    judged = []
    scored = [run for run in ok(match.old) if _has_score(run)]
    if scored and ok(match.new):
        judged.append(_of_scores(scored, ok(match.new), threshold))
    if any(map(_reaches_target, match.old)) and tried(match.new):
        judged.append(_of_target(match))
    return judged


def _has_score(run: StoredRun) -> bool:
    return run.outcome.get("score") is not None


def _score(run: StoredRun) -> float:
    score = run.outcome["score"]
    assert score is not None
    return score


def _of_scores(old: list[StoredRun], new: list[StoredRun], threshold: float) -> Judgement:
    task = old[0].task
    assert isinstance(task, RunTask)
    metric = task.data.metric
    if unscored := [run for run in new if not _has_score(run)]:
        return Judgement(metric).regression(f"{len(unscored)} of {len(new)} runs have no score")

    paired = pairs(old, new)
    before = [_score(run) for run, _ in paired] or [_score(run) for run in old]
    after = [_score(run) for _, run in paired] or [_score(run) for run in new]
    if paired:
        change = statistics.mean([now - then for then, now in zip(before, after, strict=True)])
    else:
        change = welch_difference(after, before)
    shown = Judgement(
        metric,
        old=_as_text(fmean(before), metric),
        new=_as_text(fmean(after), metric),
        change="identical" if before == after else _change_as_text(change, metric),
    )

    # From here on more is better, whichever way the metric runs.
    sign = 1 if task.data.higher_is_better else -1
    least_gain, most_gain = sorted([sign * change.low, sign * change.high])
    tolerated = threshold * abs(fmean(before))
    worst_before = min(sign * score for score in before)
    fall = worst_before - sign * fmean(after)
    if most_gain < -tolerated or fall > max(LARGE_FALL * abs(worst_before), tolerated):
        return shown.regression(f"it went from {shown.old} to {shown.new}")

    worst_of_all = min(sign * _score(run) for run in old)
    floor = worst_of_all - max(OUTLIER, threshold) * abs(worst_of_all)
    if outliers := [run for run in unpaired(old, new) if sign * _score(run) < floor]:
        score = _as_text(_score(outliers[0]), metric)
        return shown.inconclusive(f"a repeat with a new seed scores {score}; {_HOW_TO_PAIR}")
    if before == after or least_gain >= -tolerated:
        return shown
    if math.isnan(change.low):
        return shown.inconclusive("one repeat gives no interval; run 3 or more of each")
    return shown.inconclusive(f"a loss of over {100 * threshold:g}% is possible; run more repeats")


def _as_text(score: float, metric: str) -> str:
    return f"{score:.1%}" if metric == "accuracy" else _short(score)


def _short(number: float) -> str:
    """A user's metric may have any size, and a difference may be a mere rounding error."""
    return figure(number) if 1e-3 <= abs(number) < 1e7 else f"{number:.2g}"


def _change_as_text(change: Estimate, metric: str) -> str:
    """As in "-0.4 (-1.0 to +0.2)". That of an accuracy is in percentage points."""

    def signed(number: float) -> str:
        if metric == "accuracy":
            return f"{100 * number:+.1f}"
        return f"+{_short(number)}" if number > 0 else _short(number)

    value, low, high = map(signed, change)
    return value if math.isnan(change.low) else f"{value} ({low} to {high})"


def _reaches_target(run: StoredRun) -> bool:
    return run.status == "ok" and run.outcome.get("seconds_to_target") is not None


def _of_target(match: Match) -> Judgement:
    """A repeat that failed, diverged or timed out has not reached the target."""
    old_count, new_count = [sum(map(_reaches_target, runs)) for runs in (match.old, match.new)]
    shown = Judgement(
        "reaching the target",
        old=f"{old_count} of {len(match.old)}",
        new=f"{new_count} of {len(match.new)}",
    )
    old, new = tried(match.old), tried(match.new)
    is_rarer = new_count / len(new) < old_count / len(old)
    paired = pairs(old, new)
    lost = sum(_reaches_target(before) - _reaches_target(after) for before, after in paired)
    if lost > 0 or (is_rarer and not paired):
        return shown.regression("fewer of the repeats reach it")
    if is_rarer and not all(map(_reaches_target, unpaired(old, new))):
        return shown.inconclusive(f"repeats with new seeds miss it; {_HOW_TO_PAIR}")
    if len(new) < len(match.new):
        return shown.inconclusive("some repeats may yet reach it")
    return shown
