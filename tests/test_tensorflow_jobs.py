"""`tensorflow` in real jobs: beside DDP, across Slurm's nodes, and as the network sees it."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow_models
import torch
from helpers import benchmark, processes_in, wait_for

from ddlbench.core import records
from ddlbench.core.errors import Unavailable
from ddlbench.implementations.tensorflow import binding

FILE = Path(tensorflow_models.__file__)
KEYS = {"device": "cpu", "batch_size": 9, "repeats": 1, "breakdown": False, "workers": 2}


def real(test):
    return pytest.mark.slow(pytest.mark.needs("tensorflow")(test))


def assert_same_as_torch(out, runs):
    """Both have the same BatchNorm groups, so only rounding may set them apart."""
    on_torch, tensorflow = sorted(runs, key=lambda run: run["implementation"])
    assert tensorflow["status"] == "ok", tensorflow["reason"]
    assert tensorflow["verified"], tensorflow["verified_reason"]
    for figure in ("train_loss", "eval_loss", "eval_samples", "samples"):
        assert tensorflow[figure] == pytest.approx(on_torch[figure], rel=1e-4)
    weights = [
        torch.load(out / "runs" / run["run_id"] / "weights.pt") for run in (tensorflow, on_torch)
    ]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)
    return records.read(out / "runs" / tensorflow["run_id"] / "result.json")


@real
@pytest.mark.needs("slurm")
def test_across_two_nodes_it_ends_on_the_weights_of_ddp(lab, tmp_path):
    """Some labels of this dataset are to be ignored, so the ranks have unequal numbers of them."""
    runs = benchmark(
        tmp_path,
        **KEYS,
        implementations="ddp, tensorflow",
        models=f"{FILE}:small",
        datasets=f"{FILE}:partly_labelled",
        site="slurm",
        workers_per_node=1,
        epochs=2,
        schedule="cosine",
        weight_decay=0.01,
        save_weights=True,
    )
    result = assert_same_as_torch(tmp_path, runs)
    assert len(result["hosts"]) == 2
    assert result["environment"]["tensorflow"] == version("tensorflow")


@real
def test_a_regression_with_xla_ends_on_the_weights_of_plain_pytorch(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 60, 3)).astype(np.float32)
    np.savez(tmp_path / "points.npz", x_train=x[:41], y_train=y[:41], x_test=x[41:], y_test=y[41:])
    runs = benchmark(
        tmp_path / "out",
        **KEYS | {"workers": 1},
        implementations="pytorch, tensorflow",
        compile=[False, True],
        exclude=[
            {"implementation": "pytorch", "compile": True},
            {"implementation": "tensorflow", "compile": False},
        ],
        models=f"{FILE}:perceptron",
        datasets=str(tmp_path / "points.npz"),
        epochs=2,
        optimizer="adamw",
        save_weights=True,
    )
    assert_same_as_torch(tmp_path / "out", runs)


@real
def test_on_one_node_the_ranks_listen_only_on_loopback_and_obey_sigterm(tmp_path):
    out = tmp_path / "out"
    keys = {"models": f"{FILE}:perceptron", "datasets": "mnist", "synthetic": True}
    keys |= {"implementations": "tensorflow", "epochs": 10_000, "batch_size": 6000, "lr": 1e-6}
    # A site's proxy must not get the ranks' messages. This one refuses every connection.
    with socket.socket() as proxy, pytest.MonkeyPatch.context() as patch:
        proxy.bind(("127.0.0.1", 0))
        patch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        with ThreadPoolExecutor() as pool:
            running = pool.submit(benchmark, out, **KEYS | keys, timeout=240, fork=False)
            wait_for(lambda: running.done() or any(out.glob("runs/*/metrics.jsonl")), seconds=300)
            ranks = [it for it in psutil.Process().children(recursive=True) if _is_rank(it, out)]
            sockets = [connection for rank in ranks for connection in rank.net_connections("inet")]
            for rank in ranks[-1:]:
                rank.send_signal(signal.SIGTERM)
            (run,) = running.result()

    assert len(ranks) == 2, run["reason"]
    # Each rank has TensorFlow's server and coordination service on one port. Rank 0 has the store.
    listening = [it.laddr.ip for it in sockets if it.status == psutil.CONN_LISTEN]
    assert listening == ["127.0.0.1"] * 3
    assert all(it.type == socket.SOCK_STREAM for it in sockets)
    assert run["status"] == "failed" and "SIGTERM" in run["reason"], run["reason"]
    assert processes_in(out) == []


def _is_rank(process, out):
    try:
        return process.cmdline()[2:3] == ["rank"] and process.cwd() == str(out)
    except psutil.Error:
        return False


def test_no_server_is_started_if_it_cannot_be_confined(monkeypatch):
    monkeypatch.setattr(binding, "_LIBRARIES", (b"no such library",))
    refusal = pytest.raises(Unavailable, match=r"cannot be kept to 127\.0\.0\.1")
    with refusal, binding.listening_only_on("127.0.0.1", 1):
        pytest.fail("the server would have started")


def test_a_server_that_has_got_another_address_ends_the_run(monkeypatch):
    """The server here is Python's own, whose calls of `bind` are not redirected."""
    monkeypatch.setattr(binding, "_LIBRARIES", (b"libtorch_cpu",))
    with socket.create_server(("127.0.0.2", 0)) as server:
        confined = binding.listening_only_on("127.0.0.1", server.getsockname()[1])
        with pytest.raises(Unavailable, match=r"listens on 127\.0\.0\.2"), confined:
            pass
