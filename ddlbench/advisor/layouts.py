"""The ways to lay an implementation out on a number of workers, and the cuts for each."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ddlbench.advisor.measurements import LayerCost, LinkKind
from ddlbench.advisor.partition import Link, Problem, partition
from ddlbench.advisor.profile import Profile, links_used_by
from ddlbench.advisor.step import description_of
from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.options import LAYOUT, MICROBATCHES, PIPELINE_SCHEDULE
from ddlbench.core.schedules import Rule
from ddlbench.core.tasks import TrainerTask

#: Up to this many workers, the partitioner searches every layout. With more it takes seconds.
MOST_SEARCHED_WORKERS = 16
#: The deepest pipeline with equal replicas that is tried, besides the straight one.
MOST_REPLICATED_STAGES = 8
#: The micro-batches that are tried, besides the default.
MICROBATCHES_PER_STAGE = (1, 2, 4, 8)


def problem_of(
    config: Config, layers: list[LayerCost], links: Mapping[LinkKind, Link], worker_bytes: float
) -> Problem:
    """The partitioner's problem for a pipeline. Its `memory_limit` overrides `worker_bytes`."""
    if config.value_of(PIPELINE_SCHEDULE):
        # The costs of slices and shards are not modelled, so `mesh` only balances the compute.
        mesh = description_of(config).mesh(config)
        parts = mesh.stages * mesh.chunks
        return Problem(layers, parts, parts, Link(), Link(), Rule.GPIPE, config.passes)
    return Problem(
        layers=layers,
        workers=config.workers,
        workers_per_node=config.workers_per_node,
        within=links.get("within", Link()),
        between=links.get("between", Link()),
        rule=description_of(config).rule,
        microbatches=config.passes,
        optimiser_copies=config.optimiser_copies,
        memory_limit=config.memory_limit or worker_bytes,
        recompute=config.recomputes,
    )


def solve(problem: Problem, config: Config) -> Mesh:
    """The best mesh that the configuration's layout and its implementation allow."""
    if config.value_of(PIPELINE_SCHEDULE):
        return partition(problem, replicas=[1] * problem.workers)
    return partition(
        problem,
        replicas=config.replicas,
        equal_replicas=description_of(config).equal_replicas,
        most_replicas=config.global_batch // config.passes,  # Each replica needs a sample.
    )


def mesh_of_task(profile: Profile, task: TrainerTask, study: Path) -> Mesh:
    """The mesh that the profile task chose for this task, or else the one that it should choose."""
    stored = records.read(study / task.partition) if task.partition else None
    if stored is None:
        return choose_mesh(profile, task.config)
    if "reason" in stored:
        raise Unsupported(stored["reason"])
    return Mesh(stored["replicas"], stored["cuts"])


def choose_mesh(profile: Profile, config: Config) -> Mesh:
    """The partitioner's choice. If nothing fits the devices, it is the fastest that does not."""
    replicas = config.replicas
    if replicas and (config.cuts or len(replicas) == 1):
        return description_of(config).mesh(config)
    if replicas and len(replicas) > profile.layer_count:
        raise Unsupported(f"the model has too few layers ({profile.layer_count}) for the stages")
    links = {
        kind: Link.from_exchange(profile.link_cost("exchange", kind, config))
        for kind in links_used_by(config)
    }
    layers = profile.layers(config.samples_per_pass).costs()
    worker_bytes = profile.usable_bytes(config) - profile.measured.base_bytes
    problem = problem_of(config, layers, links, worker_bytes)
    try:
        return solve(problem, config)
    except Unsupported:
        if config.memory_limit:
            raise
        return solve(replace(problem, memory_limit=math.inf), config)


def alternatives(profile: Profile, config: Config) -> list[tuple[Config, Mesh]]:
    """The layouts and numbers of micro-batches that are worth predicting for a configuration.

    If none is possible, it raises `Unsupported` with the reason of the first.
    """
    description = description_of(config)
    possible = []
    refusals = []
    for layout in _layouts(config):
        mesh = None
        for candidate in _with_microbatches(replace(config, layout=layout, cuts=None)):
            try:
                if reason := description.refusal(candidate):
                    raise Unsupported(reason)
                # The cuts are chosen once per layout, because partitioning is the slow part.
                mesh = mesh or choose_mesh(profile, candidate)
            except Unsupported as refusal:
                refusals.append(refusal)
                continue
            if layout == "auto" and mesh.stages == 1:
                continue  # One stage is not a pipeline.
            if layout:
                candidate = replace(candidate, layout=mesh.name)
            # Replicas that were chosen for one number of micro-batches may not suit another.
            if not description.refusal(candidate):
                possible.append((candidate, mesh))
    if not possible:
        raise refusals[0]
    return possible


def _layouts(config: Config) -> list[str | None]:
    description, workers = description_of(config), config.workers
    if LAYOUT.name not in description.option_names:
        return [config.layout]
    layouts: list[str | None] = ["straight"]
    for stages in range(2, min(workers, MOST_REPLICATED_STAGES + 1)):
        if workers % stages == 0:
            layouts.append(Mesh([workers // stages] * stages).name)
    if description.equal_replicas or workers < 3:
        return layouts
    if workers <= MOST_SEARCHED_WORKERS:
        return [*layouts, "auto"]
    # Instead of a search, try two stages of which the smaller, last one has a power of two.
    last = 1
    while last <= workers // 2:
        layouts.append(Mesh([workers - last, last]).name)
        last *= 2
    return layouts


def _with_microbatches(config: Config) -> list[Config]:
    """The default number comes first, so that the cuts are chosen for it."""
    description = description_of(config)
    has_no_pipeline = description.is_pipeline and not config.layout  # `mesh` may have none.
    if MICROBATCHES.name not in description.option_names or has_no_pipeline:
        return [config]
    replicas = config.replicas or [1] * config.workers
    stages = len(replicas)
    samples_per_replica = max(config.global_batch // max(replicas), 1)
    counts = [description.default_microbatches(samples_per_replica, stages)]
    counts += [stages * per_stage for per_stage in MICROBATCHES_PER_STAGE]
    return [replace(config, microbatches=count) for count in dict.fromkeys(counts)]
