"""Horovod over a real Open MPI, on the lab's Slurm. Open MPI listens on every address of a node,
so these nodes have a network of their own."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from exports import TOLERANCE
from helpers import (
    HOROVOD_WITH_MPI,
    TRAIN,
    benchmark,
    lab_cluster,
    serial_weights,
    share_of_update,
    write_workload,
)
from torch import nn

from ddlbench import load_collectives
from ddlbench.analysis.results import stored_runs
from ddlbench.export import writing

pytestmark = [pytest.mark.slow, *map(pytest.mark.needs, ("slurm", "namespaces", "mpi"))]

WATCHED = """
import json, os, sys
from pathlib import Path
import psutil
from torch import nn

class Watched(nn.Linear):
    '''In a rank, it notes what Horovod says of itself, and where the process listens.'''

    def forward(self, x):
        hvd = sys.modules.get("horovod.torch")
        if "SLURM_PROCID" in os.environ and hvd and hvd.is_initialized():
            # A rank inherits the socket on which Slurm's PMIx listens.
            slurms = {it.laddr for it in psutil.Process().parent().net_connections()}
            sockets = [it for it in psutil.Process().net_connections() if it.laddr not in slurms]
            seen = {
                "mpi": hvd.mpi_enabled(),
                "size": hvd.size(),
                "nodes": hvd.cross_size(),
                "listens": sorted({it.laddr.ip for it in sockets if it.status == "LISTEN"}),
                "talks": sorted({it.raddr.ip.split(":")[-1] for it in sockets if it.raddr}),
            }
            Path(__file__).with_name(f"seen{hvd.rank()}.json").write_text(json.dumps(seen))
        return super().forward(x)

def watched(shape, classes):
    return Watched(shape[0], classes)
"""
SGD = {"lr": 0.1, "momentum": 0.9}
STEPS = 4


@pytest.fixture(scope="module")
def lab():
    with lab_cluster("--namespaces", "--mpi", "--second-link=1gbit") as folder:
        yield folder


@pytest.fixture
def run(lab, tmp_path):
    """Runs a study on MPI whose one batch is its whole training set. `site` changes the lab's."""
    (tmp_path / "watched.py").write_text(WATCHED)
    keys = write_workload(tmp_path) | SGD
    keys |= {"models": f"{tmp_path}/watched.py:watched", "implementations": "horovod"}
    keys |= {"backend": "mpi", "workers": 2, "workers_per_node": 1, "batch_size": TRAIN}
    keys |= {"steps": STEPS - 1, "warmup_steps": 1, "save_weights": True, "pack": True}

    def run(site=None, **changes):
        with_mpi = {"horovod": {"env": {"PYTHONPATH": str(HOROVOD_WITH_MPI)}}}
        site = {"extends": f"{lab}/site.yaml", "environments": with_mpi} | (site or {})
        (tmp_path / "site.yaml").write_text(yaml.safe_dump(site))
        site_file = str(tmp_path / "site.yaml")
        return benchmark(tmp_path / "out", fork=False, site=site_file, **keys | changes)

    return run


def seen_by_ranks(folder):
    return [json.loads((folder / f"seen{rank}.json").read_text()) for rank in range(2)]


def error_of(weights, folder):
    data = np.load(folder / "points.npz")
    x, y = torch.from_numpy(data["x_train"]), torch.from_numpy(data["y_train"])
    initial, expected = serial_weights(
        lambda: nn.Linear(6, 3),
        lambda model: nn.functional.cross_entropy(model(x), y),
        STEPS,
        **SGD,
    )
    return share_of_update(torch.load(weights), initial, expected)


def test_two_nodes_train_to_the_serial_weights_and_so_does_their_export(run, tmp_path):
    (result,) = run({"interface": "eth0"})
    assert (result["status"], result["verified"], result["nodes"]) == ("ok", True, 2)
    assert error_of(next(tmp_path.glob("out/runs/*/weights.pt")), tmp_path) < TOLERANCE
    (stored,) = stored_runs(tmp_path / "out")
    assert stored.environment["mpi"].startswith("Open MPI v")

    def check_ranks():
        for seen in seen_by_ranks(tmp_path):
            assert (seen["mpi"], seen["size"], seen["nodes"]) == (True, 2, 2)
            assert {ip.rpartition(".")[0] for ip in seen["talks"]} - {"127.0.0"} == {"10.77.0"}
        for file in tmp_path.glob("seen?.json"):
            file.unlink()

    check_ranks()
    writing.export(tmp_path / "out", tmp_path / "exported")
    subprocess.run(["sbatch", "--wait", tmp_path / "exported" / "job.sbatch"], check=True)
    assert error_of(tmp_path / "exported" / "weights.pt", tmp_path) < TOLERANCE
    check_ranks()


def test_gradients_in_fp16_are_averaged_to_within_their_rounding(run, tmp_path):
    (result,) = run(compression="fp16")
    assert (result["status"], result["verified"]) == ("ok", True)
    assert all(seen["mpi"] for seen in seen_by_ranks(tmp_path))
    assert 1e-5 < error_of(next(tmp_path.glob("out/runs/*/weights.pt")), tmp_path) < 2e-3


def test_one_node_listens_only_on_loopback(run, tmp_path):
    (result,) = run(workers_per_node=2)
    assert (result["status"], result["verified"]) == ("ok", True)
    for seen in seen_by_ranks(tmp_path):
        assert (seen["mpi"], seen["size"], seen["nodes"]) == (True, 2, 1)
        assert set(seen["listens"]) <= {"127.0.0.1"}


def test_collectives_on_two_nodes_beside_gloo(run, tmp_path, capsys):
    results = run(phase="collectives", backend=["gloo", "mpi"], max_message=16)
    assert [result["status"] for result in results] == ["ok", "ok"]
    assert "WARNING" not in capsys.readouterr().out
    timings = load_collectives(tmp_path / "out").query("backend == 'mpi'")
    assert set(timings.collective) == {"all-reduce", "all-gather", "reduce-scatter", "broadcast"}
    assert set(timings.nodes) == {2} and (timings.seconds > 0).all()


@pytest.mark.parametrize("phase", ["training", "collectives"])
def test_ranks_that_each_believe_that_they_are_alone_give_no_result(run, phase, tmp_path):
    # Open MPI 5 does this by itself without PMIx. Version 4 does once it cannot recognise Slurm.
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nunset SLURM_JOBID SLURM_NODELIST\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    alone = {"OMPI_MCA_ess_singleton_isolated": "1"}
    (result,) = run({"srun_options": [], "python": str(python), "env": alone}, phase=phase)
    assert result["status"] == "failed" and not result["samples_per_second"]
    assert "Horovod has 1 ranks, not the 2 asked for; add --mpi=pmix" in result["reason"]


def test_an_mpi_that_cannot_start_says_what_to_add(run):
    (result,) = run({"srun_options": []})
    assert result["status"] == "failed" and "add --mpi=pmix" in result["reason"]


@pytest.mark.needs("horovod")
def test_a_build_without_mpi_never_uses_gloo_in_its_place(run):
    if subprocess.run(
        [sys.executable, "-c", "import horovod.torch as h; exit(h.mpi_built())"]
    ).returncode:
        pytest.skip("this Python's own Horovod has MPI")
    (result,) = run({"environments": {}})
    assert result["status"] == "unavailable" and "build-horovod --mpi" in result["reason"]
