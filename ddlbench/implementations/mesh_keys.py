"""From the keys of `mesh` to its arrangement of ranks. This module loads no torch."""

from dataclasses import replace

from ddlbench.core.config import Config
from ddlbench.core.mesh import Mesh
from ddlbench.core.options import PIPELINE_PARALLEL, PIPELINE_SCHEDULE, TENSOR_PARALLEL

#: Under the interleaved schedule, each worker has this many parts of the model.
_CHUNKS = 2


def settled(config: Config) -> Config:
    """The configuration with its defaults, and without the keys that it does not use."""
    slices, stages = _sizes(config)
    config = config.with_value(TENSOR_PARALLEL, slices).with_value(PIPELINE_PARALLEL, stages)
    if stages == 1:
        config = config.with_value(PIPELINE_SCHEDULE, None)
        return replace(config, layout=None, cuts=None, microbatches=None)
    config = config.with_value(PIPELINE_SCHEDULE, config.value_of(PIPELINE_SCHEDULE) or "1f1b")
    return replace(config, layout=mesh_of(config).name, accumulation=None)


def mesh_of(config: Config) -> Mesh:
    slices, stages = _sizes(config)
    replicas = max(config.workers // (slices * stages), 1)
    on_a_node = min(replicas, max(config.workers_per_node // slices, 1))
    shards = {"node": on_a_node, "none": 1}.get(config.sharding or "all", replicas)
    chunks = _CHUNKS if config.value_of(PIPELINE_SCHEDULE) == "interleaved" else 1
    return Mesh([replicas] * stages, config.cuts or [], shards, tensor=slices, chunks=chunks)


def refusal(config: Config) -> str | None:
    slices, stages = _sizes(config)
    if config.workers % (slices * stages):
        return (
            f"tensor_parallel {slices} and pipeline_parallel {stages} need a multiple of "
            f"{slices * stages} workers, not {config.workers}"
        )
    mesh = mesh_of(config)
    straddles_nodes = config.nodes > 1 and config.workers_per_node % (mesh.shards * slices)
    if config.sharding == "node" and (mesh.replicas[0] % mesh.shards or straddles_nodes):
        return (
            f"sharding: node cannot divide {mesh.replicas[0]} replicas of {slices} workers among "
            f"nodes of {config.workers_per_node}"
        )
    schedule = config.value_of(PIPELINE_SCHEDULE)
    if schedule == "zero-bubble" and config.recomputes:
        return "the zero-bubble schedule would recompute a block once for each of its weights"
    # torch passes the micro-batches through these schedules in rounds of equal size.
    rounds = max(config.passes // stages, 1) if schedule in ("interleaved", "zero-bubble") else 1
    if config.passes % rounds:
        return f"the {schedule} schedule needs a multiple of {stages} micro-batches"
    return None


def _sizes(config: Config) -> tuple[int, int]:
    return config.value_of(TENSOR_PARALLEL) or 1, config.value_of(PIPELINE_PARALLEL) or 1
