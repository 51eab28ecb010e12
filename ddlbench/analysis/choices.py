"""What could be run of one workload, predicted and ranked."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from ddlbench.advisor import layouts
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import Prediction, predict
from ddlbench.analysis.summary import bracketed, spelt, varying
from ddlbench.analysis.tables import group
from ddlbench.core.config import Config
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh, even_share
from ddlbench.core.records import FINISHED, Record
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

#: The study's settings of these are kept, and each value gets rows of its own.
_KEPT_KEYS = ("checkpoint", "accumulation", "sharding", "zero_stage", "memory_limit", "backend")


@dataclass(frozen=True)
class Choice:
    name: str
    config: Config
    layout: Mesh
    prediction: Prediction
    study_id: str | None = None  # its config id, if the study has it
    samples_to_target: float | None = None  # measured; infinite if the target was missed

    @property
    def rate(self) -> float:
        return self.config.global_batch / self.prediction.seconds

    @property
    def is_stale(self) -> bool:
        return _staleness(self.config, self.layout.stages) > 0


class Ranking:
    """`runs` are one workload's, in any state. Of those only the samples to the target are read."""

    def __init__(
        self, runs: list[Record], profile: Profile, workers: Sequence[int] = (),
        scaling: str | None = None,
    ) -> None:  # fmt: skip
        self.runs, self.profile, self.scaling = runs, profile, scaling
        self.refusals: dict[str, list[str]] = {}  # by reason, what it rules out
        found: list[Choice] = []
        for same in group(runs, lambda run: run["implementation"]):
            keys = varying(same, _KEPT_KEYS)
            for variant in group(same, lambda run: tuple(run[key] for key in _KEPT_KEYS)):
                first = variant[0]
                name = bracketed(first["implementation"], spelt({k: first[k] for k in keys}))
                is_single = getattr(IMPLEMENTATIONS.get(first["implementation"]), "one_worker", 0)
                sizes = [1] if is_single else workers or sorted({r["workers"] for r in variant})
                found += [choice for size in sizes for choice in self._best(name, variant, size)]
        found = [replace(choice, samples_to_target=self._samples(choice)) for choice in found]
        least = min((c.samples_to_target or math.inf for c in found), default=math.inf)
        usual = least if least < math.inf else 1
        self.choices = sorted(
            found,
            key=lambda c: (not c.prediction.fits, (c.samples_to_target or usual) / c.rate, -c.rate),
        )

    def baseline_rate(self) -> float:
        config = replace(
            self.runs[0]["spec"].config, implementation="pytorch", workers=1, workers_per_node=1,
            layout=None, microbatches=None, **dict.fromkeys(_KEPT_KEYS),
        )  # fmt: skip
        return config.global_batch / predict(self.profile, config, Mesh([1], [])).seconds

    def _best(self, name: str, runs: list[Record], workers: int) -> list[Choice]:
        """The study's own configurations of this size, and any other that beats them all."""
        try:
            if any(run["verified"] is False for run in runs):
                raise Unsupported("it failed verification")
            config = self._resized(runs[0]["spec"].config, workers)
            best = max(
                (
                    Choice(name, other, layout, predict(self.profile, other, layout))
                    for other, layout in layouts.alternatives(self.profile, config)
                ),
                key=_merit,
            )
            own = [*self._own(name, [run for run in runs if run["workers"] == workers], config)]
        except Unsupported as reason:
            self.refusals.setdefault(str(reason), []).append(f"{name} on {workers}")
            return []
        is_new = all(_merit(best) > _merit(choice, lead=1.02) for choice in own)
        return own + [best] * is_new

    def _resized(self, config: Config, workers: int) -> Config:
        if not (description := IMPLEMENTATIONS.get(config.implementation)):
            raise Unsupported("it is not installed here")
        room = self.profile.costs["room"]
        if description.one_process and workers > room:
            raise Unsupported(f"it cannot leave a node, which holds {room}")
        scaling = self.scaling or ("weak" if workers > config.batch_size else config.scaling)
        per_node = even_share(workers, room)
        config = replace(config, workers=workers, workers_per_node=per_node, scaling=scaling)
        if config.global_batch > self.runs[0]["spec"].data.train:
            raise Unsupported(f"a batch of {config.global_batch:,} is more than the training set")
        return config

    def _own(self, name: str, runs: list[Record], like: Config) -> Iterator[Choice]:
        for run in {run["config_id"]: run for run in runs}.values():
            config, profile = run["spec"].config, self.profile
            is_alike = config.scaling == like.scaling and not profile.bandwidth
            is_placed = config.workers_per_node <= profile.costs["room"]
            if is_alike and is_placed and run["status"] != "unsupported":
                layout = layouts.of_run(profile, run["spec"], run["folder"].parents[1])
                yield Choice(name, config, layout, predict(profile, config, layout), config.id)

    def _samples(self, choice: Choice) -> float | None:
        """The median of the runs that learn alike: at its global batch, and equally stale."""

        def learning(config: Config, stages: int) -> tuple[int, str, int]:
            delay = _staleness(config, stages)
            return config.global_batch, config.implementation * bool(delay), delay

        samples = [
            run["samples_to_target"] or math.inf
            for run in self.runs
            if run["status"] in FINISHED and run["target"] is not None
            if run["implementation"] in IMPLEMENTATIONS and run["verified"] is not False
            if learning(run["spec"].config, (run["layout"] or "").count("-") + 1)
            == learning(choice.config, choice.layout.stages)
        ]
        return median(samples) if samples else None


def _merit(choice: Choice, lead: float = 1) -> tuple[bool, float]:
    return choice.prediction.fits, choice.rate * lead


def _staleness(config: Config, stages: int) -> int:
    return IMPLEMENTATIONS[config.implementation].rule.delay(stages)
