"""Timed windows that are too short, or that began too early. Such runs are flagged, but ranked.

`ddlbench results` uses this, so it loads nothing heavy.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ddlbench.analysis.labels import listed
from ddlbench.analysis.tables import figure
from ddlbench.core import window
from ddlbench.core.tasks import RunTask
from ddlbench.study import warmup

if TYPE_CHECKING:
    from ddlbench.analysis.results import StoredRun

#: The repeats of several configurations, by the name of each.
RunsByName = Mapping[str, Sequence["StoredRun"]]
#: The steps that are suggested take at least this long, which leaves room for a faster launch.
_SUGGESTED_SECONDS = 3


def is_short(run: "StoredRun") -> bool:
    return 0 < (run.outcome.get("timed_seconds") or 0) < window.SHORTEST_SECONDS


def lacking_warmup(run: "StoredRun") -> int | None:
    """The warm-up steps that it needed with the stages that it ran in, if it had fewer."""
    if not isinstance(run.task, RunTask) or not run.outcome.get("timed_seconds"):
        return None
    stages = len(run.config.replicas or run.mesh.replicas)
    needed = warmup.fewest_steps(run.config, run.task.data, stages)
    return needed if run.config.warmup_steps < needed else None


def flag(run: "StoredRun") -> str | None:
    """The result column `short_window`."""
    return f"{_shortest([run])}; {_remedy([run])}" if is_short(run) else None


def notes(runs: Sequence["StoredRun"]) -> list[str]:
    """What a table says beside a figure that rests on these runs."""
    found = []
    if short := list(filter(is_short, runs)):
        found.append(_shortest(short))
    if any(map(lacking_warmup, runs)):
        found.append("warm-up too short")
    return found


def sentences(runs_by_name: RunsByName) -> list[str]:
    """What is wrong with these windows, and the settings that would fix all of them."""
    found = []
    runs = [run for repeats in runs_by_name.values() for run in repeats]
    if names := [name for name, repeats in runs_by_name.items() if any(map(is_short, repeats))]:
        short = list(filter(is_short, runs))
        seconds = figure(min(run.outcome["timed_seconds"] for run in short))
        found.append(
            f"The timed window was under a second for {listed(names)}, and as short as {seconds} "
            f"s. Such a rate is unreliable; {_remedy(short)}."
        )
    if names := [name for name, its in runs_by_name.items() if any(map(lacking_warmup, its))]:
        needed = max(lacking_warmup(run) or 0 for run in runs)
        found.append(
            f"The warm-up was too short for {listed(names)}. The slow first step may have been "
            f"timed, which would make a rate too low; use warmup_steps: {needed} or more."
        )
    return found


def _shortest(runs: Sequence["StoredRun"]) -> str:
    return f"timed for only {figure(min(run.outcome['timed_seconds'] for run in runs))} s"


def _remedy(runs: Sequence["StoredRun"]) -> str:
    """Runs are ranked together only if they have equal steps, so the fastest one decides."""
    steps = window.rounded_up(_SUGGESTED_SECONDS / min(run.outcome["step_seconds"] for run in runs))
    if runs[0].config.epochs:
        return f"train for longer, or make a speed run with steps: {steps}"
    return f"use steps: {steps}"
