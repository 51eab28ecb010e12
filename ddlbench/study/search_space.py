"""The plan of a study that has `autotune`: every configuration that its search may choose from.

Nothing here chooses. app/search/ does that, in rounds, and adds its tasks to this plan.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ddlbench.advisor import layouts
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import Prediction, predict
from ddlbench.advisor.variations import VARIED_KEYS, Variations
from ddlbench.core import compression, options, records, script, search_record
from ddlbench.core import folder as folders
from ddlbench.core.config import Config, Value, role_of
from ddlbench.core.errors import InputError, Unsupported
from ddlbench.core.options import TRAINING, Role
from ddlbench.core.tasks import ProfileTask, RunTask, Task, VerifyTask, load_task
from ddlbench.implementations.descriptions import BASELINE, IMPLEMENTATIONS
from ddlbench.study import defaults, hardware_files, planners, refusals
from ddlbench.study.estimating import Estimator
from ddlbench.study.expansion import Combination
from ddlbench.study.identity import short_names
from ddlbench.study.parameters import MAX_RUNS, Study
from ddlbench.study.plan import Plan, Purpose, make_plan, model_refusal, with_cutter
from ddlbench.study.sites import Site

if TYPE_CHECKING:
    from ddlbench.workloads.inspected import Inspection

MOST_CONFIGURATIONS = 30_000
#: No launch is over sooner than this, because it has to start Python and import torch.
SHORTEST_LAUNCH_SECONDS = 15
#: After one of these, another attempt would end in the same way.
FINAL_STATUSES = (*records.FINISHED, "out_of_memory", "unsupported")
CUT_SHORT = ", which was all that the budget allowed; raise it, and run the study again"
OUT_OF_BUDGET = "it is promising, but the budget did not allow a trial"
#: Where the study does not set these keys, all of these values are searched.
_LISTED_VALUES = {
    "sharding": ["all", "node", "none"],
    "pipeline_schedule": ["1f1b", "interleaved", "zero-bubble"],
}
#: These ask for further launches, which a search does not spend its budget on.
_IGNORED_KEYS = ("trace", "memory_run", "profile", "each_node", "save_every")


@dataclass
class SearchPlan(Plan):
    """Its `tasks` are those that the search has chosen so far."""

    #: A template for each configuration that can be run, with the plainest first.
    space: list[RunTask] = field(default_factory=list)
    #: The configurations that are no part of the space, each with the reason.
    passed_over: list[tuple[Config, str]] = field(default_factory=list)
    #: By config id, what the site's hardware file predicts where a profile can predict nothing.
    estimates: dict[str, Prediction] = field(default_factory=dict)

    def missing_checks(self, folder: Path) -> list[VerifyTask]:
        """Nothing may be launched but what the search has set time aside for."""
        return []

    def identity(self, config: Config) -> str:
        """It is the same before and after the search has chosen a pipeline's cuts."""
        chosen = ["warmup_steps"] if self.study.cuts else ["warmup_steps", "cuts", "cutter"]
        settings = config.settings().items()
        return records.digest({k: v for k, v in settings if v is not None and k not in chosen})

    def with_config(self, template: RunTask, config: Config) -> RunTask:
        """A deeper pipeline needs a longer warm-up."""
        if not self.study.warmup_steps:
            warmup_steps = defaults.default_warmup_steps(config, template.data)
            config = replace(config, warmup_steps=warmup_steps)
        return replace(template, config=config)


def workload_of(config: Config) -> dict[str, Value]:
    """The settings that the search never changes. Only configurations that share them compete."""
    return {
        name: value
        for name, value in config.settings().items()
        if role_of(name) in (Role.SUBJECT, Role.WORKLOAD) and name != "implementation"
    }


def make_search_plan(
    study: Study, site: Site, folder: Path | None = None, earlier: Path | None = None
) -> SearchPlan:
    """The folders are as for `make_plan`."""
    check(study)
    keys = {key: it for key, it in study.given().items() if key not in _IGNORED_KEYS}
    # An exclusion of a key's default must not take the search's other values with it.
    keys["exclude"] = [it for it in study.exclude if it.keys().isdisjoint(VARIED_KEYS)] or None
    widened = Study(**_LISTED_VALUES | {"implementations": _implementations(study)} | keys)
    plain = make_plan(widened, site, folder, Purpose.SEARCH, earlier=earlier)
    bases = [task for task in plain.tasks if isinstance(task, RunTask)]
    plan = replace(
        SearchPlan(**vars(plain)), study=study, purpose=Purpose.BENCHMARK, tasks=[], unsupported={}
    )
    plan.notes += [
        f"WARNING: {key} is ignored, because a search does not spend its budget on that."
        for key in _IGNORED_KEYS
        if getattr(study, key)
    ]
    _SpaceBuilder(plan, set(widened.given()), earlier or folder).add_variations_of(bases)
    if not plan.space:
        reasons = dict.fromkeys(reason for _, reason in plan.passed_over)
        raise InputError(f"there is nothing to search: {'; '.join(list(reasons)[:3])}")
    _check_budget(plan)
    if stored_in := earlier or folder:
        plan.tasks = list(_chosen_earlier(plan, stored_in))
    return plan


