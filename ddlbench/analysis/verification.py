"""The table of how each configuration compared with serial training."""

from collections.abc import Sequence

from ddlbench.analysis.labels import marked
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.tables import Cell, Number, Table
from ddlbench.core.outcomes import Verdict

_WORDS = {True: "verified", False: "failed", None: "not verified"}


def verification_table(verdicts: Sequence[Verdict]) -> Table:
    return Table([_row(verdict) for verdict in verdicts], "verification")


def verdicts_of(runs: Sequence[StoredRun]) -> list[Verdict]:
    """The distinct verdicts on these runs."""
    return list({repr(run.verdict): run.verdict for run in runs if run.verdict}.values())


def warnings(runs: Sequence[StoredRun]) -> list[str]:
    """A sentence for each finished configuration that should have been verified, and was not."""
    sentences = []
    for run in runs:
        if run.lacks_verification:
            state = "failed verification" if run.verified is False else "is not verified"
            name = f"{marked(run.config)} x{run.config.workers} for {run.subject}"
            sentences.append(f"{name} {state}: {run.verified_reason}")
    return list(dict.fromkeys(sentences))


def _row(verdict: Verdict) -> dict[str, Cell]:
    error = verdict.get("error")
    limit = verdict.get("limit")
    is_lossy_pass = verdict.get("is_lossy") and verdict["verified"]
    return {
        "implementation": verdict.get("implementation"),
        "model": verdict.get("model"),
        "workers": verdict.get("workers"),
        "layout": verdict.get("layout"),
        "with": verdict.get("settings"),
        "verdict": "verified as lossy" if is_lossy_pass else _WORDS[verdict.get("verified")],
        "checked": verdict.get("checked", "a generated model"),
        "steps": verdict.get("steps"),
        "largest error": None if error is None else Number(f"{error:.0e}", error),
        "limit": Number(f"{limit:.0e}", limit) if limit else None,
        "reason": verdict.get("reason"),
    }
