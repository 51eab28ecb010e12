"""Runs many cases of training in a few groups of ranks. `run` starts it as:

    python ranks.py FOLDER

It reads FOLDER/cases.json, and writes the results of each group to FOLDER/results-GROUP.json. The
ranks are forked, so torch and the frameworks are imported only once.
"""

import copy
import faulthandler
import gc
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import count
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import toy_trainers
from torch import nn
from torch.distributed.tensor.debug import CommDebugMode

from ddlbench.core.config import Config
from ddlbench.core.data import Data, Model
from ddlbench.core.tasks import load_task
from ddlbench.implementations import pipedream
from ddlbench.implementations.base import Setup, trainer_class
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.pipelining import Pipelining
from ddlbench.implementations.world import World
from ddlbench.worker import placement, runs, stages, standin, usage, verification, weights
from ddlbench.worker.training import Training
from ddlbench.workloads import language
from ddlbench.workloads.catalog import TEXT
from ddlbench.workloads.workload import Workload

VECTORS = Data("noise", [6], 3, train=53, held_out=37, fingerprint="", recipe="plain")
#: How long each of two stages sleeps for a sample, in `sleep_in_stages`.
SLEEP_SECONDS = (0.004, 0.03)
#: A case takes a few seconds. One that takes this long has deadlocked.
DEADLOCK_SECONDS = 120


# Patches, which a case names. All but the last plant a fault.


def summed():
    """The loss is scaled as if the framework averaged twice, which equals summing."""
    loss = Setup.loss

    def scaled_loss(setup, *arguments):
        return loss(setup, *arguments) * setup.world.size

    return mock.patch.object(Setup, "loss", scaled_loss)


def dropped_microbatch():
    loss = Setup.loss
    calls = count(1)

    def loss_without_every_fourth(*arguments):
        return loss(*arguments) * (0 if next(calls) % 4 == 0 else 1)

    return mock.patch.object(Setup, "loss", loss_without_every_fourth)


def no_stashing():
    """There is one copy of the weights, so a backward pass meets newer ones than its forward."""
    stash = pipedream.Stash
    return mock.patch.object(pipedream, "Stash", lambda parameters, delay: stash(parameters, 0))


def local_norm():
    """Each stage clips by the norm of its own gradients."""

    def clip(trainer, max_norm):
        nn.utils.clip_grad_norm_(trainer.module.parameters(), max_norm)

    return mock.patch.object(Pipelining, "_clip", clip)


def nccl_order():
    """The schedule is the strict one, which is otherwise used only on GPUs."""
    schedule = pipedream.overlapped
    return mock.patch.object(pipedream, "overlapped", lambda *a: schedule(*a[:-1], strict=True))


# What a case can do. Each function returns what the test looks at.


@dataclass(frozen=True)
class BareStages(Workload):
    """The first and the third stage have nothing to train."""

    def build(self, seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Tanh(), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(36, 5))


def verify(world, implementation, layout, patch=None, model=None, weight_bytes=0, **settings):
    setup = standin.tiny(setup_of(world, implementation, layout, **settings))
    if model == "bare stages":
        workload = BareStages(Model(model), setup.data)
        setup = replace(setup, workload=workload, mesh=replace(setup.mesh, cuts=[1, 2, 3]))
    if model == "gpt-tiny":
        text = replace(TEXT, shape=[5], classes=11, train=1000, held_out=3)
        mesh = replace(setup.mesh, cuts=[1, 4, 8][: setup.mesh.stages - 1])
        workload = Workload(Model(model), text)
        setup = replace(setup, workload=workload, mesh=mesh, channels_last=False)
    narrow = language.DecoderSize(blocks=4, width=8, heads=2, max_length=8)
    with (
        mock.patch.dict(language.DECODERS, {"gpt-tiny": narrow}),
        globals()[patch]() if patch else nullcontext(),
    ):
        return verification.verify(setup, Path(), weight_bytes)