def check(study: Study) -> None:
    """What can be refused before any data is prepared."""
    if not study.budget:
        raise InputError("a search needs a budget of device time, as in budget: 2h")
    if study.script or script.NAME in study.implementations:
        raise InputError("a script has nothing to search; time it at each size with `ddlbench run`")
    if study.phase != [TRAINING]:
        raise InputError("only training is searched; set phase: training")


def _check_budget(plan: SearchPlan) -> None:
    workers = min(task.config.workers for task in plan.space)
    least = workers * 2 * SHORTEST_LAUNCH_SECONDS
    if plan.study.budget < least:
        raise InputError(
            f"budget: {plan.study.budget:g} s is too little for a search, which needs {least:,} s "
            "to launch anything twice. A budget is devices times time, as in 2h"
        )


def _implementations(study: Study) -> list[str]:
    return [
        name
        for name, description in IMPLEMENTATIONS.items()
        if description.trains and (1 in study.workers or not description.one_worker)
        if description.runs_on_torch
    ]


def _chosen_earlier(plan: SearchPlan, folder: Path) -> Iterator[Task]:
    """The tasks of the folder's searches, as far as they are within this study.

    The study may have been another one in between, so the last plan need not have them all.
    """
    record = folders.plan(folder)
    launched = [launch["path"] for launch in search_record.read(folder)["launches"]]
    paths = [path for path in launched if has_shown_something(folder / path)]
    paths += record["tasks"] if record.get("is_autotuned") else []
    known = {plan.identity(task.config) for task in plan.space}
    profiles = {task.profile_path for task in plan.space}
    for path in dict.fromkeys(paths):
        try:
            task = load_task(folder / path)
        except FileNotFoundError:
            continue  # The search will choose it again, if it is still wanted.
        if isinstance(task, ProfileTask | VerifyTask):
            if path in profiles:
                yield task
            continue
        as_asked = [task.config, replace(task.config, layout=options.AUTO)]
        has_same_seed = task.seed == plan.study.seed * MAX_RUNS + task.repeat
        if has_same_seed and known.intersection(map(plan.identity, as_asked)):
            yield planners.as_asked(task, plan.study) if isinstance(task, RunTask) else task


def has_shown_something(task_folder: Path) -> bool:
    """A failed run counts, because no claim may leave it out. A failed trial can be made anew."""
    status = folders.outcome(task_folder)["status"]
    is_failed_run = task_folder.parent.name == RunTask.subfolder and status in ("failed", "timeout")
    return status in FINAL_STATUSES or is_failed_run


