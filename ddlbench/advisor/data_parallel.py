"""The cost models of data parallelism, plain and sharded.

A number of "copies" counts how often a framework reads and writes all the gradients or weights in
a worker's own memory. These numbers follow the steps that each framework takes, and are not fitted.
"""

from dataclasses import replace

import numpy as np

from ddlbench.advisor.costs import GRADIENT_TRAFFIC, WEIGHT_TRAFFIC, CostModel
from ddlbench.advisor.profile import Profile
from ddlbench.core import compression
from ddlbench.core.config import Config
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.options import OFFLOAD, POWERSGD
from ddlbench.implementations.descriptions import Description

OFFLOADING = "updating on the host"
COMPRESSING = "compressing gradients"


class DataParallelCosts(CostModel):
    """Every worker runs the whole model on its own samples. A subclass defines `traffic`."""

    def overheads(self) -> dict[str, float]:
        return self.traffic() if self.config.workers > 1 else {}

    def traffic(self) -> dict[str, float]:
        """By cause, the communication among two or more workers that compute does not hide."""
        raise NotImplementedError

    def all_reduce_seconds(self, messages: float, gradient_copies: int) -> float:
        """The time to average all the gradients, while nothing else is done."""
        sending = self.transfer("all_reduce", self.gradient_bytes, messages=messages)
        return sending.seconds + self.profile.copy_seconds(gradient_copies * self.gradient_bytes)

    def send_buffer_bytes(self) -> float:
        """The size of a buffer that holds this worker's share of the gradients for sending."""
        return self.gradient_bytes / self.mesh.shards if self.config.workers > 1 else 0


class AllReduceCosts(DataParallelCosts):
    """After the backward pass, each gradient is all-reduced in a message of its own."""

    #: Each gradient is summed in place, and then divided by the number of workers.
    gradient_copies = 1

    def traffic(self) -> dict[str, float]:
        tensors = self.weights.trained_tensors
        return {GRADIENT_TRAFFIC: self.all_reduce_seconds(tensors, self.gradient_copies)}


class DDPCosts(DataParallelCosts):
    """Gradients are all-reduced in buckets while the last backward pass goes on."""

    #: DistributedDataParallel's defaults. The first bucket is small, so that sending starts early.
    first_bucket_bytes: float = 2**20
    bucket_bytes: float = 25 * 2**20
    #: Each gradient is copied into its bucket.
    gradient_copies = 1
    #: With tuning, a gradient is then a view of its bucket, and its own memory is freed. A CPU
    #: worker's allocator keeps most of that, so it counts only on a GPU.
    has_bucket_views = True

    @classmethod
    def for_config(cls, config: Config) -> type[CostModel]:
        return PowerSGDCosts if compression.method_of(config) == POWERSGD else cls

    @property
    def is_in_16_bits(self) -> bool:
        return compression.method_of(self.config) in ("fp16", "bf16") and self.config.workers > 1

    def buffer_bytes(self) -> float:
        return self.send_buffer_bytes() + self.cast_bytes()

    def casting_seconds(self, size: float) -> float:
        """Gradients of this size are cast, divided by the number of workers, and cast back."""
        return self.profile.copy_seconds(2 * size)

    def cast_bytes(self) -> float:
        """The 16-bit copies of the gradients, which are held until they have been sent."""
        return self.gradient_bytes / 2 if self.is_in_16_bits else 0

    def stage_bytes(self, stage: int) -> float:
        """Passes that are not all-reduced leave their gradients outside the buckets."""
        peak, config = super().stage_bytes(stage), self.config
        is_freed = self.has_bucket_views and config.tuned and config.device == "cuda"
        if is_freed and config.passes == 1 and config.workers > 1:
            (layers,) = self.stages
            return peak - self.backward_bytes(layers) + self.backward_bytes(layers, 0)
        return peak

    def traffic(self) -> dict[str, float]:
        """Follow the last backward pass from the last layer to the first."""
        (layers,) = self.stages
        load = self.background_load()
        all_reduce = self.profile.network(self.config).collective(
            "all_reduce", range(self.config.workers)
        )
        passes = self.config.passes * (layers.forward_seconds + layers.backward_seconds)
        # The clock starts at the last backward pass, late by what the passes before it have lost.
        clock = load * (passes - layers.backward_seconds).sum()
        link_free_at = 0.0
        unsent_bytes = 0.0
        bucket_bytes = self.first_bucket_bytes
        sent_share = 0.5 if self.is_in_16_bits else 1
        for index in reversed(range(len(layers))):
            size = layers.trained_bytes[index]
            copying = self.profile.copy_seconds(size * self.gradient_copies)
            copying += self.casting_seconds(size) if self.is_in_16_bits else 0
            clock += layers.backward_seconds[index] * (1 + load) + copying
            unsent_bytes += size
            is_due = self.is_due(unsent_bytes >= bucket_bytes, link_free_at <= clock)
            if unsent_bytes and (is_due or index == 0):
                sending = all_reduce.time_of(sent_share * unsent_bytes)
                link_free_at = max(clock, link_free_at) + sending
                # A CPU has as many values to add up, however few bytes they have.
                clock += all_reduce.cpu_time_of(unsent_bytes)
                unsent_bytes = 0.0
                bucket_bytes = self.bucket_bytes
        end = max(clock, link_free_at + self.notice_seconds())
        return {GRADIENT_TRAFFIC: end - layers.backward_seconds.sum()}

    def is_due(self, is_bucket_full: bool, is_link_free: bool) -> bool:
        """Whether the gradients that are waiting now join the queue for the link."""
        return is_bucket_full

    def background_load(self) -> float:
        """How much longer every pass takes because of the framework's own threads, as a share."""
        return 0

    def notice_seconds(self) -> float:
        """How long the framework takes to notice that the last gradients are ready."""
        return 0


