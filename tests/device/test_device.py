"""The paths that differ on a GPU, run on one if there is one and otherwise on the CPU.

These need only torch, torchvision and pytest, so that `make gpu-check` works on any GPU machine.
Their order matters where a GPU admits only one process at a time. This process never lets go of
the GPU once it has used it, so the tests that start other processes come first.
"""

import json
import os
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from direct import GPUS, launch, pixels, task_of
from standing_ranks import MOST_SECONDS, StandingRanks, kind_of_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from window_watch import WindowWatch

from ddlbench.core import snapshot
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
CPU = torch.device("cpu")


def workers_of(name):
    return 1 if IMPLEMENTATIONS[name].one_worker else WORKERS


#: In this order, the ranks have to be started least often.
TRAINERS = sorted(
    (name for name, it in IMPLEMENTATIONS.items() if it.trains and it.runs_on_torch),
    key=lambda name: kind_of_ranks(name, workers_of(name)),
)

OWN = """
import os, time, torch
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

class Busy(nn.Linear):
    # Each step keeps the device at work for 0.05 s or more, however fast that device is.
    def forward(self, x):
        until = time.perf_counter() + 0.05
        while time.perf_counter() < until and not x.is_meta:
            (self.weight.detach() @ self.weight.detach()).sum().item()
        return super().forward(x)

def busy(shape, classes):
    return Busy(shape[0], classes)
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    (folder / "own.py").write_text(OWN)
    return folder


@pytest.fixture(scope="module")
def ranks(study):
    standing = StandingRanks(study)
    yield standing
    standing.stop()


@pytest.fixture
def here(ranks):
    """This process's device, which the ranks have left."""
    ranks.stop()
    return torch.device("cuda:0") if GPUS else CPU


def result_of(task, ranks):
    """The test is skipped if an optional framework is missing, or was not built for this device."""
    package = IMPLEMENTATIONS[task.config.implementation].package
    if package and not find_spec(package):
        pytest.skip(f"{package} is not installed")
    result = ranks.run(task)
    if package and GPUS and result["status"] == "unavailable":
        pytest.skip(result["reason"])
    assert result["status"] == "ok", result["reason"]
    return result


def in_this_process(task, study, device):
    world = World(0, 1, 0, "127.0.0.1", "lo", [device], dist.HashStore())
    return Training(trainer_class("pytorch")(runs.setup_of(task, world, study)), study, 0)


def skip_unless_device_has(precision):
    if GPUS and precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")


# One run by the whole worker, with its supervisor.


@pytest.fixture(scope="module")
def busy_run(study):
    """It lasts for two seconds or more, as the GPU's sensors need."""
    data = Data("noise", [1024], 1024, 10_000, 0, "", "plain")
    task = task_of("pytorch", f"{study}/own.py:busy", data, steps=40)
    model = replace(task.model, flops=1_111_000_000)
    return launch(replace(task, model=model, timeout=MOST_SECONDS), study)


@on_gpu
def test_a_gpu_run_records_its_memory_and_arithmetic(busy_run):
    weights_gradients_and_momentum = 3 * 4 * 1024**2
    assert weights_gradients_and_momentum < busy_run["peak_memory_bytes"]
    assert busy_run["peak_memory_bytes"] <= busy_run["peak_reserved_bytes"]
    assert busy_run["flops_per_second"] == pytest.approx(3.333e9 * busy_run["samples_per_second"])


@on_gpu
def test_a_gpu_run_records_its_power_and_utilisation(busy_run):
    if torch.version.hip or "MIG" in busy_run["environment"]["gpu"]:
        pytest.skip("NVML measures only whole GPUs of NVIDIA's")
    assert 0 < busy_run["gpu_utilisation"] <= 1
    if torch.cuda.get_device_capability() >= (7, 0):  # Older GPUs have no energy counter.
        assert 5 < busy_run["power_watts"] < 2000


@on_gpu
def test_a_gpu_run_records_its_driver(busy_run):
    files = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version")
    if not any(Path(file).exists() for file in files):
        pytest.skip("the kernel does not show the driver's version here")
    assert busy_run["environment"]["driver"]


# Tasks on the standing ranks.


