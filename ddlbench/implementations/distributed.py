"""What the data-parallel trainers on torch.distributed share, and its collectives."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from ddlbench.implementations.base import Setup
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import World
from ddlbench.workloads.batches import Batch

#: By name: a function of this rank's tensor, and of room for the result, that gives the result.
Collectives = dict[str, Callable[[Tensor, Tensor], Tensor]]
# torch is renaming these.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Distributed(PyTorch):
    def __init__(self, setup: Setup) -> None:
        setup.world.start_torch_distributed()
        super().__init__(setup)

    def share_buffers(self) -> None:
        for buffer in self.module.buffers():
            dist.broadcast(buffer, src=0)

    def predict_together(self, batch: Batch) -> Tensor | None:
        """Where weights are sharded, a rank with no rows must still join in gathering them."""
        assert batch.inputs is not None
        x = (
            batch.inputs
            if len(batch.inputs)
            else batch.inputs.new_zeros(1, *batch.inputs.shape[1:])
        )
        output = self.forward(self.network, x)
        return output if len(batch.inputs) else None

    @staticmethod
    def collectives(world: World) -> Collectives:
        world.start_torch_distributed()
        last = world.size - 1
        calls: dict[str, tuple[Callable[[Tensor, Tensor], object], bool]] = {
            "all-reduce": (lambda x, _: dist.all_reduce(x), True),
            "all-gather": (lambda x, out: all_gather(out, x), False),
            "reduce-scatter": (lambda x, out: reduce_scatter(out, x), False),
            "broadcast": (lambda x, _: dist.broadcast(x, 0), True),
            "point-to-point": (lambda x, out: world.round_trip(x, out, last), False),
        }

        def giving(call: Callable, is_in_place: bool) -> Callable[[Tensor, Tensor], Tensor]:
            def operation(x: Tensor, out: Tensor) -> Tensor:
                call(x, out)
                return x if is_in_place else out

            return operation

        return {name: giving(*call) for name, call in calls.items()}
