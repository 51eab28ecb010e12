"""The peak memory of a worker."""

import numpy as np

from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.prediction.profile import Layers, Profile
from ddlbench.prediction.replicated import shards
from ddlbench.spec import Config

#: Copies of the gradients that are kept to be sent: DDP's buckets, Horovod's fusion buffer.
_BUFFERS = {"ddp": 1, "lightning": 1, "horovod": 1, "deepspeed": 1}


def peak_bytes(
    profile: Profile, config: Config, stages: list[Layers], replicas: list[int]
) -> float:
    """Of the largest worker. Without a pipeline, the whole model is the one stage."""
    description = IMPLEMENTATIONS[config.implementation]
    if description.is_pipeline:
        depths = range(len(stages), 0, -1)
        peaks = [_stage(config, *each) for each in zip(stages, depths, replicas, strict=True)]
    else:
        peaks = [_replica(config, stages[0])]
    if config.device == "cuda":
        return max(peaks)
    built = sum(stage.weights.sum() for stage in stages)  # every worker starts with the whole model
    return profile.costs["base_bytes"] + max(built, *[sum(peaks)] * description.one_process, *peaks)


def _backward(layers: Layers, gradients: float) -> float:
    """Going back, activations are freed as gradients appear. A layer at work also needs the
    gradients of its input and output, and a working copy of its weights."""
    appeared = np.cumsum(layers.weights[::-1])[::-1] * gradients
    working = layers.output + np.append(0, layers.output[:-1]) + layers.weights
    return float((np.cumsum(layers.kept) + appeared + working).max())


def _replica(config: Config, layers: Layers) -> float:
    size, split = layers.weights.sum(), shards(config)
    level = 3 if config.implementation == "fsdp" else config.zero_stage or 0
    weights, gradients = (1 / split if level >= stage else 1 for stage in (3, 2))
    buffers = _BUFFERS.get(config.implementation, 0) / split * (config.workers > 1)
    held = size * (weights + config.optimiser_copies / split + buffers)
    if level == 3:  # one unit is in use, and the next is on its way
        held += 2 * layers.weights.max()
    if config.recomputes:  # only the blocks' inputs stay, and one block is rebuilt at a time
        held += layers.kept.max()
        layers = layers._replace(kept=np.minimum(layers.kept, layers.output))
    if config.pieces > 1:  # the gradients are there from the pass before
        return held + size * gradients + _backward(layers, 0)
    return held + _backward(layers, gradients)


def _stage(config: Config, layers: Layers, depth: int, replicas: int) -> float:
    rule, size = IMPLEMENTATIONS[config.implementation].rule, layers.weights.sum()
    copies = 1 + rule.delay(depth) + config.optimiser_copies + (replicas > 1)
    waiting = layers.output[-1] + (0 if config.recomputes else layers.kept.sum())
    held = size * copies + (rule.in_flight(depth, config.pieces) - 1) * waiting
    return held + (size + _backward(layers, 0) if config.pieces > 1 else _backward(layers, 1))
