"""What a run ran on: its hardware, its software, and the variables that affect its speed.

The analysis pools runs only if their `environment_id` is equal. `platform_id` covers just the site
and the hardware, and so it survives an upgrade of the software.
"""

import platform
import sys
from pathlib import Path

import torch

from ddlbench.core.outcomes import Environment, Outcome
from ddlbench.core.records import digest
from ddlbench.core.tasks import DoctorTask, ModelTask, ScriptTask, Task
from ddlbench.core.version import __version__
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.world import World
from ddlbench.worker import mpi, nccl_versions, position
from ddlbench.worker.machine import cpu_model, field, installed_version, lasting

#: These may differ between the nodes of one cluster, and do not change what a run computes.
_OF_THE_NODE = {"kernel", "driver"}


def describe(task: Task, world: World, speed_variables: dict[str, str]) -> Outcome:
    """The fields of a result that say where it was measured. Every rank must call this."""
    hosts = world.gather(position.node_name())
    hardware = _hardware(task, world)
    software = _software(task, world)
    environment = hardware | software | lasting(speed_variables)
    # The other backends choose their own interface.
    uses_interface = world.size > 1 and world.backend == "gloo"
    return Outcome(
        environment=environment,
        environment_id=digest(environment),
        platform_id=digest(hardware),
        software_id=digest({name: software[name] for name in software.keys() - _OF_THE_NODE}),
        hosts=list(dict.fromkeys(hosts)),
        interface=world.interface if uses_interface else None,
        variables=speed_variables,
        data_fingerprint=task.config.data_fingerprint,
    )


def _hardware(task: Task, world: World) -> Environment:
    cpu = cpu_model()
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
        packages += [description.package, *description.other_packages]
    if isinstance(task, ModelTask | ScriptTask):
        packages += task.packages
    for package in packages:
        software[package] = installed_version(package)
    if world.backend == "mpi":
        software["mpi"] = mpi.version(description.package if description else None)
    if world.device.type == "cuda":
        software.update(_gpu_software())
        # Only rank 0 looks, because that can mean reading a large library.
        software["nccl"] = world.gather(_nccl_version(task) if world.rank == 0 else None)[0]
    return software


def _nccl_version(task: Task) -> str | None:
    """That of the NCCL which carries this task's data. The doctor's all-reduce is torch's."""
    description = IMPLEMENTATIONS.get(task.config.implementation)
    if description and description.package == "horovod" and not isinstance(task, DoctorTask):
        return nccl_versions.of_horovod()
    return nccl_versions.of_torch()


def _gpu_software() -> Environment:
    nvidia_driver = field("/proc/driver/nvidia/version", r"Module.*?\s(\d+\.[\d.]+)")
    amd_driver = field("/sys/module/amdgpu/version", r"(\S+)")
    toolkit = "rocm" if torch.version.hip else "cuda"
    return {
        "driver": nvidia_driver or amd_driver,
        toolkit: torch.version.hip or torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
    }
