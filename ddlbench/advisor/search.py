"""The search for ways to run one workload, and their ranking by predicted speed."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from ddlbench.advisor import layouts
from ddlbench.advisor.measurements import Timing
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import Prediction, description_of, predict
from ddlbench.core import compression, options, records
from ddlbench.core.config import Config, Value, role_of
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh, even_share
from ddlbench.core.options import Role
from ddlbench.core.tasks import RunTask
from ddlbench.implementations.descriptions import BASELINE, IMPLEMENTATIONS

#: The search sets these itself, or they follow from the size. It keeps every other variant.
_NOT_KEPT = (
    options.LAYOUT.name,
    options.CUTS.name,
    options.MICROBATCHES.name,
    options.WORKERS_PER_NODE.name,
    options.WARMUP_STEPS.name,
)
#: A configuration that the study lacks is suggested only if it is this much faster than its own.
LEAD_TO_SUGGEST = 1.02


@dataclass(frozen=True, kw_only=True)
class Question:
    """What the advice is asked about. The defaults ask about the study as it is."""

    #: Numbers of workers, in rising order.
    workers: tuple[int, ...] = ()
    #: Bytes per second between nodes.
    bandwidth: float | None = None
    scaling: str | None = None
    #: Links that were measured elsewhere.
    links: tuple[Timing, ...] = ()


@dataclass(frozen=True, kw_only=True)
class StudiedRun:
    """What the search may know of one of the study's runs. Its measured speed is left out."""

    task: RunTask
    study_folder: Path
    status: str
    verified: bool | None
    differs_from_serial: bool
    #: The stages that it ran with, if it has run.
    stages: int
    samples_to_target: int | None

    @property
    def config(self) -> Config:
        return self.task.config


@dataclass(frozen=True)
class Variant:
    """An implementation, with the settings that tell it from the study's other variants of it."""

    implementation: str
    settings: dict[str, Value]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One way to run the workload."""

    variant: Variant
    config: Config
    mesh: Mesh
    prediction: Prediction
    #: Whether the study has this very configuration. Otherwise the search suggests it.
    as_studied: bool
    #: What runs that learn in the same way needed. It is infinite if they missed the target.
    samples_to_target: float | None
    #: The profile that the prediction is from.
    profile: Profile = field(repr=False, compare=False)

    @property
    def rate_on_slow_links(self) -> float:
        slowed = predict(self.profile.on_slow_links, self.config, self.mesh)
        return self.config.global_batch / slowed.seconds

    @property
    def rate(self) -> float:
        """Samples per second."""
        return self.config.global_batch / self.prediction.seconds

    @property
    def is_stale(self) -> bool:
        """Whether it computes gradients with weights that have since been updated."""
        return weight_delay(self.config, self.mesh.stages) > 0

    @property
    def is_unproven(self) -> bool:
        """Whether it is lossy, and no run has shown that it reaches the target all the same."""
        return compression.is_lossy(self.config) and self.samples_to_target in (None, math.inf)


@dataclass(frozen=True, kw_only=True)
class Unpredicted:
    variant: Variant
    workers: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Ranking:
    #: The best comes first.
    choices: list[Choice]
    unpredicted: list[Unpredicted]
    #: The predicted samples per second of the baseline on one worker.
    baseline_rate: float
    #: The profile that the predictions are from, with the bandwidth that was asked about.
    profile: Profile


def rank(
    runs: Sequence[StudiedRun], profiles: Mapping[bool, Profile], question: Question
) -> Ranking:
    """Rank the ways to run one workload. `runs` are all of its runs, in any state.

    Each cutter has layers of its own, so `profiles` is by `Model.is_cut_by_blocks`.
    """
    searches = {
        by_blocks: _Search(runs, _as_asked(profile, question), question)
        for by_blocks, profile in profiles.items()
    }
    search = next(iter(searches.values()))
    choices: list[Choice] = []
    unpredicted = []
    for variant, variant_runs in _variants(runs):
        for workers in _sizes(variant, variant_runs, question):
            try:
                own_search = searches.get(variant_runs[0].task.model.is_cut_by_blocks)
                if own_search is None:
                    raise Unsupported("the model has no profile of the layers that it would use")
                choices += own_search.choices(variant, variant_runs, workers)
            except Unsupported as error:
                unpredicted.append(Unpredicted(variant=variant, workers=workers, reason=str(error)))
    return Ranking(
        choices=_best_first(choices),
        unpredicted=unpredicted,
        baseline_rate=search.baseline_rate(),
        profile=search.profile,
    )


def _as_asked(profile: Profile, question: Question) -> Profile:
    return profile.with_links(question.links).with_bandwidth(question.bandwidth)


def _kept_settings(config: Config) -> dict[str, Value]:
    """The settings that the search leaves as the study has them, including plug-ins' options."""
    return {
        name: value
        for name, value in config.settings().items()
        if role_of(name) in (Role.VARIANT, Role.SIZED_VARIANT) and name not in _NOT_KEPT
    }


def _variants(runs: Sequence[StudiedRun]) -> list[tuple[Variant, list[StudiedRun]]]:
    """The runs by implementation, and within each by the settings that are kept."""
    by_implementation: dict[str, dict[str, list[StudiedRun]]] = defaultdict(dict)
    for run in runs:
        by_settings = by_implementation[run.config.implementation]
        by_settings.setdefault(records.digest(_kept_settings(run.config)), []).append(run)
    variants = []
    for implementation, by_settings in by_implementation.items():
        groups = list(by_settings.values())
        all_settings = [_kept_settings(group[0].config) for group in groups]
        for group, settings in zip(groups, all_settings, strict=True):
            differing = {
                name: value
                for name, value in settings.items()
                if any(other.get(name) != value for other in all_settings)
                or name == options.COMPRESSION.name
            }
            variants.append((Variant(implementation, differing), group))
    return variants