class PowerSGDCosts(DDPCosts):
    """DDP with one bucket, which is factorised and sent after the backward pass is over."""

    #: The bucket is filled (1), gets the error added (1.5), and is cloned (1). Three products each
    #: read or write it (1.5), and the new error is a difference (1.5).
    compressing_copies = 6.5
    #: The products take longer than those passes over the memory at higher ranks.
    highest_rank = 8
    #: The error, the bucket's clone, and the new error.
    held_copies = 3

    def buffer_bytes(self) -> float:
        return (1 + self.held_copies) * self.send_buffer_bytes()

    def traffic(self) -> dict[str, float]:
        """The small tensors, the left factors and the right factors are all-reduced in turn."""
        rank = compression.rank_of(self.config)
        if rank > self.highest_rank:
            raise Unsupported(f"PowerSGD's work is predicted only up to rank {self.highest_rank}")
        if not self.weights.matrix_shapes:
            raise Unsupported("the profile is too old to have the shapes that PowerSGD depends on")
        values = 0
        for rows, columns in self.weights.matrix_shapes:
            is_factorised = compression.is_factorised(rows, columns, rank)
            values += rank * (rows + columns) if is_factorised else rows * columns
        return {
            GRADIENT_TRAFFIC: self.transfer("all_reduce", 4 * values, messages=3).seconds,
            COMPRESSING: self.profile.copy_seconds(self.compressing_copies * self.gradient_bytes),
        }


class HorovodCosts(DDPCosts):
    """Horovod overlaps as DDP does, but has no buckets. It sends what is ready in each cycle."""

    #: Each gradient is copied into the fusion buffer, and out of it again.
    gradient_copies = 2
    #: The default of HOROVOD_CYCLE_TIME. In each cycle, the ranks agree on what is ready.
    cycle_seconds = 0.001
    #: The share of one core that those cycles take. It is fitted to runs of vgg11 and resnet20.
    cycle_load = 0.15
    #: The default of HOROVOD_FUSION_THRESHOLD.
    fusion_buffer_bytes = 2**27
    has_bucket_views = False
    #: On the CPU, Horovod adds and divides in fp16 slowly. This is fitted to runs on two workers.
    seconds_per_fp16_value = 3e-9

    def casting_seconds(self, size: float) -> float:
        """Casting there and back makes 1.5 copies, but the fusion buffer's two are halved."""
        arithmetic = self.seconds_per_fp16_value * size / 4 if self.config.device == "cpu" else 0
        return self.profile.copy_seconds(0.5 * size) + arithmetic

    def buffer_bytes(self) -> float:
        sent_bytes = self.cast_bytes() or self.send_buffer_bytes()
        return min(sent_bytes, self.fusion_buffer_bytes) + self.cast_bytes()

    def is_due(self, is_bucket_full: bool, is_link_free: bool) -> bool:
        return is_link_free

    def background_load(self) -> float:
        return self.cycle_load / self.config.threads if self.config.device == "cpu" else 0

    def notice_seconds(self) -> float:
        return self.cycle_seconds / 2


