"""The planners: pure functions that turn configurations into tasks.

They work on templates. A template is one task that stands for all the repeats of a configuration.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeVar

from ddlbench.core import records, spelling, verdicts
from ddlbench.core.config import Config
from ddlbench.core.errors import InputError
from ddlbench.core.options import TRAINING
from ddlbench.core.tasks import (
    MemoryTask,
    ProfileTask,
    RunTask,
    Task,
    TorchProfilerTask,
    TraceTask,
    TrainerTask,
    VerifyTask,
    recast,
)
from ddlbench.implementations.descriptions import BASELINE, IMPLEMENTATIONS
from ddlbench.study import warmup
from ddlbench.study.defaults import node_capacity
from ddlbench.study.parameters import MAX_RUNS, MOST_AUTOMATIC_REPEATS, Study
from ddlbench.study.refusals import size_refusal
from ddlbench.study.sites import Site
from ddlbench.study.staleness import site_digest

SomeRun = TypeVar("SomeRun", bound=TrainerTask)
#: A profile has no more CPU workers than this on a node, as each of them holds the whole model.
MOST_PROFILED_ON_CPU = 8


def repeats(
    task: Task, study: Study, nodes: Sequence[str], numbers: Iterable[int]
) -> Iterator[Task]:
    """These repeats of one configuration. If `nodes` are named, a one-node run has them on each."""
    places: Sequence[str | None] = nodes if nodes and task.config.nodes == 1 else [None]
    for node, repeat in product(places, numbers):
        seed = study.seed * MAX_RUNS + repeat
        if node:
            # The nodes' runs are pooled, so each needs a seed of its own.
            seed = int(records.digest([seed, node]), 16) % 2**32
        yield replace(task, repeat=repeat, seed=seed, node=node)


def check_size_on_each_node(tasks: Sequence[Task], study: Study, nodes: Sequence[str]) -> None:
    runs = study.first_repeats * sum(len(nodes) if task.config.nodes == 1 else 1 for task in tasks)
    if runs > MAX_RUNS:
        raise InputError(f"on {len(nodes)} nodes this is {runs:,} runs; the limit is {MAX_RUNS:,}")


def untimed_runs(run: RunTask, study: Study) -> Iterator[Task]:
    """The further runs of one configuration that `trace`, `memory_run` and `profile` ask for."""
    if study.trace and run.config.layout and run.config.workers > 1:
        yield recast(run, TraceTask)
    # An engine's process has also held torch's model and the exporter, so its peak says little.
    if study.memory_run and not IMPLEMENTATIONS[run.config.implementation].is_engine:
        yield recast(run, MemoryTask)
    if study.profile and IMPLEMENTATIONS[run.config.implementation].runs_on_torch:
        yield recast(run, TorchProfilerTask)


def as_asked(run: RunTask, study: Study) -> RunTask:
    """The run with what the study wants besides its figures: weights, checkpoints, a verdict."""
    config = run.config
    if not IMPLEMENTATIONS[config.implementation].is_verified_in(config.phase):
        return run
    verdict = f"{verdicts.FOLDER}/{config.implementation}-{config.id}.json"
    if config.phase != TRAINING:
        return replace(run, verdict=verdict if study.verify else None)
    saves = IMPLEMENTATIONS[config.implementation].can_resume and not study.autotune
    return replace(
        run,
        verdict=verdict if study.verify else None,
        save_weights=study.save_weights,
        save_every=study.save_every if saves else None,
    )


def notes_on_profiling(study: Study) -> list[str]:
    return [
        f"WARNING: profile is ignored for {name}, whose work torch.profiler cannot see."
        for name in study.implementations
        if study.profile and not IMPLEMENTATIONS[name].runs_on_torch
    ]


def notes_on_saving(study: Study) -> list[str]:
    """What the user has to be told about the implementations that `save_every` cannot serve."""
    if not study.save_every or TRAINING not in study.phase:
        return []
    descriptions = [IMPLEMENTATIONS[name] for name in study.implementations]
    return [
        f"{it.name} cannot resume from a checkpoint, so save_every does not apply to it. "
        "If one of its runs is stopped, that run has to start again from the beginning."
        for it in descriptions
        if TRAINING in it.phases and not it.can_resume
    ]


def notes_on_warmup(templates: Sequence[Task]) -> list[str]:
    """One warning for all the configurations whose first passes or updates would be timed."""
    needed: dict[str, int] = {}
    for run in (task for task in templates if isinstance(task, RunTask)):
        config = run.config
        steps = warmup.fewest_steps(config, run.data, warmup.most_stages(config))
        if config.warmup_steps < steps:
            needed[config.implementation] = max(steps, needed.get(config.implementation, 0))
    if not needed:
        return []
    return [
        f"WARNING: the warm-up is too short for {', '.join(needed)}. The slow first step may be "
        f"timed, which would make the rates too low. Use warmup_steps: {max(needed.values())} "
        "or more."
    ]


def notes_on_repeats(study: Study) -> list[str]:
    if not study.has_auto_repeats:
        warning = "WARNING: budget limits only `repeats: auto` and `tune`, so it is ignored."
        return [warning] if study.budget else []
    limit = f"a configuration has had {MOST_AUTOMATIC_REPEATS} launches; set a budget to limit that"
    if study.budget:
        limit = f"the study would pass {spelling.as_duration(study.budget)} of device time"
    return [
        "These are the first two launches of each configuration. Those that can still change the "
        f"answer are then repeated, until it is decided or {limit}."
    ]


def notes_on_unused_keys(study: Study) -> list[str]:
    """These ask for a way of parallelising, which the user would otherwise believe was measured."""
    used = {key for name in study.implementations for key in IMPLEMENTATIONS[name].option_names}
    owners = {"tensor_parallel": "mesh", "pipeline_parallel": "mesh", "offload": "deepspeed"}
    return [
        f"WARNING: {key} is ignored, because only {owner} uses it."
        for key, owner in owners.items()
        if getattr(study, key) and key not in used
    ] + _notes_on_compression(study, used)


def _notes_on_compression(study: Study, used_keys: set[str]) -> list[str]:
    methods = set(study.compression or []) - {"none"}
    if methods and "compression" not in used_keys:
        return ["WARNING: compression is ignored, because only ddp and horovod use it."]
    if methods and max(study.workers) == 1:
        return ["WARNING: compression is ignored, because one worker sends no gradients."]
    if study.powersgd_rank and "powersgd" not in methods:
        return ["WARNING: powersgd_rank is ignored without compression: powersgd."]
    return []


def notes_on_weights(study: Study) -> list[str]:
    if study.weights and TRAINING in study.phase:
        return ["WARNING: weights is only for phase: inference. Training does not start from it."]
    return []


def verifications(runs: Sequence[RunTask]) -> Iterator[VerifyTask]:
    """For `ddlbench verify`: one task for all the configurations that share a verdict."""
    checked = [
        run
        for run in runs
        if IMPLEMENTATIONS[run.config.implementation].is_verified_in(run.config.phase)
    ]
    for run in {verdicts.subject_id(run.config): run for run in checked}.values():
        yield recast(run, VerifyTask)


def needs_cuts(config: Config) -> bool:
    """Whether the partitioner has to choose where this configuration's stages begin."""
    if not config.layout or config.cuts or config.workers == 1:
        return False
    return config.replicas is None or len(config.replicas) > 1


