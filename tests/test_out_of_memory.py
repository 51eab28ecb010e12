"""Which failures of the GPU vendors' libraries count as `out_of_memory`.

The messages are in the formats of torch's, NCCL's, ROCm's and Horovod's sources.
"""

import signal

import pytest
from torch.distributed import DistBackendError

from ddlbench.worker import diagnosis


class HorovodInternalError(RuntimeError):
    pass


def nccl_error(last_error, kind="cuda"):
    return DistBackendError(
        f"NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, unhandled {kind} "
        "error (run with NCCL_DEBUG=INFO for details), NCCL version 2.27.5\n"
        f"ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n{last_error}"
    )


def wrapped(error):
    outer = RuntimeError("the step failed")
    outer.__cause__ = error
    return outer


NO_MEMORY = "Cuda failure 2 'out of memory'"
NO_BUFFER = "Failed to CUDA calloc 10485760 bytes"
BAD_ADDRESS = "Cuda failure 'an illegal memory access was encountered'"
HOROVODS_NCCL = HorovodInternalError("ncclCommInitRank failed: unhandled cuda error")
SHUT_DOWN = HorovodInternalError("Horovod has been shut down. This was caused by an exception")
THREAD_FAILED = "[E operations.cc:697] [1]: Horovod background loop uncaught exception: "
TERMINATE = "terminate called after throwing an instance of 'c10::Error'\n  what():  "
HSA = (
    ":0:rocdevice.cpp :3672: Callback: Queue 0x7f Aborting with error : "
    "HSA_STATUS_ERROR_OUT_OF_RESOURCES: The runtime failed to allocate the necessary resources. "
    "Code: 0x1008 Available Free mem : "
)


def diagnose(logs, error=None, printed=("", ""), warned=((), ())):
    """Rank 0 of two has raised the error, or else has been aborted."""
    (logs / "launcher.log").touch()
    for rank in (0, 1):
        (logs / f"rank{rank}.log").write_text(printed[rank])
        lines = [f"\nn1:7:9 [0] include/alloc.h:228 NCCL WARN {it}\n" for it in warned[rank]]
        (logs / f"nccl{rank}.log").write_text("".join(lines))
    if error:
        diagnosis.report_error(error, 0, logs)
    exit_statuses = [1 if error else -signal.SIGABRT, None]
    return diagnosis.cause_of_death(exit_statuses, logs, was_memory_short=False)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "cuFFT error: HIPFFT_ALLOC_FAILED",
        "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`",
        "miopenStatusAllocFailed",
        "rocblas error: rocblas_status_memory_error",
        "HIP error: out of memory",
        "std::bad_alloc",
        "cudaEventCreateWithFlags failed: out of memory",
        "Triton Error [CUDA]: out of memory",
        NO_MEMORY,
        "HIP failure 'out of memory'",
        NO_BUFFER,
        "Failed to CUDA host alloc 2147483648 bytes",
    ],
)
@pytest.mark.parametrize("form", ["alone", "wrapped", "far down", "abort"])
def test_a_failed_allocation_is_found_and_quoted(tmp_path, message, form):
    failure = {
        "alone": lambda: diagnose(tmp_path, RuntimeError(message)),
        "wrapped": lambda: diagnose(tmp_path, wrapped(RuntimeError(message))),
        "far down": lambda: diagnose(tmp_path, RuntimeError(f"{'long ' * 200}\n\n{message}\nmore")),
        "abort": lambda: diagnose(tmp_path, printed=[f"an error\n{TERMINATE}{message}\n", ""]),
    }[form]()
    assert failure.status == "out_of_memory"
    assert message in failure.reason and len(failure.reason) <= 500


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [
        ({"error": nccl_error(NO_MEMORY)}, NO_MEMORY),
        ({"error": nccl_error(NO_BUFFER), "warned": [[NO_MEMORY, NO_BUFFER], []]}, NO_MEMORY),
        ({"error": nccl_error(""), "warned": [[NO_MEMORY], []]}, NO_MEMORY),
        ({"error": HOROVODS_NCCL, "warned": [[NO_MEMORY, NO_BUFFER], []]}, NO_MEMORY),
        # The rank that reports first need not be the one that lacked memory.
        (
            {"error": nccl_error("Connection closed", "system"), "warned": [[], [NO_MEMORY]]},
            f"rank 1: {NO_MEMORY}",
        ),
        (
            {
                "error": SHUT_DOWN,
                "printed": [f"{THREAD_FAILED}Broken pipe", f"{THREAD_FAILED}CUDA out of memory."],
            },
            "CUDA out of memory",
        ),
        ({"printed": [f"{TERMINATE}{nccl_error('')}", ""], "warned": [[NO_MEMORY], []]}, NO_MEMORY),
        ({"printed": [f"{HSA}62 MB", ""]}, "Available Free mem : 62 MB"),
    ],
)
def test_the_cause_may_be_only_in_a_log(tmp_path, evidence, cause):
    failure = diagnose(tmp_path, **evidence)
    assert failure.status == "out_of_memory" and cause in failure.reason


@pytest.mark.parametrize(
    "evidence",
    [
        {"error": RuntimeError("CUDA error: an illegal memory access was encountered")},
        {"error": RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `gemm`")},
        {"error": RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")},
        {"error": RuntimeError("out of resource: shared memory, Required: 131072")},
        {"error": ValueError("no such layer\nIf you run out of memory, use a smaller batch.")},
        # These two come of `ulimit -l`, and the next of a small /dev/shm.
        {"error": RuntimeError("Call to ibv_reg_mr failed with error Cannot allocate memory")},
        {
            "error": nccl_error("Call to ibv_create_cq failed: Cannot allocate memory", "system"),
            "warned": [["Call to ibv_create_cq failed with error Cannot allocate memory"], []],
        },
        {
            "error": nccl_error(
                "Error while creating shared memory segment /dev/shm/nccl-x", "system"
            )
        },
        {"error": nccl_error(NO_BUFFER), "warned": [[BAD_ADDRESS, NO_BUFFER], []]},
        {"error": HOROVODS_NCCL, "warned": [[BAD_ADDRESS, NO_BUFFER], []]},
        {"error": HOROVODS_NCCL},
        {"error": SHUT_DOWN, "printed": ["", f"{THREAD_FAILED}Connection closed by peer"]},
        # In these, the run had recovered from a lack of memory, and failed for something else.
        {"error": KeyError("x"), "warned": [[NO_MEMORY], []]},
        {"error": nccl_error(BAD_ADDRESS), "warned": [[NO_MEMORY, BAD_ADDRESS], []]},
        {"printed": [f"Plan failed: CUDA out of memory.\n{TERMINATE}device-side assert", ""]},
        {"printed": ["Memory access fault by GPU node-4 on address 0x7f", ""]},
        {"printed": [f"{HSA}61440 MB", ""]},
    ],
)
def test_what_only_looks_like_a_lack_of_memory_is_a_failure(tmp_path, evidence):
    assert diagnose(tmp_path, **evidence).status == "failed"


def test_a_ranks_words_in_sruns_log_are_not_taken_for_slurms(tmp_path):
    (tmp_path / "launcher.log").write_text("17: Plan failed: CUDA out of memory.\n")
    assert diagnose(tmp_path, KeyError("x")).status == "failed"
    (tmp_path / "launcher.log").write_text("srun: error: n1: task 0: Out Of Memory\n")
    assert diagnose(tmp_path).reason == "rank 0 was killed for its memory"
