import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import ROOT, write_workload
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SBIN = f"{os.environ['PATH']}:/usr/sbin"
PRESENT = {
    "slurm": all(shutil.which(name, path=SBIN) for name in ("slurmctld", "slurmd", "munged")),
    "chromium": shutil.which("chromium") or shutil.which("chromium-browser"),
    "horovod": find_spec("horovod"),
}


def pytest_runtest_setup(item):
    for name in (mark.args[0] for mark in item.iter_markers("needs")):
        if not PRESENT[name]:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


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
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        command = [sys.executable, ROOT / "slurm" / "lab.py"]
        subprocess.run([*command, "start", name, "--nodes", "3"], check=True)
        patch.setenv("SLURM_CONF", f"{name}/slurm.conf")
        yield Path(name)
        subprocess.run([*command, "stop", name], check=True)