def _sizes(variant: Variant, runs: Sequence[StudiedRun], question: Question) -> Sequence[int]:
    description = IMPLEMENTATIONS.get(variant.implementation)
    if description and description.one_worker:
        return [1]
    sizes = question.workers or sorted({run.config.workers for run in runs})
    # One worker sends nothing, and so has nothing to compress.
    return [size for size in sizes if size > 1 or not compression.is_lossy(runs[0].config)]


def _best_first(choices: list[Choice]) -> list[Choice]:
    """Order by time to the target where that is known, and put what will not fit last.

    A choice that has no measured samples is assumed to need as few as any other did. That is not
    assumed of a lossy one, which then comes after the others.
    """
    measured = [choice.samples_to_target for choice in choices if choice.samples_to_target]
    assumed = min((samples for samples in measured if samples < math.inf), default=1)

    def order(choice: Choice) -> tuple[bool, bool, float, float]:
        seconds_to_target = (choice.samples_to_target or assumed) / choice.rate
        return not choice.prediction.fits, choice.is_unproven, seconds_to_target, -choice.rate

    return sorted(choices, key=order)


@dataclass(frozen=True)
class _Search:
    runs: Sequence[StudiedRun]
    profile: Profile
    question: Question

    def baseline_rate(self) -> float:
        config = self.runs[0].config
        unused: dict[str, Any] = dict.fromkeys(_kept_settings(config))
        config = replace(
            Config.from_settings(config.settings() | unused),
            implementation=BASELINE,
            workers=1,
            workers_per_node=1,
            layout=None,
            microbatches=None,
        )
        return config.global_batch / predict(self.profile, config, Mesh([1])).seconds

    def choices(self, variant: Variant, runs: Sequence[StudiedRun], workers: int) -> list[Choice]:
        """The study's own configurations of this size, and the best other one if it beats them."""
        if any(run.verified is False for run in runs):
            raise Unsupported("it failed verification")
        if any(run.differs_from_serial for run in runs):
            raise Unsupported("it does not make the serial program's updates")
        resized = self._resized(runs[0].config, workers)
        alternatives = [
            self._choice(variant, config, mesh, as_studied=False)
            for config, mesh in layouts.alternatives(self.profile, resized)
        ]
        best = max(alternatives, key=_merit)

        studied = []
        for run in {run.config.id: run for run in runs}.values():
            if self._answers_question(run, resized):
                mesh = layouts.mesh_of_task(self.profile, run.task, run.study_folder)
                studied.append(self._choice(variant, run.config, mesh, as_studied=True))
        if all(_merit(best) > _merit(choice, lead=LEAD_TO_SUGGEST) for choice in studied):
            return [*studied, best]
        return studied

    def _resized(self, config: Config, workers: int) -> Config:
        capacity = self.profile.measured.node_capacity
        if description_of(config).one_process and workers > capacity:
            raise Unsupported(f"it cannot leave a node, which holds {capacity}")
        # A batch cannot be shared among more workers than it has samples.
        scaling = "weak" if workers > config.batch_size else config.scaling
        config = replace(
            config,
            workers=workers,
            workers_per_node=even_share(workers, capacity),
            scaling=self.question.scaling or scaling,
        )
        if config.global_batch > self.runs[0].task.data.train:
            raise Unsupported(f"a batch of {config.global_batch:,} is more than the training set")
        return config

    def _answers_question(self, run: StudiedRun, resized: Config) -> bool:
        """Whether this run has the size, the scaling and the link that are asked about."""
        config = run.config
        return (
            config.workers == resized.workers
            and config.scaling == resized.scaling
            and not (self.question.bandwidth or self.question.links)
            and config.workers_per_node <= self.profile.measured.node_capacity
            and run.status != "unsupported"
        )

    def _choice(self, variant: Variant, config: Config, mesh: Mesh, as_studied: bool) -> Choice:
        return Choice(
            variant=variant,
            config=config,
            mesh=mesh,
            prediction=predict(self.profile, config, mesh),
            as_studied=as_studied,
            profile=self.profile,
            samples_to_target=self._samples_to_target(config, mesh),
        )

    def _samples_to_target(self, config: Config, mesh: Mesh) -> float | None:
        """The median over the finished runs that learn as this configuration would."""
        learning = _way_of_learning(config, mesh.stages)
        samples = [
            run.samples_to_target or math.inf
            for run in self.runs
            if _shows_learning(run) and _way_of_learning(run.config, run.stages) == learning
        ]
        return median(samples) if samples else None


def _merit(choice: Choice, lead: float = 1) -> tuple[bool, float]:
    return choice.prediction.fits, choice.rate * lead


def _shows_learning(run: StudiedRun) -> bool:
    return (
        run.status in records.FINISHED
        and run.config.target is not None
        and not run.differs_from_serial
        and run.config.implementation in IMPLEMENTATIONS
    )


def _way_of_learning(config: Config, stages: int) -> tuple[object, ...]:
    """Synchronous runs learn alike at one global batch. Stale ones differ by implementation, and
    lossy ones by their compression."""
    delay, losses = weight_delay(config, stages), compression.way_of_losing(config)
    return config.global_batch, delay, config.implementation if delay else None, losses


def weight_delay(config: Config, stages: int) -> int:
    """How many updates old the first stage's weights are when it computes its gradients."""
    return description_of(config).rule.delay(stages)
