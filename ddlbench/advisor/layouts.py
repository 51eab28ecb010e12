"""The ways of laying an implementation out on a number of workers, and the cuts for each."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ddlbench.advisor.partition import Link, Problem, partition
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.step import room
from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.tasks import Task
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

#: The partitioner searches every layout up to this many workers; beyond, it would take seconds.
SEARCHED_WORKERS = 16
MOST_REPLICATED_STAGES = 8


def of_run(profile: Profile, spec: Task, study: Path) -> Mesh:
    """The one that its runs use, if that has been chosen."""
    stored = records.read(study / spec.partition) if spec.partition else None
    if stored and "reason" in stored:
        raise Unsupported(stored["reason"])
    return Mesh(stored["replicas"], stored["cuts"]) if stored else cut(profile, spec.config)


def cut(profile: Profile, config: Config) -> Mesh:
    """As the partitioner would. If nothing fits the devices, the fastest that does not."""
    replicas, description = config.replicas, IMPLEMENTATIONS[config.implementation]
    if replicas and (config.cuts or len(replicas) == 1):
        return Mesh(replicas, config.cuts or [])
    if len(replicas or []) > len(profile):
        raise Unsupported(f"the model has too few layers ({len(profile)}) for the stages")
    within, between = (
        Link.of(profile.link("exchange", crosses, config)) if is_used else Link()
        for crosses, is_used in ((False, config.workers_per_node > 1), (True, config.nodes > 1))
    )
    problem = Problem(
        profile.layers(config.rows).costs(), config.workers, config.workers_per_node, within,
        between, description.rule, config.pieces, config.optimiser_copies,
        config.memory_limit or room(profile, config) - profile.costs["base_bytes"],
        config.recomputes,
    )  # fmt: skip
    most = config.global_batch // config.pieces
    try:
        return partition(problem, replicas, description.equal_replicas, most)
    except Unsupported:
        if config.memory_limit:
            raise
        unbounded = replace(problem, memory_limit=float("inf"))
        return partition(unbounded, replicas, description.equal_replicas, most)


def alternatives(profile: Profile, config: Config) -> Iterator[tuple[Config, Mesh]]:
    """For a pipeline, the layouts and micro-batches worth weighing. If none can be done, the
    reason of the first is raised."""
    description, reasons, is_possible = IMPLEMENTATIONS[config.implementation], [], False
    for name in _layouts(config):
        layout = None
        for candidate in _with_microbatches(replace(config, layout=name, cuts=None)):
            try:
                if reason := description.refusal(candidate):
                    raise Unsupported(reason)
                layout = layout or cut(profile, candidate)
            except Unsupported as error:
                reasons.append(error)
                continue
            candidate = replace(candidate, layout=name and layout.name)
            # One stage is no pipeline, and a layout found for one count may not suit the next.
            if (name != "auto" or layout.stages > 1) and not description.refusal(candidate):
                is_possible = True
                yield candidate, layout
    if not is_possible:
        raise reasons[0]


def _layouts(config: Config) -> list[str | None]:
    description, workers = IMPLEMENTATIONS[config.implementation], config.workers
    if "layout" not in description.option_names:
        return [config.layout]
    depths = [n for n in range(2, min(workers, MOST_REPLICATED_STAGES + 1)) if workers % n == 0]
    found = ["straight", *("-".join([str(workers // n)] * n) for n in depths)]
    if description.equal_replicas or workers < 3:
        return [*found]
    if workers <= SEARCHED_WORKERS:
        return [*found, "auto"]
    return [*found, *(f"{workers - 2**n}-{2**n}" for n in range((workers // 2).bit_length()))]


def _with_microbatches(config: Config) -> list[Config]:
    """The default first, since the cuts are made for it."""
    description = IMPLEMENTATIONS[config.implementation]
    if "microbatches" not in description.option_names:
        return [config]
    stages = len(config.replicas or [1] * config.workers)
    rows = max(config.global_batch // max(config.replicas or [1]), 1)
    counts = [description.default_microbatches(rows, stages), *(stages * 2**n for n in range(4))]
    return [replace(config, microbatches=count) for count in dict.fromkeys(counts)]
