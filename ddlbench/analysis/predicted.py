"""Predictions beside what was then measured."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import Any

from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import Prediction, predict
from ddlbench.analysis.summary import Pool, Workload
from ddlbench.analysis.tables import Table, Text, figure, mebibytes, with_interval
from ddlbench.core.errors import Unsupported
from ddlbench.core.records import Record


@dataclass(frozen=True)
class Pair:
    workload: Workload
    pool: Pool
    prediction: Prediction

    @property
    def rate(self) -> float:
        return self.pool["global_batch"] / self.prediction.seconds

    @property
    def time_error(self) -> float:
        """Of the step time, as a share of the measured."""
        assert self.pool.rate
        return self.pool.rate.value / self.rate - 1

    @property
    def memory_error(self) -> float | None:
        peak = self.pool.peak_bytes
        return peak and self.prediction.memory_bytes / peak - 1


def pairs(workloads: list[Workload]) -> Iterator[Pair]:
    """A run lends its cuts, which the profile chose, and nothing else."""
    load = cache(Profile.load)
    for workload in workloads:
        for pool in (p for p in workload.pools if p.rates and not any(p.values("oversubscribed"))):
            spec = pool["spec"]
            if profile := load(pool["folder"].parents[1] / spec.profile_path):
                with contextlib.suppress(Unsupported):
                    yield Pair(workload, pool, predict(profile, spec.config, pool.layout))


def section(workloads: list[Workload]) -> list[Any]:
    if not (found := list(pairs(workloads))):
        return []
    from ddlbench.analysis import charts, scaling

    drawn = [
        scaling.about(pair.workload, pair.workload.origin)
        | scaling.point(pair.workload, pair.pool, rate)
        | {"name": pair.pool.name, "predicted": scaling.rounded(pair.rate)}
        | {"error": _signed(pair.time_error)}
        for pair in found
        if (rate := pair.pool.rate)
    ]
    notes = "Measured: geometric means, with 95% intervals. Predicted: from the profile alone.\n"
    notes += "The figure at the right is the error of the predicted step time."
    chart = charts.beside(drawn, "Predicted beside measured", notes, "samples a second")
    several = len({id(pair.workload) for pair in found}) > 1
    named = [({"workload": p.workload.title * several, "run": p.pool.name}, p) for p in found]
    times = [name | _times(pair) for name, pair in named]
    sizes = [name | _sizes(pair) for name, pair in named if pair.pool.peak_bytes]
    tables = [Table(times, "predicted rates"), Table(sizes, "predicted memory")]
    return [Text(_summary(found)), chart, *(table for table in tables if table.rows)]


def _summary(found: list[Pair]) -> str:
    times = [abs(pair.time_error) for pair in found]
    sizes = [abs(error) for pair in found if (error := pair.memory_error) is not None]
    text = f"The median error of the predicted step time is {median(times):.1%}, and the largest "
    text += f"{max(times):.1%}."
    if sizes:
        text += f" Of peak memory, they are {median(sizes):.1%} and {max(sizes):.1%}."
    return text


def _times(pair: Pair) -> Record:
    return {
        "measured samples/s": with_interval(pair.pool.rate),
        "predicted": figure(pair.rate),
        "error of step time": _signed(pair.time_error),
        "predicted limit": pair.prediction.limit,
    }


def _sizes(pair: Pair) -> Record:
    return {
        "measured MiB": mebibytes(pair.pool.peak_bytes),
        "predicted": mebibytes(pair.prediction.memory_bytes),
        "error": _signed(pair.memory_error),
    }


def _signed(share: float | None) -> str | None:
    return None if share is None else f"{round(100 * share):+d}%".replace("-", "\N{MINUS SIGN}")
