"""The acceptance test: is every configuration of an old study still as fast, and still right?"""

from dataclasses import dataclass
from pathlib import Path

from ddlbench.analysis import outcomes, results, statistics
from ddlbench.analysis.summary import SETTING_KEYS, VARIANT_KEYS, bracketed, spelt, varying
from ddlbench.analysis.tables import Table, figure, group, with_interval
from ddlbench.errors import InputError
from ddlbench.records import Record
from ddlbench.spec import dataset_label


@dataclass
class Comparison:
    table: Table
    changes: list[str]  # in software and hardware
    unmatched: int  # configurations that only the new study ran

    @property
    def verdicts(self) -> list[str]:
        return [row["verdict"] for row in self.table.rows]


def compare(old: Path, new: Path, threshold: float) -> Comparison:
    before, after = (
        {
            same[0]["config_id"]: same
            for same in group(results.launches(study), lambda r: r["config_id"])
        }
        for study in (old, new)
    )
    before = {key: runs for key, runs in before.items() if _latest(runs)}
    if not before:
        raise InputError(f"{old} has no run with a rate, so there is nothing to compare with")
    names, rows, changes = _names([runs[0] for runs in before.values()]), [], []
    for key, earlier in before.items():
        later = after.get(key, [])
        rates = [[run["samples_per_second"] for run in _latest(runs)] for runs in (earlier, later)]
        verdict, why = _fault(earlier, later) or _judge(rates[0], rates[1], 1 - threshold)
        rows.append(
            names[key]
            | {
                "old samples/s": figure(statistics.geometric_mean(rates[0]).value),
                "new samples/s": figure(statistics.geometric_mean(rates[1]).value)
                if rates[1]
                else None,
                "new / old": with_interval(statistics.ratio(rates[1], rates[0]))
                if rates[1]
                else None,
                "verdict": verdict,
                "why": why,
            }
        )
        if rates[1]:
            environments = (_latest(runs)[0]["outcome"]["environment"] for runs in (earlier, later))
            changes += outcomes.changes(*environments)
    unmatched = sum(key not in before and bool(_latest(runs)) for key, runs in after.items())
    return Comparison(Table(rows, "comparison"), list(dict.fromkeys(changes)), unmatched)


def _latest(runs: list[Record]) -> list[Record]:
    """Those with a rate. A study that was resumed across a change is judged by its last state."""
    timed = [run for run in runs if run["samples_per_second"]]
    last = max(timed, key=lambda run: run["ended_at"], default={})
    return [run for run in timed if run["environment_id"] == last["environment_id"]]


def _names(runs: list[Record]) -> dict[str, Record]:
    names = {}
    keys = ("implementation", "workers", "model", "dataset", "synthetic")
    for same in group(runs, lambda run: tuple(run[key] for key in keys)):
        differing = varying(same, [*SETTING_KEYS, *VARIANT_KEYS])
        for run in same:
            names[run["config_id"]] = {
                "implementation": bracketed(
                    run["implementation"], spelt({k: run[k] for k in differing})
                ),
                "workers": run["workers"],
                "workload": f"{run['model']} on {dataset_label(run['dataset'], run['synthetic'])}",
            }
    return names


def _fault(earlier: list[Record], later: list[Record]) -> tuple[str, str] | None:
    if not later:
        return "regression", "the new study does not have this configuration"
    if later[0]["verified"] is False:
        return "regression", "it fails verification"
    is_open = any(run["status"] in ("pending", "running") for run in later)
    lost, lost_before = (
        [r for r in runs if r["status"] not in ("ok", "pending", "running")]
        for runs in (later, earlier)
    )
    if len(lost) / len(later) > len(lost_before) / len(earlier):
        return "regression", f"{len(lost)} of {len(later)} {lost[0]['status']}: {lost[0]['reason']}"
    if is_open or not _latest(later):
        return "inconclusive", "its runs have not finished"
    if earlier[0]["verified"] and not later[0]["verified"]:
        return "inconclusive", "it was verified before, and has not been now"
    return None


def _judge(old: list[float], new: list[float], bound: float) -> tuple[str, str | None]:
    if min(len(old), len(new)) < 2:
        return "inconclusive", "one repeat gives no interval; run 3 or more of each"
    ratio = statistics.ratio(new, old)
    if ratio.low >= bound:
        return "pass", None
    if ratio.high < bound:
        return "regression", f"{1 - ratio.value:.1%} slower"
    if repeats := statistics.repeats_to_settle(new, old, bound):
        return "inconclusive", f"about {repeats} repeats of each would settle it"
    return "inconclusive", "it lies on the threshold; over 1,000 repeats would be needed"
