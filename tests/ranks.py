"""One rank of test_verification.py, which checks many cases in a single group of processes."""

import json
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from ddlbench.core.config import Config
from ddlbench.core.data import Model
from ddlbench.core.mesh import Mesh
from ddlbench.implementations import pipedream
from ddlbench.implementations.base import Setup
from ddlbench.implementations.pipelining import Pipelining
from ddlbench.implementations.world import World
from ddlbench.worker import verification
from ddlbench.worker.training import Training, trainer_class
from ddlbench.workloads import language, models
from ddlbench.workloads.catalog import TEXT
from ddlbench.workloads.samples import criterion


def summed():
    """The loss is scaled as if the framework averaged twice, which equals summing."""
    loss = Setup.loss
    return mock.patch.object(Setup, "loss", lambda s, *a: loss(s, *a) * s.world.size)


def dropped_microbatch():
    loss, calls = Setup.loss, iter(range(10**6))
    return mock.patch.object(Setup, "loss", lambda *a: loss(*a) * (next(calls) % 4 != 3))


def no_stashing():
    """One copy of the weights: a backward pass meets newer ones than its forward pass did."""
    start = pipedream.Stash.__init__
    return mock.patch.object(pipedream.Stash, "__init__", lambda s, p, delay: start(s, p, 0))


def local_norm():
    """Each stage clips by the norm of its own gradients."""
    clip = torch.nn.utils.clip_grad_norm_
    return mock.patch.object(Pipelining, "_clip", lambda s, most: clip(s.module.parameters(), most))


def nccl_order():
    schedule = pipedream.one_f_one_b
    return mock.patch.object(pipedream, "one_f_one_b", lambda *a: schedule(*a[:-1], True))


def check(world, implementation, layout, patch=None, model=None, drains=None, **options):
    replicas = [int(r) for r in layout.split("-")]
    per_node = options.pop("workers_per_node", world.size)
    config = Config(
        implementation=implementation,
        workers=world.size,
        workers_per_node=per_node,
        batch_size=1,
        lr=0.1,
        momentum=0.9,
        layout=layout if "-" in layout else None,
        **options,
    )
    setup = verification.tiny(Setup(config, None, None, Mesh(replicas, []), world, None))
    if model == "bare stages":  # the first and third have nothing to train
        blocks = nn.Tanh(), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(36, 5)
        setup = replace(setup, model=nn.Sequential(*blocks), layout=Mesh(replicas, [1, 2, 3]))
    if model == "gpt-tiny":
        data = replace(TEXT, shape=[5], classes=11, train=1000)
        with mock.patch.dict(language.DECODERS, {model: (4, 8, 2, 8)}):  # narrower, for speed
            decoder = models.build(Model(model), data, 0)
        setup = replace(
            setup, data=data, model=decoder, criterion=criterion(data),
            layout=Mesh(replicas, [1, 4, 8][: len(replicas) - 1]), channels_last=False,
        )  # fmt: skip
    if drains:  # evaluate one or two samples, so fewer than there are replicas, every few steps
        data = replace(setup.data, train=setup.config.batch_size * drains, held_out=drains % 2 + 1)
        setup = replace(setup, data=data, config=replace(setup.config, epochs=3))
        training = Training(trainer_class(implementation)(setup), Path(), seed=0)
        training.run()
        return training.figures()
    with globals()[patch]() if patch else nullcontext():
        return verification.verify(setup, Path())


if __name__ == "__main__":
    rank, size, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), CUDA_VISIBLE_DEVICES=""
    )
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), size)
    world = World(rank, size, 0, "127.0.0.1", "lo", [torch.device("cpu")], store)
    cases = json.loads((folder / "cases.json").read_text())
    found = {name: check(world, **case) for name, case in cases.items()}
    (folder / f"rank{rank}.json").write_text(json.dumps(found))
    world.leave()
    os._exit(0)
