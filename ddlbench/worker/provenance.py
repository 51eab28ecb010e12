"""What a run ran on."""

import importlib.metadata
import os
import platform
import re
import socket
import sys
from pathlib import Path

import torch

from ddlbench.core.records import Record, digest
from ddlbench.core.tasks import Task
from ddlbench.core.version import __version__
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.world import World

#: Only variables that affect speed are recorded, so no secret can be.
_VARIABLES = re.compile(
    r"(OMP|KMP|GOMP|MKL|OPENBLAS|DNNL|ONEDNN|MALLOC|NCCL|RCCL|TORCH_NCCL|GLOO|HOROVOD|UCX|FI|MIOPEN"
    r"|HSA|CUBLAS|CUDNN|TORCH_CUDNN)_\w+|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|LD_PRELOAD"
    r"|CUDA_(LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS|MODULE_LOADING)|NVIDIA_TF32_OVERRIDE"
)
_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE")
#: These follow from `threads`, or differ from job to job with no effect on speed.
_INCIDENTAL = re.compile(r"(OMP|MKL)_NUM_THREADS|.*(PATH|DIR|FILE|HOME|ROOT|_ID)")


def variables() -> dict[str, str]:
    found = sorted(os.environ.items())
    return {k: v for k, v in found if _VARIABLES.fullmatch(k) and not _SECRET.search(k)}


def environment(spec: Task, world: World, variables: dict[str, str]) -> Record:
    """Runs are pooled within an environment. A platform is its site and hardware alone."""
    gpus = [torch.cuda.get_device_name(d) for d in world.devices if d.type == "cuda"]
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    hosts, cpus, all_gpus = zip(*world.gather([host, _cpu_model(), gpus]), strict=True)
    hardware = {
        "site": spec.site,
        "cpu": ", ".join(sorted(set(cpus))),
        "gpu": ", ".join(sorted({gpu for gpus in all_gpus for gpu in gpus})) or None,
    }
    description = IMPLEMENTATIONS.get(spec.config.implementation)
    packages = [
        "torchvision",
        "numpy",
        "pillow",
        description and description.package,
    ]
    software = {
        "ddlbench": __version__,
        "worker": Path(sys.argv[0]).name,  # the digest of its code
        "kernel": platform.release(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        **{package: _version(package) for package in packages if package},
        **(_gpu_software() if gpus else {}),
        **{name: value for name, value in variables.items() if not _INCIDENTAL.fullmatch(name)},
    }
    return {
        "environment": hardware | software,
        "environment_id": digest(hardware | software),
        "platform_id": digest(hardware),
        "hosts": list(dict.fromkeys(hosts)),
        "interface": world.interface if world.size > 1 and world.backend == "gloo" else None,
        "variables": variables,
        "data_fingerprint": spec.config.data_fingerprint,
    }


def _gpu_software() -> Record:
    nvidia = field("/proc/driver/nvidia/version", r"Module.*?\s(\d+\.[\d.]+)")
    return {
        "driver": nvidia or field("/sys/module/amdgpu/version", r"(\S+)"),
        "rocm" if torch.version.hip else "cuda": torch.version.hip or torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
    }


def _cpu_model() -> str:
    return field("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()


def field(file: str, pattern: str) -> str | None:
    found = re.search(pattern, Path(file).read_text()) if Path(file).exists() else None
    return found[1] if found else None


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
