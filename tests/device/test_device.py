"""The paths that differ on a GPU, run on one if there is one and otherwise on the CPU.

These need only torch, torchvision and pytest, so that `make gpu-check` works on any GPU machine.
"""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from direct import DEVICE, GPUS, launch, pixels, task_of
from torch.utils._python_dispatch import TorchDispatchMode

from ddlbench.core.data import Data
from ddlbench.core.errors import Unavailable
from ddlbench.core.mesh import Share
from ddlbench.core.tasks import TorchProfilerTask, VerifyTask
from ddlbench.implementations.base import trainer_class
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.world import World
from ddlbench.worker import gpus, placement, runs
from ddlbench.worker.training import Training
from ddlbench.workloads.batches import Batches
from ddlbench.workloads.catalog import TEXT

slow = pytest.mark.slow
on_gpu = pytest.mark.skipif(not GPUS, reason="there is no GPU")
WORKERS = min(GPUS or 2, 2)
HERE = torch.device("cuda:0" if GPUS else "cpu")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return tmp_path_factory.mktemp("device")


def usable(name):
    if not find_spec(IMPLEMENTATIONS[name].package or "torch"):
        pytest.skip(f"{name} is not installed")
    return 1 if name == "pytorch" else WORKERS


def in_this_process(task, study):
    world = World(0, 1, 0, "127.0.0.1", "lo", [HERE], dist.HashStore())
    return Training(trainer_class("pytorch")(runs.setup_of(task, world, study)), study, 0)


@on_gpu
@pytest.mark.parametrize("name", [n for n, d in IMPLEMENTATIONS.items() if "training" in d.phases])
def test_each_implementation_is_verified_on_gpus(study, name):
    result = launch(task_of(name, "lenet", pixels(study), usable(name), VerifyTask, steps=1), study)
    assert result["verified"], result["reason"]


@on_gpu
@pytest.mark.parametrize("name", ["fsdp", "pipedream"])
def test_recurrent_layers_learn_though_their_weights_are_swapped(study, name):
    data = replace(TEXT, shape=[5], classes=11, train=1000)
    result = launch(task_of(name, "lstm", data, 1, VerifyTask, steps=1, batch_size=4), study)
    assert result["verified"], result["reason"]


@on_gpu
def test_a_gpu_run_records_its_memory_arithmetic_and_power(study):
    task = task_of("pytorch", "resnet18", pixels(study), steps=1000, precision="bf16")
    result = launch(replace(task, model=replace(task.model, flops=1_111_000_000)), study)
    assert 4 * 3 * 11e6 < result["peak_memory_bytes"] <= result["peak_reserved_bytes"]
    assert result["flops_per_second"] == pytest.approx(3.333e9 * result["samples_per_second"])
    if torch.version.cuda:
        assert 10 < result["power_watts"] < 2000 and 0 < result["gpu_utilisation"] <= 1
        assert result["environment"]["driver"]


@on_gpu
@pytest.mark.parametrize("kind", ["arrays", "noise"])
def test_batches_made_on_the_gpu_are_those_made_on_the_cpu(study, kind):
    def stream(device, tuned):
        batches = Batches(replace(pixels(study), kind=kind), study, True, 64, Share(), 0)
        return batches.stream(20, [device], 1, torch.float32, tuned, tuned)

    for batch, expected in zip(stream(HERE, True), stream(torch.device("cpu"), False), strict=True):
        torch.testing.assert_close(batch.inputs.cpu(), expected.inputs)
        assert torch.equal(batch.labels.cpu(), expected.labels)


@pytest.mark.parametrize("kind", ["arrays", "noise"])
def test_resident_data_needs_no_values_from_the_device(study, kind):
    """Meta tensors have no values, so anything that would wait for a GPU raises here."""
    batches = Batches(replace(pixels(study), kind=kind), study, True, 8, Share(), 0)
    (batch,) = batches.stream(1, [torch.device("meta")], 1, torch.float32, True, True)
    assert batches[0][0].is_meta and batch.inputs.shape == (8, 3, 32, 32)
    assert batch.inputs.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_nothing_in_the_timed_window_waits_for_the_device(study, precision):
    task = task_of("pytorch", "lenet", pixels(study), steps=4, precision=precision, batch_size=4)
    training, reads = in_this_process(task, study), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if (
                op.__name__.startswith(("_local_scalar_dense", "nonzero"))
                and args[0].device == HERE
            ):
                reads.append(training.updates)
            return op(*args, **kwargs or {})

    with Watch():
        training.run()
    assert set(reads) == {6}  # Only the loss is read, after the last update.


def test_tuning_and_16_bits_change_the_work_only_by_rounding(study):
    def change(**keys):
        task = task_of("pytorch", "lenet", pixels(study), steps=1, lr=0.01, batch_size=16, **keys)
        training = in_this_process(task, study)
        before = torch.cat([p.detach().flatten() for p in training.setup.model.parameters()])
        training.run()
        is_tuned = training.setup.channels_last and training.trainer.optimizer.defaults["fused"]
        assert bool(is_tuned) == task.config.tuned
        return torch.cat([p.detach().flatten() for p in training.setup.model.parameters()]) - before

    torch.backends.cudnn.allow_tf32 = False
    stock = change(tuned=False)
    for keys, least, most in (
        ({}, 0, 1e-3),
        ({"precision": "bf16"}, 1e-4, 0.2),
        ({"precision": "fp16"}, 1e-5, 0.1),
    ):
        assert least <= (change(**keys) - stock).norm() / stock.norm() < most


