"""Repeats pooled into configurations, and configurations grouped into comparable workloads."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from ddlbench.analysis import statistics
from ddlbench.analysis.statistics import Estimate
from ddlbench.analysis.tables import group
from ddlbench.core.config import FIELDS, dataset_label
from ddlbench.core.mesh import Mesh
from ddlbench.core.records import FINISHED, Record

_CHOSEN_KEYS = (
    *("asked_layout", "checkpoint", "deferred_batch_norm", "backend", "accumulation", "sharding"),
    "zero_stage",
)
#: These may follow from the size, by default or of necessity.
_FOLLOWING_KEYS = ("asked_cuts", "microbatches", "memory_limit", "workers_per_node", "warmup_steps")
#: What can differ between configurations that are compared, beside implementation and size.
VARIANT_KEYS = (*_CHOSEN_KEYS, *_FOLLOWING_KEYS)
NAME_KEYS = ("model", "dataset", "synthetic", "phase")
_OTHER_KEYS = ("implementation", "workers", "layout", "cuts", *NAME_KEYS, *VARIANT_KEYS)
#: Every other setting makes another workload, so a new one can never be overlooked.
SETTING_KEYS = tuple(key for key in FIELDS if key not in _OTHER_KEYS)
#: Workloads that differ in these alone share a chart, but not a baseline or a ranking.
ORIGIN_KEYS = ("study", "site", "platform_id")


def varying(items: Sequence[Any], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({item[key] for item in items}) > 1]


def spelt(settings: Record, without: str = "") -> str:
    shown = {k.removeprefix("asked_"): v for k, v in settings.items() if k != without}
    return ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in shown.items() if v is not None)


def bracketed(name: str, *more: str) -> str:
    return f"{name} ({', '.join(filter(None, more))})" if any(more) else name


@dataclass
class Pool:
    """The finished repeats of one configuration in one environment, or one run that was cut off."""

    runs: list[Record]
    settings: Record = field(default_factory=dict)  # that tell it from its implementation's others
    base: "Pool | None" = None  # of its speed-up

    def __getitem__(self, key: str) -> Any:
        return self.runs[0][key]

    def values(self, key: str) -> list[float]:
        return [run[key] for run in self.runs if run[key] is not None]

    @property
    def is_finished(self) -> bool:
        return self["status"] in FINISHED

    def series(self, without: str = "", origin: str = "") -> str:
        is_plain = self["workers"] > 1 and self["layout"] == str(self["workers"])
        words = "plain data parallelism" * is_plain, "unfinished" * (not self.is_finished)
        return bracketed(self["implementation"], spelt(self.settings, without), *words, origin)

    @property
    def name(self) -> str:
        return f"{self.series()} on {self['workers']} worker{'s' * (self['workers'] > 1)}"

    @cached_property
    def rates(self) -> list[float]:
        return self.values("samples_per_second")

    @cached_property
    def rate(self) -> Estimate | None:
        return statistics.geometric_mean(self.rates) if self.rates else None

    def of_all(self, key: str) -> list[float]:
        """Empty if any repeat lacks it: a mean of the survivors would flatter."""
        return self.values(key) if len(self.values(key)) == len(self.runs) else []

    def across_all(
        self, key: str, how: Callable[[list[float]], Estimate] = statistics.geometric_mean
    ) -> Estimate | None:
        return how(values) if (values := self.of_all(key)) else None

    @property
    def score(self) -> Estimate | None:
        score = self.across_all("score", statistics.mean)
        return score and clipped(score, self["metric"])

    @property
    def layout(self) -> Mesh:
        """As it was run. Without a pipeline, there is one stage on all the workers."""
        outcome = self["outcome"]
        return Mesh([*map(int, outcome["layout"].split("-"))], outcome["cuts"])

    @property
    def peak_bytes(self) -> float | None:
        """On the CPU, only a memory run's figure says what was needed."""
        key = "peak_memory_bytes" if self["device"] == "cuda" else "memory_run_bytes"
        return max(self.values(key), default=None)

    @property
    def times(self) -> list[float]:
        """To the target."""
        return self.of_all("seconds_to_target")

    @cached_property
    def speed_up(self) -> Estimate | None:
        if self.base is self:
            return Estimate(1.0)
        return statistics.ratio(self.rates, self.base.rates) if self.base else None

    @property
    def target_speed_up(self) -> Estimate | None:
        if not (self.base and self.times and self.base.times):
            return None
        return Estimate(1.0) if self.base is self else statistics.ratio(self.base.times, self.times)

    @property
    def ideal(self) -> float:
        return self["workers"] / (self.base or self)["workers"]

    @property
    def efficiency(self) -> Estimate | None:
        return self.speed_up and self.speed_up.times(1 / self.ideal)

    @cached_property
    def caveat(self) -> str | None:
        """Why it gets no speed-up and no rank."""
        if any(run["verified"] is False for run in self.runs):
            return "failed verification"
        if any(run["oversubscribed"] for run in self.runs):
            return "more workers than cores"
        if self["implementation"] == "gpipe" and self["device"] == "cpu":
            return "torchgpipe's stages take turns on the CPU"
        return None


