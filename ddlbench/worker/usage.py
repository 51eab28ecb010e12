"""What a run used: memory, arithmetic and power. What is not known is None."""

import os
import resource
import sys
from statistics import mean

import numpy as np
import torch

from ddlbench.core.records import Record
from ddlbench.core.tasks import Task
from ddlbench.implementations.meter import Meter
from ddlbench.worker import gpus
from ddlbench.worker.provenance import field
from ddlbench.worker.training import Training


def figures(spec: Task, training: Training, timed: Record) -> Record:
    config, world, scaler = spec.config, training.setup.world, training.trainer.scaler
    on_gpus = config.device == "cuda"
    own = {
        "peak": max(peak_memory(device, training.setup.meter) for device in world.devices),
        "reserved": on_gpus and max(map(torch.cuda.max_memory_reserved, world.devices)),
        "gpu": on_gpus and torch.cuda.get_device_name(world.device),
        "busy": training.sensors.utilisation,
        "joules": training.sensors.warmup_joules,
        "scale": scaler and scaler.get_scale(),
    }
    ranks = world.gather(own)
    peaks, reserved, names, busy, warmups, scales = ([rank[key] for rank in ranks] for key in own)
    if len(set(scales)) > 1:
        raise RuntimeError(f"the ranks' loss scales have drifted apart: {sorted(set(scales))}")
    # By convention, a backward pass is twice a forward pass; recomputation does not count.
    passes = 3 if config.phase == "training" else 1
    rate = timed.get("samples_per_second")
    flops = passes * spec.model.flops * rate if spec.model.flops and rate else None
    peak = len(set(names)) == 1 and gpus.peak_flops(names[0], config.precision, config.tf32)
    # NVML's counters move only every tenth of a second or so.
    seconds, joules = timed.get("timed_seconds", 0), timed.get("energy_joules")
    watts = (joules - sum(warmups)) / seconds / config.workers if joules and seconds >= 1 else None
    return {
        "peak_memory_bytes": max(peaks),
        "peak_reserved_bytes": max(reserved) or None,
        "memory_kind": "allocated" if on_gpus else "resident",
        "flops_per_second": flops,
        "share_of_peak": flops / peak / config.workers if flops and peak else None,
        "gpu_utilisation": None if None in busy else mean(busy),
        "power_watts": watts,
        "loss_scale": scales[0],
        **_latencies(world.gather(training.trainer.latencies[config.warmup_steps :])),
    }


def _latencies(ranks: list[list[float]]) -> Record:
    """Over all replicas' batches. A percentile needs at least one batch to lie beyond it."""
    seconds = [latency for rank in ranks for latency in rank]
    return {
        f"latency_p{percent}_seconds": float(np.percentile(seconds, percent))
        for percent in (50, 95, 99)
        if len(seconds) * (100 - percent) >= 100
    }


def peak_memory(device: torch.device, meter: Meter | None = None) -> int:
    if device.type == "cuda" and meter:
        return meter.peak_bytes[device]
    # getrusage would report the parent's peak if that was higher: it survives exec.
    if own := process_memory("VmHWM"):
        return own
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def process_memory(name: str) -> int:
    """One of the sizes that Linux keeps of this process; elsewhere, 0."""
    return int(field("/proc/self/status", rf"{name}:\s*(\d+) kB") or 0) * 1024


def memory_of_node() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
