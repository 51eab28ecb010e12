"""Build Horovod from its source release, for the torch of the interpreter that runs this file.

    python build_horovod.py [--nccl] [--mpi] [--optional] [--target DIR]

Horovod 0.28.1 predates today's torch and compilers, so a few lines of its build files are edited
first, and one fault in its choice of network is fixed. The wheel is cached, so it compiles once.
"""

import argparse
import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
BUILD_TOOLS = ["cmake<4", "setuptools<82", "wheel", "packaging"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# Run in a child, because the compiled library loads only on import and can crash when it does.
PROBE = "import horovod.torch as hvd; assert hvd.gloo_built()"


class BuildError(Exception):
    """Horovod cannot be built here; the message says why."""


def torch_version() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        raise BuildError(f"torch is not installed for {sys.executable}") from None


def check_not_rocm() -> None:
    """ROCm 6 removed three things that Horovod's build needs. torch 2.9 has ROCm 6 or later.

    They are the header rccl.h at the top of the include folder, the macro __HIP_PLATFORM_HCC__, and
    the folder hip/cmake, from which the build takes hip_add_library.
    """
    # A centre's own build of torch need not have "rocm" in its version.
    query = [sys.executable, "-c", "import torch; print('ROCm', torch.version.hip)"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    if rocm := re.search(r"(?m)^ROCm (\d+\.\d+)", answer):
        raise BuildError(
            f"this torch is for ROCm {rocm[1]}, and Horovod {VERSION}, the last release, cannot be "
            "built for GPUs with ROCm 6 or later. Leave horovod out of the study, or give it a "
            "Python that has a patched Horovod, under `environments` in the site file."
        )


def cache_folder(nccl: bool, mpi: bool) -> Path:
    """One folder for each combination that needs its own binary."""
    torch_build = subprocess.run(
        [sys.executable, "-c", "import torch; print(torch.__config__.show())"],
        capture_output=True,
        check=False,
    ).stdout
    recipe = hashlib.sha256(Path(__file__).read_bytes() + torch_build).hexdigest()[:10]
    name = [sys.implementation.cache_tag, platform.machine(), f"torch{torch_version()}"]
    kind = "nccl" if nccl else "cpu"
    if mpi:
        kind += "-mpi"
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "ddlbench" / "horovod" / "-".join([*name, kind, recipe])


def edits(nccl: bool) -> list[tuple[str, str, str]]:
    """(file, old text, new text) for each change to the source."""
    torch = tuple(int(part) for part in torch_version().split(".")[:2])
    standard = 20 if torch >= (2, 14) else 17
    changes = [
        ("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 17"),
        ("CMakeLists.txt", '"-O2" "-O3"', '"-O2 -g" "-O3"'),  # debug symbols only slow the build
        ("horovod/torch/CMakeLists.txt", "CXX_STANDARD 14", f"CXX_STANDARD {standard}"),
        ("third_party/gloo/CMakeLists.txt", "-std=c++11", "-std=c++17"),
        # Its data connections ignore the interface that it is given, and use whatever address the
        # host's name has: often loopback, which no other node can reach.
        (
            "horovod/common/gloo/gloo_context.cc",
            "assert(global_context.IsEnabled());",
            "assert(global_context.IsEnabled()); gloo_iface_ = global_context.gloo_iface_;",
        ),
    ]
    if not nccl:
        # A CUDA build of torch would otherwise call for a matching CUDA toolkit.
        finder = "cmake/Modules/FindPytorch.cmake"
        changes += [
            (finder, "(torch.version.cuda is not None)", "False"),
            (finder, "(torch.version.hip is not None)", "False"),
            ("CMakeLists.txt", "\nif(CMAKE_CUDA_COMPILER)", "\nif(FALSE)"),
        ]
    return changes


def build_environment(tools: Path, nccl: bool, mpi: bool) -> dict[str, str]:
    env = dict(os.environ)
    flags = "-include cstdint -include stdexcept -Wno-template-body"
    env["CXXFLAGS"] = f"{env.get('CXXFLAGS', '')} {flags}"
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tools), env.get("PYTHONPATH")]))
    env["HOROVOD_CMAKE"] = str(tools / "cmake" / "data" / "bin" / "cmake")
    env["MAKEFLAGS"] = f"-j{min(os.cpu_count() or 1, 8)}"
    env.update(HOROVOD_WITH_PYTORCH="1", HOROVOD_WITH_GLOO="1")
    env.update({f"HOROVOD_WITHOUT_{name}": "1" for name in ("TENSORFLOW", "MXNET")})
    env["HOROVOD_WITH_MPI" if mpi else "HOROVOD_WITHOUT_MPI"] = "1"
    if nccl:
        env["HOROVOD_GPU_OPERATIONS"] = "NCCL"
    return env


