"""What a run ran on: its hardware, its software, and the variables that affect its speed.

The analysis pools runs only if their `environment_id` is equal. `platform_id` covers just the site
and the hardware, and so it survives an upgrade of the software.
"""

import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path

import torch

from ddlbench.core.outcomes import Environment, Outcome
from ddlbench.core.records import digest
from ddlbench.core.tasks import Task
from ddlbench.core.version import __version__
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.world import World
from ddlbench.worker import position

#: Only these variables are recorded, so that no secret reaches a result.
_AFFECTS_SPEED = re.compile(
    r"(OMP|KMP|GOMP|MKL|OPENBLAS|DNNL|ONEDNN|MALLOC|NCCL|RCCL|TORCH_NCCL|GLOO|HOROVOD|UCX|FI|MIOPEN"
    r"|HSA|CUBLAS|CUDNN|TORCH_CUDNN)_\w+|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|LD_PRELOAD"
    r"|CUDA_(LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS|MODULE_LOADING)|NVIDIA_TF32_OVERRIDE"
)
_MAY_BE_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE")
#: These are recorded, but are not part of the environment. They follow from `threads`, or they
#: differ from job to job with no effect on speed.
_INCIDENTAL = re.compile(r"(OMP|MKL)_NUM_THREADS|.*(PATH|DIR|FILE|HOME|ROOT|_ID)")


def variables() -> dict[str, str]:
    """The environment variables that affect speed."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if _AFFECTS_SPEED.fullmatch(name) and not _MAY_BE_SECRET.search(name)
    }


def describe(task: Task, world: World, speed_variables: dict[str, str]) -> Outcome:
    """The fields of a result that say where it was measured. Every rank must call this."""
    hosts = world.gather(position.node_name())
    hardware = _hardware(task, world)
    environment = hardware | _software(task, world)
    for name, value in speed_variables.items():
        if not _INCIDENTAL.fullmatch(name):
            environment[name] = value
    # The other backends choose their own interface.
    uses_interface = world.size > 1 and world.backend == "gloo"
    return Outcome(
        environment=environment,
        environment_id=digest(environment),
        platform_id=digest(hardware),
        hosts=list(dict.fromkeys(hosts)),
        interface=world.interface if uses_interface else None,
        variables=speed_variables,
        data_fingerprint=task.config.data_fingerprint,
    )


def field(file: str, pattern: str) -> str | None:
    """The pattern's first group in a file such as /proc/cpuinfo, if this system has both."""
    path = Path(file)
    if path.exists() and (match := re.search(pattern, path.read_text())):
        return match[1]
    return None


def _hardware(task: Task, world: World) -> Environment:
    cpu = field("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    gpus = [torch.cuda.get_device_name(device) for device in world.devices if device.type == "cuda"]
    cpu_models = set()
    gpu_models = set()
    for rank_cpu, rank_gpus in world.gather([cpu, gpus]):
        cpu_models.add(rank_cpu)
        gpu_models.update(rank_gpus)
    return {
        "site": task.site,
        "cpu": ", ".join(sorted(cpu_models)),
        "gpu": ", ".join(sorted(gpu_models)) or None,
    }


def _software(task: Task, world: World) -> Environment:
    software: Environment = {
        "ddlbench": __version__,
        # The worker's folder is named by the digest of its code.
        "worker": Path(sys.argv[0]).name,
        "kernel": platform.release(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    packages = ["torchvision", "numpy", "pillow"]
    description = IMPLEMENTATIONS.get(task.config.implementation)
    if description and description.package:
        packages.append(description.package)
    for package in packages:
        software[package] = _installed_version(package)
    if world.device.type == "cuda":
        software.update(_gpu_software())
    return software


def _gpu_software() -> Environment:
    nvidia_driver = field("/proc/driver/nvidia/version", r"Module.*?\s(\d+\.[\d.]+)")
    amd_driver = field("/sys/module/amdgpu/version", r"(\S+)")
    toolkit = "rocm" if torch.version.hip else "cuda"
    return {
        "driver": nvidia_driver or amd_driver,
        toolkit: torch.version.hip or torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
    }


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
