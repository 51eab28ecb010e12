"""One workload's entrants: their predictions, their cuts, and what their launches have shown."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean

from ddlbench.advisor import layouts, tuner
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import Prediction, predict
from ddlbench.advisor.tuner import Entrant, Tuner
from ddlbench.core import folder as folders
from ddlbench.core import options, verdicts
from ddlbench.core.config import Config
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.outcomes import Outcome
from ddlbench.core.tasks import ProfileTask, RunTask, Task, TrainerTask, TrialTask, recast
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.launch import endings
from ddlbench.study import planners, warmup
from ddlbench.study.search_space import CUT_SHORT, SearchPlan, workload_of

#: With more workers than this, the partitioner leaves out its slow last improvements.
_MOST_WORKERS_FOR_BEST_CUTS = 8
_NOT_PROFILED = (
    "the layers that it is cut into have no profile, which failed or needs a larger budget"
)


@dataclass
class History:
    """An entrant's tasks in the plan, each with its outcome."""

    trial: tuple[TrialTask, Outcome] | None = None
    runs: list[tuple[RunTask, Outcome]] = field(default_factory=list)
    #: The reason for the entrant's `problem`.
    reason: str | None = None

    @property
    def launches(self) -> list[tuple[TrainerTask, Outcome]]:
        return [self.trial, *self.runs] if self.trial else [*self.runs]


