"""The acceptance test: is each configuration of an old study still as fast, and as good?

matching.py pairs the runs of the two folders. soundness.py, speed.py and quality.py each give
judgements of their measures, and a configuration has the worst verdict of those.
"""

from dataclasses import dataclass
from pathlib import Path

from ddlbench.analysis import outcomes, windows
from ddlbench.analysis.compare import quality, soundness, speed
from ddlbench.analysis.compare.judgement import Judgement, worst
from ddlbench.analysis.compare.matching import Match, latest_ok, matches, ok
from ddlbench.analysis.results import StoredRun, stored_runs
from ddlbench.core.errors import InputError
from ddlbench.core.options import COLLECTIVES, SCRIPT
from ddlbench.core.script import is_script


@dataclass(frozen=True, kw_only=True)
class Comparison:
    #: By the name of each configuration.
    judgements: dict[str, list[Judgement]]
    #: By the same names, what makes the figures less sure without changing the verdict.
    cautions: dict[str, list[str]]
    #: The changes of software, hardware and the timed window, in words.
    changes: list[str]
    #: The number of configurations that only the new study ran.
    unmatched: int
    threshold: float
    quality_threshold: float

    @property
    def verdicts(self) -> list[str]:
        """One for each configuration."""
        return [worst(judgements) for judgements in self.judgements.values()]


def compare(old: Path, new: Path, threshold: float, quality_threshold: float = 0.02) -> Comparison:
    """The thresholds are the shares of its speed and of its score that a configuration may lose."""
    matched, unmatched = matches(stored_runs(old), stored_runs(new))
    if not matched:
        raise InputError(f"{old} has no run that is ok, so there is nothing to compare with")
    collectives = sum(match.old[0].config.phase == COLLECTIVES for match in matched)

    judgements: dict[str, list[Judgement]] = {}
    cautions = {}
    changes = []
    for match in matched:
        name = match.name
        if name in judgements:  # They differ only in something that has no name, such as the data.
            name = f"{name} [{match.old[0].config.id}]"
        judgements[name] = [
            *speed.judgements(match, threshold, collectives),
            *quality.judgements(match, quality_threshold),
            *soundness.faults(match),
        ]
        cautions[name] = _cautions(match)
        old_run = latest_ok(match.old)[0]
        for run in ok(match.new):
            changes += outcomes.changes(old_run.environment, run.environment)
            changes += _other_changes(old_run, run)
    return Comparison(
        judgements=judgements,
        cautions=cautions,
        changes=list(dict.fromkeys(changes)),
        unmatched=unmatched,
        threshold=threshold,
        quality_threshold=quality_threshold,
    )


def _cautions(match: Match) -> list[str]:
    sides = {"the old runs": latest_ok(match.old), "the new runs": latest_ok(match.new)}
    if not sides["the new runs"]:
        return []
    notes = [
        (side, run.outcome.get("samples_note")) for side, runs in sides.items() for run in runs
    ]
    about_samples = [f"In {side}, {note}." for side, note in dict.fromkeys(notes) if note]
    return windows.sentences(sides) + about_samples


def _other_changes(old: StoredRun, new: StoredRun) -> list[str]:
    """What only one of the two has recorded is not known to have changed."""
    before, after = _conditions(old), _conditions(new)
    return [
        f"{name} {before[name]} to {after[name]}"
        for name in before
        if None not in (before[name], after[name]) and before[name] != after[name]
    ]


def _conditions(run: StoredRun) -> dict[str, object]:
    recorded = {name: run.outcome.get(name) for name in ("transport", "tf32", "loader_cores")}
    if is_script(run.config):
        recorded["script"] = run.config.value_of(SCRIPT)
        recorded["the script's code"] = run.config.model_fingerprint
        recorded["global batch"] = run.global_batch
    return {"steps": run.config.steps, "warmup_steps": run.config.warmup_steps, **recorded}
