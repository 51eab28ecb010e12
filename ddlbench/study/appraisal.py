"""A study, appraised for a kind of GPU node that need not be at hand. Nothing is run or written."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ddlbench.advisor.estimates import EstimatedProfile
from ddlbench.advisor.hardware import Hardware
from ddlbench.advisor.search import Question
from ddlbench.advisor.step import predict
from ddlbench.advisor.suggestions import Appraisal, Candidate, Search
from ddlbench.core.config import Config, role_of
from ddlbench.core.errors import InputError, MissingData, Unsupported
from ddlbench.core.mesh import even_share
from ddlbench.core.options import TRAINING, Role
from ddlbench.core.tasks import RunTask
from ddlbench.study import refusals, scripts, sites
from ddlbench.study.defaults import MAX_THREADS_PER_GPU
from ddlbench.study.earlier_runs import EarlierRuns
from ddlbench.study.estimating import Estimator
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan, Purpose, make_plan, model_refusal, with_cutter
from ddlbench.study.sites import Site


def appraise(
    study: Study,
    hardware: Hardware,
    question: Question,
    earlier: Path | None = None,
    inspected: Plan | None = None,
) -> list[Appraisal]:
    """`earlier` is a study folder, whose profiles and runs on such GPUs replace the estimates.

    `inspected` is another plan of the same study, whose models need not be inspected again.
    """
    if TRAINING not in study.phase:
        raise InputError("only training is predicted, and this study has none")
    if scripts.is_only_script(study):
        raise InputError(scripts.NOT_PREDICTABLE)
    asked = {"workers": list(question.workers), "scaling": question.scaling}
    keys = study.given() | {key: value for key, value in asked.items() if value}
    for key in ("collectives", "stage_data", "repeats", "budget"):
        keys.pop(key, None)
    on_gpus = Study(**keys | {"device": "cuda", "phase": TRAINING, "repeats": 1})
    site = _site_of(hardware, study)
    plan_of = partial(
        make_plan, site=site, purpose=Purpose.ESTIMATE, earlier=earlier, inspected=inspected
    )
    try:
        plan = plan_of(on_gpus)
    except MissingData:
        # Only the shape of the samples matters here, and that of a named dataset is known.
        plan = plan_of(Study(**on_gpus.given() | {"synthetic": True}))

    by_workload: dict[str, dict[str, RunTask]] = defaultdict(dict)
    for task in plan.runs:
        if isinstance(task, RunTask):
            by_workload[_workload_of(task.config)][task.config.id] = task
    appraiser = _Appraiser(plan, hardware, question, EarlierRuns(earlier, hardware))
    return [appraiser.appraise(list(tasks.values())) for tasks in by_workload.values()]


def _workload_of(config: Config) -> str:
    """It is the same for the configurations that can be ranked together."""
    settings = [it for it in config.settings().items() if role_of(it[0]) is Role.WORKLOAD]
    return repr([config.model_label, config.data_label, settings])


def _site_of(hardware: Hardware, study: Study) -> Site:
    """As many such nodes as are asked for. Of the study's own site, only the data is wanted."""
    return Site(
        name="hardware",
        gpus_per_node=hardware.gpus_per_node,
        cores_per_node=hardware.gpus_per_node * MAX_THREADS_PER_GPU,
        is_one_machine=False,
        may_oversubscribe_cores=True,
        can_start_mpi=True,
        enforces_time_limits=False,
    ).replacing(name=hardware.name, data_dir=sites.read(study.site).data_dir)


