"""torch's own hooks that compress DDP's gradients. docs/compression.md explains the settings."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import (
    bf16_compress_hook,
    fp16_compress_hook,
)
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from ddlbench.core.compression import LEAST_SAVING, UNCOMPRESSED_STEPS
from ddlbench.implementations.snapshots import Snapshot


def send_in_fp16(parallel: DistributedDataParallel) -> None:
    parallel.register_comm_hook(parallel.process_group, fp16_compress_hook)


def send_in_bf16(parallel: DistributedDataParallel) -> None:
    # A torch without NCCL refuses the hook under its own name, although Gloo can add up bf16.
    def hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        return bf16_compress_hook(group, bucket)

    parallel.register_comm_hook(parallel.process_group, hook)


def one_bucket_mb(model: nn.Module) -> int:
    """The `bucket_cap_mb` that puts all the gradients into one bucket, as PowerSGD needs."""
    return sum(weight.nbytes for weight in model.parameters()) // 2**20 + 1


def send_by_powersgd(parallel: DistributedDataParallel, rank: int) -> PowerSGDState:
    state = PowerSGDState(
        parallel.process_group,
        matrix_approximation_rank=rank,
        start_powerSGD_iter=UNCOMPRESSED_STEPS,
        min_compression_rate=LEAST_SAVING,
        use_error_feedback=True,
        warm_start=True,
    )
    parallel.register_comm_hook(state, _powersgd_in_order)
    return state


def _powersgd_in_order(
    state: PowerSGDState, bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    """torch's hook starts two of its three all-reduces from another thread.

    Any collective that DDP began meanwhile could overtake them on some ranks, which aborts Gloo.
    Waiting costs nothing, because the only bucket is full when the backward pass is over.
    """
    device = bucket.buffer().device
    # In its first step, the hook seeds the GPU's generator alike on all ranks, and leaves it so.
    reseeds = device.type == "cuda" and state.iter == state.start_powerSGD_iter
    with torch.random.fork_rng([device], enabled=reseeds):
        future = powerSGD_hook(state, bucket)
    future.wait()
    return future


def snapshot_of(state: PowerSGDState) -> Snapshot:
    """The error that is still to be sent, and the factors from which the next step starts."""
    errors = {f"powersgd/error/{bucket}": it for bucket, it in state.error_dict.items()}
    factors = {f"powersgd/factors/{bucket}": it for bucket, it in state.q_memory_dict.items()}
    return {"powersgd/steps": state.iter, **errors, **factors}


def restore(saved: Snapshot, state: PowerSGDState) -> None:
    """The run has replayed its warm-up, so the state already has every tensor that was saved."""
    state.iter = saved["powersgd/steps"]
    for name, value in snapshot_of(state).items():
        if isinstance(value, Tensor):
            value.copy_(saved[name])
