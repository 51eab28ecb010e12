"""Setting up: what each `make` target installs, Horovod's build, and the lab cluster's folder."""

import os
import re
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT

#: It stands in for Python and for every program in the environment, and logs how it was called.
STAND_IN = """#!/bin/sh
echo "$(basename "$0") $*" >> "$CALLS"
if [ "$2" = venv ]; then
    mkdir -p "$3/bin"
    for name in python ddlbench jupyter pytest ruff mypy lint-imports; do
        ln -sf "$0" "$3/bin/$name"
    done
fi
"""
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
QUICKSTART = ["ddlbench", "horovod"]
EVERYTHING = [*QUICKSTART, *PROJECT["optional-dependencies"]]


@pytest.fixture
def installed_by(tmp_path):
    """Run `make` with a stand-in for Python. Return what that run installed, in order."""
    python = tmp_path / "python"
    python.write_text(STAND_IN)
    python.chmod(0o755)
    calls = tmp_path / "calls"

    def installed_by(target):
        calls.write_text("")
        # These tests may themselves be running under make, whose options must not reach this one.
        environment = {"PATH": os.environ["PATH"], "CALLS": str(calls)}
        command = ["make", target, f"PYTHON={python}", f"VENV={tmp_path / 'venv'}"]
        subprocess.run(command, cwd=ROOT, env=environment, check=True, capture_output=True)
        installed = []
        for call in calls.read_text().splitlines():
            if "build_horovod.py" in call:
                installed.append("horovod-mpi" if "--mpi" in call else "horovod")
            elif "pip install" in call:
                assert "--constraint environments/tested.txt" in call
                installed += re.findall(r"\[(.*)\]", call) or ["ddlbench"]
        return installed

    return installed_by


@pytest.mark.parametrize(
    ("target", "needs"),
    [
        ("study", QUICKSTART),
        ("study-slurm", QUICKSTART),
        ("bench", [*QUICKSTART, "deepspeed", "lightning", "transformers", "peft", "tensorflow"]),
        ("reference", [*QUICKSTART, "transformers"]),
        ("lab", [*QUICKSTART, "lab"]),
        ("lint", ["ddlbench", "dev"]),
        ("quick", EVERYTHING),
        ("test", [*EVERYTHING, "horovod-mpi"]),
        ("setup", EVERYTHING),
    ],
)
def test_a_target_installs_what_it_needs_and_only_once(installed_by, target, needs):
    assert sorted(installed_by(target)) == sorted(needs)
    assert installed_by(target) == []


def test_a_later_target_adds_only_what_is_missing(installed_by):
    assert installed_by("lint") == ["ddlbench", "dev"]
    assert installed_by("study") == ["horovod"]
    assert installed_by("lab") == ["lab"]
    installed = ("ddlbench", "dev", "horovod", "lab")
    assert sorted(installed_by("setup")) == sorted(set(EVERYTHING) - set(installed))
    assert installed_by("test") == ["horovod-mpi"]


@pytest.mark.slow
def test_set_up_says_why_horovod_cannot_be_built_and_goes_on(tmp_path):
    script = [sys.executable, ROOT / "environments" / "build_horovod.py", "--optional"]
    env = os.environ | {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(script, env=env, capture_output=True, text=True)
    assert done.returncode == 0
    assert "no-such-compiler is not on PATH" in done.stderr and "unavailable" in done.stderr


@pytest.mark.parametrize(
    ("options", "hip", "reason"),
    [
        (["--nccl"], "6.4.43482-0f2d60242", "this torch is for ROCm 6.4, and Horovod 0.28.1"),
        (["--nccl"], None, "no-such-compiler is not on PATH"),
        ([], "6.4.43482-0f2d60242", "no-such-compiler is not on PATH"),
    ],
)
def test_only_a_gpu_build_of_horovod_for_rocm_is_refused_before_it_begins(
    tmp_path, options, hip, reason
):
    (tmp_path / "torch.py").write_text(f"class version: hip = {hip!r}")
    script = [sys.executable, ROOT / "environments" / "build_horovod.py", *options]
    env = {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(script, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 1 and reason in done.stderr


@pytest.mark.needs("slurm")
def test_the_lab_leaves_a_folder_that_is_not_its_own_alone(tmp_path):
    (tmp_path / "state").write_text("mine")
    for action in ("start", "stop"):
        done = subprocess.run(
            [sys.executable, ROOT / "slurm" / "lab.py", action, tmp_path], capture_output=True
        )
        assert done.returncode == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
