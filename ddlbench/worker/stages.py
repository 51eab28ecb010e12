"""A pipeline's figures for each stage, and its timeline, from what its meter saw."""

import time
from typing import NamedTuple

import torch

from ddlbench.core.outcomes import StageFigures, TimelineSpan
from ddlbench.implementations import meter
from ddlbench.implementations.base import Setup, Trainer
from ddlbench.implementations.world import World
from ddlbench.worker import cores, usage


class Origin(NamedTuple):
    """A mark on one device, and how many seconds after rank 0's mark it was made."""

    mark: meter.Mark
    lag_seconds: float


class _DeviceFigures(NamedTuple):
    stage: int
    busy_seconds: float
    sent_bytes: int
    peak_memory_bytes: int


def figures(trainer: Trainer, timed_seconds: float) -> list[StageFigures]:
    """Each stage's mean busy time, total traffic and largest peak, during the timed window."""
    setup = trainer.setup
    local = [
        _DeviceFigures(
            stage=stage,
            busy_seconds=setup.meter.busy_seconds[stage],
            sent_bytes=setup.meter.sent_bytes[stage],
            peak_memory_bytes=usage.peak_memory(device, setup.meter),
        )
        for stage, device in enumerate(setup.world.devices, setup.position.stage)
    ]
    all_devices = [_DeviceFigures(*fields) for rank in setup.world.gather(local) for fields in rank]
    # On the CPU, the memory of stages that live in one process cannot be told apart.
    share_memory = setup.config.device == "cpu" and len(setup.world.devices) > 1

    stages = []
    for stage, replicas in enumerate(setup.mesh.replicas):
        devices = [device for device in all_devices if device.stage == stage]
        busy_seconds = sum(device.busy_seconds for device in devices) / len(devices)
        peak = max(device.peak_memory_bytes for device in devices)
        stages.append(
            StageFigures(
                stage=stage,
                replicas=replicas,
                busy_seconds=busy_seconds,
                idle_seconds=max(timed_seconds - busy_seconds, 0),
                sent_bytes=sum(device.sent_bytes for device in devices),
                peak_memory_bytes=None if share_memory else peak,
            )
        )
    return stages


def origins(world: World) -> dict[torch.device, Origin]:
    """A common starting point for the times of all devices.

    Ranks on rank 0's machine share its clock. The others are assumed to have left the barrier at
    the same moment as rank 0.
    """
    world.barrier()
    marks = {device: meter.mark(device) for device in world.devices}
    now = time.time()
    first_machine, first_time = world.gather([cores.machine(), now])[0]
    lag_seconds = now - first_time if cores.machine() == first_machine else 0.0
    return {device: Origin(mark, lag_seconds) for device, mark in marks.items()}


def timeline(setup: Setup, origins: dict[torch.device, Origin]) -> list[TimelineSpan]:
    """The passes and updates of each stage's first replica. Time starts where warm-up ends."""
    is_shown = setup.position.replica == 0 and setup.speaks_for_replica
    local = []
    if is_shown:
        microbatches = setup.config.microbatches or 1
        local = [_placed(span, origins[span.device], microbatches) for span in setup.meter.spans]
    spans: list[TimelineSpan] = [span for rank in setup.world.gather(local) for span in rank]

    warmup_steps = setup.config.warmup_steps
    zero = min(span["start_seconds"] for span in spans if span["batch"] >= warmup_steps)
    for span in spans:
        span["start_seconds"] -= zero
        span["end_seconds"] -= zero
    return [span for span in spans if span["start_seconds"] >= 0]


def _placed(span: meter.Span, origin: Origin, microbatches: int) -> TimelineSpan:
    batch, microbatch = divmod(span.microbatch, microbatches)
    return TimelineSpan(
        stage=span.stage,
        kind=span.kind,
        batch=batch,
        microbatch=microbatch,
        start_seconds=origin.lag_seconds + meter.between(origin.mark, span.start),
        end_seconds=origin.lag_seconds + meter.between(origin.mark, span.end),
    )
