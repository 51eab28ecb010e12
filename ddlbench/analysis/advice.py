"""The advice, in words and tables. Every figure in it is a prediction, and is called one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from ddlbench.advisor.profile import PAYLOAD, Profile
from ddlbench.analysis.choices import Choice, Ranking
from ddlbench.analysis.summary import NAME_KEYS, SETTING_KEYS, bracketed, spelt, varying
from ddlbench.analysis.tables import Table, Text, figure, group, mebibytes
from ddlbench.core import folder as folders
from ddlbench.core import spelling
from ddlbench.core.config import dataset_label
from ddlbench.core.errors import InputError
from ddlbench.core.records import Record

MOST_WORKERS, MOST_SIZES = 2**16, 16
USUAL_ERROR = 0.1
STALE = (
    "* Takes gradients at stale weights, so it may need more steps than the others to learn as "
    "well. A study with a `target` measures that."
)


def question(workers: Any, bandwidth: Any, scaling: Any) -> tuple[list[int], float | None, Any]:
    """From the values as people type them."""
    try:
        what = "workers"
        sizes = [] if workers is None else [*map(spelling.integer, spelling.numbers(workers))]
        if workers is not None and not (sizes and 1 <= min(sizes) <= max(sizes) <= MOST_WORKERS):
            raise ValueError(f"each must be from 1 to {MOST_WORKERS:,}")
        if len(set(sizes)) > MOST_SIZES:
            raise ValueError(f"at most {MOST_SIZES} sizes can be asked about at once")
        what = "bandwidth"
        rate = None if bandwidth is None else spelling.bandwidth(bandwidth)
        what = "scaling"
        scaling = scaling and spelling.choice("scaling", ["strong", "weak"])(scaling)
    except ValueError as error:
        raise InputError(f"{what}: {error}") from None
    return sorted(set(sizes)), rate, scaling


def rankings(
    runs: list[Record], workers: Sequence[int] = (), bandwidth: float | None = None,
    scaling: str | None = None,
) -> Iterator[tuple[str, Ranking | str]]:  # fmt: skip
    """A title for each training workload, and its ranking or why it has none."""
    runs = [run for run in runs if run["phase"] == "training"]
    several = bool(varying(runs, ["study"]))
    for namesakes in group(runs, itemgetter(*NAME_KEYS)):
        keys = varying(namesakes, SETTING_KEYS)
        for same in group(namesakes, itemgetter(*keys, "study")):
            first = same[0]
            name = f"{first['model']} on {dataset_label(first['dataset'], first['synthetic'])}"
            title = bracketed(name, spelt({k: first[k] for k in keys}), first["study"] * several)
            if first["compile"]:
                yield title, "compiled models are not predicted"
            elif profile := Profile.load(_profile_of(first)):
                yield title, Ranking(same, profile.on_link(bandwidth), workers, scaling)
            else:
                yield title, _why_none(same)


def _site_of(run: Record) -> str:
    """The one that its study now names; a finished run may be from another."""
    return folders.plan(run["folder"].parents[1]).get("site") or run["site"]


def _profile_of(run: Record) -> Path:
    return run["folder"].parents[1] / replace(run["spec"], site=_site_of(run)).profile_path


def _why_none(runs: list[Record]) -> str:
    outcome = folders.outcome(_profile_of(runs[0]))
    if outcome.get("reason"):
        return f"its profile ended as {outcome['status']}: {outcome['reason']}"
    if all(run["status"] == "unsupported" for run in runs):
        return f"it has no profile, and cannot run: {runs[0]['reason']}"
    return "it has no profile yet; `ddlbench advise STUDY --out DIR` makes one"


def section(title: str, ranking: Ranking) -> list[Any]:
    choices, base = ranking.choices, ranking.baseline_rate()
    train, room = ranking.runs[0]["spec"].data.train, ranking.profile.costs["room"]
    rows = [{"rank": n} | _row(choice, base, train, room) for n, choice in enumerate(choices, 1)]
    table = [Text(_verdict(ranking)), Table(rows, f"predicted {title}")] if rows else []
    return [Text(f"Predicted for {title}", "h3"), *table, *map(Text, _notes(ranking))]


def _row(choice: Choice, base_rate: float, train: int, room: int) -> Record:
    config, prediction, samples = choice.config, choice.prediction, choice.samples_to_target
    seconds = samples and samples / choice.rate
    is_missed = seconds == math.inf
    return {
        "implementation": choice.name + "*" * choice.is_stale,
        "workers": config.workers,
        "nodes": config.nodes if room > 1 else None,
        "layout": config.layout and _layout(choice),
        "cuts": ",".join(map(str, cuts)) if len(cuts := choice.layout.cuts) < 8 else None,
        "micro-batches": config.microbatches,
        "batch": config.global_batch,
        "samples/s": f"~{figure(choice.rate)}",
        "MiB a worker": f"~{mebibytes(prediction.memory_bytes)}",
        "efficiency": f"~{choice.rate / base_rate / config.workers:.0%}",
        "limited by": prediction.limit if prediction.fits else "memory: unlikely to fit",
        "device-hours an epoch": f"~{figure(config.workers * train / choice.rate / 3600)}",
        "seconds to target": "missed" if is_missed else seconds and f"~{figure(seconds)}",
        "device-hours to target": (
            f"~{figure(config.workers * seconds / 3600)}" if seconds and not is_missed else None
        ),
    }


def _layout(choice: Choice) -> str:
    """As a study takes it."""
    replicas = choice.layout.replicas
    return "straight" if len(replicas) > 2 and max(replicas) == 1 else choice.layout.name


def _verdict(ranking: Ranking) -> str:
    best = ranking.choices[0]
    if not best.prediction.fits:
        return "Nothing here is likely to fit in memory; lower the batch, or add workers."
    if best.samples_to_target == math.inf:
        return "Everything here missed the target, so the order is by predicted rate alone."
    others = (choice for choice in ranking.choices[1:] if choice.prediction.fits)
    is_close = any(abs(choice.rate / best.rate - 1) < USUAL_ERROR for choice in others)
    workers = f"{best.config.workers:,} worker{'s' * (best.config.workers > 1)}"
    doubt = " Another is too close for a prediction to tell; run both." if is_close else ""
    return f"Try {best.name} on {workers} first, for about {figure(best.rate)} samples/s.{doubt}"


def _notes(ranking: Ranking) -> Iterator[str]:
    profile, choices, first = ranking.profile, ranking.choices, ranking.runs[0]
    measured = {
        words: _bits(1 / link["exchange"]["seconds_per_byte"])
        for name, words in (("within", "within a node"), ("between", "between nodes"))
        if (link := profile.costs["links"].get(name))
    }
    if profile.bandwidth:
        supposed = f"a supposed {_bits(profile.bandwidth)}, of which {PAYLOAD:.0%} is data,"
        measured["between nodes"] = supposed
    site = _site_of(first)
    links = "".join(f"; {rate} {words}" for words, rate in measured.items())
    yield (
        f"~ Predicted, not measured, from a short profile on {site}: {first['device']} workers, "
        f"{profile.costs['room']} to a node{links}."
    )
    if any(choice.is_stale and not choice.samples_to_target for choice in choices):
        yield STALE
    elif any(choice.is_stale for choice in choices):
        yield "* Takes gradients at stale weights, and so may need more steps."
    if any(choice.samples_to_target for choice in choices):
        yield (
            "The order is by time to the target: the steps that this study measured, at the "
            "predicted rate. Where it has none, the fewest measured samples are assumed."
        )
    if any(choice.config.global_batch > first["batch_size"] for choice in choices):
        is_forced = first["scaling"] == "strong" and not ranking.scaling
        why = (
            f"Where {first['batch_size']:,} samples are too few to share, each"
            if is_forced
            else "Each"
        )
        yield f"{why} worker adds a batch of its own. A larger batch may need more epochs."
    if len(profile) == 1:
        yield "The model cannot be cut into layers, so no overlap or saving within it is counted."
    if not profile.costs["alone"]:
        yield "The whole model did not fit on one worker, so only its layers were timed, apart."
    if profile.is_crowded:
        yield "The profile's workers had too few cores, which slowed its links."
    if first["spec"].config.data_label not in profile.costs["input_seconds"]:
        yield "The profile has not timed reading this data, so that is left out."
    for reason, names in ranking.refusals.items():
        yield f"No prediction for {', '.join(names)}: {reason}."


def _bits(bytes_per_second: float) -> str:
    rate = 8 * bytes_per_second
    return f"{figure(rate / 1e9)} Gbit/s" if rate >= 1e9 else f"{figure(rate / 1e6)} Mbit/s"
