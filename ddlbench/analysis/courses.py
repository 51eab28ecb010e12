"""The charts of what happens within a run: learning, step times, and where a step's time goes."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, median
from typing import TypeVar

from ddlbench.analysis import charts, results, statistics
from ddlbench.analysis.figures import Figure
from ddlbench.analysis.scaling import about, rounded, series
from ddlbench.analysis.statistics import Estimate
from ddlbench.analysis.summary import Pool, Workload, clipped
from ddlbench.core import records
from ddlbench.core.records import Record

T = TypeVar("T")
#: The most points on one line, so that a large study's report stays small.
POINTS = 40


def _stretches(items: Sequence[T]) -> list[Sequence[T]]:
    size = math.ceil(len(items) / POINTS) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def _line(workload: Workload, pool: Pool, estimates: list[Estimate]) -> Record:
    columns = zip(Estimate._fields, zip(*estimates, strict=True), strict=True)
    own = {
        "workers": pool["workers"],
        "line": f"{pool['run_id'][-8:]}{pool['study']}{pool['environment_id']}",
    }
    return series(workload, pool) | own | {key: [*map(rounded, values)] for key, values in columns}


def learning(workloads: list[Workload]) -> Iterator[Figure]:
    """The mean of the repeats at each evaluation that all of them reached."""
    rows: dict[str, list[Record]] = {"seconds": [], "samples": []}
    for workload in (w for w in workloads if w["metric"]):
        metric, target = workload["metric"], workload["target"]
        unit, scale = (" (%)", 100) if metric == "accuracy" else ("", 1)
        for pool in [*workload.pools, *workload.cut_off]:
            curves = (records.read_lines(run["folder"] / "metrics.jsonl") for run in pool.runs)
            shared = [
                at
                for at in zip(*curves, strict=False)
                if all(p.get("score") is not None for p in at)
            ]
            if not (kept := [stretch[-1] for stretch in _stretches(shared)]):
                continue
            scores, losses = (
                [statistics.mean([p[key] for p in at]) for at in kept]
                for key in ("score", "train_loss")
            )
            score = _line(workload, pool, [clipped(s, metric).times(scale) for s in scores])
            panels = (
                about(workload, f"held-out {metric}{unit}")
                | score
                | {"target": target and target * scale},
                about(workload, "training loss") | _line(workload, pool, losses),
            )
            for key, found in rows.items():
                found += [
                    row | {"x": [rounded(mean(p[key] for p in at)) for at in kept]}
                    for row in panels
                ]
    notes = "Means of the repeats, with 95% bands. A dotted line is the target."
    for key, words, x in (
        ("seconds", "time", "training time (s)"),
        ("samples", "samples", "samples trained on"),
    ):
        if rows[key]:
            yield charts.lines(rows[key], f"Learning against {words}", notes, x, None, columns=2)


def step_times(workloads: list[Workload]) -> Iterator[Figure]:
    rows = []
    for workload in workloads:
        for pool in workload.pools:
            found = (records.read(run["folder"] / "steps.json") for run in pool.runs)
            stretches = _stretches(list(zip(*(r["steps"] for r in found if r), strict=False)))
            times = [
                [1000 * seconds for at in stretch for _, seconds in at] for stretch in stretches
            ]
            if len(times) > 1:
                line = _line(workload, pool, [Estimate(median(t), min(t), max(t)) for t in times])
                rows.append(about(workload) | line | {"x": [s[-1][0][0] for s in stretches]})
    if rows:
        notes = "The slowest rank's: the median of the repeats, in a band from least to most.\n"
        notes += "A slope is drift, and a spike in the band is a straggler."
        yield charts.lines(
            rows, "Step times over the run", notes, "step", "step time (ms)", band="least"
        )


def breakdown(workloads: list[Workload]) -> Iterator[Figure]:
    rows = []
    for workload in workloads:
        # Layers timed alone run faster than in a whole step. The baseline does nothing but wait for
        # data and compute, so it tells by how much.
        scale = 1.0
        for base in workload.baselines[:1]:
            if alone := _compute_seconds(base):
                scale = _work_and_wait(base)[0] / alone
        for pool in (pool for pool in workload.pools if pool.values("data_wait_seconds")):
            rest, wait = _work_and_wait(pool)
            parts = {"waiting for data": wait, "the rest, not split": rest}
            if compute := _compute_seconds(pool):
                compute = min(compute * scale, parts.pop("the rest, not split"))
                parts |= {"compute": compute, "communication and idle": rest - compute}
            own = about(workload) | {"name": series(workload, pool)["name"]}
            rows += [
                own | {"part": part, "place": place, "value": rounded(1000 * seconds)}
                for place, (part, seconds) in enumerate(parts.items())
            ]
    if rows:
        notes = "For the mean worker. Compute is the layer profile's, scaled to any baseline.\n"
        notes += "The wait is timed. What is left is communication and idling, and the error."
        yield charts.stacked(rows, "Where a step's time goes", notes, "time a step (ms)")


def _work_and_wait(pool: Pool) -> tuple[float, float]:
    """A step's seconds without its wait for data, and that wait."""
    timed = [run for run in pool.runs if run["data_wait_seconds"] is not None]
    wait = mean(r["data_wait_seconds"] * r["step_seconds"] / r["timed_seconds"] for r in timed)
    return mean(run["step_seconds"] for run in timed) - wait, wait


def _compute_seconds(pool: Pool) -> float | None:
    """The mean worker's share of a step's passes and updates."""
    spec = pool["spec"]
    profile = spec.layers and records.read(pool["folder"].parents[1] / spec.layers)
    if not profile or pool.caveat or pool["compile"]:
        return None
    layers, layout, total = profile["layers"], pool.layout, 0.0
    for stage, replicas in enumerate(layout.replicas):
        for layer in (layers[index] for index in layout.layers(stage, len(layers))):
            passes = layer["forward_seconds"] + layer["backward_seconds"]
            total += (
                passes * pool["global_batch"] / profile["rows"] + layer["update_seconds"] * replicas
            )
    return total / pool["workers"]


def timelines(workloads: list[Workload], studies: list[Path]) -> Iterator[Figure]:
    homes = {(p["folder"].parents[1], p["config_id"]): (w, p) for w in workloads for p in w.pools}
    rows = []
    for study in studies:
        for _, spec, outcome in results.tasks(study, "traces"):
            if (spans := outcome.get("timeline")) and (home := homes.get((study, spec.config.id))):
                own = about(home[0], f"{series(*home)['name']}, layout {outcome['layout']}")
                whole = max(span["end_seconds"] for span in spans)
                for span in spans:
                    start, end = span.pop("start_seconds"), span.pop("end_seconds")
                    times = {"from": 1000 * start, "to": 1000 * end, "share": (end - start) / whole}
                    rows.append(own | span | {key: rounded(value) for key, value in times.items()})
    if rows:
        notes = "Measured in a separate run. The numbers are batches."
        yield charts.timelines(rows, "Each stage's passes over time", notes)
