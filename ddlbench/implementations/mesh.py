"""`mesh`: pipeline, tensor and sharded data parallelism together, each from torch's own parts.

mesh_keys.py       from the study's keys to the arrangement of the ranks
mesh_weights.py    a rank's weights, by way of tensor_slices.py and sharding.py
mesh_pipeline.py   the trainer with a pipeline
mesh.py            the trainer without one
"""

from torch import nn

from ddlbench.implementations import sharding
from ddlbench.implementations.base import Setup, State, Trainer, step
from ddlbench.implementations.distributed import Distributed
from ddlbench.implementations.mesh_pipeline import MeshPipeline
from ddlbench.implementations.mesh_weights import MeshWeights
from ddlbench.implementations.normaliser import scale_gradients
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.workloads import outputs


def trainer(setup: Setup) -> Trainer:
    return MeshPipeline(setup) if setup.mesh.stages > 1 else OneStage(setup)


trainer.takes_deferred_weights = True  # type: ignore[attr-defined]


class OneStage(Distributed):
    predict = Distributed.predict_together

    def wrap(self) -> nn.Module:
        if self.setup.workload.model.traits.hides_outputs:
            outputs.expose_tensors(self.module)
        self.weights = MeshWeights(self.setup)
        self.weights.distribute(self.module)
        self.optimizer = self.weights.optimizer()
        return self.module

    def update(self, lr: float) -> None:
        self.weights.complete_gradients()
        if self.correction is not None:
            scale_gradients(self.weights.trained, self.correction)
        if max_norm := self.setup.config.clip:
            self.weights.clip(max_norm)
        step(self.optimizer, lr)

    def states(self) -> dict[int, State]:
        return self.states_to_save(is_wanted=True)

    def states_to_save(self, is_wanted: bool) -> dict[int, State]:
        return {0: self.weights.whole([self.module.state_dict()], is_wanted)}

    def snapshot(self) -> Snapshot:
        sharding.reshard(self.module)
        return super().snapshot()
