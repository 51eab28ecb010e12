"""A pipeline's figures for each stage, and its timeline, from what its meter saw."""

import time

import torch

from ddlbench.core.records import Record
from ddlbench.implementations import meter
from ddlbench.implementations.base import Setup, Trainer
from ddlbench.implementations.world import World
from ddlbench.worker import placement, usage


def figures(trainer: Trainer, timed_seconds: float) -> list[Record]:
    """Over the timed window: a stage's mean busy time, largest peak and total bytes sent."""
    setup, own = trainer.setup, []
    is_one_process = setup.config.device == "cpu" and len(setup.world.devices) > 1
    for stage, device in zip(trainer.states(), setup.world.devices, strict=True):
        peak = None if is_one_process else usage.peak_memory(device, setup.meter)
        own.append([stage, setup.meter.busy_seconds[stage], setup.meter.sent_bytes[stage], peak])
    everyone = [row for rows in setup.world.gather(own) for row in rows]
    stages = []
    for stage, replicas in enumerate(setup.layout.replicas):
        _, busy, sent, peaks = zip(*(row for row in everyone if row[0] == stage), strict=True)
        stages.append(
            {
                "stage": stage,
                "replicas": replicas,
                "busy_seconds": sum(busy) / replicas,
                "idle_seconds": max(timed_seconds - sum(busy) / replicas, 0),
                "sent_bytes": sum(sent),
                "peak_memory_bytes": None if is_one_process else max(peaks),
            }
        )
    return stages


def origins(world: World) -> dict[torch.device, tuple[object, float]]:
    """A mark on each device, and how long after rank 0's it was made. Ranks on one machine share
    a clock; the others are taken to have left the barrier together."""
    world.gather(None)
    marks, now = {device: meter.mark(device) for device in world.devices}, time.time()
    machine, then = world.gather([placement.machine(), now])[0]
    lag = now - then if machine == placement.machine() else 0.0
    return {device: (mark, lag) for device, mark in marks.items()}


def timeline(setup: Setup, origins: dict[torch.device, tuple[object, float]]) -> list[Record]:
    """Of each stage's first replica, after warm-up."""
    spans, pieces = [], setup.config.microbatches or 1
    is_first_replica = setup.layout.place(setup.world.rank)[1] == 0
    for stage, kind, index, device, *marks in setup.meter.spans if is_first_replica else ():
        origin, lag = origins[device]
        start, end = (lag + meter.between(origin, mark) for mark in marks)
        place = {
            "stage": stage,
            "kind": kind,
            "batch": index // pieces,
            "microbatch": index % pieces,
        }
        spans.append(place | {"start_seconds": start, "end_seconds": end})
    everyone = [span for spans in setup.world.gather(spans) for span in spans]
    begin = min(s["start_seconds"] for s in everyone if s["batch"] >= setup.config.warmup_steps)
    return [
        span | {key: span[key] - begin for key in ("start_seconds", "end_seconds")}
        for span in everyone
        if span["start_seconds"] >= begin
    ]
