"""What the tests of `ddlbench export` share: running a script where ddlbench cannot be imported."""

import atexit
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import cuda_stand_in
import torch
from helpers import ROOT, share_of_update

from ddlbench.analysis.results import stored_runs
from ddlbench.export import writing
from ddlbench.workloads.workload import Workload

#: The weights may differ by this share of all that training has changed.
TOLERANCE = 1e-4


@cache
def _hiding_place():
    folder = Path(tempfile.mkdtemp(prefix="no-ddlbench-"))
    atexit.register(shutil.rmtree, folder)
    (folder / "ddlbench.py").write_text("raise ImportError('ddlbench is not installed here')\n")
    return folder


def without_ddlbench():
    """An environment in which a module that raises comes before any installed ddlbench."""
    return os.environ | {"PYTHONPATH": str(_hiding_place()), "OMP_NUM_THREADS": "1"}


@cache
def _server(stand_in):
    """With the folder of the stand-in for CUDA, its ranks see two GPUs."""
    environment = without_ddlbench()
    if stand_in:
        with_gpus = cuda_stand_in.environment(stand_in, devices=2)
        path = os.pathsep.join([environment["PYTHONPATH"], with_gpus["PYTHONPATH"]])
        environment = with_gpus | {"PYTHONPATH": path}
    server = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("export_ranks.py")],
        cwd=_hiding_place(),
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def train(folder, workers, *arguments, stand_in=None):
    """Run an export's train.py. Returns whether every rank succeeded, and what they printed."""
    log = folder.with_name(f"{folder.name}.log")
    log.write_text("")
    request = {"folder": str(folder), "workers": workers, "arguments": arguments, "log": str(log)}
    print(json.dumps(request), file=_server(stand_in).stdin, flush=True)
    statuses = json.loads(_server(stand_in).stdout.readline())
    return not any(statuses), log.read_text()


def check_is_clean(folder):
    for file in folder.glob("*.py"):
        assert not re.search(r"(import|from) ddlbench", file.read_text()), file
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", "--config"]
    ruff = subprocess.run([*command, ROOT / "pyproject.toml", folder], capture_output=True)
    assert ruff.returncode == 0, ruff.stdout.decode()


def difference(weights_file, run):
    """How far the weights are from those of the run, as a share of what the run has changed."""
    weights, expected = torch.load(weights_file), torch.load(run.task_folder / "weights.pt")
    assert list(weights) == list(expected)
    initial = Workload(run.task.model, run.task.data).build(run.task.seed).state_dict()
    # BatchNorm's statistics and counts change by far more than the weights, which they would hide.
    is_statistic = re.compile("running_|num_batches").search
    weights_only = {name: it for name, it in expected.items() if not is_statistic(name)}
    return max(share_of_update(weights, initial, it) for it in (weights_only, expected))


def check_every_run(study, parent):
    """Each configuration's script reaches the weights of its repeat 0, and prints its loss."""
    runs = [run for run in stored_runs(study) if run.task.repeat == 0]
    assert runs
    for run in runs:
        config = run.config
        assert run.status == "ok", (config.implementation, run.reason)
        folder = parent / f"{config.implementation}-{config.id}"
        writing.export(study, folder, config.id)
        check_is_clean(folder)
        has_succeeded, printed = train(folder, config.workers)
        assert has_succeeded, f"{folder}\n{printed}"
        share = difference(folder / "weights.pt", run)
        lines = len((folder / "train.py").read_text().splitlines())
        print(f"{folder}: {lines} lines, weights differ by {share:.1e} of the update")
        assert share < TOLERANCE, folder
        loss, rate = re.findall(r"loss (\S+), (\S+) samples/s", printed)[-1]
        assert float(rate) > 0
        if config.epochs in (None, 1) and not config.warmup_steps:
            assert abs(float(loss) - run.outcome["train_loss"]) < 1e-3, folder
