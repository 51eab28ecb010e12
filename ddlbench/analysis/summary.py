"""Repeats pooled into configurations, and configurations grouped into comparable workloads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ddlbench.analysis import statistics
from ddlbench.analysis.statistics import Estimate
from ddlbench.analysis.tables import group
from ddlbench.records import FINISHED, Record
from ddlbench.spec import dataset_label

#: Configurations are compared only if they agree on all of these.
WORKLOAD_KEYS = (
    *("model", "dataset", "synthetic", "model_fingerprint", "data_fingerprint", "scaling"),
    *(
        "batch_size",
        "device",
        "threads",
        "precision",
        "compile",
        "stage_data",
        "steps",
        "epochs",
        "target",
    ),
    *("evals_per_epoch", "stop_at_target", "lr", "momentum", "weight_decay", "schedule"),
    *("tuned", "tf32", "site", "platform_id"),
)
#: What else can differ between two configurations of one implementation and size.
VARIANT_KEYS = (
    *("asked_layout", "asked_cuts", "microbatches", "checkpoint", "deferred_batch_norm"),
    *("backend", "memory_limit", "workers_per_node", "warmup_steps", "environment_id"),
)


@dataclass
class Pool:
    """The finished repeats of one configuration in one environment."""

    runs: list[Record]
    variant: str = ""
    speed_up: Estimate | None = None

    def __getitem__(self, key: str) -> Any:
        return self.runs[0][key]

    def values(self, key: str) -> list[float]:
        return [run[key] for run in self.runs if run[key] is not None]

    @property
    def series(self) -> str:
        return (
            f"{self['implementation']} ({self.variant})" if self.variant else self["implementation"]
        )

    @property
    def name(self) -> str:
        return f"{self.series} on {self['workers']} worker{'s' * (self['workers'] > 1)}"

    @property
    def rates(self) -> list[float]:
        return self.values("samples_per_second")

    @property
    def rate(self) -> Estimate | None:
        return statistics.geometric_mean(self.rates) if self.rates else None

    def across_all(self, key: str, how: Callable[[list[float]], Estimate]) -> Estimate | None:
        """Blank if any repeat lacks it: a mean of the survivors would flatter."""
        return how(self.values(key)) if len(self.values(key)) == len(self.runs) else None

    @property
    def score(self) -> Estimate | None:
        score = self.across_all("score", statistics.mean)
        return score and clipped(score, self["metric"])

    @property
    def seconds_to_target(self) -> Estimate | None:
        return self.across_all("seconds_to_target", statistics.geometric_mean)

    @property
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
    title: str
    pools: list[Pool]
    baseline: str = ""  # what the speed-ups are against, in words
    ranked: list[Pool] = field(default_factory=list)  # fastest first

    def __getitem__(self, key: str) -> Any:
        return self.pools[0][key]

    def tied_with_fastest(self) -> list[Pool]:
        best, *others = self.ranked
        differ = statistics.holm([statistics.p_value(best.rates, other.rates) for other in others])
        return [other for other, is_slower in zip(others, differ, strict=True) if not is_slower]


def workloads(runs: list[Record]) -> list[Workload]:
    finished = [run for run in runs if run["status"] in FINISHED]
    pools = [
        Pool(same) for same in group(finished, lambda r: (r["config_id"], r["environment_id"]))
    ]
    groups = group(pools, lambda pool: tuple(pool[key] for key in WORKLOAD_KEYS))
    found = []
    for members in groups:
        first = members[0]
        title = f"{first['model']} on {dataset_label(first['dataset'], first['synthetic'])}"
        namesakes = [g[0] for g in groups if all(g[0][k] == first[k] for k in WORKLOAD_KEYS[:3])]
        if settings := _settings(first, _varying(namesakes, WORKLOAD_KEYS)):
            title += f" ({settings})"
        _name_variants(members)
        found.append(_compare(Workload(title, members)))
    return found


def _varying(pools: list[Pool], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({pool[key] for pool in pools}) > 1]


def _settings(pool: Pool, keys: list[str]) -> str:
    return ", ".join(f"{k.removeprefix('asked_')} {pool[k]}" for k in keys if pool[k] is not None)


def _name_variants(pools: list[Pool]) -> None:
    for same in group(pools, lambda pool: pool["implementation"]):
        sizes = group(same, lambda pool: pool["workers"])
        keys = [key for key in VARIANT_KEYS if any(_varying(size, [key]) for size in sizes)]
        for pool in same:
            is_plain = pool["workers"] > 1 and pool["layout"] == str(pool["workers"])
            words = [_settings(pool, keys), "plain data parallelism" * is_plain]
            pool.variant = ", ".join(filter(None, words))


def _compare(workload: Workload) -> Workload:
    fair = [pool for pool in workload.pools if pool.rates and not pool.caveat]
    workload.ranked = sorted(fair, key=lambda pool: pool.rate or (), reverse=True)
    baselines = [pool for pool in fair if pool["implementation"] == "pytorch"]
    workload.baseline = (
        "pytorch on one worker" if baselines else "each implementation's smallest size"
    )
    for pool in fair:
        own = [other for other in fair if other.series == pool.series]
        alike = [other for other in baselines if other["warmup_steps"] == pool["warmup_steps"]]
        base = min(alike or baselines or own, key=lambda other: other["workers"])
        pool.speed_up = Estimate(1.0) if pool is base else statistics.ratio(pool.rates, base.rates)
    return workload
