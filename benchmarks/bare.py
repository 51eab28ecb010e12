"""One rank of the comparison with a bare loop over a batch that is already on the device.

Both loops live in the same processes and take turns of a few steps, so that a machine whose speed
drifts from second to second slows both alike. ddlbench's turn is timed by its own clock.
"""

import gc
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from ddlbench.core import records
from ddlbench.core.tasks import Task, load_task
from ddlbench.implementations import tuning
from ddlbench.implementations.ddp import UNSHARED_BUFFERS
from ddlbench.implementations.world import World
from ddlbench.worker import placement, runs
from ddlbench.worker.training import Training, trainer_class
from ddlbench.workloads import models


def hand_written(spec: Task, world: World) -> Callable[[], None]:
    """A step as the PyTorch and Horovod tutorials have it, with the same tuning."""
    config, device = spec.config, world.device
    model = models.build(spec.model, spec.data, 0).to(device)
    x = torch.randn(config.batch_size // world.size, *spec.data.shape, device=device)
    y = torch.randint(spec.data.classes, [len(x)], device=device)
    model = model.to(memory_format=torch.channels_last)
    x = x.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=5e-4, fused=True)
    if config.implementation == "ddp":
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, **UNSHARED_BUFFERS
        )
    elif config.implementation == "horovod":
        import horovod.torch as hvd

        from ddlbench.implementations.horovod import InMemoryOrder  # or it refuses channels-last

        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), InMemoryOrder)

    def step() -> None:
        with torch.autocast(config.device, torch.bfloat16, enabled=config.precision == "bf16"):
            loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main(task: Path, turns: int) -> None:
    spec, study = load_task(task), task.parents[1]
    config = spec.config
    tuning.tune_process(config)
    world = placement.join(spec, task)
    placement.take_cores(world, spec)
    trainer = trainer_class(config.implementation)(runs.setup_of(spec, world, study))
    step = hand_written(spec, world)
    gc.freeze()

    def now() -> float:
        if config.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def bare(_: int) -> float:
        world.gather(None)
        for index in range(config.warmup_steps + (config.steps or 0)):
            if index == config.warmup_steps:
                began = now()
            step()
        return max(world.gather(now() - began))

    def ours(turn: int) -> float:
        training = Training(trainer, study, seed=turn)
        training.run()
        return training.figures()["timed_seconds"]

    ratios = []
    for turn in range(turns + 1):
        seconds = {loop: loop(turn) for loop in ((bare, ours) if turn % 2 else (ours, bare))}
        ratios.append(seconds[bare] / seconds[ours])
    if world.rank == 0:
        records.write(task / "ratios.json", {"ratios": ratios[1:]})  # the first turn warms up
    world.leave()
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
