import os
import shutil
import subprocess
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import cuda_stand_in
import pytest
from helpers import HOROVOD_WITH_MPI, lab_cluster, write_workload
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SBIN = f"{os.environ['PATH']}:/usr/sbin"
#: Whether this machine has each thing that a test can ask for with `pytest.mark.needs`.
PRESENT = {
    "slurm": all(shutil.which(name, path=SBIN) for name in ("slurmctld", "slurmd", "munged")),
    "chromium": shutil.which("chromium") or shutil.which("chromium-browser"),
    **{name: find_spec(name) for name in ("horovod", "deepspeed", "lightning")},
    **{name: find_spec(name) for name in ("tensorflow", "onnxruntime", "sacrebleu")},
    "cuda_stand_in": shutil.which("cc") and cuda_stand_in.headers(),
    "mpi": (HOROVOD_WITH_MPI / "horovod").is_dir(),
    "lmod": Path("/usr/share/lmod/lmod/init/bash").exists(),
    "accounting": all(shutil.which(name, path=SBIN) for name in ("slurmdbd", "mariadbd")),
    "namespaces": shutil.which("tc", path=SBIN)
    and os.geteuid() == 0
    and subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode == 0,
}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run the files with the most slow tests first, keeping the order within each file.

    `make test` hands out whole files in this order. The quick files then fill the gaps at the end,
    and no core waits while the other finishes a long file.
    """
    slow_tests = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (-slow_tests[item.path], item.path))


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        (name,) = mark.args
        if PRESENT[name]:
            continue
        if os.environ.get("CI"):
            pytest.fail(f"this machine has no {name}")
        pytest.skip(f"this machine has no {name}")


@pytest.fixture(scope="session")
def chromium():
    return PRESENT["chromium"]


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The folder of the built stand-in for CUDA. Pass it to `cuda_stand_in.environment`."""
    folder = tmp_path_factory.mktemp("cuda")
    cuda_stand_in.build(folder)
    return folder


@pytest.fixture(scope="session")
def workload(tmp_path_factory):
    """The keys of a tiny study on a user's own model and data."""
    return write_workload(tmp_path_factory.mktemp("workload"))


@pytest.fixture(scope="module")
def lab():
    """A real three-node Slurm cluster, which this process and its children talk to."""
    with lab_cluster("--nodes=3") as folder:
        yield folder


@pytest.fixture(autouse=True, scope="module")
def _forget_what_libraries_tell_torch():
    """Importing a framework can set torch's variables, and later ranks could then not be forked."""
    before = set(os.environ)
    yield
    for name in set(os.environ) - before:
        if name.startswith(("TORCH_", "PYTORCH_")):
            del os.environ[name]
