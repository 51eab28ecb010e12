"""The plan of a study: its data, its models, and every task that it calls for."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, TypeVar

from ddlbench.advisor.profile import is_covered
from ddlbench.core import folder as folders
from ddlbench.core import records, snapshot
from ddlbench.core.config import Config
from ddlbench.core.data import Data, LayerSummary, Model
from ddlbench.core.errors import InputError, Unsupported
from ddlbench.core.options import BY_BLOCKS, CUTTER, TRAINING
from ddlbench.core.outcomes import PlanRecord, Prices
from ddlbench.core.resources import PACKAGE, SHIPPED, commit
from ddlbench.core.tasks import (
    CollectivesTask,
    ProfileTask,
    RunTask,
    ScriptTask,
    Task,
    TrainerTask,
    VerifyTask,
    recast,
)
from ddlbench.implementations import limits
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.study import checks, crowding, memory_warnings, planners, scripts, stored
from ddlbench.study.added_repeats import AddedRepeats
from ddlbench.study.configurations import (
    PreparedConfig,
    check_batch_sizes,
    configurations,
    with_samples,
)
from ddlbench.study.expansion import combinations
from ddlbench.study.identity import Identities
from ddlbench.study.parameters import Study
from ddlbench.study.refusals import refusal
from ddlbench.study.sites import Site
from ddlbench.study.staleness import is_in_doubt
from ddlbench.study.steps import DefaultSteps
from ddlbench.study.subjects import models_of
from ddlbench.workloads import usercode
from ddlbench.workloads.faults import Fault

if TYPE_CHECKING:
    from ddlbench.workloads.inspected import Inspection

SomeTask = TypeVar("SomeTask", bound=TrainerTask)


class Purpose(Enum):
    BENCHMARK = "Run the study."
    VERIFY = "Only verify each implementation on the study's own models."
    ADVISE = "Only make the profiles that advice needs. The runs are listed, but not started."
    ESTIMATE = "Only list the runs, for advice on hardware that is not at hand."
    SEARCH = "Only list a template for each configuration. A search varies those."

    def counts_samples(self, config: Config) -> bool:
        """Whether a batch has to fit in the dataset. An estimate can have any amount of noise."""
        return not (self is Purpose.ESTIMATE and config.synthetic)


@dataclass
class Plan:
    study: Study
    site: Site
    purpose: Purpose = Purpose.BENCHMARK
    tasks: list[Task] = field(default_factory=list)
    #: The reason, by the id of each configuration that cannot be run.
    unsupported: dict[str, str] = field(default_factory=dict)
    #: Each dataset, by its label.
    data: dict[str, Data] = field(default_factory=dict)
    #: By the model's name and the dataset's label: the inspected model, or why they do not fit.
    inspections: dict[tuple[str, str], "Inspection | str"] = field(default_factory=dict)
    #: By the same keys, if they were asked for: the model's layers, or why it has no summary.
    summaries: dict[tuple[str, str], list[LayerSummary] | str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: See `digest_of_inputs`.
    inputs: str = ""
    identities: Identities = field(default_factory=lambda: Identities(None))

    @property
    def runs(self) -> list[Task]:
        """The tasks that are rows of the results."""
        return [task for task in self.tasks if task.subfolder == RunTask.subfolder]

    def to_do(self, folder: Path | None) -> list[Task]:
        """The tasks that can be run and have not finished, after the tasks that they need."""
        if self.purpose is Purpose.ADVISE:
            profiles = [task for task in self.tasks if isinstance(task, ProfileTask)]
            return [
                task
                for task in profiles
                if not folder
                or not is_covered(task, folder)
                or is_in_doubt(task, self.site, folder)
            ]
        unfinished = [
            task
            for task in self.tasks
            if not task.is_preparation
            and task.config.id not in self.unsupported
            and not (folder and task.is_done(folder))
        ]
        prerequisites = {each for task in unfinished for each in task.prerequisites}
        needed = {
            each.task for each in prerequisites if not (folder and (folder / each.record).exists())
        }
        if folder is None:
            return [task for task in self.tasks if task.path in needed] + unfinished
        used = {each.task for each in prerequisites}
        profiles = [
            task
            for task in self.tasks
            if isinstance(task, ProfileTask)
            and (
                task.path in needed or (task.path in used and is_in_doubt(task, self.site, folder))
            )
        ]
        return [*profiles, *unfinished, *self.missing_checks(folder)]

    def missing_checks(self, folder: Path) -> list[VerifyTask]:
        possible = [task for task in self.tasks if task.config.id not in self.unsupported]
        return checks.missing(possible, folder)

    def save(self, folder: Path) -> None:
        """Write the plan, its tasks, and the outcome of those that cannot be run."""
        snapshot.write(folder)
        self.identities.save(folder)
        for task in self.tasks:
            task_folder = folder / task.path
            is_finished = records.is_finished(task_folder)
            # A finished run keeps the record of what it ran. A profile may be asked for more.
            is_settled = is_finished and not task.is_preparation
            if not (is_settled and records.read(task_folder / "spec.json")):
                task.save(folder)
            if task.config.id in self.unsupported and not (is_finished or task.is_preparation):
                records.reset(task_folder)
                records.end(task_folder, "unsupported", self.unsupported[task.config.id])
        stored.save(folder, self.study.to_yaml())
        site = self.site
        prices = Prices(price=site.price, currency=site.currency, billing_units=site.billing_units)
        record = PlanRecord(
            site=site.name,
            prices=folders.plan(folder).get("prices", {}) | {site.name: prices},
            tasks=[task.path for task in self.tasks],
            inputs=self.inputs,
            margin=self.study.margin,
            has_auto_repeats=self.study.has_auto_repeats,
        )
        if self.study.autotune and self.purpose is Purpose.BENCHMARK:
            record["is_autotuned"] = True
        records.write(folder / "plan.json", record)


def make_plan(
    study: Study,
    site: Site,
    folder: Path | None = None,
    purpose: Purpose = Purpose.BENCHMARK,
    nodes: Sequence[str] = (),
    earlier: Path | None = None,
    inspected: Plan | None = None,
) -> Plan:
    """With a study folder, data is downloaded and prepared in it. Without, nothing is written.

    `nodes` are those on which `each_node` repeats the one-node runs. `earlier` is a study folder
    that is only read, so that its runs are recognised. The models of `inspected`, which is
    another plan of the same study, are not inspected again.
    """
    scripts.check(study)
    if purpose is Purpose.VERIFY and scripts.is_only_script(study):
        raise InputError(scripts.NOT_VERIFIABLE)
    if any(study.stage_data) and not site.scratch:
        raise InputError(f"stage_data needs `scratch` in the site file; {site.name} has none")
    if purpose not in (Purpose.ADVISE, Purpose.ESTIMATE):
        crowding.check(combinations(study), site)
    # In a notebook, those bars are widgets, which the process that plans cannot show.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # A model file that cannot be imported is reported before any download begins.
    for model in models_of(study).values():
        if model.code:
            usercode.refresh(model.code)
    everything = configurations(study, site, folder, earlier)
    check_batch_sizes(
        [it for it in everything if not it.misfit and purpose.counts_samples(it.config)]
    )
    plan = Plan(study, site, purpose, inputs=digest_of_inputs(study, site, purpose, everything))
    plan.identities = Identities(earlier or folder)
    plan.inspections = dict(inspected.inspections) if inspected else {}
    _inspect_models(plan, everything, folder)
    default_steps = DefaultSteps(study, earlier or folder)
    templates = [_template(plan, configuration, default_steps) for configuration in everything]
    if purpose is Purpose.VERIFY:
        plan.tasks = _verification_tasks(plan, templates)
    elif purpose is Purpose.SEARCH:
        plan.tasks = templates
    else:
        plan.tasks = _benchmark_tasks(plan, templates, nodes, AddedRepeats(earlier or folder))
    if purpose is Purpose.BENCHMARK:
        possible = [task for task in templates if task.config.id not in plan.unsupported]
        plan.notes += crowding.warnings([task.config for task in possible], site)
        plan.notes += memory_warnings.warnings(possible, plan.inspections, site, earlier)
        plan.notes += planners.notes_on_warmup(possible) + default_steps.notes
        plan.notes += planners.notes_on_repeats(study) + planners.notes_on_unused_keys(study)
        plan.notes += planners.notes_on_profiling(study) + planners.notes_on_weights(study)
        plan.notes += planners.notes_on_saving(study) + scripts.notes(study)
    return plan


def digest_of_inputs(
    study: Study, site: Site, purpose: Purpose, everything: Sequence[PreparedConfig]
) -> str:
    """This changes with the study, the site, the user's code and data, and ddlbench itself."""
    ddlbench_files = sorted(
        [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.j2"), *SHIPPED.glob("notebooks/*.ipynb")]
    )
    return records.digest(
        [
            study.to_yaml(),
            repr(site),
            purpose.name,
            [configuration.config.id for configuration in everything],
            [records.file_digest(file) for file in ddlbench_files],
        ]
    )


def _template(plan: Plan, configuration: PreparedConfig, default_steps: DefaultSteps) -> Task:
    """The task that a configuration's repeats are copies of. If they cannot run, note why."""
    config, data, model = configuration.config, configuration.data, configuration.model
    description = IMPLEMENTATIONS[config.implementation]
    reason = refusal(config, plan.site, data if plan.purpose.counts_samples(config) else None)
    inspection = plan.inspections.get((config.model_label, config.data_label))
    if isinstance(inspection, str):
        reason = inspection
    elif inspection:
        model, data = inspection.model, inspection.workload.data
        if config.layout:
            config, model = with_cutter(inspection, config)
        reason = reason or model_refusal(inspection, config, model)
        if model.code or data.code:
            was_right = inspection.was_right_in_first_release
            config = plan.identities.identified(
                config, model, data, inspection.parameters, was_right
            )
        config = default_steps.applied_to(config, inspection)
    if reason:
        plan.unsupported[config.id] = reason
    task = Task(
        config=config,
        site=plan.site.name,
        processes=description.processes(config.workers),
        timeout=plan.study.timeout,
        stall_timeout=plan.study.stall_timeout,
        scratch=plan.site.scratch if config.stage_data else None,
        commit=commit(),
    )
    if data and model:
        return recast(task, RunTask, data=data, model=model)
    if configuration.script:
        return recast(task, ScriptTask, script=configuration.script)
    return recast(task, CollectivesTask)


def with_cutter(inspection: "Inspection", config: Config) -> tuple[Config, Model]:
    """A pipeline's configuration and its model's record, once it is known how that is cut."""
    description = IMPLEMENTATIONS[config.implementation]
    cutters, mesh = inspection.cutters, description.mesh(config)
    by_blocks = cutters.chooses_blocks(config, description.cutters, mesh, description.rule)
    if by_blocks and len(description.cutters) > 1 and cutters.is_ambiguous:
        # Without this, the same `cuts` would count the layers of a trace, as they always have.
        config = config.with_value(CUTTER, BY_BLOCKS)
    return config, replace(inspection.model, is_cut_by_blocks=by_blocks)


def model_refusal(inspection: "Inspection", config: Config, model: Model) -> str | None:
    from ddlbench.workloads import refusals

    description = IMPLEMENTATIONS[config.implementation]
    limit = limits.of_any(config, model) or description.model_refusal(config, model)
    if description.inspection_refusal and not limit:
        limit = resolve_name(description.inspection_refusal)(inspection, config)
    if limit and config.phase == TRAINING:
        return limit
    return refusals.refusal(
        inspection,
        config,
        model,
        description.mesh(config),
        description.one_process,
        description.rule,
    )


def _inspect_models(plan: Plan, everything: Sequence[PreparedConfig], folder: Path | None) -> None:
    """Each model is rehearsed once on each dataset.

    A fault in the user's code ends planning, unless another model or dataset can still be run.
    """
    pairs = {(it.config.model_label, it.config.data_label): it for it in everything if it.model}
    if not pairs:
        return
    # This imports torch, which commands that only read a plan should not have to wait for.
    from ddlbench.workloads.inspection import inspect

    faults = []
    with tempfile.TemporaryDirectory() as scratch:
        for (name, label), prepared in pairs.items():
            assert prepared.model and prepared.data
            plan.data.setdefault(label, prepared.data)
            if (name, label) in plan.inspections:
                continue
            if prepared.misfit:
                plan.inspections[name, label] = prepared.misfit
                continue
            data, home = prepared.data, folder
            if folder is None and prepared.model.code:
                home = Path(scratch)
                data = with_samples(prepared, plan.study, plan.site, home)
            is_trained = TRAINING in plan.study.phase
            has_asked = plan.study.tokenizer or prepared.config.synthetic
            guards_word_ids = bool(prepared.model.code and data.has_word_ids and not has_asked)
            try:
                inspection = inspect(prepared.model, data, home, is_trained, guards_word_ids)
            except Unsupported as reason:
                plan.inspections[name, label] = str(reason)
                if isinstance(reason, Fault):
                    faults.append(f"{name} on {label}: {reason}")
            else:
                plan.inspections[name, label] = inspection
                plan.notes += [f"{name} on {label}: {note}" for note in inspection.notes]
    if faults and all(isinstance(inspection, str) for inspection in plan.inspections.values()):
        raise InputError(faults[0])


def _benchmark_tasks(
    plan: Plan, templates: list[Task], nodes: Sequence[str], added: AddedRepeats
) -> list[Task]:
    study = plan.study
    if nodes:
        planners.check_size_on_each_node(templates, study, nodes)
    runs, profiles = _with_profiles(plan, [task for task in templates if isinstance(task, RunTask)])
    runs_by_id = {run.config.id: run for run in runs}
    tasks: list[Task] = []
    for template in templates:
        config = template.config
        if run := runs_by_id.get(config.id):
            template = planners.as_asked(run, study)
        tasks += planners.repeats(template, study, nodes, range(study.first_repeats))
        if study.has_auto_repeats:
            tasks += added.of(template, study, nodes)
        if run and config.id not in plan.unsupported:
            tasks += planners.untimed_runs(run, study)
    return tasks + list(profiles)


def _verification_tasks(plan: Plan, templates: list[Task]) -> list[Task]:
    runs = [task for task in templates if isinstance(task, RunTask)]
    tasks, profiles = _with_profiles(plan, list(planners.verifications(runs)))
    return [*tasks, *profiles]


def _with_profiles(plan: Plan, tasks: list[SomeTask]) -> tuple[list[SomeTask], list[ProfileTask]]:
    """These tasks, pointed at the profiles that they use, and those profiles."""
    training = [task for task in tasks if task.config.phase == TRAINING]
    compares_workers = any(
        task.config.workers > 1 and task.config.id not in plan.unsupported for task in training
    )
    is_predicted = plan.purpose is Purpose.ADVISE or (
        plan.purpose is Purpose.BENCHMARK and plan.study.breakdown and compares_workers
    )
    served = {}
    for task in training:
        if _uses_profile(plan, task, is_predicted):
            can_run = task.config.id not in plan.unsupported
            served[task.config.id] = planners.with_profile(task) if can_run else task
    for_advice = plan.purpose is Purpose.ADVISE
    profiles = planners.profiles(list(served.values()), plan.study, plan.site, for_advice)
    return [served.get(task.config.id, task) for task in tasks], list(profiles)


def _uses_profile(plan: Plan, task: TrainerTask, is_predicted: bool) -> bool:
    """Pipelines take their cuts from a profile, and the report and the advice their predictions."""
    config = task.config
    inspection = plan.inspections[config.model_label, config.data_label]
    if isinstance(inspection, str) or config.precision == "int8":  # Nothing trains in int8.
        return False
    if not (planners.needs_cuts(config) or (is_predicted and not config.compile)):
        return False
    # Advice is also given on sizes that the site cannot run, and on models that cannot be cut.
    by_blocks = task.model.is_cut_by_blocks
    if plan.purpose is Purpose.ADVISE and by_blocks == inspection.model.is_cut_by_blocks:
        return True
    can_run = plan.purpose is Purpose.ADVISE or config.id not in plan.unsupported
    return can_run and not isinstance(inspection.cutters.layers(by_blocks), str)