OWN = """
import os, torch
from torch import nn

class Overflow(nn.Linear):
    # The first two gradients of the last rank overflow.
    steps = 0

    def forward(self, x):
        y, self.steps = super().forward(x), self.steps + 1
        if self.steps <= 2 and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            y.register_hook(lambda gradient: gradient * torch.inf)
        return y

def overflowing(shape, classes):
    return Overflow(shape[0], classes)

class Viewing(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)

def viewing(shape, classes):
    return Viewing(3, 4, 31)
"""


@slow
@pytest.mark.parametrize("name", ["ddp", "horovod"])
def test_every_rank_skips_the_updates_in_which_one_overflowed(study, name):
    (study / "own.py").write_text(OWN)
    data = Data("noise", [4], 2, 1000, 0, "", "plain")
    task = task_of(
        name, f"{study}/own.py:overflowing", data, usable(name), precision="fp16", steps=3
    )
    result = launch(replace(task, save_weights=True), study)
    assert result["loss_scale"] == 2**14  # The worker itself checks that the ranks agree.
    assert all(w.isfinite().all() for w in torch.load(study / task.path / "weights.pt").values())


@slow
def test_a_profiler_run_of_a_model_that_cannot_be_channels_last(study):
    (study / "own.py").write_text(OWN)
    task = task_of(
        "pytorch", f"{study}/own.py:viewing", pixels(study), task_class=TorchProfilerTask, steps=99
    )
    result = launch(task, study)
    assert "fused step" in result["tuning"] and "channels-last" not in result["tuning"]
    events = json.loads((study / task.path / "rank0.trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::conv2d" for event in events) == result["updates"] < 99


def test_each_rank_takes_the_gpu_of_its_place_on_its_node(tmp_path, monkeypatch):
    slurm = {"PROCID": 6, "LOCALID": 2, "STEP_NUM_TASKS": 8, "NODEID": 1}
    env = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    monkeypatch.setattr(
        os, "environ", env | {"SLURMD_NODENAME": "b", "DDLBENCH_NODES": "a=127.0.0.1"}
    )
    monkeypatch.setattr(placement, "_store", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    task = task_of("ddp", "lenet", Data("noise", [4], 2, 9, 0, "", "plain"), 8, device="cuda")
    task = replace(task, config=replace(task.config, workers_per_node=4))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    world = placement.join(task, tmp_path)
    assert (world.rank, world.devices, world.backend) == (6, [torch.device("cuda:2")], "nccl")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # as under --gpus-per-task
    with pytest.raises(Unavailable, match="sees 1 GPUs"):
        placement.join(task, tmp_path)
    os.environ["SLURM_STEP_NUM_TASKS"] = "1"  # eight tasks that each believe that they are alone
    with pytest.raises(RuntimeError, match="1 ranks were started, not the 8"):
        placement.join(task, tmp_path)


NVML = """
static unsigned long long energy;
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **h) { *h = &energy; return uuid[0] != 'G'; }
int nvmlDeviceGetTotalEnergyConsumption(void *h, long *mj) { *mj = energy += 1500; return 0; }
int nvmlDeviceGetUtilizationRates(void *h, unsigned *percent) { percent[0] = 80; return 0; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_sensors_against_a_stand_in_for_nvml(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "LIBRARY", str(tmp_path / "nvml.so"))
    assert gpus.Sensors(["GPU-1"]).joules is None
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", gpus.LIBRARY, "-"],
        input=NVML,
        text=True,
        check=True,
    )
    assert gpus.Sensors(["MIG-1"]).joules is None
    sensors = gpus.Sensors(["GPU-1"])
    for _ in range(2):
        sensors.start()
        while sensors.utilisation is None:
            os.sched_yield()
        sensors.stop()
    assert (sensors.joules, sensors.utilisation) == (3, 0.8)


def test_only_a_known_device_has_a_peak():
    assert gpus.peak_flops("NVIDIA A100-SXM4-40GB", "bf16", True) == 312e12
    assert gpus.peak_flops("NVIDIA A100-SXM4-40GB", "fp32", False) == 19.5e12
    assert gpus.peak_flops("NVIDIA A100-SXM4-40GB", "fp32", None) is None  # a mixture
    assert gpus.peak_flops("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", True) is None
    assert gpus.peak_flops("Tesla V100-SXM2-32GB", "bf16", True) is None


@slow
def test_a_compiled_run(study):
    if DEVICE == "cpu" and not os.environ.get("DDLBENCH_TEST_COMPILE"):
        pytest.skip("compiling takes a minute on the CPU; set DDLBENCH_TEST_COMPILE=1")
    plain, compiled = (
        launch(task_of("pytorch", "lenet", pixels(study), steps=3, compile=flag), study)
        for flag in (False, True)
    )
    assert compiled["train_loss"] == pytest.approx(plain["train_loss"], rel=1e-3)
