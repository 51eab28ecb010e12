"""DeepSpeed's JSON configuration. This module loads neither DeepSpeed nor torch."""

from typing import Any

from ddlbench.core.config import Config
from ddlbench.core.options import OFFLOAD

#: DeepSpeed's default buckets are larger than most models here, and so would save no memory.
BUCKET_ELEMENTS = 5_000_000
_BUCKET_SETTINGS = (
    "reduce_bucket_size",
    "allgather_bucket_size",
    "sub_group_size",
    "stage3_prefetch_bucket_size",
    "stage3_max_reuse_distance",
    "stage3_max_live_parameters",
)


def engine_settings(config: Config, microbatch_sizes: list[int]) -> dict[str, Any]:
    """For a rank whose passes have these numbers of samples."""
    buckets = dict.fromkeys(_BUCKET_SETTINGS, BUCKET_ELEMENTS) if config.tuned else {}
    zero: dict[str, Any] = {"stage": config.zero_stage, **buckets}
    if config.value_of(OFFLOAD):
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": config.device == "cuda"}
    return {
        "train_micro_batch_size_per_gpu": microbatch_sizes[0],
        "gradient_accumulation_steps": len(microbatch_sizes),
        "gradient_clipping": config.clip or 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # Its own timer would wait for the device in every step.
        "timers": {"throughput": {"enabled": False}},
    }