def train_as_planned(world, implementation, folder):
    """Train the run that is planned in this folder, save its weights, and verify it."""
    folder = Path(folder)
    task, study = load_task(folder), folder.parents[1]
    world.devices[:] = world.devices[:1] * (task.config.workers // task.processes)
    # With no threads there are no loader processes, which would take most of the time.
    setup = runs.setup_of(replace(task, config=replace(task.config, threads=0)), world, study)
    training = trained(setup, study)
    status = training.figures()["status"]
    weights.save(training.trainer, folder)
    verdict = verification.verify(setup, study, weight_bytes=0)
    return {"status": status, "weights": str(folder / "weights.pt"), **verdict}


def traffic_as_planned(world, implementation, folder):
    """The collectives of one step of a planned run, and the types of its layers' weights in it."""
    folder = Path(folder)
    task, study = load_task(folder), folder.parents[1]
    setup = runs.setup_of(replace(task, config=replace(task.config, steps=1)), world, study)
    deferred_weights = sum(weight.is_meta for weight in setup.model.parameters())
    trainer = trainer_class(implementation)(setup)
    types = set()
    for layer in trainer.module.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda it, _: types.add(str(it.weight.dtype)))
    with CommDebugMode() as seen:
        Training(trainer, study, seed=0).run()
    counts = {str(operation): count for operation, count in seen.get_comm_counts().items()}
    held = [getattr(it, "_local_tensor", it) for it in trainer.module.parameters()]
    return {
        "all_reduces": counts.get("c10d_functional.all_reduce", 0),
        "all_gathers": counts.get("c10d._allgather_base_", 0),
        "types": sorted(types),
        "stored_types": sorted({str(weight.dtype) for weight in held}),
        "deferred_weights": deferred_weights,
    }


def keep_outputs(world, implementation, layout, **settings):
    """How many values torch's schedule has kept of each rank's outputs by the end of a step."""
    setup = setup_of(world, implementation, layout, cuts=[2], steps=1, **settings)
    trainer = trainer_class(implementation)(setup)
    step, kept = trainer.schedule.step, []
    trainer.schedule.step = lambda *given, **named: kept.append(step(*given, **named))
    Training(trainer, Path(), seed=0).run()
    return world.gather(0 if kept[0] is None else kept[0].numel())


def sums_before_training(world, implementation, layout):
    """How many all-reduces Horovod has made by the time that its trainer is ready."""
    hvd = sys.modules["horovod.torch"]
    with mock.patch.object(hvd, "allreduce", wraps=hvd.allreduce) as allreduce:
        trainer_class(implementation)(setup_of(world, implementation, layout, batch_size=2))
    return world.gather(allreduce.call_count)


def drain_often(world, implementation, layout, steps, **settings):
    """Evaluate every few steps, on one or two samples, which may be fewer than the replicas."""
    setup = standin.tiny(setup_of(world, implementation, layout, **settings))
    data = replace(setup.data, train=setup.config.batch_size * steps, held_out=steps % 2 + 1)
    setup = replace(
        setup, workload=replace(setup.workload, data=data), config=replace(setup.config, epochs=3)
    )
    return trained(setup).figures()


def train_beside_one_device(world, implementation, layout):
    """The figures of a run, those of one device, and how far apart their saved weights are."""
    setup = setup_of(world, implementation, layout, batch_size=9, epochs=2)
    alone = setup_of(world.alone(), "pytorch", "1", batch_size=9, epochs=2)
    alone = replace(alone, model=copy.deepcopy(setup.model))
    training = trained(setup)
    result = {
        "figures": training.figures(),
        "one_device": trained(alone).figures(),
        "dropout_seeds": world.gather(runs.dropout_seed(5, setup)),
    }
    weights.save(training.trainer, Path())
    if world.rank == 0:
        saved = torch.load("weights.pt")
        expected = alone.model.state_dict()
        gaps = [float((saved[name] - expected[name]).abs().max()) for name in expected]
        result["weight_error"] = max(gaps)
    return result


def infer(world, implementation, layout, steps):
    setup = setup_of(world, implementation, layout, batch_size=4, phase="inference", steps=steps)
    training = trained(setup)
    return usage.figures(training, training.figures())


class Sleep(nn.Module):
    def __init__(self, seconds_per_sample):
        super().__init__()
        self.seconds_per_sample = seconds_per_sample

    def forward(self, x):
        samples = len(x)  # This cannot be traced, so the layer stays whole.
        if not x.is_meta:
            time.sleep(self.seconds_per_sample * samples)
        return x + 0


