"""What a user is told who asks for MPI, and lacks Slurm or a framework that was built with it."""

import pytest
import torch
from helpers import benchmark, lab_cluster

from ddlbench.app.cli import main

COLLECTIVES = {"phase": "collectives", "device": "cpu", "workers": 2, "repeats": 1}


def test_without_slurm_it_is_refused_and_the_reason_names_the_key(tmp_path):
    (result,) = benchmark(tmp_path, implementations="horovod", backend="mpi", **COLLECTIVES)
    assert result["status"] == "unsupported" and "site: slurm" in result["reason"]


@pytest.mark.slow
@pytest.mark.needs("slurm")
@pytest.mark.needs("namespaces")
@pytest.mark.skipif(torch.distributed.is_mpi_available(), reason="this torch has MPI")
def test_what_was_measured_over_gloo_is_not_called_unavailable(tmp_path, capfd):
    with lab_cluster("--namespaces") as lab:
        keys = COLLECTIVES | {"site": lab / "site.yaml", "implementations": "distributed"}
        keys |= {"backend": "gloo,mpi", "max_message": 16, "workers_per_node": 1}
        settings = [f"{key}={value}" for key, value in keys.items()]
        status = main(["run", "collectives-light", "--out", str(tmp_path), "--set", *settings])
    printed = "".join(capfd.readouterr())
    assert status == 0
    assert "distributed x2, collectives, repeat 0: ok" in printed
    assert "distributed x2 over mpi, collectives, repeat 0: UNAVAILABLE" in printed
    assert "WARNING: a configuration of distributed is unavailable" in printed
