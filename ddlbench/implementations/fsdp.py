"""PyTorch's fully_shard: weights, gradients and optimiser state are split among the workers."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ddlbench.implementations.distributed import Distributed
from ddlbench.workloads import blocks


class FSDP(Distributed):
    predict = Distributed.predict_together

    def wrap(self) -> nn.Module:
        config = self.setup.config
        if config.sharding == "node" and config.nodes > 1:  # and replicated from node to node
            shape = config.nodes, config.workers_per_node
            mesh = init_device_mesh(config.device, shape, mesh_dim_names=("replica", "shard"))
        else:
            mesh = init_device_mesh(config.device, (config.workers,))
        blocks.keep_weights_in_place(self.module)
        for unit in [*blocks.shards(self.module), self.module]:
            fully_shard(unit, mesh=mesh)
        self.optimizer = self.setup.optimizer(self.module.parameters(), prime=False)
        return self.module

    def states(self) -> dict[int, dict[str, Tensor]]:
        state: dict[str, Any] = self.module.state_dict()
        return {
            0: {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
        }
