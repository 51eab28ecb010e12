"""The cases of test_compression_training.py, for the groups of ranks that ranks.py makes."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import ranks
import torch
from torch import nn

from ddlbench.core.data import Data, Model
from ddlbench.implementations import ddp_hooks, tuning
from ddlbench.implementations.base import trainer_class
from ddlbench.worker import verification
from ddlbench.worker.training import Training
from ddlbench.workloads import language
from ddlbench.workloads.catalog import TEXT
from ddlbench.workloads.workload import Workload

IMAGES = Data("noise", [4, 5, 5], 3, train=1000, held_out=7, fingerprint="", recipe="plain")


@dataclass(frozen=True)
class Convolutional(Workload):
    """PowerSGD factorises the weights of its convolution and of its first linear layer."""

    width: int = 24
    gain: float = 1

    def build(self, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Conv2d(4, 16, 3),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * 9, self.width),
            nn.Tanh(),
            nn.Linear(self.width, 3),
        )
        model[0].weight.register_hook(lambda gradient: self.gain * gradient)
        return model


# Each of these plants a fault.


def _hook_with(name, change):
    """The change is made to each bucket before torch's hook of this name sees it."""
    hook = getattr(ddp_hooks, name)

    def changed_hook(state, bucket):
        change(bucket.buffer())
        return hook(state, bucket)

    return mock.patch.object(ddp_hooks, name, changed_hook)


def _in_every_hook(change):
    names = {
        "fp16": "fp16_compress_hook",
        "bf16": "bf16_compress_hook",
        "powersgd": "powerSGD_hook",
    }
    return lambda world, method: _hook_with(names[method], partial(change, world))


def _powersgd_with(**settings):
    state = ddp_hooks.PowerSGDState

    def changed_state(*arguments, **named):
        return state(*arguments, **named | settings)

    return lambda *_: mock.patch.object(ddp_hooks, "PowerSGDState", changed_state)


def _in_horovod(name, replacement):
    def patch(world, _):
        module = sys.modules["ddlbench.implementations.horovod"]
        return mock.patch.object(module, name, replacement(module, world))

    return patch


def _horovod_scaled_by(factor):
    def compressor(module, world):
        class Scaled(module.InFp16):
            @classmethod
            def compress(cls, tensor):
                return super().compress(tensor * factor(world))

        return Scaled

    return _in_horovod("InFp16", compressor)


FAULTS = {
    "a sum": _in_every_hook(lambda world, values: values.mul_(world.size)),
    "a dropped rank": _in_every_hook(lambda world, values: values.mul_(world.rank != 1)),
    "no hook": lambda *_: mock.patch.object(
        torch.nn.parallel.DistributedDataParallel, "register_comm_hook"
    ),
    "bf16 for fp16": lambda *_: mock.patch.object(
        ddp_hooks, "send_in_fp16", ddp_hooks.send_in_bf16
    ),
    "a wrong loss": lambda *_: ranks.summed(),
    "no error feedback": _powersgd_with(use_error_feedback=False),
    "no warm start": _powersgd_with(warm_start=False),
    "a lower rank": _powersgd_with(matrix_approximation_rank=3),
    "a late start": _powersgd_with(start_powerSGD_iter=1000),
    "horovod's sum": _horovod_scaled_by(lambda world: world.size),
    "horovod's dropped rank": _horovod_scaled_by(lambda world: world.rank != 1),
    "horovod's none": _in_horovod("InFp16", lambda module, _: module.InMemoryOrder),
}


def _setup(world, implementation, compression, workload, rank=None, **settings):
    extra = {"compression": compression, "powersgd_rank": rank}
    extra = {key: value for key, value in extra.items() if value}
    settings = {"batch_size": 20, "extra": extra} | settings
    setup = ranks.setup_of(world, implementation, str(world.size), **settings)
    is_convolutional = isinstance(workload, Convolutional)
    model = workload.build(seed=0)
    if is_convolutional:
        tuning.arrange(model, channels_last=True)
    return replace(setup, workload=workload, model=model, channels_last=is_convolutional)


def verify(world, implementation, compression, model=None, fault=None, gain=1, **settings):
    workload = Convolutional(Model("small", dynamic=model == "dynamic"), IMAGES, gain=gain)
    if model == "gpt-tiny":
        workload = Workload(
            Model(model), replace(TEXT, shape=[5], classes=31, train=99, held_out=3)
        )
    narrow = language.DecoderSize(blocks=2, width=24, heads=2, max_length=8)
    with (
        mock.patch.dict(language.DECODERS, {"gpt-tiny": narrow}),
        FAULTS[fault](world, compression) if fault else nullcontext(),
    ):
        setup = _setup(world, implementation, compression, workload, **settings)
        return verification.verify(setup, Path(), weight_bytes=0)


def bytes_per_step(world, implementation, compression):
    """What this process writes in a timed step, as the kernel counts it. That is to its sockets."""

    def written():
        counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return int(counts["wchar"])

    workload = Convolutional(Model("wide"), IMAGES, width=10_000)
    setup = _setup(world, implementation, compression, workload, warmup_steps=3, steps=3)
    training = Training(trainer_class(implementation)(setup), Path(), seed=0)
    marks = []
    end_warmup = training.clock.end_warmup
    training.clock.end_warmup = lambda: (marks.append(written()), end_warmup())
    training.run()
    return (written() - marks[0]) / 3


def ranks_of_updates(world, implementation):
    """The rank of each gradient of the last step, with a row for each output channel."""
    workload = Convolutional(Model("small"), IMAGES)
    trainer = trainer_class(implementation)(
        _setup(world, implementation, "powersgd", workload, steps=4)
    )
    found = {}

    def note(*_):
        for name, weight in trainer.module.named_parameters():
            if weight.dim() > 1:
                found[name] = int(torch.linalg.matrix_rank(weight.grad.flatten(1), rtol=1e-5))

    trainer.optimizer.register_step_pre_hook(note)
    Training(trainer, Path(), seed=0).run()
    return {"ranks": found, "is_contiguous": trainer.module[0].weight.is_contiguous()}


if __name__ == "__main__":
    vars(ranks).update({it.__name__: it for it in (verify, bytes_per_step, ranks_of_updates)})
    ranks.main(sys.argv[1])
