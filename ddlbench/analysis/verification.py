"""The table of how each implementation compared with serial training."""

from collections.abc import Sequence

from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.tables import Cell, Table
from ddlbench.core.options import TRAINING
from ddlbench.core.outcomes import Verdict

_WORDS = {True: "verified", False: "failed", None: "not verified"}


def verification_table(verdicts: Sequence[Verdict]) -> Table:
    return Table([_row(verdict) for verdict in verdicts], "verification")


def verdicts_of(runs: Sequence[StoredRun], verdicts: Sequence[Verdict]) -> list[Verdict]:
    """The verdicts on each implementation that trains here, or a blank one if it has none."""
    names = [run.config.implementation for run in runs if run.config.phase == TRAINING]
    ordered = []
    for name in dict.fromkeys(names):
        about_it = [verdict for verdict in verdicts if verdict["implementation"] == name]
        ordered += about_it or [Verdict(verified=None, implementation=name)]
    return ordered


def _row(verdict: Verdict) -> dict[str, Cell]:
    error = verdict.get("error")
    limit = verdict.get("limit")
    return {
        "implementation": verdict.get("implementation"),
        "model": verdict.get("model"),
        "workers": verdict.get("workers"),
        "layout": verdict.get("layout"),
        "with": verdict.get("settings"),
        "verdict": _WORDS[verdict.get("verified")],
        "steps": verdict.get("steps"),
        "largest error": None if error is None else f"{error:.0e}",
        "limit": f"{limit:.0e}" if limit else None,
        "reason": verdict.get("reason"),
    }
