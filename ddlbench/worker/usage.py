"""What a run used: memory, arithmetic and power. A figure that is not known is None."""

import os
import resource
import sys
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch

from ddlbench.core.config import Config
from ddlbench.core.outcomes import Outcome
from ddlbench.implementations import gpu_tuning
from ddlbench.implementations.base import Setup, Trainer
from ddlbench.implementations.meter import Meter
from ddlbench.worker import gpus
from ddlbench.worker.machine import field, memory_of_node
from ddlbench.worker.training import Training

#: NVML's energy counters move only about ten times per second, so shorter runs get no power.
_LEAST_SECONDS_FOR_POWER = 1


class _RankUsage(NamedTuple):
    peak_bytes: int
    reserved_bytes: int
    gpu_name: str | None
    utilisation: float | None
    warmup_joules: float
    loss_scale: float | None


def figures(training: Training, speed: Outcome) -> Outcome:
    """`speed` has the training's own figures. All ranks must call this together."""
    setup = training.setup
    ranks = [_RankUsage(*fields) for fields in setup.world.gather(_rank_usage(training))]
    flops_per_second = _flops_per_second(setup, speed)
    utilisations = [rank.utilisation for rank in ranks if rank.utilisation is not None]
    used = Outcome(
        peak_memory_bytes=max(rank.peak_bytes for rank in ranks),
        peak_reserved_bytes=max(rank.reserved_bytes for rank in ranks) or None,
        memory_kind="allocated" if setup.config.device == "cuda" else "resident",
        flops_per_second=flops_per_second,
        share_of_peak=_share_of_peak(setup, ranks, flops_per_second),
        gpu_utilisation=mean(utilisations) if len(utilisations) == len(ranks) else None,
        power_watts=_watts_per_worker(setup, ranks, speed),
        loss_scale=_common_loss_scale(ranks),
    )
    if setup.description.is_engine and setup.config.device == "cuda":
        # torch's allocator knows nothing of an engine's memory.
        del used["peak_memory_bytes"], used["peak_reserved_bytes"], used["memory_kind"]
    return used | _latencies(training.trainer)


def peak_memory(device: torch.device, meter: Meter | None = None) -> int:
    """The peak of a GPU's allocated memory, or else of this process's resident memory."""
    if device.type == "cuda" and meter:
        return meter.peak_bytes[device]
    # On the CPU, the meter has a peak only if it has taken one over from before a restart.
    return max(_peak_resident_bytes(), meter.peak_bytes[device] if meter else 0)


def _peak_resident_bytes() -> int:
    # getrusage's peak survives exec, so it would be the parent's if that was higher.
    if linux_peak := process_memory("VmHWM"):
        return linux_peak
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def process_memory(name: str) -> int:
    """One of the sizes that Linux keeps for this process, in bytes. Other systems give 0."""
    kibibytes = field("/proc/self/status", rf"{name}:\s*(\d+) kB")
    return int(kibibytes or 0) * 1024


def dedicated_bytes(config: Config, device: torch.device) -> int:
    """A worker's GPU memory, or what Slurm gives its cores. It is 0 if workers share the node's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return int(os.environ.get("SLURM_MEM_PER_CPU") or 0) * 2**20 * config.threads


def worker_bytes(config: Config, device: torch.device) -> float:
    return dedicated_bytes(config, device) or memory_of_node() / config.workers_per_node


def _rank_usage(training: Training) -> _RankUsage:
    setup, scaler = training.setup, training.trainer.scaler
    return _RankUsage(
        peak_bytes=max(peak_memory(device, setup.meter) for device in setup.world.devices),
        reserved_bytes=max(map(torch.cuda.max_memory_reserved, training.gpus), default=0),
        gpu_name=torch.cuda.get_device_name(training.gpus[0]) if training.gpus else None,
        utilisation=training.sensors.utilisation,
        warmup_joules=training.sensors.warmup_joules,
        loss_scale=scaler.get_scale() if scaler else None,
    )


def _flops_per_second(setup: Setup, speed: Outcome) -> float | None:
    """Recomputation is not counted. See `Model.backward_flops`."""
    model = setup.workload.model
    if not model.flops or "samples_per_second" not in speed:
        return None
    flops = model.flops
    if setup.config.phase == "training":
        flops += 2 * model.flops if model.backward_flops is None else model.backward_flops
    return flops * speed["samples_per_second"]


def _share_of_peak(setup: Setup, ranks: list[_RankUsage], flops: float | None) -> float | None:
    if not flops or len({rank.gpu_name for rank in ranks}) > 1:
        return None
    config = setup.config
    tf32 = gpu_tuning.tf32_in_effect(setup.world.device)
    peak = gpus.peak_flops(ranks[0].gpu_name, config.precision, tf32)
    return flops / peak / config.workers if peak else None


def _watts_per_worker(setup: Setup, ranks: list[_RankUsage], speed: Outcome) -> float | None:
    joules = speed.get("energy_joules")
    seconds = speed.get("timed_seconds", 0)
    if not joules or seconds < _LEAST_SECONDS_FOR_POWER:
        return None
    timed_joules = joules - sum(rank.warmup_joules for rank in ranks)
    return timed_joules / seconds / setup.config.workers


def _common_loss_scale(ranks: list[_RankUsage]) -> float | None:
    scales = [rank.loss_scale for rank in ranks]
    if len(set(scales)) > 1:
        raise RuntimeError(f"the ranks' loss scales have drifted apart: {scales}")
    return scales[0]


def _latencies(trainer: Trainer) -> Outcome:
    """Percentiles of all replicas' batches. Each needs enough batches for one to lie beyond it."""
    setup = trainer.setup
    local = trainer.latencies[setup.config.warmup_steps :] if setup.speaks_for_replica else []
    seconds = [latency for rank in setup.world.gather(local) for latency in rank]
    percentiles = Outcome()
    if len(seconds) >= 2:
        percentiles["latency_p50_seconds"] = float(np.percentile(seconds, 50))
    if len(seconds) >= 20:
        percentiles["latency_p95_seconds"] = float(np.percentile(seconds, 95))
    if len(seconds) >= 100:
        percentiles["latency_p99_seconds"] = float(np.percentile(seconds, 99))
    return percentiles
