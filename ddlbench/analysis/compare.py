"""The acceptance test: is every configuration of an old study still as fast, and still right?"""

from dataclasses import dataclass
from pathlib import Path

from ddlbench.analysis import outcomes, results, statistics
from ddlbench.analysis.summary import SETTING_KEYS, VARIANT_KEYS, bracketed, spelt, varying
from ddlbench.analysis.tables import Table, figure, group, with_interval
from ddlbench.core.config import dataset_label
from ddlbench.core.errors import InputError
from ddlbench.core.records import Record

_UNTRIED = ("pending", "running", "cancelled")


@dataclass
class Comparison:
    table: Table
    changes: list[str]  # in software and hardware
    unmatched: int  # configurations that only the new study ran

    @property
    def verdicts(self) -> list[str]:
        return [row["verdict"] for row in self.table.rows]


def compare(old: Path, new: Path, threshold: float) -> Comparison:
    before, after = _by_config(old), _by_config(new)
    before = {key: runs for key, runs in before.items() if _latest(runs)}
    if not before:
        raise InputError(f"{old} has no run that is ok, so there is nothing to compare with")
    names, rows, changes = _names([runs[0] for runs in before.values()]), [], []
    for key, earlier in before.items():
        later = after.get(key, [])
        was, now = (
            [r["samples_per_second"] for r in _latest(runs) if r["samples_per_second"]]
            for runs in (earlier, later)
        )
        verdict, why = _fault(earlier, later) or _judge(was, now, 1 - threshold)
        if was == now and {r["ended_at"] for r in earlier} == {r["ended_at"] for r in later}:
            why = "these are the very same launches: nothing was run again"
        rows.append(
            names[key]
            | {
                "old samples/s": figure(statistics.geometric_mean(was).value) if was else None,
                "new samples/s": figure(statistics.geometric_mean(now).value) if now else None,
                "new / old": with_interval(statistics.ratio(now, was)) if was and now else None,
                "verdict": verdict,
                "why": why,
            }
        )
        environment = _latest(earlier)[0]["outcome"]["environment"]
        for run in (run for run in later if run["status"] == "ok"):
            changes += outcomes.changes(environment, run["outcome"]["environment"])
    unmatched = sum(key not in before and bool(_latest(runs)) for key, runs in after.items())
    return Comparison(Table(rows, "comparison"), list(dict.fromkeys(changes)), unmatched)


def _by_config(study: Path) -> dict[str, list[Record]]:
    repeats = group(results.launches(study), lambda run: run["config_id"])
    return {same[0]["config_id"]: same for same in repeats}


def _latest(runs: list[Record]) -> list[Record]:
    """Those that are ok, in the last environment that there was: environments are never pooled."""
    done = [run for run in runs if run["status"] == "ok"]
    last = max(done, key=lambda run: run["ended_at"], default={})
    return [run for run in done if run["environment_id"] == last["environment_id"]]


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
    tried_before, tried = (
        [r for r in runs if r["status"] not in _UNTRIED] for runs in (earlier, later)
    )
    lost_before, lost = ([r for r in runs if r["status"] != "ok"] for runs in (tried_before, tried))
    if lost and len(lost) / len(tried) > len(lost_before) / len(tried_before):
        return "regression", f"{len(lost)} of {len(tried)} {lost[0]['status']}: {lost[0]['reason']}"
    if len(tried) < len(later):
        return "inconclusive", "its runs have not finished"
    if len({run["environment_id"] for run in later if run["status"] == "ok"}) > 1:
        return "inconclusive", "its runs had different software or hardware"
    if earlier[0]["verified"] and not later[0]["verified"]:
        return "inconclusive", "it was verified before, and has not been now"
    return None


def _judge(old: list[float], new: list[float], bound: float) -> tuple[str, str | None]:
    if not old:
        return "pass", "it still runs; it has no rate of samples to judge"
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
