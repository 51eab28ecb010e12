"""How Python, torch and the GPU vendors' libraries say that memory ran out. Standard library only.

Each function returns the line that says so, or None. Errors that lack of memory may cause, but that
have other causes too, do not count. CUBLAS_STATUS_NOT_INITIALIZED is one of those.
"""

import re
from collections.abc import Iterable

#: These words count only in an error's first line. Further down, they may be advice or quoted code.
_IN_PLAIN_WORDS = re.compile(
    r"MemoryError|out of memory|(can't|cannot) allocate memory", re.IGNORECASE
)
_FROM_A_LIBRARY = re.compile(
    "|".join(
        [
            # The CUDA and HIP runtimes, as torch, NCCL, Triton and Horovod quote them.
            r"(CUDA|HIP)( driver)?( error:|\]:)? out of memory",
            r"(Cuda|HIP) failure:? (\d+ )?'out of memory'",
            r"(cuda|hip)\w+ failed: out of memory",
            r"(cuda|hip)Error(MemoryAllocation|OutOfMemory)|(CUDA|HIP)_ERROR_OUT_OF_MEMORY",
            # cuBLAS, cuDNN, cuFFT, cuRAND, cuSOLVER and cuSPARSE, and their HIP counterparts.
            r"\b(CU|HIP)[A-Z_]+_ALLOC(ATION)?_FAILED",
            r"miopenStatusAllocFailed|\broc[a-z]+_status_memory_error",
            # ROCm's runtime aborts like this. With memory to spare, it lacks something else.
            r"HSA_STATUS_ERROR_OUT_OF_RESOURCES.*Available Free mem : \d{1,3} MB",
            r"std::bad_alloc|Failed to malloc \d+ bytes",
        ]
    )
)
#: Network drivers say "Cannot allocate memory" when they meet a limit such as `ulimit -l`.
_FROM_A_NETWORK_DRIVER = re.compile(r"\bibv_\w+|\bfi_\w+|NET/(IB|OFI)")
#: NCCL says this after any CUDA call of an allocation has failed, for whatever cause.
_NCCL_GOT_NO_BUFFER = re.compile(r"Failed to CUDA (calloc|malloc|host alloc)")
_NCCL_CALL_FAILED = re.compile(r"(Cuda|HIP) failure")


def in_first_line(line: str) -> str | None:
    if _IN_PLAIN_WORDS.search(line) and not _FROM_A_NETWORK_DRIVER.search(line):
        return line
    return in_lines([line])


def in_lines(lines: Iterable[str]) -> str | None:
    """For the lines of one error, or of one rank's warnings from NCCL, in their order."""
    has_other_cause = False
    for line in lines:
        if _FROM_A_LIBRARY.search(line):
            return line.strip()
        if _NCCL_GOT_NO_BUFFER.search(line) and not has_other_cause:
            return line.strip()
        has_other_cause = has_other_cause or names_cuda_failure(line)
    return None


def names_cuda_failure(text: str) -> bool:
    """Whether NCCL says here how one of its CUDA calls failed."""
    return bool(_NCCL_CALL_FAILED.search(text))
