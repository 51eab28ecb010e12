"""What a run ran on, and how much memory it took."""

import importlib.metadata
import os
import platform
import re
import resource
import socket
import sys
from pathlib import Path

import torch

from ddlbench import __version__
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.world import World
from ddlbench.records import Record, digest
from ddlbench.spec import Spec


def environment(spec: Spec, world: World) -> Record:
    """Runs are pooled within an environment, and compared within a platform. The two differ in the
    version of the framework under test, which the baseline does not have."""
    gpus = [torch.cuda.get_device_name(d) for d in world.devices if d.type == "cuda"]
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    hosts, cpus, all_gpus = zip(*world.gather([host, _cpu_model(), gpus]), strict=True)
    shared = {
        "site": spec.site,
        "cpu": ", ".join(sorted(set(cpus))),
        "gpu": ", ".join(sorted({gpu for gpus in all_gpus for gpu in gpus})) or None,
        "ddlbench": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "torchvision": _version("torchvision"),
    }
    package = IMPLEMENTATIONS[spec.config.implementation].package
    framework = {package: _version(package)} if package else {}
    return {
        "environment": shared | framework,
        "environment_id": digest(shared | framework),
        "platform_id": digest(shared),
        "hosts": list(dict.fromkeys(hosts)),
    }


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage would report the parent's peak if that was higher: it survives exec.
    if own := _field("/proc/self/status", r"VmHWM:\s*(\d+) kB"):
        return int(own) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def memory_of_node() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _cpu_model() -> str:
    return _field("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()


def _field(file: str, pattern: str) -> str | None:
    found = re.search(pattern, Path(file).read_text()) if Path(file).exists() else None
    return found[1] if found else None


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
