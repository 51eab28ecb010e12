"""What can be said of this machine and its software without torch. Planning asks for it too."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

#: Only these variables are recorded, so that no secret reaches a result.
_AFFECTS_SPEED = re.compile(
    r"(OMP|KMP|GOMP|MKL|OPENBLAS|DNNL|ONEDNN|MALLOC|NCCL|RCCL|TORCH_NCCL|GLOO|HOROVOD|UCX|FI|MIOPEN"
    r"|HSA|CUBLAS|CUDNN|TORCH_CUDNN)_\w+|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|LD_PRELOAD"
    r"|CUDA_(LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS|MODULE_LOADING)|NVIDIA_TF32_OVERRIDE"
    r"|PYTORCH_MIOPEN_\w+|HIPBLASLT_ALLOW_TF32"
    r"|OMPI_MCA_(btl|pml|mtl|coll|mpi)\w*|MPICH_\w+|I_MPI_(FABRICS|OFI_PROVIDER|ADJUST_\w+)"
    r"|TF_ENABLE_ONEDNN_OPTS|(TF_)?XLA_FLAGS"
)
_MAY_BE_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE")
#: These are recorded, but are not part of the environment. They follow from `threads`, or they
#: differ from job to job with no effect on speed.
_INCIDENTAL = re.compile(r"(OMP|MKL)_NUM_THREADS|.*(PATH|DIR|FILE|HOME|ROOT|_ID)")

CPU_INFO = "/proc/cpuinfo"
# Linux gives an Arm processor as two numbers. lscpu could name it, but the name would then depend
# on the release of lscpu in each container, and results from one machine would not be pooled.
_ARM_IMPLEMENTERS = {
    0x41: "Arm",
    0x43: "Cavium",
    0x46: "Fujitsu",
    0x48: "HiSilicon",
    0x4E: "NVIDIA",
    0x51: "Qualcomm",
    0x61: "Apple",
    0xC0: "Ampere",
}
_ARM_PARTS = {
    (0x41, 0xD08): "Cortex-A72",
    (0x41, 0xD0B): "Cortex-A76",
    (0x41, 0xD0C): "Neoverse-N1",
    (0x41, 0xD40): "Neoverse-V1",
    (0x41, 0xD42): "Cortex-A78AE",
    (0x41, 0xD49): "Neoverse-N2",
    (0x41, 0xD4F): "Neoverse-V2",
    (0x41, 0xD84): "Neoverse-V3",
    (0x41, 0xD85): "Cortex-X925",
    (0x41, 0xD87): "Cortex-A725",
    (0x41, 0xD8E): "Neoverse-N3",
    (0x43, 0x0AF): "ThunderX2",
    (0x46, 0x001): "A64FX",
    (0x48, 0xD01): "TaiShan-v110",
    (0x4E, 0x004): "Carmel",
    (0xC0, 0xAC3): "Ampere-1",
    (0xC0, 0xAC4): "Ampere-1a",
}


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
    if sys.platform == "darwin" and platform.machine() == "arm64":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(query, capture_output=True, text=True).stdout.strip() or "arm64"
    # Where an Arm kernel gives a model name, it is only that of the architecture.
    name = _arm_model() or field(CPU_INFO, r"model name\s*: (.*)")
    # POWER calls this line `cpu`, and RISC-V calls it `uarch`.
    return name or field(CPU_INFO, r"(?m)^(?:cpu|uarch)\s*: (.*)") or platform.machine()


def _arm_model() -> str:
    """Each kind of core, since one processor may have several. It is empty on other processors."""
    path = Path(CPU_INFO)
    text = path.read_text() if path.exists() else ""
    implementers = re.findall(r"CPU implementer\s*: (0x\w+)", text)
    parts = re.findall(r"CPU part\s*: (0x\w+)", text)
    names = set()
    for implementer, part in zip(implementers, parts, strict=False):
        maker = _ARM_IMPLEMENTERS.get(int(implementer, 16), f"Arm implementer {implementer}")
        core = _ARM_PARTS.get((int(implementer, 16), int(part, 16)), f"part {part}")
        names.add(f"{maker} {core}")
    return " + ".join(sorted(names))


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
        pass
    # Its distribution may have another name, as tensorflow-cpu has.
    is_importable = package.isidentifier() and importlib.util.find_spec(package)
    others = importlib.metadata.packages_distributions().get(package) if is_importable else None
    return importlib.metadata.version(others[0]) if others else None


def memory_of_node() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