class _SpaceBuilder:
    def __init__(self, plan: SearchPlan, fixed: set[str], folder: Path | None) -> None:
        self.plan = plan
        self.fixed = fixed
        self.given = plan.study.given()
        self._seen: set[str] = set()
        # By the name that a configuration has for each.
        self._model_entries = {
            name: entry for entry, name in short_names(plan.study.models, "models", folder).items()
        }
        self._dataset_entries = {
            name: entry
            for entry, name in short_names(plan.study.datasets, "datasets", folder).items()
        }
        self._estimator = cache(self._new_estimator)
        self._estimated_profiles: dict[str, Profile] = {}
        self._hardware = hardware_files.read(plan.site.hardware) if plan.site.hardware else None

    def add_variations_of(self, bases: list[RunTask]) -> None:
        for base in bases:
            config = base.config
            inspection = self.plan.inspections[config.model_label, config.data_label]
            reason = inspection if isinstance(inspection, str) else self._objection(config)
            if reason:
                self._pass_over(config, reason)
                continue
            assert not isinstance(inspection, str)
            # If no variation is possible, the configuration itself gets the reason.
            for varied in list(self._variations(base, inspection)) or [config]:
                self._add(base, varied, inspection)
            if len(self.plan.space) > MOST_CONFIGURATIONS:
                raise InputError(
                    f"the search would have over {MOST_CONFIGURATIONS:,} configurations to choose "
                    "from; give fewer workers, or set implementations"
                )

    def _objection(self, config: Config) -> str | None:
        """Why none of this configuration's variations can be the answer."""
        description, site = IMPLEMENTATIONS[config.implementation], self.plan.site
        if description.rule.is_asynchronous and config.target is None:
            return (
                "it trains on stale weights, so it competes only on time to a target; set target, "
                "on real data"
            )
        if compression.is_lossy(config) and config.target is None:
            return (
                "its compression is lossy, so it competes only on time to a target; set target, "
                "on real data"
            )
        if description.one_process and description.is_pipeline and config.device == "cpu":
            return "its stages take turns on the CPU, so it cannot be ranked"
        cores = site.cores_per_node or 1
        if site.may_oversubscribe_cores and config.workers_per_node * config.threads > cores:
            return "it needs more cores than this machine has, so it cannot be ranked"
        has_own_python = site.names_a_python or site.modules or site.setup or site.env
        is_our_python = not has_own_python and config.implementation not in site.environments
        if description.package and is_our_python and not find_spec(description.package):
            return f"{description.package} is not installed"
        return None

    def _variations(self, base: RunTask, inspection: "Inspection") -> Variations:
        config = base.config
        names = IMPLEMENTATIONS[config.implementation].option_names
        slice_counts: list[int] = []
        if "tensor_parallel" in names and config.workers_per_node > 1:
            with suppress(Unsupported):
                slice_counts = self._estimator(config.model_label, config.data_label).slice_counts()
        layer_count = 1
        if IMPLEMENTATIONS[config.implementation].is_pipeline:
            by_blocks = with_cutter(inspection, config)[1].is_cut_by_blocks
            layer_count = len(inspection.cutters.one_by_one(by_blocks))
        return Variations(
            config=config,
            fixed=self.fixed,
            slice_counts=slice_counts,
            layer_count=layer_count,
            may_offload=config.device == "cuda",
            most_pass_counts=None,
        )

    def _add(self, base: RunTask, config: Config, inspection: "Inspection") -> None:
        if self._is_redundant(config) or self._is_excluded(config):
            return
        model = inspection.model
        if config.layout:
            config, model = with_cutter(inspection, config)
        template = self.plan.with_config(replace(base, model=model), config)
        config = template.config
        reason = refusals.refusal(config, self.plan.site, base.data)
        if reason := reason or model_refusal(inspection, config, model):
            self._pass_over(config, reason)
        elif self._is_new(config):
            self.plan.space.append(template)
            self._estimate(template)

    def _is_redundant(self, config: Config) -> bool:
        """Whether it is only a slower way to do what `pytorch` or `fsdp` does."""
        if "implementations" in self.given or config.implementation == BASELINE:
            return False
        if config.workers == 1:
            return not config.value_of(options.OFFLOAD)
        is_flat = config.value_of(options.TENSOR_PARALLEL) == 1 and not config.layout
        return config.implementation == "mesh" and is_flat

    def _is_excluded(self, config: Config) -> bool:
        values = config.settings() | {
            "implementations": config.implementation,
            "models": self._model_entries.get(config.model),
            "datasets": self._dataset_entries.get(config.dataset),
        }
        return any(map(Combination(values).matches, self.plan.study.exclude))

    def _is_new(self, config: Config) -> bool:
        """Two values of `sharding` may come to the same mesh."""
        mesh = IMPLEMENTATIONS[config.implementation].mesh(config)
        identity = records.digest([repr(mesh), replace(config, sharding=None).id])
        is_new = identity not in self._seen
        self._seen.add(identity)
        return is_new

    def _pass_over(self, config: Config, reason: str) -> None:
        if not self._is_redundant(config) and self._is_new(config):
            self.plan.passed_over.append((config, reason))

    def _estimate(self, template: RunTask) -> None:
        """A profile times neither tensor slices nor an update on the host."""
        config = replace(template.config, compile=False)
        is_sliced = (config.value_of(options.TENSOR_PARALLEL) or 1) > 1
        is_beyond_a_profile = is_sliced or config.value_of(options.OFFLOAD)
        if not (is_beyond_a_profile and self._hardware and config.device == "cuda"):
            return
        with suppress(Unsupported):
            by_blocks = template.model.is_cut_by_blocks
            key = records.digest([workload_of(config), by_blocks])
            if key not in self._estimated_profiles:
                estimator = self._estimator(config.model_label, config.data_label)
                self._estimated_profiles[key] = estimator.profile(self._hardware, config, by_blocks)
            profile = self._estimated_profiles[key]
            mesh = layouts.choose_mesh(profile, config, is_quick=True)
            self.plan.estimates[template.config.id] = predict(profile, config, mesh)

    def _new_estimator(self, model: str, dataset: str) -> Estimator:
        inspection = self.plan.inspections[model, dataset]
        assert not isinstance(inspection, str)
        most = min(max(self.plan.study.workers), self.plan.site.gpus_per_node or 2**16)
        return Estimator(inspection, max([most, *(self.plan.study.tensor_parallel or [])]))