def sleep_in_stages(world, implementation, layout, **settings):
    setup = setup_of(world, implementation, layout, cuts=[2], warmup_steps=2, **settings)
    first, second = SLEEP_SECONDS
    model = nn.Sequential(nn.Linear(6, 6), Sleep(first), nn.Linear(6, 3), Sleep(second))
    training = trained(replace(setup, model=model))
    return stages.figures(training.trainer, training.figures()["timed_seconds"])


def setup_of(world, implementation, layout, **settings):
    """A small MLP on random vectors."""
    defaults = {"workers_per_node": world.size, "batch_size": 1, "lr": 0.1, "momentum": 0.9}
    config = Config(
        implementation=implementation,
        workers=world.size,
        layout=layout if "-" in layout else None,
        **defaults | settings,
    )
    torch.manual_seed(0)
    return Setup(
        config=config,
        workload=Workload(Model("mlp"), VECTORS),
        model=nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)),
        mesh=IMPLEMENTATIONS[implementation].mesh(config),
        world=world,
    )


def trained(setup, study=Path()):
    training = Training(trainer_class(setup.config.implementation)(setup), study, seed=0)
    training.run()
    return training


def run_rank(group, rank, size, cases):
    """A rank that is stuck prints where it is, and exits. Each case restarts that countdown."""
    faulthandler.dump_traceback_later(DEADLOCK_SECONDS, exit=True)
    # After a fork, torch makes a new thread pool at its first use. Gloo's threads would race to it.
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    logs = Path(f"logs-{group}")
    logs.mkdir(exist_ok=True)
    store = placement._store(SimpleNamespace(rank=rank, size=size), "127.0.0.1", logs)
    world = World(rank, size, 0, "127.0.0.1", "lo", [torch.device("cpu")], store)
    results = {}
    for name, case in cases.items():
        results[name] = globals()[case["function"]](world, **case["arguments"])
        faulthandler.dump_traceback_later(DEADLOCK_SECONDS, exit=True)
    if rank == 0:
        Path(f"results-{group}.json").write_text(json.dumps(results))
    world.leave()


def run_group(group, size, cases):
    """If a rank fails, the others are stopped, as they would wait for it for ever."""
    # An earlier group in this folder has left the address of a store that is gone.
    shutil.rmtree(f"logs-{group}", ignore_errors=True)
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=run_rank, args=(group, rank, size, cases)) for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    running = {rank.sentinel: rank for rank in ranks}
    while running:
        ended = running.pop(wait(running)[0])
        ended.join()
        if ended.exitcode != 0:
            for rank in running.values():
                rank.kill()
            sys.exit(f"{ended.name} exited with {ended.exitcode}")


def main(folder):
    os.chdir(folder)
    torch.set_num_threads(1)
    IMPLEMENTATIONS.update({toy.name: toy for toy in toy_trainers.DESCRIPTIONS})
    cases = json.loads(Path("cases.json").read_text())
    for case in cases.values():
        trainer_class(case["arguments"]["implementation"])
    planned = [case["arguments"].get("folder") for case in cases.values()]
    tasks = [load_task(Path(folder)) for folder in planned if folder]
    for task in {task.config.model_label: task for task in tasks if task.model.library}.values():
        Workload(task.model, task.data).skeleton()  # Building it imports much of its library.
    torch.optim.SGD([torch.zeros(1)])  # The first optimiser imports much more of torch.
    gc.freeze()  # Otherwise every case's garbage collection walks through all of those imports.
    # Every pipeline leaves process groups behind, whose threads wake up a hundred times a second.
    # Each implementation therefore gets fresh ranks.
    groups = defaultdict(dict)
    for name, case in cases.items():
        groups[case["arguments"]["implementation"], case["ranks"]][name] = case
    for (implementation, size), cases_of_group in groups.items():
        run_group(f"{implementation}-{size}", size, cases_of_group)


def case(function, size, arguments):
    """`size` ranks are to call this function, with their world and these arguments."""
    return {"function": function.__name__, "ranks": size, "arguments": arguments}


def run(cases, folder, script=__file__):
    """The result of each of these cases, by its name."""
    (folder / "cases.json").write_text(json.dumps(cases))
    parent = subprocess.Popen(
        [sys.executable, script, folder],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        start_new_session=True,
    )
    try:
        assert parent.wait() == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
        parent.wait()
    by_name = {}
    for file in folder.glob("results*.json"):
        by_name |= json.loads(file.read_text())
    return by_name


if __name__ == "__main__":
    main(sys.argv[1])