@slow
def test_a_profiler_run_of_a_model_that_cannot_be_channels_last(study, ranks):
    task = task_of(
        "pytorch", f"{study}/own.py:viewing", pixels(study), task_class=TorchProfilerTask, steps=99
    )
    result = result_of(task, ranks)
    assert "fused step" in result["tuning"] and "channels-last" not in result["tuning"]
    events = json.loads((study / task.path / "rank0.trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::conv2d" for event in events) == result["updates"] < 99


@on_gpu
@pytest.mark.parametrize("name", ["fsdp", "pipedream"])
def test_recurrent_layers_learn_though_their_weights_are_swapped(ranks, name):
    data = replace(TEXT, shape=[5], classes=11, train=1000)
    result = result_of(task_of(name, "lstm", data, 1, VerifyTask, steps=1, batch_size=4), ranks)
    assert result["verified"], result["reason"]


@on_gpu
def test_the_watch_notices_a_model_that_waits(study, ranks):
    data = Data("noise", [4], 4, 1000, 0, "", "plain")
    result = result_of(task_of("pytorch", f"{study}/own.py:busy", data, steps=1), ranks)
    ((wait,),) = result["waits"]
    assert wait.startswith("own.py:forward")


@on_gpu
@pytest.mark.parametrize("name", TRAINERS, scope="class")
class TestEachImplementation:
    def test_is_verified(self, study, ranks, name):
        task = task_of(name, "lenet", pixels(study), workers_of(name), VerifyTask, steps=1)
        result = result_of(task, ranks)
        assert result["verified"], result["reason"]

    def test_never_waits_in_the_timed_window(self, study, ranks, name):
        task = task_of(name, "lenet", pixels(study), workers_of(name), steps=4)
        waits = [wait for of_rank in result_of(task, ranks)["waits"] for wait in of_rank]
        if name in ("deepspeed", "lightning"):
            # They wait in every step, as they do for their own users. Where depends on the version.
            our_files = tuple(f"{file.name}:" for file in snapshot.sources())
            waits = [wait for wait in waits if wait.startswith(our_files)]
        assert not waits, "\n".join(waits)


@slow
@pytest.mark.parametrize("name", ["ddp", "horovod"])
def test_every_rank_skips_the_updates_in_which_one_overflowed(study, ranks, name):
    data = Data("noise", [4], 2, 1000, 0, "", "plain")
    task = task_of(name, f"{study}/own.py:overflowing", data, WORKERS, precision="fp16", steps=3)
    result = result_of(replace(task, save_weights=True), ranks)
    assert result["loss_scale"] == 2**14  # The worker itself checks that the ranks agree.
    weights = torch.load(study / task.path / "weights.pt", map_location=CPU)
    assert all(weight.isfinite().all() for weight in weights.values())


# Tests in this process.


@on_gpu
@pytest.mark.parametrize("kind", ["arrays", "noise"])
def test_batches_made_on_the_gpu_are_those_made_on_the_cpu(study, here, kind):
    def stream(device, tuned):
        batches = Batches(replace(pixels(study), kind=kind), study, True, 64, Share(), 0)
        return batches.stream(20, [device], 1, torch.float32, tuned, tuned)

    for batch, expected in zip(stream(here, True), stream(CPU, False), strict=True):
        torch.testing.assert_close(batch.inputs.cpu(), expected.inputs)
        assert torch.equal(batch.labels.cpu(), expected.labels)


@pytest.mark.parametrize("kind", ["arrays", "noise"])
def test_resident_data_needs_no_values_from_the_device(study, kind):
    """Meta tensors have no values, so anything that would wait for a GPU raises here."""
    batches = Batches(replace(pixels(study), kind=kind), study, True, 8, Share(), 0)
    (batch,) = batches.stream(1, [torch.device("meta")], 1, torch.float32, True, True)
    assert batches[0][0].is_meta and batch.inputs.shape == (8, 3, 32, 32)
    assert batch.inputs.is_contiguous(memory_format=torch.channels_last)


@on_gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_never_wait_in_the_timed_window(study, here, precision):
    skip_unless_device_has(precision)
    task = task_of("pytorch", "lenet", pixels(study), steps=4, precision=precision, batch_size=4)
    training = in_this_process(task, study, here)
    with WindowWatch() as watch:
        training.run()
    assert (watch.starts, watch.waits) == (1, set())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_nothing_in_the_timed_window_reads_a_value(study, precision):
    """This needs no GPU. On one, each such read would make the host wait."""
    keys = {"device": "cpu", "steps": 4, "precision": precision, "batch_size": 4}
    training = in_this_process(task_of("pytorch", "lenet", pixels(study), **keys), study, CPU)
    reads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.__name__.startswith(("_local_scalar_dense", "nonzero")):
                reads.append(training.updates)
            return op(*args, **kwargs or {})

    with Watch():
        training.run()
    assert set(reads) == {6}  # Only the loss is read, after the last update.


@pytest.fixture
def without_tf32(monkeypatch):
    """By default, convolutions in fp32 round to TF32 on a GPU."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.usefixtures("without_tf32")
@pytest.mark.parametrize(
    ("precision", "least", "most"), [("fp32", 0, 1e-3), ("bf16", 1e-4, 0.2), ("fp16", 1e-5, 0.1)]
)
def test_tuning_and_16_bits_change_the_work_only_by_rounding(study, here, precision, least, most):
    def change(**keys):
        task = task_of("pytorch", "lenet", pixels(study), steps=1, lr=0.01, batch_size=16, **keys)
        training = in_this_process(task, study, here)
        before = torch.cat([p.detach().flatten() for p in training.setup.model.parameters()])
        training.run()
        is_tuned = training.setup.channels_last and training.trainer.optimizer.defaults["fused"]
        assert bool(is_tuned) == task.config.tuned
        return torch.cat([p.detach().flatten() for p in training.setup.model.parameters()]) - before

    skip_unless_device_has(precision)
    stock = change(tuned=False)
    assert least <= (change(precision=precision) - stock).norm() / stock.norm() < most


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


def why_nothing_compiles():
    if not GPUS:
        if os.environ.get("DDLBENCH_TEST_COMPILE"):
            return None
        return "compiling takes a minute on the CPU; set DDLBENCH_TEST_COMPILE=1"
    if "not a GPU" in torch.cuda.get_device_name():
        return "the stand-in for CUDA cannot run compiled kernels"
    if not find_spec("triton") or torch.cuda.get_device_capability() < (7, 0):
        return "there is no Triton for this GPU"
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not has_compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs a C compiler and Python's headers"
    return None


@slow
@pytest.mark.usefixtures("without_tf32")
def test_a_compiled_run(study, here):
    """It comes last, because it takes longest and `make gpu-check` has a time limit."""
    if reason := why_nothing_compiles():
        pytest.skip(reason)

    def loss(is_compiled):
        task = task_of("pytorch", "lenet", pixels(study), steps=3, compile=is_compiled)
        training = in_this_process(task, study, here)
        training.run()
        return training.figures()["train_loss"]

    assert loss(is_compiled=True) == pytest.approx(loss(is_compiled=False), rel=1e-3)
