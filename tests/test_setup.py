import os
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.slow
def test_set_up_says_why_horovod_cannot_be_built_and_goes_on(tmp_path):
    script = [sys.executable, ROOT / "environments" / "build_horovod.py", "--optional"]
    env = os.environ | {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(script, env=env, capture_output=True, text=True)
    assert done.returncode == 0
    assert "no-such-compiler is not on PATH" in done.stderr and "unavailable" in done.stderr


@pytest.mark.needs("slurm")
def test_the_lab_leaves_a_folder_that_is_not_its_own_alone(tmp_path):
    (tmp_path / "state").write_text("mine")
    for action in ("start", "stop"):
        done = subprocess.run(
            [sys.executable, ROOT / "slurm" / "lab.py", action, tmp_path], capture_output=True
        )
        assert done.returncode == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
