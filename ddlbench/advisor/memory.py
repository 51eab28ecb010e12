"""The peak memory of a worker."""

import numpy as np

from ddlbench.advisor.profile import Layers, Profile
from ddlbench.advisor.replicated import shards
from ddlbench.core.config import Config
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

#: These keep room for the gradients to be sent from: DDP's buckets, Horovod's fusion buffer.
_BUFFERED = ("ddp", "lightning", "horovod", "deepspeed")


def peak_bytes(
    profile: Profile, config: Config, stages: list[Layers], replicas: list[int]
) -> float:
    """Of the largest worker. Without a pipeline, the whole model is the one stage."""
    if config.layout:
        depths = range(len(stages), 0, -1)
        peaks = [_stage(config, *each) for each in zip(stages, depths, replicas, strict=True)]
    else:
        peaks = [_replica(config, stages[0], profile.costs["unit_bytes"])]
    peaks[-1] += 2 * stages[-1].output[-1]  # the loss makes two more tensors like the logits
    if config.device == "cuda":
        return max(peaks)
    built = sum(stage.weights.sum() for stage in stages)  # every worker starts with the whole model
    return profile.costs["base_bytes"] + max(built, *peaks)


def _backward(layers: Layers, gradients: float) -> float:
    """Going back, activations are freed as gradients appear. A layer at work also needs the
    gradients of its input and output, and a working copy of its weights."""
    appeared = np.cumsum(layers.trained[::-1])[::-1] * gradients
    is_cut = len(layers.kept) > 1  # or its one layer is really many, of sizes unknown
    working = layers.output + np.append(0, layers.output[:-1]) + layers.weights * is_cut
    return float((np.cumsum(layers.kept) + appeared + working).max())


def _replica(config: Config, layers: Layers, units: list[int]) -> float:
    size, split = layers.trained.sum(), shards(config)
    level = 3 if config.implementation == "fsdp" else config.zero_stage or 0
    weights, gradients = (1 / split if level >= stage else 1 for stage in (3, 2))
    held = layers.weights.sum() * weights + size * config.optimiser_copies / split
    if config.implementation in _BUFFERED and config.workers > 1:
        held += size / split
    if config.implementation == "fsdp":  # the root and one unit are whole, with their gradients
        held += 2 * (units[-1] + max(units[:-1], default=0))
    if config.recomputes:  # only the blocks' inputs stay, and one block is rebuilt at a time
        held += layers.kept.max()
        layers = layers._replace(kept=np.minimum(layers.kept, layers.output))
    if config.pieces > 1:  # the gradients are there from the pass before
        return held + size * gradients + _backward(layers, 0)
    return held + _backward(layers, gradients)


def _stage(config: Config, layers: Layers, depth: int, replicas: int) -> float:
    rule, size = IMPLEMENTATIONS[config.implementation].rule, layers.trained.sum()
    copies = rule.delay(depth) + config.optimiser_copies + (replicas > 1)
    waiting = layers.output[-1] + (0 if config.recomputes else layers.kept.sum())
    others = rule.in_flight(depth, config.pieces) - 1
    held = layers.weights.sum() + size * copies + others * waiting
    return held + (size + _backward(layers, 0) if config.pieces > 1 else _backward(layers, 1))
