"""What `backend: mpi` needs of a rank. MPI itself is started by the framework, and finds its peers
through srun."""

import ctypes
import os

import torch

from ddlbench.worker.nccl_versions import library_of_horovod

#: MPICH's MPI_MAX_LIBRARY_VERSION_STRING. That of Open MPI is smaller.
_LONGEST_VERSION = 8192


def stay_within_node() -> None:
    """Open MPI would otherwise listen on every address, though it only uses shared memory."""
    # "vader" is Open MPI's transport through shared memory.
    os.environ.setdefault("OMPI_MCA_btl", "self,vader")


def use_interfaces(interfaces: str) -> None:
    """Tell Open MPI which interfaces its TCP may use, unless the site has told it.

    By itself it uses all but loopback. It refuses a list to include beside a list to exclude.
    """
    if "OMPI_MCA_btl_tcp_if_exclude" not in os.environ:
        os.environ.setdefault("OMPI_MCA_btl_tcp_if_include", interfaces)


def version(package: str | None) -> str | None:
    """The name and version of the MPI that Horovod, or else torch, is linked with."""
    library = library_of_horovod() if package == "horovod" else torch._C.__file__
    if library is None:
        return None
    text = ctypes.create_string_buffer(_LONGEST_VERSION)
    try:
        # The standard allows this call before MPI has been started.
        ctypes.CDLL(str(library)).MPI_Get_library_version(text, ctypes.byref(ctypes.c_int()))
    except (OSError, AttributeError):
        return None  # It was built without MPI, which its trainer will say.
    first_line = text.value.decode().strip().partition("\n")[0]
    return " ".join(first_line.partition(",")[0].split())
