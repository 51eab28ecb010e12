"""DeepSpeed's engine, around the same torch optimiser as everyone else's."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from ddlbench.core.config import Config
from ddlbench.implementations.base import autocast, set_lr
from ddlbench.implementations.distributed import Distributed
from ddlbench.workloads.models import logits

if not torch.cuda.is_available():
    os.environ["DS_ACCELERATOR"] = "cpu"  # read on import

import deepspeed

#: Elements. DeepSpeed's own buckets are larger than most models here, and would save no memory.
BUCKET = 5_000_000
_SIZES = (
    *("reduce_bucket_size", "allgather_bucket_size", "sub_group_size"),
    *("stage3_prefetch_bucket_size", "stage3_max_reuse_distance", "stage3_max_live_parameters"),
)


class _Forward(nn.Module):
    """The engine switches off an autocast that was entered outside it."""

    def __init__(self, module: nn.Module, config: Config) -> None:
        super().__init__()
        self.module, self.settings = module, config

    def forward(self, x: Tensor) -> Tensor:
        with autocast(self.settings):
            return logits(self.module(x))


class DeepSpeed(Distributed):
    predict = Distributed.predict_together

    def wrap(self) -> nn.Module:
        config = self.setup.config
        # Its shared-memory shortcut compiles on first use, and would bypass the backend asked for.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        sizes = dict.fromkeys(_SIZES, BUCKET) if config.tuned else {}
        self.module.to(self.setup.world.device)
        self.engine: Any = deepspeed.initialize(
            model=_Forward(self.module, config),
            optimizer=self.setup.optimizer(self.module.parameters(), prime=False),
            dist_init_required=False,
            config={
                "train_micro_batch_size_per_gpu": self.rows[0],
                "gradient_accumulation_steps": len(self.rows),
                "gradient_clipping": config.clip or 0.0,
                "zero_optimization": {"stage": config.zero_stage, **sizes},
                "zero_allow_untested_optimizer": True,
                "timers": {"throughput": {"enabled": False}},  # it would wait for the device
            },
        )[0]
        return self.engine

    def forward(self, network: nn.Module, x: Tensor) -> Tensor:
        return network(x)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.engine.backward(loss * len(self.rows))  # it takes the mean of the passes
        if not is_last:
            self.engine.step()  # which only counts the pass

    def update(self, lr: float) -> None:
        set_lr(self.engine.optimizer, lr)
        self.engine.step()

    def states(self) -> dict[int, dict[str, Tensor]]:
        with deepspeed.zero.GatheredParameters(list(self.module.parameters())):
            return {0: {name: tensor.clone() for name, tensor in self.module.state_dict().items()}}
