"""PyTorch's DistributedDataParallel."""

import inspect
from typing import Any

import torch.distributed as dist
from torch import nn

from ddlbench.implementations.pytorch import PyTorch

# As for every implementation, buffers are shared only before an evaluation. torch renamed the flag.
_IS_RENAMED = (
    "forward_sync_buffers" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
)
UNSHARED_BUFFERS: dict[str, Any] = {
    "forward_sync_buffers" if _IS_RENAMED else "broadcast_buffers": False
}


class DDP(PyTorch):
    def wrap(self) -> nn.Module:
        world = self.setup.world
        world.start_torch_distributed()
        return nn.parallel.DistributedDataParallel(
            self.module,
            device_ids=[world.device] if world.device.type == "cuda" else None,
            find_unused_parameters=self.setup.dynamic,
            gradient_as_bucket_view=self.setup.config.tuned,
            **UNSHARED_BUFFERS,
        )

    def share_buffers(self) -> None:
        for buffer in self.module.buffers():
            dist.broadcast(buffer, src=0)