def clipped(estimate: Estimate, metric: str) -> Estimate:
    return Estimate(*(min(max(x, 0), 1) for x in estimate)) if metric == "accuracy" else estimate


@dataclass
class Workload:
    pools: list[Pool]
    cut_off: list[Pool]  # unfinished runs that left a curve
    settings: Record  # that tell it from others of its model and dataset
    origin: str  # in words, where a report has several

    def __getitem__(self, key: str) -> Any:
        return [*self.pools[:1], *self.cut_off][0][key]

    @property
    def dataset(self) -> str:
        return dataset_label(self["dataset"], self["synthetic"])

    def heading(self, without: str = "", origin: str = "") -> str:
        name = f"{self['model']} on {self.dataset}" + ", inference" * (self["phase"] == "inference")
        name = "collectives" if self["phase"] == "collectives" else name
        return bracketed(name, spelt(self.settings, without), origin)

    @property
    def title(self) -> str:
        return self.heading(origin=self.origin)

    @cached_property
    def ranked(self) -> list[Pool]:
        """Fastest first."""
        fair = [pool for pool in self.pools if pool.rates and not pool.caveat]
        return sorted(fair, key=lambda pool: pool.rate or (), reverse=True)

    @property
    def baselines(self) -> list[Pool]:
        return [pool for pool in self.ranked if pool["implementation"] == "pytorch"]

    @property
    def baseline(self) -> str:
        return "pytorch on one worker" if self.baselines else "each implementation's smallest size"


def workloads(runs: list[Record]) -> list[Workload]:
    finished = [run for run in runs if run["status"] in FINISHED]
    pools = [
        *map(Pool, group(finished, lambda r: (r["config_id"], r["environment_id"], r["study"])))
    ]
    unfinished = (run for run in runs if run["status"] not in FINISHED and run["platform_id"])
    pools += [Pool([run]) for run in unfinished if (run["folder"] / "metrics.jsonl").exists()]
    origin_keys = varying(pools, ORIGIN_KEYS)[:1]
    named_alike = group(pools, lambda pool: tuple(pool[key] for key in origin_keys))
    if any(varying(same, ["platform_id"]) for same in named_alike):
        origin_keys.append("platform_id")
    found = []
    for namesakes in group(pools, lambda pool: tuple(pool[key] for key in NAME_KEYS)):
        keys = varying(namesakes, SETTING_KEYS)
        _name_variants(namesakes)
        for members in group(
            namesakes, lambda p: tuple(p[k] for k in (*SETTING_KEYS, *ORIGIN_KEYS))
        ):
            first = members[0]
            workload = Workload(
                [pool for pool in members if pool.is_finished],
                [pool for pool in members if not pool.is_finished],
                {key: first[key] for key in keys},
                ", ".join(str(first[key]) for key in origin_keys),
            )
            _choose_bases(workload)
            found.append(workload)
    return found


def _name_variants(pools: list[Pool]) -> None:
    """By what was chosen, and by whatever else differs where all that and the size are equal."""
    fixed = ("workers", *_CHOSEN_KEYS, *SETTING_KEYS, *ORIGIN_KEYS)
    others = (*_FOLLOWING_KEYS, "environment_id")
    for same in group(pools, lambda pool: pool["implementation"]):
        alike = group(same, lambda pool: tuple(pool[key] for key in fixed))
        keys = {
            *varying(same, _CHOSEN_KEYS),
            *(k for members in alike for k in varying(members, others)),
        }
        for pool in same:
            pool.settings = {key: pool[key] for key in (*_CHOSEN_KEYS, *others) if key in keys}


def _choose_bases(workload: Workload) -> None:
    baselines = workload.baselines
    for series in group(workload.ranked, Pool.series):
        for pool in series:
            pool.base = min(baselines or series, key=partial(_unlikeness, pool))


def _unlikeness(pool: Pool, base: Pool) -> tuple[int, ...]:
    own, other = (p["outcome"]["environment"] for p in (pool, base))
    changes = sum(own.get(key) != value for key, value in other.items())
    plain = {"checkpoint": "never", "accumulation": 1}
    work = sum((base[key] or usual) != (pool[key] or usual) for key, usual in plain.items())
    return base["workers"], work, changes, base["warmup_steps"] != pool["warmup_steps"]
