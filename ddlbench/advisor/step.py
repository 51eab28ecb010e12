"""One configuration's step: how long it takes, what it needs, and what holds it back."""

from dataclasses import dataclass
from itertools import pairwise

from ddlbench.advisor import memory, pipelined, replicated
from ddlbench.advisor.profile import Layers, Profile
from ddlbench.core.config import Config, usual_backend
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.implementations.descriptions import BUILT_IN, IMPLEMENTATIONS

#: A loss under this share of the step is not what limits it.
SLIGHT = 0.15


@dataclass(frozen=True)
class Prediction:
    seconds: float
    memory_bytes: float
    fits: bool
    losses: dict[str, float]  # by cause, the seconds beyond an even share of the compute

    @property
    def limit(self) -> str:
        cause, seconds = max(self.losses.items(), key=lambda loss: loss[1])
        share = seconds / self.seconds
        return f"{cause} ({share:.0%} of a step)" if share >= SLIGHT else "compute"


def predict(profile: Profile, config: Config, layout: Mesh) -> Prediction:
    """Raises `Unsupported` where the profile cannot tell."""
    if reason := _refusal(profile, config):
        raise Unsupported(reason)
    stages = [_stage(profile, config, layout, stage) for stage in range(layout.stages)]
    shares = [replicas / config.workers for replicas in layout.replicas]
    passes = [config.pieces * (stage.forward.sum() + stage.backward.sum()) for stage in stages]
    compute = sum(share * seconds for share, seconds in zip(shares, passes, strict=True))
    update = sum(share * s.update.sum() for share, s in zip(shares, stages, strict=True))
    whole = _layers(profile, config, config.global_batch)
    even = min((whole.forward.sum() + whole.backward.sum()) / config.workers, compute)
    # Each of these is the step's length once one more cause is taken into account.
    steps = {"": even, "small batches a pass": compute}
    reading = profile.costs["input_seconds"].get(config.data_label, 0)
    reading *= config.global_batch / layout.replicas[0]
    own = reading * (config.device == "cpu")  # a GPU's host reads while the device computes
    if config.layout:
        steps["the optimiser's step"] = compute + update
        steps |= pipelined.seconds(profile, config, layout, stages, own)
    else:
        seconds = steps["the optimiser's step"] = compute + update / replicated.shards(config)
        for cause, more in replicated.traffic(profile, config, stages[0]).items():
            seconds = steps[cause] = seconds + more
        steps["reading the data"] = seconds + own
    seconds = steps["reading the data"] = max(steps["reading the data"], reading)
    peak = memory.peak_bytes(profile, config, stages, layout.replicas)
    losses = {cause: after - before for (_, before), (cause, after) in pairwise(steps.items())}
    return Prediction(float(seconds), float(peak), bool(peak <= room(profile, config)), losses)


def room(profile: Profile, config: Config) -> float:
    """The bytes that a worker can count on. A tenth goes to the runtime and to fragments."""
    total = profile.costs["memory_bytes"]
    if config.device == "cpu" and profile.costs["shares_memory"]:
        total /= config.workers_per_node
    return 0.9 * total


def _refusal(profile: Profile, config: Config) -> str | None:
    if config.implementation not in BUILT_IN:
        return f"ddlbench does not know how {config.implementation} communicates"
    if config.compile or config.phase != "training":
        return "only training without compile is predicted"
    if config.recomputes and not (config.layout or profile.costs["has_blocks"]):
        return "the model has no blocks of layers to recompute"
    if config.backend not in (None, usual_backend(config.device)):
        return f"the profile's links were not timed over {config.backend}"
    is_in_turns = IMPLEMENTATIONS[config.implementation].one_process and config.device == "cpu"
    return "its stages take turns on the CPU" if is_in_turns and config.workers > 1 else None


def _layers(profile: Profile, config: Config, rows: float) -> Layers:
    description = IMPLEMENTATIONS[config.implementation]
    tuned, untuned = (profile.layers(rows, config.workers > 1, flag) for flag in (False, True))
    layers = tuned if description.channels_last else untuned
    layers = layers._replace(
        update=(tuned if config.optimizer in description.fused else untuned).update
    )
    return layers._replace(backward=layers.backward + layers.forward * config.recomputes)


def _stage(profile: Profile, config: Config, layout: Mesh, stage: int) -> Layers:
    """One replica's layers, on its rows of one pass."""
    rows = -(-config.global_batch // (config.pieces * layout.replicas[stage]))
    return _layers(profile, config, rows).part(layout.layers(stage, len(profile)))
