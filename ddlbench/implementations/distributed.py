"""The base of the data-parallel trainers that use torch.distributed, and its collectives."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from ddlbench.implementations.base import Setup
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import World
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.workload import Output

#: Operations by name. Each takes this rank's tensor and a buffer that it may fill, and returns
#: the tensor that holds the result.
Collectives = dict[str, Callable[[Tensor, Tensor], Tensor]]

# torch is renaming these two.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Distributed(PyTorch):
    #: The ranks that train the same weights as this one. None means all ranks, as it does in torch.
    replica_group: dist.ProcessGroup | None = None

    def __init__(self, setup: Setup) -> None:
        setup.world.start_torch_distributed()
        if setup.mesh.tensor > 1:
            self.replica_group = setup.world.group(setup.mesh.replica_groups())
        setup.world.connect(self.replica_group)
        super().__init__(setup)

    def sum_over_replicas(self, vector: Tensor) -> Tensor:
        dist.all_reduce(vector, group=self.replica_group)
        return vector

    def share_buffers(self) -> None:
        # The first replica has the first ranks, one for each tensor slice.
        source = self.setup.position.tensor_slice
        for buffer in self.module.buffers():
            dist.broadcast(buffer, src=source, group=self.replica_group)

    def predict_together(self, batch: Batch) -> Output | None:
        """`predict` for sharded weights. A rank without samples must still help to gather them."""
        setup, workload = self.setup, self.setup.workload
        if workload.count(batch.inputs) == 0:
            self.forward(self.network, workload.example(1, setup.world.device))
            return None
        return self.forward(self.network, batch.inputs)

    @staticmethod
    def collectives(world: World) -> Collectives:
        world.start_torch_distributed()

        def round_trip(tensor: Tensor, buffer: Tensor) -> Tensor:
            world.round_trip(tensor, buffer, peer=world.size - 1)
            return buffer

        return {
            "all-reduce": _all_reduce,
            "all-gather": _all_gather,
            "reduce-scatter": _reduce_scatter,
            "broadcast": _broadcast,
            "point-to-point": round_trip,
        }


def _all_reduce(tensor: Tensor, buffer: Tensor) -> Tensor:
    dist.all_reduce(tensor)
    return tensor


def _all_gather(tensor: Tensor, buffer: Tensor) -> Tensor:
    all_gather(buffer, tensor)
    return buffer


def _reduce_scatter(tensor: Tensor, buffer: Tensor) -> Tensor:
    reduce_scatter(buffer, tensor)
    return buffer


def _broadcast(tensor: Tensor, buffer: Tensor) -> Tensor:
    dist.broadcast(tensor, src=0)
    return tensor
