"""Which version of NCCL, or of RCCL, a framework uses in this process.

torch and Horovod each report the version that they were compiled against. If they load NCCL as a
shared library, the one that they get may be another, so that library itself is asked.
"""

import ctypes
import mmap
import re
from importlib.util import find_spec
from pathlib import Path

import torch

#: NCCL has this text in its code, so a library that contains its own NCCL has it too.
_BANNER = re.compile(rb"NCCL version (\d+\.\d+\.\d+)")
_SHARED_LIBRARY = re.compile(rb"lib[nr]ccl\.so")


def of_torch() -> str | None:
    if not hasattr(torch._C, "_nccl_version"):
        return None
    return _of_shared_library(torch._C.__file__) or ".".join(map(str, torch.cuda.nccl.version()))


def of_horovod() -> str | None:
    """By default, Horovod's build copies an NCCL into Horovod, whichever one torch has."""
    library = library_of_horovod()
    return of_library(library) if library else None


def library_of_horovod() -> Path | None:
    package = find_spec("horovod")
    if package is None or package.origin is None:
        return None
    return next(Path(package.origin).parent.glob("torch/mpi_lib_v2*.so"), None)


def of_library(library: Path) -> str | None:
    """It is None if the library has no NCCL, even though torch, which it may load, has one."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        if banner := _BANNER.search(code):
            return banner[1].decode()
        if not _SHARED_LIBRARY.search(code):
            return None
    return _of_shared_library(str(library))


def _of_shared_library(user: str) -> str | None:
    """The version of the shared NCCL that the library `user` calls."""
    try:
        # This is the order in which the dynamic linker looks, so LD_PRELOAD is respected.
        scopes = [ctypes.CDLL(None), ctypes.CDLL(user)]
    except OSError:
        return None
    for scope in scopes:
        code = ctypes.c_int()
        if hasattr(scope, "ncclGetVersion") and scope.ncclGetVersion(ctypes.byref(code)) == 0:
            # Up to version 2.8, the minor number had only one digit in this code.
            major, rest = divmod(code.value, 10_000 if code.value >= 10_000 else 1000)
            return f"{major}.{rest // 100}.{rest % 100}"
    return None