class Contest:
    """The search for one workload."""

    def __init__(self, plan: SearchPlan, folder: Path, space: Sequence[RunTask]) -> None:
        self._plan = plan
        self._folder = folder
        self._space = space
        self.workload = workload_of(space[0].config)
        self.templates: dict[Entrant, RunTask] = {}
        self.histories: dict[Entrant, History] = defaultdict(History)
        self.profiles: dict[str, Profile | None] = {}
        self.tuner = Tuner([], plan.study.margin)
        self._meshes: dict[str, Mesh | str] = {}

    @property
    def profiled_spaces(self) -> list[list[RunTask]]:
        """Its space by profile. Each cutter has one, and that of the plainest comes first."""
        by_profile = defaultdict(list)
        for template in self._space:
            by_profile[template.profile_path].append(template)
        return list(by_profile.values())

    def update(self) -> None:
        """Read what the plan's tasks have left."""
        tasks = [task for task in self._plan.tasks if isinstance(task, TrainerTask)]
        own = [task for task in tasks if workload_of(task.config) == self.workload]
        profiled = {task.path for task in self._plan.tasks if isinstance(task, ProfileTask)}
        profiles = {
            path: Profile.load(self._folder / path) if path in profiled else None
            for path in dict.fromkeys(space[0].profile_path for space in self.profiled_spaces)
        }
        measured = [it and it.measured for it in profiles.values()]
        if measured != [it and it.measured for it in self.profiles.values()]:
            self.profiles = profiles
            self._predict(own)
        by_identity = {self._plan.identity(it.config): it for it in self.templates}
        self.histories.clear()
        for task in own:
            history = self.histories[by_identity[self._plan.identity(task.config)]]
            outcome = folders.outcome(self._folder / task.path)
            if isinstance(task, TrialTask):
                history.trial = task, outcome
            elif isinstance(task, RunTask):
                history.runs.append((task, outcome))
        for entrant in self.templates:
            self._read(entrant, self.histories.get(entrant) or History())
        self.tuner = Tuner(list(self.templates), self._plan.study.margin)

    def trial_of(self, entrant: Entrant, timed_steps: int) -> TrialTask:
        (first,) = planners.repeats(self.templates[entrant], self._plan.study, [], [0])
        return recast(first, TrialTask, timed_steps=timed_steps)

    def run_of(self, entrant: Entrant, repeat: int) -> Task:
        template = self.templates[entrant]
        if self.profiles[template.profile_path]:
            template = planners.with_profile(template)
            if template.layers and not (self._folder / template.layers).exists():
                template = replace(template, layers=None)
        template = planners.as_asked(template, self._plan.study)
        (run,) = planners.repeats(template, self._plan.study, [], [repeat])
        return run

    # Predictions.

    def _predict(self, chosen: Sequence[TrainerTask]) -> None:
        """A configuration that has been launched keeps the cuts that it had then."""
        self._meshes.clear()
        launched = {self._plan.identity(task.config): task for task in chosen}
        by_identity: dict[str, tuple[Entrant, RunTask]] = {}
        for template in self._space:
            estimate = self._plan.estimates.get(template.config.id)
            obstacle = None
            try:
                template = self._with_cuts(template)
            except Unsupported as reason:
                obstacle = str(reason)
            identity = self._plan.identity(template.config)
            if identity in by_identity:
                continue  # The partitioner has chosen a layout that the space has anyway.
            if earlier := launched.get(identity):
                template, obstacle = replace(template, config=earlier.config), None
            by_identity[identity] = self._entrant(template, estimate, obstacle), template
        for identity, task in launched.items():
            if identity not in by_identity:
                template = recast(task, RunTask, timeout=None)
                by_identity[identity] = self._entrant(template, None, None), template
        self.templates = dict(by_identity.values())

    def _with_cuts(self, template: RunTask) -> RunTask:
        """The cuts are written into the configuration, so that no job has to choose them."""
        config = template.config
        if not planners.needs_cuts(config):
            return template
        description = IMPLEMENTATIONS[config.implementation]
        mesh = self._mesh_of(template)
        if mesh.stages == 1:
            raise Unsupported("the partitioner would not cut it")
        config = replace(config, cuts=list(mesh.cuts))
        if config.replicas is None:
            config = replace(config, layout=mesh.name)
        if template.model.is_cut_by_blocks and options.CUTTER.name in description.option_names:
            config = config.with_value(options.CUTTER, options.BY_BLOCKS)
        if reason := description.refusal(config):
            raise Unsupported(reason)
        return self._plan.with_config(template, config)

    def _mesh_of(self, template: RunTask) -> Mesh:
        """Partitioning is slow, so a layout's cuts are those for its usual micro-batches."""
        config, profile = template.config, self.profiles[template.profile_path]
        if profile is None:
            raise Unsupported(_NOT_PROFILED)
        usual = replace(config, warmup_steps=0, compile=False)
        if config.microbatches and not self._plan.study.microbatches:
            description = IMPLEMENTATIONS[config.implementation]
            per_replica = config.global_batch // max(config.replicas or [1])
            count = description.default_microbatches(per_replica, warmup.most_stages(config))
            usual = replace(usual, microbatches=count)
        if usual.id not in self._meshes:
            try:
                is_quick = config.workers > _MOST_WORKERS_FOR_BEST_CUTS
                self._meshes[usual.id] = layouts.choose_mesh(profile, usual, is_quick)
            except Unsupported as reason:
                self._meshes[usual.id] = str(reason)
        mesh = self._meshes[usual.id]
        if isinstance(mesh, str):
            raise Unsupported(mesh)
        return mesh

    def _entrant(
        self, template: RunTask, estimate: Prediction | None, obstacle: str | None
    ) -> Entrant:
        config, profile = template.config, self.profiles.get(template.profile_path)
        entrant = Entrant(config=config, obstacle=obstacle)
        prediction = estimate
        if profile and not obstacle and not estimate:
            mesh = IMPLEMENTATIONS[config.implementation].mesh(config)
            try:
                # Compiling is taken to speed up all configurations alike.
                prediction = predict(profile, replace(config, compile=False), mesh)
            except Unsupported:
                prediction = None
        if prediction:
            entrant.predicted_rate = config.global_batch / prediction.seconds
            entrant.predicted_bytes = prediction.memory_bytes
            entrant.may_fit = prediction.memory_range.low <= prediction.usable_bytes
        if profile and _is_too_large_for_one_layer(config, profile):
            entrant.obstacle = obstacle or "a single layer ran out of memory on as many samples"
        return entrant

    # Measurements.

    def _read(self, entrant: Entrant, history: History) -> None:
        """Real runs outrank the trial."""
        outcomes = [outcome for _, outcome in history.runs]
        rates = _rates(outcomes) or _rates([history.trial[1]] if history.trial else [])
        entrant.measured_rate = geometric_mean(rates) if rates else None
        entrant.problem = None
        for task, outcome in history.launches:
            verdict = verdicts.read(self._folder, task, outcome)
            if outcome["status"] != "ok":
                entrant.problem, history.reason = outcome["status"], outcome.get("reason")
                if (history.reason or "").endswith(CUT_SHORT):
                    entrant.problem = tuner.OUT_OF_TIME
                elif endings.is_refusal(history.reason or ""):
                    entrant.problem = tuner.REFUSED
            elif outcome.get("oversubscribed"):
                entrant.problem, history.reason = tuner.OVERSUBSCRIBED, None
            elif verdict and (verdict["verified"] is False or verdict.get("differs")):
                entrant.problem, history.reason = tuner.INCORRECT, verdict.get("reason")


def _rates(outcomes: Sequence[Outcome]) -> list[float]:
    return [rate for outcome in outcomes if (rate := outcome.get("samples_per_second"))]


def _is_too_large_for_one_layer(config: Config, profile: Profile) -> bool:
    """The profile stops at the first batch size that does not fit. Tensor slices still may."""
    measured = profile.measured
    untimed = [size for size in measured.asked_batch_sizes if size > max(measured.batch_sizes)]
    if not untimed or (config.value_of(options.TENSOR_PARALLEL) or 1) > 1:
        return False
    replicas = max(config.replicas or [1]) if config.layout else 1
    return config.samples_per_pass // replicas >= min(untimed)
