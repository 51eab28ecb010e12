"""One rank of the comparison with a bare loop over a batch that is already on the device.

Both loops live in the same processes and take turns of a few steps, so that a machine whose speed
drifts from second to second slows both alike. ddlbench's turn is timed by its own clock.
"""

import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from ddlbench.core import records
from ddlbench.core.tasks import TrainerTask, load_task
from ddlbench.implementations import tuning
from ddlbench.implementations.base import trainer_class
from ddlbench.implementations.ddp import UNSHARED_BUFFERS
from ddlbench.implementations.meter import now
from ddlbench.implementations.world import World
from ddlbench.worker import placement, runs
from ddlbench.worker.training import Training
from ddlbench.workloads.workload import Workload


def hand_written(task: TrainerTask, world: World, channels_last: bool) -> Callable[[], None]:
    """A step as the PyTorch and Horovod tutorials have it, with the same tuning."""
    config, device = task.config, world.device
    model = Workload(task.model, task.data).build(seed=0).to(device)
    x = torch.randn(config.batch_size // world.size, *task.data.shape, device=device)
    y = torch.randint(task.data.classes, [len(x)], device=device)
    if channels_last:
        model = model.to(memory_format=torch.channels_last)
        x = x.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=5e-4, fused=True)
    if config.implementation == "ddp":
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, **UNSHARED_BUFFERS
        )
    elif config.implementation == "horovod":
        import horovod.torch as hvd

        # Without this, Horovod refuses channels-last gradients.
        from ddlbench.implementations.horovod import InMemoryOrder

        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), InMemoryOrder)

    def step() -> None:
        with torch.autocast(config.device, torch.bfloat16, enabled=config.precision == "bf16"):
            loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def hand_written_fsdp(task: TrainerTask, world: World) -> Callable[[], None]:
    """A step of a Llama as the FSDP2 tutorial has it, with the same tuning."""
    import transformers
    from torch.distributed.fsdp import fully_shard

    assert task.model.library is not None
    config = transformers.AutoConfig.from_pretrained(task.model.library.folder, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), task.config.lr, fused=True)
    size = (task.config.batch_size // world.size, *task.data.shape)
    ids = torch.randint(config.vocab_size, size, device=world.device)

    def step() -> None:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main(task_folder: Path, turns: int) -> None:
    task = load_task(task_folder)
    assert isinstance(task, TrainerTask)
    study = task_folder.parents[1]
    config = task.config
    tuning.tune_process(config)
    world = placement.join(task, task_folder)
    placement.take_cores(world, task)
    trainer = trainer_class(config.implementation)(runs.setup_of(task, world, study))
    if task.model.library:
        step = hand_written_fsdp(task, world)
    else:
        step = hand_written(task, world, trainer.setup.channels_last)
    gc.freeze()

    def bare(_: int) -> float:
        world.barrier()
        for index in range(config.warmup_steps + (config.steps or 0)):
            if index == config.warmup_steps:
                began = now(world.device)
            step()
        return max(world.gather(now(world.device) - began))

    def ours(turn: int) -> float:
        training = Training(trainer, study, seed=turn)
        training.run()
        return training.figures()["timed_seconds"]

    ratios = []
    for turn in range(turns + 1):
        seconds = {loop: loop(turn) for loop in ((bare, ours) if turn % 2 else (ours, bare))}
        ratios.append(seconds[bare] / seconds[ours])
    if world.rank == 0:
        records.write(
            task_folder / "ratios.json", {"ratios": ratios[1:]}
        )  # The first turn warms up.
    world.leave()
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
