"""The first part: whether the check can run here at all, and on what."""

import os
import platform
import sys
import warnings
from importlib.util import find_spec

from ddlbench.core import resources
from ddlbench.core.config import Config
from ddlbench.core.records import Record
from ddlbench.core.tasks import Task
from ddlbench.implementations.descriptions import BASELINE, IMPLEMENTATIONS
from ddlbench.worker import machine
from gpu_check.part import Workspace

_OLDEST_TORCH = "2.9"
#: The stand-in for CUDA has this in the name of its devices.
_STAND_IN = "not a GPU"
_OTHER_PYTHON = "Name another Python with `make gpu-check PYTHON=...`."


def describe(workspace: Workspace) -> None:
    frameworks = [it.package for it in IMPLEMENTATIONS.values() if it.package]
    packages = ["torch", "torchvision", "pytest", *frameworks]
    # These are stored before torch is imported, which may crash.
    versions: Record = {name: machine.installed_version(name) for name in packages}
    workspace.note(
        system=platform.platform(),
        cpu=machine.cpu_model(),
        variables=machine.variables(os.environ),
        versions=versions,
    )
    if obstacle := _missing_packages() or _unfit_torch():
        workspace.note(obstacle=obstacle)
        return
    workspace.note(usable_cores=len(os.sched_getaffinity(0)), **_devices())
    workspace.note(versions=versions | _software(), commit=resources.commit())
    workspace.note(free_memory_bytes=_free_bytes_after_a_kernel())


def _missing_packages() -> str | None:
    if missing := [name for name in ("torch", "torchvision", "pytest") if not find_spec(name)]:
        return f"{sys.executable} has no {' and no '.join(missing)}. {_OTHER_PYTHON}"
    return None


def _unfit_torch() -> str | None:
    import torch

    # As text, because a vendor's build such as 2.9.0a0 would count as older than 2.9.
    release = ".".join(torch.__version__.split(".")[:2])
    if torch.torch_version.TorchVersion(release) < _OLDEST_TORCH:
        return f"this is torch {release}, and {_OLDEST_TORCH} or later is needed. {_OTHER_PYTHON}"
    if not torch.version.cuda and not torch.version.hip:
        return f"torch {torch.__version__} was built without CUDA or ROCm. {_OTHER_PYTHON}"
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    lines = [
        f"torch sees no GPU on {platform.node()}. On a cluster, run the check on a compute node, "
        "as in `srun --gpus=1 --cpus-per-task=4 --mem=16G --time=10 make gpu-check`."
    ]
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            lines.append(f'{name} is "{os.environ[name]}".')
    lines += [f"torch says: {complaint.message}" for complaint in complaints]
    return "\n".join(lines)


def _devices() -> Record:
    import torch

    devices: list[Record] = []
    for index in range(torch.cuda.device_count()):
        device = torch.cuda.get_device_properties(index)
        architecture = f"sm_{device.major}{device.minor}"
        devices.append(
            {
                "name": device.name,
                "architecture": device.gcnArchName if torch.version.hip else architecture,
                "memory_bytes": device.total_memory,
            }
        )
    return {
        "devices": devices,
        "is_real_gpu": _STAND_IN not in devices[0]["name"],
        "has_bf16": torch.cuda.is_bf16_supported(including_emulation=False),
        "torch_built_for": torch.cuda.get_arch_list(),
    }


def _software() -> Record:
    """The versions that a run's result has, such as the driver's, cuDNN's and NCCL's."""
    import torch

    from ddlbench.implementations.world import World
    from ddlbench.worker import provenance

    config = Config(implementation=BASELINE, workers=1, workers_per_node=1, device="cuda")
    store = torch.distributed.HashStore()
    world = World(0, 1, 0, "127.0.0.1", "lo", [torch.device("cuda:0")], store)
    task = Task(config=config, site="local", processes=1)
    environment = provenance.describe(task, world, {})["environment"]
    not_versions = ("site", "worker", "cpu", "gpu")
    return {name: value for name, value in environment.items() if name not in not_versions}


def _free_bytes_after_a_kernel() -> int:
    """This raises if another job holds the GPU, or if this torch has no kernels for it."""
    import torch

    torch.ones(8, device="cuda").sum().item()
    return torch.cuda.mem_get_info()[0]
