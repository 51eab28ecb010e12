"""What planning, predicting and reporting need to know about compressed gradients."""

from ddlbench.core.config import Config
from ddlbench.core.options import COMPRESSION, POWERSGD, POWERSGD_RANK, USUAL_POWERSGD_RANK

#: DDP rebuilds its buckets in the second step, so torch cannot start PowerSGD before the third.
UNCOMPRESSED_STEPS = 2
#: PowerSGD sends a matrix whole unless its two factors are this many times smaller. It is torch's
#: default.
LEAST_SAVING = 2


def method_of(config: Config) -> str | None:
    """`fp16`, `bf16` or `powersgd`, or None if the gradients are sent as they are."""
    method = config.value_of(COMPRESSION)
    return None if method == "none" else method


def is_lossy(config: Config) -> bool:
    return method_of(config) is not None


def rank_of(config: Config) -> int:
    return config.value_of(POWERSGD_RANK) or USUAL_POWERSGD_RANK


def is_factorised(rows: int, columns: int, rank: int) -> bool:
    """Whether PowerSGD sends a gradient of this shape as two factors."""
    return LEAST_SAVING * rank * (rows + columns) < rows * columns


def way_of_losing(config: Config) -> tuple[str, int] | None:
    """Configurations that share this lose about the same, and so learn alike."""
    method = method_of(config)
    return (method, rank_of(config)) if method else None


def without(config: Config) -> Config:
    return config.with_value(COMPRESSION, None).with_value(POWERSGD_RANK, None)


def settled(config: Config) -> Config:
    """A value that changes nothing is left out, so that it does not change the id either.

    One worker sends nothing, and so has nothing to compress.
    """
    if config.workers == 1 or not is_lossy(config):
        return without(config)
    if method_of(config) != POWERSGD or rank_of(config) == USUAL_POWERSGD_RANK:
        return config.with_value(POWERSGD_RANK, None)
    return config


def ddp_refusal(config: Config) -> str | None:
    if method_of(config) != POWERSGD:
        return None
    if config.precision == "fp16":
        return (
            "powersgd carries its error into the next step, so one overflow of precision fp16 "
            "would spoil every later gradient; use precision bf16"
        )
    # The first compressed step also allocates PowerSGD's state.
    if config.warmup_steps <= UNCOMPRESSED_STEPS:
        return (
            f"powersgd starts to compress in step {UNCOMPRESSED_STEPS + 1}, which must not be "
            f"timed; use warmup_steps: {UNCOMPRESSED_STEPS + 1} or more"
        )
    return None


def horovod_refusal(config: Config) -> str | None:
    method = method_of(config)
    if method in (None, "fp16"):
        return None
    return f"Horovod compresses only to fp16; for compression {method}, use ddp"
