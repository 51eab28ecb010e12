"""PyTorch's DistributedDataParallel."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.nn.parallel import DistributedDataParallel

from ddlbench.core import compression
from ddlbench.core.options import POWERSGD
from ddlbench.implementations import ddp_hooks
from ddlbench.implementations.base import Setup
from ddlbench.implementations.distributed import Distributed
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.workloads import outputs

# As in every implementation, buffers are shared only before an evaluation. torch renamed the flag.
_IS_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
UNSHARED_BUFFERS: dict[str, Any] = {
    "forward_sync_buffers" if _IS_RENAMED else "broadcast_buffers": False
}


def options(setup: Setup) -> dict[str, Any]:
    """The keyword arguments of DistributedDataParallel. Lightning passes on the same ones."""
    return {
        "find_unused_parameters": setup.dynamic,
        "gradient_as_bucket_view": setup.config.tuned,
        **UNSHARED_BUFFERS,
    }


def stop_logging_times(parallel: DistributedDataParallel) -> None:
    """DDP waits for a GPU in its first ten steps and in every hundredth, merely to log their times.

    torch has no switch for that.
    """
    logger: Any = _LoggerWithoutTimes(parallel.logger)
    parallel.logger = logger


class _LoggerWithoutTimes:
    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    def set_runtime_stats_and_log(self) -> None:
        """This is the call that waits."""


class DDP(Distributed):
    powersgd: PowerSGDState | None = None

    def wrap(self) -> nn.Module:
        device = self.setup.world.device
        method = compression.method_of(self.setup.config)
        if self.setup.workload.model.traits.hides_outputs:
            outputs.expose_tensors(self.module)
        self.parallel = DistributedDataParallel(
            super().wrap(),
            device_ids=[device] if device.type == "cuda" else None,
            process_group=self.replica_group,
            bucket_cap_mb=ddp_hooks.one_bucket_mb(self.module) if method == POWERSGD else None,
            **options(self.setup),
        )
        stop_logging_times(self.parallel)
        if method == "fp16":
            ddp_hooks.send_in_fp16(self.parallel)
        elif method == "bf16":
            ddp_hooks.send_in_bf16(self.parallel)
        elif method == POWERSGD:
            rank = compression.rank_of(self.setup.config)
            self.powersgd = ddp_hooks.send_by_powersgd(self.parallel, rank)
        return self.parallel

    def accumulating(self) -> AbstractContextManager:
        return self.parallel.no_sync()

    def snapshot(self) -> Snapshot:
        return super().snapshot() | (ddp_hooks.snapshot_of(self.powersgd) if self.powersgd else {})

    def restore(self, saved: Snapshot) -> None:
        super().restore(saved)
        if self.powersgd:
            ddp_hooks.restore(saved, self.powersgd)
