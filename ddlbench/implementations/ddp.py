"""PyTorch's DistributedDataParallel."""

import torch.distributed as dist
from torch import nn

from ddlbench.implementations.pytorch import PyTorch


class DDP(PyTorch):
    def wrap(self) -> nn.Module:
        world = self.setup.world
        world.start_torch_distributed()
        return nn.parallel.DistributedDataParallel(
            self.module,
            device_ids=[world.device] if world.device.type == "cuda" else None,
            broadcast_buffers=False,  # as for every implementation: only before an evaluation
            find_unused_parameters=self.setup.dynamic,
            gradient_as_bucket_view=self.setup.config.tuned,
        )

    def share_buffers(self) -> None:
        for buffer in self.module.buffers():
            dist.broadcast(buffer, src=0)
