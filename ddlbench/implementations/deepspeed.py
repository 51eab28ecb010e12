"""DeepSpeed's engine, around the same torch optimiser that every other implementation uses."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from ddlbench.implementations import snapshots
from ddlbench.implementations.base import Setup, State, autocast, set_lr
from ddlbench.implementations.deepspeed_settings import engine_settings
from ddlbench.implementations.distributed import Distributed
from ddlbench.implementations.normaliser import scale_gradients
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.workloads import blocks, deferred, nested
from ddlbench.workloads.batches import Inputs
from ddlbench.workloads.workload import Output

if not torch.cuda.is_available():
    os.environ["DS_ACCELERATOR"] = "cpu"  # DeepSpeed reads this when it is imported.

import deepspeed


class DeepSpeed(Distributed):
    takes_deferred_weights = True
    predict = Distributed.predict_together

    def wrap(self) -> nn.Module:
        # Its shared-memory shortcut compiles on first use, and would bypass the chosen backend.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if self.setup.config.zero_stage == 3 and any(
            map(deferred.is_deferred, self.module.parameters())
        ):
            self._partition_block_by_block()
        deferred.materialise(self.module.parameters())
        self.module.to(self.setup.world.device)
        self.optimizer = self.setup.optimizer(self.module.parameters(), prime=False)
        if self.normaliser.is_needed:
            self.optimizer.register_step_pre_hook(self._correct_gradients)
        self.engine, *_ = deepspeed.initialize(
            model=_UnderAutocast(self.setup),
            optimizer=self.optimizer,
            dist_init_required=False,
            config=self._engine_settings(),
        )
        return self.engine

    def _partition_block_by_block(self) -> None:
        """The engine would do this to the whole model at once."""
        deepspeed.comm.init_distributed(dist_init_required=False)
        for unit in [*blocks.shards(self.module), self.module]:
            deferred.materialise(unit.parameters())
            deepspeed.zero.Init(
                module=unit, config_dict_or_path=self._engine_settings(), dtype=torch.float32
            )

    def _engine_settings(self) -> dict[str, Any]:
        return engine_settings(self.setup.config, self.microbatch_sizes)

    def forward(self, network: nn.Module, x: Inputs) -> Output:
        return network(x)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        # The passes' gradients have to be added up, but the engine averages them.
        self.engine.backward(loss * self.share.microbatches)
        if not is_last:
            self.engine.step()  # Before the last pass, this only counts the pass.

    def update(self, lr: float) -> None:
        set_lr(self.engine.optimizer, lr)
        if self.correction is not None and self.setup.config.clip:
            # The engine clips before the correction, so its limit is corrected the other way.
            limit = self.setup.config.clip / (float(self.correction) or 1)
            self.engine._config.gradient_clipping = self.engine.optimizer.clip_grad = limit
        self.engine.step()

    def _correct_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """ZeRO keeps the gradients to itself until it hands its shards to torch's optimiser."""
        assert self.correction is not None
        for group in optimizer.param_groups:
            scale_gradients(group["params"], self.correction)

    def states(self) -> dict[int, State]:
        with deepspeed.zero.GatheredParameters(list(self.module.parameters())):
            return {0: nested.map_tensors(Tensor.clone, self.module.state_dict())}

    def snapshot(self) -> Snapshot:
        trained = self._trained()
        weights = snapshots.of_weights([*self._held(), *trained])
        return weights | snapshots.of_optimizer(self.optimizer, trained)

    def restore(self, saved: Snapshot) -> None:
        trained = self._trained()
        snapshots.restore_weights(saved, [*self._held(), *trained])
        snapshots.restore_optimizer(saved, self.optimizer, trained)
        if self.setup.config.zero_stage == 3:
            # Small weights stay gathered between steps, and those copies are now out of date.
            zero = self.engine.optimizer
            zero.empty_partition_cache()
            if small := zero.persistent_parameters:
                small[0].all_gather(small)

    def _held(self) -> list[Tensor]:
        """The model's weights, or in stage 3 this rank's shard of each."""
        return [getattr(weight, "ds_tensor", weight) for weight in self.module.parameters()]

    def _trained(self) -> list[Tensor]:
        """What torch's optimiser updates. Under ZeRO, that is flat copies of this rank's shards."""
        if self.setup.config.zero_stage == 3:
            # This stage hands them to the optimiser only for the duration of a step.
            return list(self.engine.optimizer.fp32_partitioned_groups_flat)
        return snapshots.trained_by(self.optimizer)


class _UnderAutocast(nn.Module):
    """The engine switches off an autocast that was entered outside it, so this enters it inside."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.module = setup.model
        self.run_config = setup.config
        self.workload = setup.workload

    def forward(self, x: Inputs) -> Output:
        with autocast(self.run_config):
            return self.workload.forward(self.module, x)