def with_profile(run: SomeRun) -> SomeRun:
    """The same task, with the records that its model's profile is to write for it."""
    config = run.config
    partition = f"partitions/{records.digest([config.id, run.site])}.json"
    layers = f"{run.profile_path}/layers-{config.samples_per_pass}.json"
    mesh = IMPLEMENTATIONS[config.implementation].mesh(config)
    return replace(
        run,
        profile=run.profile_path,
        # The report takes a worker's compute from these, if it has one range of whole layers.
        layers=layers if mesh.tensor == mesh.chunks == 1 else None,
        partition=partition if needs_cuts(config) else None,
    )


def profiles(
    served: Sequence[TrainerTask], study: Study, site: Site, for_advice: bool
) -> Iterator[ProfileTask]:
    """One profile for each model and kind of worker among the tasks that are to be served."""
    by_profile = defaultdict(list)
    for task in served:
        by_profile[task.profile_path].append(task)
    for tasks in by_profile.values():
        first = tasks[0]
        capacity = node_capacity(site, first.config.device, first.config.threads) or 1
        capacity = min(capacity, max(study.workers_per_node or [capacity]))
        if for_advice:
            per_node = capacity
            nodes = _nodes_for_advice(site, first.config.device, capacity)
        else:
            per_node = max(task.config.workers_per_node for task in tasks)
            nodes = max(task.config.nodes for task in tasks)
        # Two whole nodes show both kinds of link, and how the workers of a node slow each other.
        most = capacity if first.config.device == "cuda" else min(capacity, MOST_PROFILED_ON_CPU)
        per_node, nodes = min(per_node, max(most, 2)), min(nodes, 2)
        if first.config.device == "cuda":
            allowed = (
                it for it in range(per_node, 1, -1) if not size_refusal(site, nodes, nodes * it)
            )
            per_node = next(allowed, per_node)
        config = replace(
            first.config,
            implementation=BASELINE,
            backend=None,
            compile=False,
            workers=per_node * nodes,
            workers_per_node=per_node,
        )
        yield recast(
            first,
            ProfileTask,
            config=config,
            processes=config.workers,
            scratch=None,
            requests={task.partition: task.config for task in tasks if task.partition},
            batch_sizes=sorted({_profiled_batch_size(task) for task in tasks}),
            datasets={task.config.data_label: task.data for task in tasks},
            node_capacity=capacity,
            thorough=for_advice,
            site_digest=site_digest(site),
        )


def _nodes_for_advice(site: Site, device: str, capacity: int) -> int:
    """Advice may be asked about any size, so its profile takes two nodes wherever it can."""
    gpus = 2 * min(capacity, 2) if device == "cuda" else 0
    if site.partition and not any(partition.holds(2, gpus) for partition in site.partition):
        return 1
    return site.nodes or 2


def _profiled_batch_size(task: TrainerTask) -> int:
    config = task.config
    if task.profile:
        return config.samples_per_pass
    # This task cannot run, and is only asked about. Its batch may be far too large for one device.
    return min(config.samples_per_pass, config.batch_size)
