"""What can be said of this machine and its software without torch. Planning asks for it too."""

import importlib.metadata
import platform
import re
from collections.abc import Mapping
from pathlib import Path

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


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment variables that affect speed."""
    return {
        name: value
        for name, value in sorted(environment.items())
        if _AFFECTS_SPEED.fullmatch(name) and not _MAY_BE_SECRET.search(name)
    }


def lasting(speed_variables: Mapping[str, str]) -> dict[str, str]:
    """Those that are part of the environment."""
    return {name: it for name, it in speed_variables.items() if not _INCIDENTAL.fullmatch(name)}


def cpu_model() -> str:
    return field("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()


def field(file: str, pattern: str) -> str | None:
    """The pattern's first group in a file such as /proc/cpuinfo, if this system has both."""
    path = Path(file)
    if path.exists() and (match := re.search(pattern, path.read_text())):
        return match[1]
    return None


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
