"""Models for test_resume.py. Their ranks obey the JSON file STUDY.orders, beside the study.

kill_after     kill rank 0 in the first forward pass after a checkpoint of this step or later
passes_later   let this many more forward passes go by before that
kill_in_save   kill the last rank while it writes the checkpoint after that one, instead
full_disk      let that write fail, instead
paused         pretend that rank 0 was suspended for this many seconds in its fourth pass
made_up_time   replace the ranks' clock by one that only the constants below move
"""

import errno
import json
import os
import random
import signal
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

STEP_SECONDS = 1
#: A process's first two steps take this long instead.
COLD_SECONDS = 100
EVALUATION_SECONDS = 1000
SAVE_SECONDS = 10000

now = 0.0
passes = 0
passes_after_checkpoint = 0


def layered(shape, classes):
    """It has dropout and BatchNorm throughout, a frozen weight and a tied one."""
    layers = [nn.Linear(shape[0], 12)]
    for _ in range(3):
        layers += [nn.BatchNorm1d(12), nn.Tanh(), nn.Dropout(0.2), nn.Linear(12, 12)]
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(12, 12), nn.Linear(12, classes))
    model[4].weight.requires_grad_(False)
    model[-2].weight = model[-4].weight
    return obedient(model, model[0])


def wide(shape, classes):
    """Its middle layer is large enough for PowerSGD to factorise."""
    layers = nn.Linear(shape[0], 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()
    return obedient(nn.Sequential(*layers, nn.Linear(32, classes)), layers[0])


def hookless(shape, classes):
    """TensorFlow runs no hooks, so its orders are obeyed as each batch is read."""
    model = layered(shape, classes)
    for hook in list(model[0]._forward_pre_hooks.values()):
        sys.modules["ddlbench.worker.heartbeat"].beat = partial(hook, model, None)
    model[0]._forward_pre_hooks.clear()
    return model


def convolutional(shape, classes):
    model = nn.Sequential(
        nn.Conv2d(shape[0], 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Conv2d(4, 4, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, classes),
    )
    return obedient(model, model[0])


class Restless(nn.Module):
    """Its forward pass changes everything that it can, and one layer joins in only late."""

    def __init__(self, features, classes):
        super().__init__()
        self.first = nn.Linear(features, 12)
        self.late = nn.Linear(12, 12)
        self.last = nn.Linear(12, classes)
        self.register_buffer("mean", torch.zeros(12), persistent=False)
        self.generator = torch.Generator().manual_seed(1)
        self.previous = torch.zeros(12)
        self.calls = 0
        self.history = []

    def forward(self, x):
        x = self.first(x).tanh()
        if self.training:
            self.calls += 1
            self.history.append(random.random() + np.random.rand())
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
            x = x + self.previous + 0.1 * torch.rand(12, generator=self.generator)
            self.previous = 0.1 * x.detach().mean(0)
            x = x * (1 + sum(self.history) / 100)
        if self.calls > 3 or (self.calls == 1 and not is_rank()):
            x = x + self.late(x)
        return self.last(x - self.mean)

    def get_extra_state(self):
        return list(self.history)

    def set_extra_state(self, state):
        self.history = list(state)


def restless(shape, classes):
    model = Restless(shape[0], classes)
    return obedient(model, model.first)


class Jittered(torch.utils.data.Dataset):
    """Its samples are augmented at random, in loader processes."""

    def __init__(self, count, seed):
        self.points = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + 0.1 * torch.randn(6), int(point[:3].argmax())


def jittered():
    return Jittered(53, seed=0), Jittered(37, seed=1)


def is_rank():
    return sys.argv[1:2] == ["rank"]


def obedient(model, first_layer):
    if not is_rank():
        return model
    task_folder = Path(sys.argv[2]).absolute()
    orders = json.loads(task_folder.parents[1].with_suffix(".orders").read_text())

    def has_checkpoint():
        steps = [int(it.name[5:]) for it in task_folder.glob("checkpoints/step-*")]
        return max(steps, default=0) >= orders.get("kill_after", float("inf"))

    def before_forward(layer, _):
        global now, passes, passes_after_checkpoint
        if not layer.training:
            now += EVALUATION_SECONDS
            return
        passes += 1
        now += COLD_SECONDS if passes <= 2 else STEP_SECONDS
        if passes == 4 and orders.get("paused") and os.environ["RANK"] == "0":
            sys.modules["ddlbench.worker.pauses"]._pauses.append((now, now + orders["paused"]))
            now += orders["paused"]
        fails_in_save = orders.get("kill_in_save") or orders.get("full_disk")
        if os.environ["RANK"] == "0" and has_checkpoint() and not fails_in_save:
            passes_after_checkpoint += 1
            if passes_after_checkpoint > orders.get("passes_later", 0):
                os.kill(os.getpid(), signal.SIGKILL)

    def sync_to_disk(file, fsync=os.fsync):
        """torch calls this at the end of each file of a checkpoint."""
        global now
        now += SAVE_SECONDS
        is_last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
        if is_last_rank and has_checkpoint():
            if orders.get("full_disk"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if orders.get("kill_in_save"):
                os.ftruncate(file, 100)
                os.kill(os.getpid(), signal.SIGKILL)
        fsync(file)

    first_layer.register_forward_pre_hook(before_forward)
    os.fsync = sync_to_disk
    if orders.get("made_up_time"):
        clock = SimpleNamespace(perf_counter=lambda: now)
        sys.modules["ddlbench.implementations.meter"].time = clock
    return model
