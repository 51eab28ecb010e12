"""The study's configurations on a kind of GPU, and the variations of them that would do better."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from ddlbench.advisor import layouts
from ddlbench.advisor.estimates import EstimatedProfile
from ddlbench.advisor.hardware import Hardware
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.search import LEAD_TO_SUGGEST, weight_delay
from ddlbench.advisor.step import Prediction, predict
from ddlbench.advisor.variations import Variations, as_implementation
from ddlbench.core import compression
from ddlbench.core.config import Config
from ddlbench.core.data import Data, Model
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.options import PIPELINE_SCHEDULE
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

#: These are tried if the study names no implementation, or nothing that it names fits.
USUAL_IMPLEMENTATIONS = ("ddp", "fsdp", "mesh")


@dataclass(frozen=True, kw_only=True)
class Candidate:
    config: Config
    mesh: Mesh
    prediction: Prediction
    #: Whether the study has this very configuration. Otherwise the search suggests it.
    as_studied: bool
    #: What its runs on such GPUs have shown, if it has any.
    measured_seconds: float | None = None
    ran_out_of_memory: bool = False

    @property
    def seconds(self) -> float:
        return self.measured_seconds or self.prediction.seconds

    @property
    def rate(self) -> float:
        """Samples per second."""
        return self.config.global_batch / self.seconds

    @property
    def fits(self) -> bool:
        return bool(self.measured_seconds) or (self.prediction.fits and not self.ran_out_of_memory)

    @property
    def surely_fits(self) -> bool:
        return bool(self.measured_seconds) or (self.fits and self.prediction.surely_fits)

    @property
    def is_stale(self) -> bool:
        return weight_delay(self.config, self.mesh.stages) > 0

    @property
    def is_lossy(self) -> bool:
        return compression.is_lossy(self.config)

    def merit(self, lead: float = 1) -> tuple[bool, bool, float]:
        """Of those that do not fit, the one that comes nearest to it is best. Speed alone never
        puts a lossy one before another that fits."""
        if not self.fits:
            return False, False, -self.prediction.memory_bytes / lead
        return True, not self.is_lossy, self.rate * lead


@dataclass(frozen=True, kw_only=True)
class Appraisal:
    """What was found for one workload."""

    workload: Config
    data: Data
    model: Model
    hardware: Hardware
    #: The keys that the study sets.
    given_keys: Collection[str]
    #: The best comes first.
    candidates: list[Candidate]
    #: The study's configurations that have no prediction, each with the reason.
    unpredicted: list[tuple[Config, str]]
    #: It is None if the model could not be counted.
    profile: EstimatedProfile | None = None
    #: The rate of each candidate if the links between nodes were much slower.
    rates_on_slow_links: Sequence[float] = ()


@dataclass(kw_only=True)
class Search:
    """The search for one workload."""

    profile_of: Callable[[Config], Profile]
    #: Why the nodes, the data or the model rule a configuration out. It may be slow, so only the
    #: best are asked about.
    refusal: Callable[[Config], str | None]
    slice_counts: Callable[[], Sequence[int]]
    #: The keys that the study sets. They are changed only if nothing fits otherwise.
    given_keys: Collection[str]
    _meshes: dict[object, Mesh] = field(default_factory=dict)

    def candidate(self, config: Config, as_studied: bool) -> Candidate:
        """Raises `Unsupported` if there can be no prediction."""
        profile = self.profile_of(config)
        mesh = self._mesh(profile, config, as_studied)
        prediction = predict(profile, config, mesh)
        return Candidate(config=config, mesh=mesh, prediction=prediction, as_studied=as_studied)

    def suggestions(
        self, configs: Sequence[Config], studied: Sequence[Candidate], size: Config
    ) -> list[Candidate]:
        """What beats the study's own candidates at the number of workers that `size` has.

        `configs` are the study's configurations of that size, whether or not they can be run.
        """
        by_name = defaultdict(list)
        for config in configs:
            # Nothing lossy is suggested, so the variations start from the exact gradients.
            by_name[config.implementation].append(compression.without(config))
        found = []
        for name, own_configs in by_name.items():
            own = [it for it in studied if it.config.implementation == name]
            found += self._better(own_configs, own, has_fsdp="fsdp" in by_name)
        is_open = "implementations" not in self.given_keys
        if size.workers > 1 and (is_open or not any(it.fits for it in (*studied, *found))):
            for name in USUAL_IMPLEMENTATIONS:
                if name not in by_name:
                    found += self._better([as_implementation(size, name)], [], has_fsdp=True)
        return found

    def _better(
        self, configs: Sequence[Config], studied: Sequence[Candidate], has_fsdp: bool
    ) -> list[Candidate]:
        """The best variation. If that only just fits, also the best that has room to spare."""
        known = {candidate.config.id for candidate in studied}
        tried: list[Candidate] = []
        for fixed, may_offload in ((self.given_keys, False), ((), False), ((), True)):
            tried += [
                candidate
                for candidate in self._variations(configs, fixed, may_offload)
                if candidate.config.id not in known and not (has_fsdp and _is_fsdp(candidate))
            ]
            if any(candidate.fits for candidate in (*studied, *tried)):
                break
        better = []
        best = self._first_possible(tried)
        safest = self._first_possible(it for it in tried if it.surely_fits)
        if best and safest and safest.merit(LEAD_TO_SUGGEST) >= best.merit():
            best = safest
        if best and all(best.merit() > it.merit(LEAD_TO_SUGGEST) for it in studied):
            better.append(best)
        rivals = [it for it in (*better, *studied) if it.surely_fits]
        if safest and all(safest.merit() > it.merit(LEAD_TO_SUGGEST) for it in rivals):
            better.append(safest)
        return better

    def _first_possible(self, candidates: Iterable[Candidate]) -> Candidate | None:
        """Of those that are about as good, the one that was tried first is the plainest."""
        remaining = list(candidates)
        while remaining:
            best = max(candidate.merit() for candidate in remaining)
            first = next(it for it in remaining if it.merit(LEAD_TO_SUGGEST) >= best)
            if not self.refusal(first.config):
                return first
            remaining.remove(first)
        return None

    def _variations(
        self, configs: Sequence[Config], fixed: Collection[str], may_offload: bool = False
    ) -> list[Candidate]:
        description = IMPLEMENTATIONS[configs[0].implementation]
        if may_offload and "offload" not in description.option_names:
            return []
        can_slice = "tensor_parallel" in description.option_names
        by_id: dict[str, Config] = {}
        for config in configs:
            try:
                variations = Variations(
                    config=config,
                    fixed=fixed,
                    slice_counts=self.slice_counts() if can_slice else (),
                    layer_count=self.profile_of(config).layer_count,
                    may_offload=may_offload,
                )
            except Unsupported:
                continue
            possible = list(variations)
            if not possible and config.global_batch < config.workers:
                # A batch cannot be shared among more workers than it has samples.
                one_each = replace(config, batch_size=config.workers, scaling="strong")
                possible = list(replace(variations, config=one_each))
            by_id |= {it.id: it for it in possible}
        candidates = []
        for config in by_id.values():
            try:
                candidates.append(self.candidate(config, as_studied=False))
            except Unsupported:
                continue
        return [it for it in candidates if it.mesh.stages > 1 or it.config.layout != "auto"]

    def _mesh(self, profile: Profile, config: Config, as_studied: bool) -> Mesh:
        """Partitioning is slow, so the variations of one layout share their cuts."""
        if as_studied or not config.layout:
            return layouts.choose_mesh(profile, config)
        kind = config.implementation, config.layout, config.value_of(PIPELINE_SCHEDULE)
        key = *kind, config.workers, repr(config.cuts)
        if key not in self._meshes:
            self._meshes[key] = layouts.choose_mesh(profile, config, is_quick=True)
        return self._meshes[key]


def _is_fsdp(candidate: Candidate) -> bool:
    """Without slices and stages, `mesh` is the same as `fsdp`."""
    mesh = candidate.mesh
    return candidate.config.implementation == "mesh" and mesh.tensor == mesh.stages == 1
