"""The planners: pure functions that turn configurations into tasks.

They work on templates. A template is one task that stands for all the repeats of a configuration.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from ddlbench.core import records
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
from ddlbench.implementations.descriptions import BASELINE
from ddlbench.study.defaults import node_capacity
from ddlbench.study.parameters import MAX_RUNS, Study
from ddlbench.study.sites import Site

SomeRun = TypeVar("SomeRun", bound=TrainerTask)


def repeats(task: Task, study: Study, nodes: Sequence[str]) -> Iterator[Task]:
    """The repeats of one configuration. If `nodes` are named, a one-node run has them on each."""
    places: Sequence[str | None] = nodes if nodes and task.config.nodes == 1 else [None]
    for node in places:
        for repeat in range(study.repeats):
            seed = study.seed * MAX_RUNS + repeat
            if node:
                # The nodes' runs are pooled, so each needs a seed of its own.
                seed = int(records.digest([seed, node]), 16) % 2**32
            yield replace(task, repeat=repeat, seed=seed, node=node)


def check_size_on_each_node(tasks: Sequence[Task], study: Study, nodes: Sequence[str]) -> None:
    runs = study.repeats * sum(len(nodes) if task.config.nodes == 1 else 1 for task in tasks)
    if runs > MAX_RUNS:
        raise InputError(f"on {len(nodes)} nodes this is {runs:,} runs; the limit is {MAX_RUNS:,}")


def untimed_runs(run: RunTask, study: Study) -> Iterator[Task]:
    """The further runs of one configuration that `trace`, `memory_run` and `profile` ask for."""
    if study.trace and run.config.layout and run.config.workers > 1:
        yield recast(run, TraceTask)
    if study.memory_run:
        yield recast(run, MemoryTask)
    if study.profile:
        yield recast(run, TorchProfilerTask)


def verdict_paths(possible: Sequence[RunTask], worker_code: str) -> dict[str, str]:
    """By config id, the verdict that a configuration's runs have to see to.

    Configurations that differ only in their workload share a verdict. The first to run writes it.
    """
    paths = {}
    for run in _largest_of_each_variant(possible):
        config = run.config
        variant = config.verified_settings()
        identity = [worker_code, run.site, config.workers, config.nodes, variant]
        paths[config.id] = f"verdicts/{config.implementation}-{records.digest(identity)}.json"
    return paths


def verifications(runs: Sequence[RunTask], unsupported: Collection[str]) -> Iterator[VerifyTask]:
    """For `ddlbench verify`: each implementation on each workload, at its largest size.

    Where no size is possible, one task is kept, so that the reason is reported.
    """
    by_workload = defaultdict(list)
    for run in runs:
        if run.config.phase == TRAINING:
            by_workload[run.config.implementation, run.model.name, run.data.fingerprint].append(run)
    for same in by_workload.values():
        possible = [run for run in same if run.config.id not in unsupported]
        for run in _largest_of_each_variant(possible) or same[-1:]:
            yield recast(run, VerifyTask)


def _largest_of_each_variant(runs: Sequence[RunTask]) -> list[RunTask]:
    by_variant = defaultdict(list)
    for run in runs:
        if run.config.phase == TRAINING:
            variant = records.digest(run.config.verified_settings())
            by_variant[run.config.implementation, variant].append(run)
    largest = []
    for same in by_variant.values():
        most_workers = max(run.config.workers for run in same)
        largest += [run for run in same if run.config.workers == most_workers]
    return largest


def needs_cuts(config: Config) -> bool:
    """Whether the partitioner has to choose where this configuration's stages begin."""
    if not config.layout or config.cuts or config.workers == 1:
        return False
    return config.replicas is None or len(config.replicas) > 1


def with_profile(run: SomeRun) -> SomeRun:
    """The same task, with the records that its model's profile is to write for it."""
    config = run.config
    partition = f"partitions/{records.digest([config.id, run.site])}.json"
    return replace(
        run,
        profile=run.profile_path,
        layers=f"{run.profile_path}/layers-{config.samples_per_pass}.json",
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
        # Two ranks per node and two nodes are enough to measure both kinds of link.
        config = replace(
            first.config,
            implementation=BASELINE,
            backend=None,
            compile=False,
            workers=min(per_node, 2) * min(nodes, 2),
            workers_per_node=min(per_node, 2),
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
