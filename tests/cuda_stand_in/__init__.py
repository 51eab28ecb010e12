"""A stand-in for CUDA, on which the code for `device: cuda` runs without a GPU.

torch is the real one, with its own allocator, streams, events, autocast and autograd threads.
runtime.c makes device memory host memory, kernels.py computes with the CPU's kernels, and nccl.py
sends through Gloo. It is not a GPU, and says nothing about speed. docs/gpus.md has its limits.
"""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
#: The file of each library, by the name under which torch and ddlbench load it.
LIBRARIES = {"libcuda.so.1": "runtime.c", "libnvidia-ml.so.1": "nvml.c"}


def headers():
    """The folder of CUDA's headers. They come with Triton, and so with torch's builds for CUDA."""
    triton = find_spec("triton")
    folder = triton and Path(triton.origin).parent / "backends" / "nvidia" / "include"
    return folder if folder and folder.exists() else None


def build(folder):
    for library, source in LIBRARIES.items():
        options = ["-shared", "-fPIC", f"-I{headers()}", f"-Wl,-soname,{library}"]
        subprocess.run(["cc", *options, "-o", folder / library, HERE / source], check=True)
    # By this program, the local launcher knows that the machine has a GPU driver.
    program = folder / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'This is a stand-in for CUDA. There is no GPU.'\n")
    program.chmod(0o755)


def environment(folder, devices):
    """The variables for programs that are to see this many devices. `build` has filled `folder`."""
    python_path = [HERE / "startup", HERE.parent, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "LD_PRELOAD": ":".join(str(folder / library) for library in LIBRARIES),
        "PATH": f"{folder}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(str(entry) for entry in python_path if entry),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(devices))),
    }
