"""PyTorch's fully_shard: weights, gradients and optimiser state are split among the workers."""

from torch import nn

from ddlbench.implementations import sharding
from ddlbench.implementations.base import State
from ddlbench.implementations.descriptions import fsdp_mesh, mesh_of_layout
from ddlbench.implementations.distributed import Distributed
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.workloads import outputs


class FSDP(Distributed):
    takes_deferred_weights = True
    predict = Distributed.predict_together

    def wrap(self) -> nn.Module:
        mesh = self.setup.mesh
        if self.setup.description.mesh is mesh_of_layout:
            # A plug-in that uses this trainer without naming a mesh still expects it to shard.
            mesh = fsdp_mesh(self.setup.config)
        if self.setup.workload.model.traits.hides_outputs:
            outputs.expose_tensors(self.module)
        sharding.shard(self.module, sharding.device_mesh(mesh, self.setup), self.setup)
        self.optimizer = self.setup.optimizer(self.module.parameters(), prime=False)
        return self.module

    def states(self) -> dict[int, State]:
        return {0: sharding.gathered(self.module.state_dict())}

    def states_to_save(self, is_wanted: bool) -> dict[int, State]:
        if type(self).states is not FSDP.states:
            return self.states()  # A subclass has more to gather.
        return {0: sharding.gathered(self.module.state_dict(), is_wanted)}

    def snapshot(self) -> Snapshot:
        sharding.reshard(self.module)
        return super().snapshot()