def call(step: str, command: list[str], log: Path, env: dict[str, str] | None = None) -> None:
    with log.open("a") as stream:
        done = subprocess.run(command, stdout=stream, stderr=stream, env=env, check=False)
    if done.returncode:
        lines = log.read_text(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line.lower().split(":")), None)
        cause = cause or next((line for line in lines if "error:" in line.lower()), lines[-1])
        raise BuildError(f"{step} failed: {cause.strip()}\nThe whole log is {log}")


def build_wheel(cache: Path, nccl: bool, mpi: bool) -> None:
    compiler = os.environ.get("CXX", "c++").split()[0]
    for program in (compiler, "make", *(["mpicxx"] if mpi else [])):
        if not shutil.which(program):
            raise BuildError(f"{program} is not on PATH")
    print(f"Building Horovod {VERSION}. This takes a few minutes, once.", flush=True)
    log = cache / "build.log"
    log.write_text("")
    with tempfile.TemporaryDirectory(prefix="horovod-") as name:
        work = Path(name)
        tools = work / "tools"
        call("installing build tools", [*PIP, "install", "-t", str(tools), *BUILD_TOOLS], log)
        env = build_environment(tools, nccl, mpi)
        alone = ["--no-deps", "--no-build-isolation"]
        fetch = ["download", "-q", "-d", name, "--no-binary=horovod", f"horovod=={VERSION}"]
        call("downloading the source", [*PIP, *fetch, *alone], log, env)
        archive = work / f"horovod-{VERSION}.tar.gz"
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
            raise BuildError(f"{archive.name} does not have the checksum of the release")
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(work)
        source = work / f"horovod-{VERSION}"
        for file, old, new in edits(nccl):
            (source / file).write_text((source / file).read_text().replace(old, new))
        call("compiling", [*PIP, "wheel", "-w", str(cache), *alone, str(source)], log, env)


def install(nccl: bool, mpi: bool, target: Path | None) -> None:
    if nccl:
        check_not_rocm()
    cache = cache_folder(nccl, mpi)
    cache.mkdir(parents=True, exist_ok=True)
    if not any(cache.glob("horovod-*.whl")):
        build_wheel(cache, nccl, mpi)
    wheel = str(next(cache.glob("horovod-*.whl")))
    log = cache / "install.log"
    log.write_text("")
    alone = [*PIP, "install", "--force-reinstall", "--no-deps", wheel]
    env = dict(os.environ)
    if target:
        call("installing", [*alone, "--upgrade", "--target", str(target)], log)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(target), env.get("PYTHONPATH")]))
    else:
        call("installing", alone, log)
        call("installing its requirements", [*PIP, "install", wheel], log)
    probe = f"{PROBE} and hvd.mpi_built()" if mpi else PROBE
    call("importing it", [sys.executable, "-c", probe], log, env)
    print(f"Horovod {VERSION} is installed in {target or sys.prefix}.")


def main() -> int:
    parser = argparse.ArgumentParser(description="Build and install Horovod for this Python.")
    parser.add_argument("--nccl", action="store_true", help="for GPUs; needs CUDA and NCCL")
    parser.add_argument("--mpi", action="store_true", help="for backend: mpi; needs mpicxx")
    parser.add_argument("--optional", action="store_true", help="exit 0 even if it fails")
    parser.add_argument(
        "--target",
        type=Path,
        metavar="DIR",
        help="install a second build here, for PYTHONPATH, and leave this Python's own as it is",
    )
    args = parser.parse_args()
    try:
        install(args.nccl, args.mpi, args.target)
    except BuildError as error:
        print(f"Horovod was not installed: {error}", file=sys.stderr)
        runs = "runs with `backend: mpi`" if args.mpi else "horovod runs"
        print(f"Everything else works; {runs} will be `unavailable`.", file=sys.stderr)
        return 0 if args.optional else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