class FSDPCosts(DataParallelCosts):
    """Weights, gradients and optimiser state are sharded, and gathered one unit at a time."""

    shards_weights = True
    shards_gradients = True
    #: The weights are copied out of the all-gather's buffer for the forward pass and again for the
    #: backward pass. The workers' own shards, which are copied in both times, count as one more.
    weight_copies = 3
    #: The gradients are copied into the reduce-scatter's buffer, and divided by the workers.
    gradient_copies = 2
    gathers_in_bf16 = True

    def buffer_bytes(self) -> float:
        """The root and the largest other unit are whole at the same time, with their gradients.

        A GPU meanwhile gathers the next unit, and scatters the fp32 gradients of the one before.
        """
        *blocks, root = self._gathered_bytes()
        whole = 2 * (root + max(blocks, default=0))
        if self.config.device != "cuda" or self.config.workers == 1:
            return whole
        trained_share = self.gradient_bytes / max(sum(self.weights.unit_bytes), 1)
        scattered = trained_share * max(self.weights.unit_bytes[:-1], default=0)
        return whole + max(blocks, default=0) + scattered

    def _gathered_bytes(self) -> list[float]:
        share = 0.5 if self.gathers_in_bf16 and self.config.precision == "bf16" else 1
        return [share * size for size in self.weights.unit_bytes]

    def traffic(self) -> dict[str, float]:
        """A pass gathers every unit going forward, and all but the root again going backward.

        Then it scatters the gradients of every unit.
        """
        (layers,) = self.stages
        config, size = self.config, self.gradient_bytes
        units = self._gathered_bytes()
        blocks = units[:-1]
        shards, slices = self.mesh.shards, self.mesh.tensor
        group = range(0, shards * slices, slices)
        forward_gather = self.transfer("all_gather", sum(units), group, len(units)).seconds
        backward_gather = self.transfer("all_gather", sum(blocks), group, len(blocks)).seconds
        scatter = self.transfer("reduce_scatter", size, group, len(units)).seconds
        # Each shard is then summed with its copies in any other groups.
        one_of_each_group = range(0, config.workers, shards * slices)
        scatter += self.transfer("all_reduce", size / shards, one_of_each_group, len(units)).seconds

        if config.device == "cuda":
            # GPUs communicate on streams of their own. On the CPU, nothing overlaps.
            # Nothing hides the first unit's gathering, or the last one's scattering.
            first_gather, last_scatter = forward_gather / len(units), scatter / len(units)
            forward_gather = max(forward_gather - layers.forward_seconds.sum(), first_gather)
            backward = layers.backward_seconds.sum()
            hidden_gather = min(backward_gather, backward)
            backward_gather -= hidden_gather
            scatter = max(scatter - (backward - hidden_gather), last_scatter)

        weight_copying = self.profile.copy_seconds(self.weight_copies * sum(units))
        gradient_copying = self.profile.copy_seconds(self.gradient_copies * size)
        return {
            WEIGHT_TRAFFIC: config.passes * (forward_gather + backward_gather + weight_copying),
            GRADIENT_TRAFFIC: config.passes * (scatter + gradient_copying),
        }


class ZeROCosts(FSDPCosts):
    """DeepSpeed. Stage 1 shards the optimiser's state, 2 also the gradients, and 3 the weights.

    Stage 3 communicates as FSDP does. The lower stages all-reduce after the backward pass.
    """

    #: The 5,000,000 elements that ddlbench's trainer gives DeepSpeed's buckets, of 4 bytes each.
    bucket_bytes = 20e6
    #: Stage 0 flattens the gradients into a bucket, divides them, and copies them back.
    unsharded_gradient_copies = 3
    #: Stages 1 and 2 do the same, and then collect and flatten each worker's partition.
    partitioned_gradient_copies = 5
    gathers_in_bf16 = False

    def __init__(
        self, description: Description, profile: Profile, config: Config, mesh: Mesh
    ) -> None:
        self.zero_stage = config.zero_stage or 0
        self.shards_gradients = self.zero_stage >= 2
        self.shards_weights = self.zero_stage >= 3
        self.offloads = bool(config.value_of(OFFLOAD))
        super().__init__(description, profile, config, mesh)
        if self.offloads:
            (layers,) = self.stages
            self.stages = [replace(layers, update_seconds=np.zeros(len(layers)))]

    def overheads(self) -> dict[str, float]:
        if not self.offloads:
            return super().overheads()
        own_share = self.gradient_bytes / self.mesh.shards
        updating = self.profile.offloaded_update_seconds(self.config, own_share)
        return super().overheads() | {OFFLOADING: updating}

    def buffer_bytes(self) -> float:
        gathered = super().buffer_bytes() if self.shards_weights else 0
        return gathered + (0 if self.offloads else self.send_buffer_bytes())

    def stage_bytes(self, stage: int) -> float:
        """`offload` moves the optimiser's state to the host, and any gradients that are sharded."""
        peak = super().stage_bytes(stage)
        if not self.offloads:
            return peak
        (layers,) = self.stages
        if self.shards_gradients:
            peak -= self.backward_bytes(layers, 1 / self.mesh.shards)
            peak += self.backward_bytes(layers, 0)
        return peak - self.gradient_bytes * self.config.optimiser_copies / self.mesh.shards

    def traffic(self) -> dict[str, float]:
        if self.shards_weights:
            return super().traffic()
        buckets = self.gradient_bytes / self.bucket_bytes + 1
        if self.zero_stage == 0:
            averaging = self.all_reduce_seconds(buckets, self.unsharded_gradient_copies)
            return {GRADIENT_TRAFFIC: averaging}
        averaging = self.all_reduce_seconds(buckets, self.partitioned_gradient_copies)
        # A worker that keeps only its shard of the gradients has to send them after every pass.
        reductions = self.config.passes if self.shards_gradients else 1
        gathering = self.transfer("all_gather", self.gradient_bytes, messages=buckets)
        return {GRADIENT_TRAFFIC: reductions * averaging, WEIGHT_TRAFFIC: gathering.seconds}
