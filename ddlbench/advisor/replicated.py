"""A step of data parallelism, plain or sharded: what it spends beyond the passes and the update."""

from ddlbench.advisor.profile import Layers, Profile
from ddlbench.core.config import Config

GRADIENTS, WEIGHTS = "gradient traffic", "gathering weights"
#: Bytes, as these frameworks set them. DDP's first bucket is small, so as to start early.
DDP_BUCKETS, DEEPSPEED_BUCKET = (2**20, 25 * 2**20), 20e6
#: Seconds between the rounds in which Horovod's ranks agree on which gradients are ready.
HOROVOD_CYCLE = 0.001
#: The share of a core that those rounds take. It is fitted to runs of vgg11 and resnet20.
HOROVOD_LOAD = 0.15


def shards(config: Config) -> int:
    """The workers among which the optimiser's state is split."""
    if config.implementation == "fsdp":
        return config.workers_per_node if config.sharding == "node" else config.workers
    return config.workers if config.zero_stage else 1


def traffic(profile: Profile, config: Config, layers: Layers) -> dict[str, float]:
    """By cause, the seconds of communication that compute does not hide."""
    if config.workers == 1:
        return {}
    name, everyone, size = config.implementation, range(config.workers), layers.trained.sum()
    if name == "fsdp" or config.zero_stage == 3:
        return _sharded(profile, config, layers)
    if name in ("ddp", "lightning", "horovod"):
        return {GRADIENTS: _overlapped(profile, config, layers)}
    buckets = size / DEEPSPEED_BUCKET + 1
    messages = profile.costs["trained_tensors"] if name == "allreduce" else buckets
    reduced = profile.transfer("all_reduce", size, everyone, config, messages).seconds
    passes = config.pieces if config.zero_stage == 2 else 1
    copies = {None: 1, 0: 3}.get(config.zero_stage, 5)
    found = {GRADIENTS: passes * (reduced + profile.copying(copies * size))}
    if config.zero_stage:
        found[WEIGHTS] = profile.transfer("all_gather", size, everyone, config, buckets).seconds
    return found


def _overlapped(profile: Profile, config: Config, layers: Layers) -> float:
    """Walk the last backward pass. A full bucket goes once the link is free; compute goes on."""
    is_horovod, everyone = config.implementation == "horovod", range(config.workers)
    load = HOROVOD_LOAD / config.threads if is_horovod and config.device == "cpu" else 0
    clock = load * (config.pieces * (layers.forward + layers.backward) - layers.backward).sum()
    link_free = waiting = 0.0
    bucket = DDP_BUCKETS[0]
    for index in reversed(range(len(layers.trained))):
        size = layers.trained[index]
        clock += layers.backward[index] * (1 + load) + profile.copying(
            size * (2 if is_horovod else 1)
        )
        waiting += size
        # Horovod has no buckets: whenever the link is free, it sends all that is ready.
        is_due = link_free <= clock if is_horovod else waiting >= bucket
        if waiting and (is_due or index == 0):
            sent = profile.transfer("all_reduce", waiting, everyone, config)
            link_free = max(clock, link_free) + sent.seconds
            clock += sent.cpu_seconds
            waiting, bucket = 0.0, DDP_BUCKETS[1]
    if is_horovod:
        link_free += HOROVOD_CYCLE / 2
    return max(clock, link_free) - layers.backward.sum()


def _sharded(profile: Profile, config: Config, layers: Layers) -> dict[str, float]:
    """A pass gathers each unit going forward, and all but the root again going back. Then it
    scatters their gradients."""
    group, units, size = range(shards(config)), profile.costs["unit_bytes"], layers.trained.sum()
    forth, back = (
        profile.transfer("all_gather", sum(sizes), group, config, len(sizes)).seconds
        for sizes in (units, units[:-1])
    )
    scatter = profile.transfer("reduce_scatter", size, group, config, len(units)).seconds
    if len(group) < config.workers:  # then each shard is summed from node to node
        nodes = range(0, config.workers, len(group))
        scatter += profile.transfer("all_reduce", size, nodes, config, len(units)).seconds
    if config.device == "cuda":  # on streams of their own; on the CPU, nothing overlaps
        forth = max(forth - layers.forward.sum(), 0)
        hidden = min(back, layers.backward.sum())
        back, scatter = back - hidden, max(scatter - (layers.backward.sum() - hidden), 0)
    return {
        WEIGHTS: config.pieces * (forth + back + profile.copying(3 * sum(units))),
        GRADIENTS: config.pieces * (scatter + profile.copying(2 * size)),
    }
