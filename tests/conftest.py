import os
import shutil
import subprocess
from importlib.util import find_spec

import pytest
from helpers import lab_cluster, write_workload
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SBIN = f"{os.environ['PATH']}:/usr/sbin"
PRESENT = {
    "slurm": all(shutil.which(name, path=SBIN) for name in ("slurmctld", "slurmd", "munged")),
    "chromium": shutil.which("chromium") or shutil.which("chromium-browser"),
    **{name: find_spec(name) for name in ("horovod", "deepspeed", "lightning")},
    "lmod": os.path.exists("/usr/share/lmod/lmod/init/bash"),  # noqa: PTH110
    "accounting": all(shutil.which(name, path=SBIN) for name in ("slurmdbd", "mariadbd")),
    "namespaces": shutil.which("tc", path=SBIN)
    and os.geteuid() == 0
    and subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode == 0,
}


def pytest_runtest_setup(item):
    for name in (mark.args[0] for mark in item.iter_markers("needs")):
        if not PRESENT[name]:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this machine has no {name}")


@pytest.fixture(scope="session")
def chromium():
    return PRESENT["chromium"]


@pytest.fixture(scope="session")
def workload(tmp_path_factory):
    """The keys of a tiny study on a user's own model and data."""
    return write_workload(tmp_path_factory.mktemp("workload"))


@pytest.fixture(scope="module")
def lab():
    """A real three-node Slurm cluster, which this process and its children talk to."""
    with lab_cluster("--nodes=3") as folder:
        yield folder
