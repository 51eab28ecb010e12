"""Which tuning is applied, and what the record says of it. The GPUs here are only described."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ddlbench.core.config import Config
from ddlbench.core.data import Model
from ddlbench.core.tasks import RunTask
from ddlbench.implementations import gpu_tuning, tuning
from ddlbench.implementations.world import World
from ddlbench.worker import machine, runs, timing
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.inspection import inspect
from ddlbench.workloads.workload import Workload

CIFAR = DATASETS["cifar10"]
#: What torch says of each GPU.
GPUS = {
    "V100": SimpleNamespace(major=7, minor=0),
    "T4": SimpleNamespace(major=7, minor=5),
    "A100": SimpleNamespace(major=8, minor=0),
    "MI250X": SimpleNamespace(major=9, minor=0, gcnArchName="gfx90a:sramecc+:xnack-"),
    "MI300X": SimpleNamespace(major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-"),
}


def task_of(model, **keys):
    settings = {"implementation": "pytorch", "workers": 1, "batch_size": 64} | keys
    config = Config(model=model.name, workers_per_node=settings["workers"], **settings)
    return RunTask(config=config, model=model, data=CIFAR, site="local", processes=config.workers)


def world_on(device):
    return World(0, 1, 0, "127.0.0.1", "lo", [torch.device(device)], dist.HashStore())


def restore_torchs_defaults():
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def prepare_on(monkeypatch, tmp_path):
    """Prepares lenet as a rank on the named GPU would. Returns its model and its record."""
    for variable in ("PYTORCH_MIOPEN_SUGGEST_NHWC", "NVIDIA_TF32_OVERRIDE"):
        monkeypatch.delenv(variable, raising=False)
    restore_torchs_defaults()

    def prepare(gpu, **keys):
        is_amd = gpu.startswith("MI")
        monkeypatch.setattr(torch.version, "hip", "6.4.43482" if is_amd else None)
        monkeypatch.setattr(torch.version, "cuda", None if is_amd else "12.8")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: GPUS[gpu])
        task = task_of(Model("lenet"), device="cuda", **keys)
        session = SimpleNamespace(task=task, study=tmp_path, join=lambda: world_on("cuda:0"))
        setup, record = runs._prepare(session)
        return setup.model, record

    yield prepare
    restore_torchs_defaults()


@pytest.mark.parametrize(
    ("gpu", "suggest_nhwc", "expected"),
    [
        ("A100", None, "cuDNN autotuning, resident or pinned data, channels-last, fused step"),
        ("A100", "0", "cuDNN autotuning, resident or pinned data, channels-last, fused step"),
        ("MI250X", None, "resident or pinned data, fused step"),
        ("MI250X", "0", "resident or pinned data, fused step"),
        ("MI250X", "true", "resident or pinned data, fused step"),
        ("MI250X", "1", "resident or pinned data, channels-last, fused step"),
    ],
)
def test_a_gpu_gets_the_tuning_that_its_record_names(
    prepare_on, monkeypatch, gpu, suggest_nhwc, expected
):
    if suggest_nhwc:
        monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", suggest_nhwc)
    model, record = prepare_on(gpu)
    assert record["tuning"] == expected
    assert torch.backends.cudnn.benchmark == ("autotuning" in expected)
    assert model.conv2.weight.is_contiguous() == ("channels-last" not in expected)


@pytest.mark.parametrize("gpu", ["A100", "MI250X"])
def test_an_untuned_gpu_gets_no_tuning(prepare_on, monkeypatch, gpu):
    monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
    _, record = prepare_on(gpu, tuned=False)
    assert record["tuning"] is None
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("gpu", "asked", "recorded"),
    [
        ("A100", True, True),
        ("A100", False, False),
        # By default, torch uses it there for convolutions but not for matrix products.
        ("A100", None, None),
        ("V100", True, False),
        ("T4", True, False),
        ("T4", None, False),
        ("MI250X", True, False),
        ("MI300X", True, True),
        ("MI300X", False, False),
        ("MI300X", None, False),
    ],
)
def test_tf32_is_recorded_only_where_it_is_in_effect(prepare_on, gpu, asked, recorded):
    _, record = prepare_on(gpu, tf32=asked)
    assert record["tf32"] is recorded


def test_an_amd_gpu_without_tf32_is_not_asked_for_it(prepare_on):
    prepare_on("MI250X", tf32=True)
    assert not torch.backends.cuda.matmul.allow_tf32


def test_nvidias_variable_overrides_tf32(prepare_on, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    _, record = prepare_on("A100", tf32=True)
    assert record["tf32"] is False


def test_a_users_own_precision_is_recorded(prepare_on):
    prepare_on("A100", tf32=True)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    assert gpu_tuning.tf32_in_effect(torch.device("cuda:0")) is False


@pytest.mark.parametrize(
    ("name", "keys", "is_channels_last"),
    [
        # Each of these was timed in both formats.
        ("vgg11", {"batch_size": 4}, False),
        ("vgg11", {"batch_size": 16}, False),
        ("vgg11", {"batch_size": 32}, True),
        ("vgg11", {"batch_size": 1, "phase": "inference"}, True),
        ("resnet18", {"batch_size": 2}, False),
        ("resnet18", {"batch_size": 8}, True),
        ("resnet20", {"batch_size": 2}, True),
        ("lenet-wide", {"batch_size": 8}, True),
        # It is the size of a pass that counts, however the batch came to be divided.
        ("vgg11", {"accumulation": 4}, False),
        ("vgg11", {"implementation": "ddp", "workers": 4}, False),
        ("vgg11", {"implementation": "ddp", "workers": 2}, True),
        ("vgg11", {"device": "cuda", "batch_size": 4}, True),
    ],
)
def test_small_passes_through_large_convolutions_are_not_channels_last(
    tmp_path, monkeypatch, name, keys, is_channels_last
):
    monkeypatch.setattr(torch.version, "hip", None)
    planned = inspect(Model(name), CIFAR).workload.model
    setup = runs.setup_of(task_of(planned, **keys), world_on("cpu"), tmp_path)
    assert setup.channels_last == is_channels_last
    first = next(module for module in setup.model.modules() if isinstance(module, nn.Conv2d))
    assert first.weight.is_contiguous() != is_channels_last


def test_a_profile_times_each_batch_size_in_the_format_of_its_runs(tmp_path):
    task = task_of(Model("lenet", activation_bytes=8192), momentum=0.9)
    task = replace(task, data=replace(CIFAR, kind="noise", augment="none"))
    timer = timing._StepTimer(task, world_on("cpu"), tmp_path, tuned=True)
    weight = timer.trainer.module.conv2.weight
    for size, is_channels_last in [(2, False), (8, True), (2, False)]:
        timer.seconds(size)
        momentum = timer.trainer.optimizer.state[weight]["momentum_buffer"]
        for tensor in (weight, momentum, timer.batches[size].inputs):
            assert tensor.is_contiguous() != is_channels_last


def test_rocms_switches_are_part_of_the_environment():
    switches = {"PYTORCH_MIOPEN_SUGGEST_NHWC": "1", "HIPBLASLT_ALLOW_TF32": "1"}
    assert machine.lasting(machine.variables(switches)) == switches


def test_frozen_convolutions_stay_channels_last():
    workload = Workload(Model("vgg11", activation_bytes=2048), CIFAR)
    model = workload.build(seed=0)
    model.features.requires_grad_(False)
    assert tuning.tune_model(task_of(workload.model).config, model, workload, samples_per_pass=64)


def test_a_cpu_has_no_record_of_tf32():
    assert gpu_tuning.tf32_in_effect(torch.device("cpu")) is None
