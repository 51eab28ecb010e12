"""PyTorch's fully_shard: weights, gradients and optimiser state are split among the workers."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from ddlbench.core.mesh import Mesh
from ddlbench.implementations.base import State
from ddlbench.implementations.descriptions import fsdp_mesh, mesh_of_layout
from ddlbench.implementations.distributed import Distributed
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.workloads import blocks, outputs


class FSDP(Distributed):
    predict = Distributed.predict_together

    def wrap(self) -> nn.Module:
        mesh = self.setup.mesh
        if self.setup.description.mesh is mesh_of_layout:
            # A plug-in that uses this trainer without naming a mesh still expects it to shard.
            mesh = fsdp_mesh(self.setup.config)
        device_mesh = _device_mesh(mesh, self.setup.config.device)
        for group in device_mesh.get_all_groups():
            self.setup.world.connect(group)
        blocks.keep_weights_in_place(self.module)
        traits = self.setup.workload.model.traits
        if traits.hides_outputs:
            outputs.expose_tensors(self.module)
        for unit in [*blocks.shards(self.module, traits.open_blocks), self.module]:
            fully_shard(unit, mesh=device_mesh)
        self.optimizer = self.setup.optimizer(self.module.parameters(), prime=False)
        return self.module

    def states(self) -> dict[int, State]:
        return {0: {name: _gathered(tensor) for name, tensor in self.module.state_dict().items()}}

    def snapshot(self) -> Snapshot:
        # After an evaluation, the outermost unit still shows its gathered weights.
        for unit in self.module.modules():
            if isinstance(unit, FSDPModule):
                unit.reshard()
        return super().snapshot()


def _device_mesh(mesh: Mesh, device_type: str) -> DeviceMesh:
    """The weights are sharded over `mesh.shards` replicas, and copied from each such group to the
    next. The dimensions are in the order of the ranks, so the last one varies fastest."""
    copies = mesh.replicas[0] // mesh.shards
    sizes = {"replica": copies, "shard": mesh.shards} if copies > 1 else {"shard": mesh.shards}
    data_parallel = tuple(sizes)
    if mesh.tensor > 1:
        sizes["tensor"] = mesh.tensor
    whole = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return whole[data_parallel]


def _gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