class _Appraiser:
    def __init__(
        self, plan: Plan, hardware: Hardware, question: Question, earlier: EarlierRuns
    ) -> None:
        self.plan = plan
        self.hardware = hardware
        self.question = question
        self.earlier = earlier
        self.estimators = {
            key: Estimator(inspection, most_slices=_most_slices(plan.study, hardware))
            for key, inspection in plan.inspections.items()
            if not isinstance(inspection, str)
        }

    def appraise(self, tasks: list[RunTask]) -> Appraisal:
        first = tasks[0]
        empty = Appraisal(
            workload=first.config,
            data=first.data,
            model=first.model,
            hardware=self.hardware,
            given_keys=list(self.plan.study.given()),
            candidates=[],
            unpredicted=[],
        )
        estimator = self.estimators.get((first.config.model_label, first.config.data_label))
        if estimator is None:
            reasons = [(task.config, self.plan.unsupported[task.config.id]) for task in tasks]
            return replace(empty, unpredicted=reasons)

        search = self._search(first, estimator)
        candidates, unpredicted = [], []
        for task in tasks:
            try:
                if reason := self.plan.unsupported.get(task.config.id):
                    raise Unsupported(reason)
                candidates.append(self.earlier.checked(search.candidate(task.config, True)))
            except Unsupported as error:
                unpredicted.append((task.config, str(error)))
        for size in self._sizes(tasks):
            configs = [task.config for task in tasks if task.config.workers == size.workers]
            studied = [it for it in candidates if it.config.workers == size.workers]
            suggested = search.suggestions(configs, studied, size)
            candidates += map(self.earlier.checked, suggested)
        if any(candidate.fits for candidate in candidates):
            candidates = [it for it in candidates if it.fits or it.as_studied]
        candidates.sort(key=Candidate.merit, reverse=True)
        profile = search.profile_of(candidates[0].config) if candidates else None
        return replace(
            empty,
            candidates=candidates,
            unpredicted=unpredicted,
            profile=profile if isinstance(profile, EstimatedProfile) else None,
            rates_on_slow_links=[_rate_on_slow_links(search, it) for it in candidates],
        )

    def _sizes(self, tasks: list[RunTask]) -> list[Config]:
        """A configuration of each size. The baseline alone may not have the study's sizes."""
        by_workers = {task.config.workers: task.config for task in tasks}
        sizes = []
        for workers in sorted({*by_workers, *self.plan.study.workers}):
            config = by_workers.get(workers, tasks[0].config)
            per_node = even_share(workers, self.hardware.gpus_per_node)
            if self.plan.study.workers_per_node:
                per_node = min(
                    max(self.plan.study.workers_per_node), workers, self.hardware.gpus_per_node
                )
            sizes.append(replace(config, workers=workers, workers_per_node=per_node))
        return sizes

    def _search(self, task: RunTask, estimator: Estimator) -> Search:
        inspection = estimator.inspection

        @cache
        def profile(by_blocks: bool) -> EstimatedProfile:
            made = estimator.profile(self.hardware, task.config, by_blocks)
            made = made.with_links(self.question.links).with_bandwidth(self.question.bandwidth)
            return self.earlier.calibrated(made, task, by_blocks)

        def profile_of(config: Config) -> EstimatedProfile:
            model = with_cutter(inspection, config)[1] if config.layout else inspection.model
            return profile(model.is_cut_by_blocks)

        def refusal(config: Config) -> str | None:
            model = with_cutter(inspection, config)[1] if config.layout else inspection.model
            data = task.data if self.plan.purpose.counts_samples(config) else None
            of_site = refusals.refusal(config, self.plan.site, data)
            return of_site or model_refusal(inspection, config, model)

        def slice_counts() -> Sequence[int]:
            with suppress(Unsupported):
                return estimator.slice_counts()
            return ()

        return Search(
            profile_of=profile_of,
            refusal=refusal,
            slice_counts=slice_counts,
            given_keys=self.plan.study.given().keys(),
        )


def _most_slices(study: Study, hardware: Hardware) -> int:
    return max([hardware.gpus_per_node, *(study.tensor_parallel or [])])


def _rate_on_slow_links(search: Search, candidate: Candidate) -> float:
    config = candidate.config
    if config.nodes == 1 or candidate.measured_seconds:
        return candidate.rate
    slowed = search.profile_of(config).on_slow_links
    return config.global_batch / predict(slowed, config, candidate.mesh).seconds
