"""Which runs of two study folders belong together, and what their configurations are called."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ddlbench.analysis import windows
from ddlbench.analysis.labels import bracketed, counted, describe, differing
from ddlbench.analysis.results import UNFINISHED, StoredRun
from ddlbench.core.options import AUTO, COLLECTIVES, INFERENCE, SCRIPT, Role
from ddlbench.core.script import is_script
from ddlbench.core.tasks import RunTask

#: With the time at which it ended, these tell one launch from another.
_FIGURES = ("status", "samples_per_second", "score", "seconds_to_target", "measurements")


@dataclass(frozen=True, kw_only=True)
class Match:
    """The planned repeats of one configuration in both studies."""

    name: str
    old: list[StoredRun]
    #: A launch that both folders hold says nothing about a change, so it is not among these.
    new: list[StoredRun]
    #: The number of such launches.
    shared: int


def matches(old: Sequence[StoredRun], new: Sequence[StoredRun]) -> tuple[list[Match], int]:
    """A match for each configuration that is ok in `old`, and how many only `new` has run."""
    before = {config_id: runs for config_id, runs in _by_config_id(old).items() if ok(runs)}
    after = _with_released_ids(before, _by_config_id(new))
    after = _with_earlier_windows(before, after)
    after = _with_edited_scripts(before, after)
    names = _names([runs[0] for runs in before.values()])
    matched = []
    for config_id, earlier in before.items():
        later = after.get(config_id, [])
        fresh = [run for run in later if not any(_is_same_launch(run, it) for it in earlier)]
        shared = len(later) - len(fresh)
        matched.append(Match(name=names[config_id], old=earlier, new=fresh, shared=shared))
    unmatched = [key for key, runs in after.items() if key not in before and ok(runs)]
    return matched, len(unmatched)


def ok(runs: Sequence[StoredRun]) -> list[StoredRun]:
    return [run for run in runs if run.status == "ok"]


def latest_ok(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """The runs that are ok in the most recent environment. Times are pooled only within one."""
    if not (finished := ok(runs)):
        return []
    latest = max(finished, key=lambda run: run.outcome["ended_at"]).outcome.get("environment_id")
    return [run for run in finished if run.outcome.get("environment_id") == latest]


def tried(runs: Sequence[StoredRun]) -> list[StoredRun]:
    return [run for run in runs if run.status not in UNFINISHED]


def pairs(old: Sequence[StoredRun], new: Sequence[StoredRun]) -> list[tuple[StoredRun, StoredRun]]:
    """The old and new repeats that have equal seeds, and so the same weights and batches."""
    by_seed = {_seed(run): run for run in old}
    return [(by_seed[_seed(run)], run) for run in new if _seed(run) in by_seed]


def unpaired(old: Sequence[StoredRun], new: Sequence[StoredRun]) -> list[StoredRun]:
    """The new repeats whose seeds none of the old ones has."""
    seeds = set(map(_seed, old))
    return [run for run in new if _seed(run) not in seeds]


def _seed(run: StoredRun) -> tuple[int, int, str | None]:
    return run.task.seed, run.task.repeat, run.node


def _is_same_launch(run: StoredRun, other: StoredRun) -> bool:
    if run.outcome.get("ended_at") is None or _seed(run) != _seed(other):
        return False
    return all(run.outcome.get(key) == other.outcome.get(key) for key in ("ended_at", *_FIGURES))


def _by_config_id(runs: Sequence[StoredRun]) -> dict[str, list[StoredRun]]:
    repeats: dict[str, list[StoredRun]] = {}
    for run in runs:
        repeats.setdefault(run.config.id, []).append(run)
    return repeats


def _with_released_ids(
    before: dict[str, list[StoredRun]], after: dict[str, list[StoredRun]]
) -> dict[str, list[StoredRun]]:
    """Version 0.1.0 knew a user's code by its text alone, and could give it a longer name.

    Its results are matched by that text, provided that the model still has the same size.
    """
    released = {
        _by_text(runs): config_id
        for config_id, runs in before.items()
        if config_id not in after and "software_id" not in latest_ok(runs)[0].outcome
    }
    return {
        config_id if config_id in before else released.get(_by_text(runs), config_id): runs
        for config_id, runs in after.items()
    }


def _with_earlier_windows(
    before: dict[str, list[StoredRun]], after: dict[str, list[StoredRun]]
) -> dict[str, list[StoredRun]]:
    """An upgrade may change a GPU's default `steps`, or lengthen a warm-up that was too short.

    The rates can still be compared, so an old configuration without a match gets the one new
    configuration that differs from it only in that way.
    """
    strangers: dict[str, list[str]] = {}
    for config_id, runs in after.items():
        if config_id not in before:
            strangers.setdefault(_without_window(runs[0]), []).append(config_id)
    matched = dict(after)
    for config_id, runs in before.items():
        if config_id not in after:
            old = latest_ok(runs)[0]
            alike = [it for it in strangers.get(_without_window(old), []) if it in matched]
            successors = [it for it in alike if _may_succeed(old, after[it][0])]
            if len(successors) == 1:
                matched[config_id] = matched.pop(successors[0])
    return matched


def _with_edited_scripts(
    before: dict[str, list[StoredRun]], after: dict[str, list[StoredRun]]
) -> dict[str, list[StoredRun]]:
    """A study has one script. Whatever was done to it or its arguments is what is to be judged."""
    earlier = {
        _without_script(runs[0]): config_id
        for config_id, runs in before.items()
        if is_script(runs[0].config) and config_id not in after
    }
    return {
        earlier.get(_without_script(runs[0]), config_id) if earlier else config_id: runs
        for config_id, runs in after.items()
    }


def _without_script(run: StoredRun) -> str:
    return replace(run.config, model="", model_fingerprint=None).with_value(SCRIPT, None).id


def _without_window(run: StoredRun) -> str:
    return replace(run.config, steps=None, warmup_steps=0).id


def _may_succeed(old: StoredRun, new: StoredRun) -> bool:
    before, after = old.config, new.config
    if before.steps != after.steps and before.device != "cuda":
        return False
    # Where the partitioner chooses the stages, the default has to be enough for any choice.
    may_lengthen = windows.lacking_warmup(old) or before.layout == AUTO
    is_lengthened = bool(may_lengthen) and after.warmup_steps > before.warmup_steps
    return is_lengthened or after.warmup_steps == before.warmup_steps


def _by_text(runs: list[StoredRun]) -> tuple[str, int | None]:
    run = (ok(runs) or runs)[0]
    config = run.config
    if isinstance(run.task, RunTask):
        config = replace(
            config,
            model=Path(config.model).name,
            dataset=Path(config.dataset).name,
            model_fingerprint=run.task.model.fingerprint,
            data_fingerprint=run.task.data.fingerprint,
        )
    return config.id, run.outcome.get("parameters")


def _names(firsts: Sequence[StoredRun]) -> dict[str, str]:
    """As in "ddp on 2 workers, lenet on mnist", by config id. `firsts` has one run of each."""
    alike: dict[str, list[StoredRun]] = {}
    for run in firsts:
        alike.setdefault(_plain_name(run), []).append(run)
    names: dict[str, str] = {}
    for name, runs in alike.items():
        configs = [run.config for run in runs]
        settings = differing(configs, Role.WORKLOAD, Role.VARIANT, Role.SIZED_VARIANT)
        names |= {config.id: bracketed(name, describe(config, settings)) for config in configs}
    return names


def _plain_name(run: StoredRun) -> str:
    config = run.config
    workload = run.subject
    if config.phase == COLLECTIVES:
        workload = COLLECTIVES
    elif config.phase == INFERENCE:
        workload = f"{run.subject}, inference"
    return f"{config.implementation} on {counted(config.workers, 'worker')}, {workload}"
