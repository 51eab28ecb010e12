"""What keeps a configuration from passing, whatever its figures are."""

from collections.abc import Iterator

from ddlbench.analysis.compare.judgement import Judgement
from ddlbench.analysis.compare.matching import Match, latest_ok, ok, pairs, tried
from ddlbench.analysis.labels import joined
from ddlbench.analysis.results import StoredRun

_RUNS = Judgement("runs")
_VERIFICATION = Judgement("verification")


def faults(match: Match) -> Iterator[Judgement]:
    old, new = match.old, match.new
    if match.shared:
        which = f"{match.shared} of its {match.shared + len(new)}" if new else "all of its"
        yield _RUNS.inconclusive(
            f"{which} runs are the very same launches in both folders; "
            "run the study into a new folder"
        )
    elif not new:
        yield _RUNS.regression("the new study does not have this configuration")

    if why := _new_losses(match, {"diverged"}):
        yield Judgement("divergence").regression(why)
    if why := _new_losses(match, {run.status for run in tried(old + new)} - {"ok", "diverged"}):
        yield _RUNS.regression(why)
    if len(tried(new)) < len(new):
        yield _RUNS.inconclusive("its runs have not finished")
    if why := disturbance(match):
        yield _RUNS.inconclusive(why)
    if has_several_environments(new):
        yield _RUNS.inconclusive("its runs had different software or hardware")

    if any(run.verified is False for run in new):
        yield _VERIFICATION.regression("it fails verification")
    elif any(run.verified for run in old) and not all(run.verified for run in ok(new)):
        yield _VERIFICATION.inconclusive("it was verified before, and has not been now")


def disturbance(match: Match) -> str | None:
    for which, runs in (("old", match.old), ("new", match.new)):
        if disturbed := [run for run in latest_ok(runs) if run.disturbance]:
            return f"a repeat of the {which} study was disturbed: {disturbed[0].disturbance}"
    return None


def has_several_environments(runs: list[StoredRun]) -> bool:
    return len(latest_ok(runs)) < len(ok(runs))


def _new_losses(match: Match, statuses: set[str]) -> str | None:
    """What happened, if a larger share of the repeats now ends with one of these statuses."""
    old, new = tried(match.old), tried(match.new)
    lost = [run for run in new if run.status in statuses]
    lost_before = [run for run in old if run.status in statuses]
    # With fewer repeats, the same bad seeds make a larger share.
    if len(pairs(lost_before, lost)) == len(lost):
        return None
    if len(lost) / len(new) <= len(lost_before) / len(old):
        return None
    return joined(f"{len(lost)} of {len(new)} {lost[0].status}", lost[0].reason, separator=": ")
