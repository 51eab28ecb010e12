"""The rules of timing, against a clock that only moves when the test says so."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ddlbench.core.config import Config
from ddlbench.core.data import Data, Model
from ddlbench.core.mesh import Mesh
from ddlbench.implementations import meter
from ddlbench.implementations.base import Setup
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import World
from ddlbench.worker import clock
from ddlbench.worker.training import Training
from ddlbench.workloads.samples import SyntheticSamples
from ddlbench.workloads.workload import Workload

CPU = [torch.device("cpu")]


def test_data_counts_evaluation_does_not_and_warm_up_counts_only_towards_the_target(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def spend(seconds):
        now[0] += seconds

    read = SyntheticSamples.read

    def read_a_batch_in_a_second(samples, ids, *arguments):
        spend(len(ids) / 8)
        return read(samples, ids, *arguments)

    monkeypatch.setattr(SyntheticSamples, "read", read_a_batch_in_a_second)
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    model.register_forward_hook(lambda module, *_: spend(10 if module.training else 1000))
    config = Config(
        implementation="pytorch",
        workers=1,
        workers_per_node=1,
        batch_size=8,
        lr=0.01,
        epochs=3,
        warmup_steps=2,
        target=0.01,
    )
    world = World(0, 1, 0, "127.0.0.1", "lo", CPU, dist.HashStore())
    # These are images, so that the timed batches are made in groups.
    data = Data("noise", [1, 2, 2], 2, 43, 29, "", "plain", mean=[0.5], std=[0.5])
    workload = Workload(Model("linear"), data)
    setup = Setup(config=config, workload=workload, model=model, mesh=Mesh([1]), world=world)
    training = Training(PyTorch(setup), Path(), seed=0)
    training.run()
    figures = training.figures()
    assert (figures["samples"], figures["timed_seconds"]) == (13 * 8, 13 * 11)
    assert (figures["seconds_to_target"], figures["training_seconds"]) == (5 * 11, 15 * 11)


class OnlyReading:
    """A stage of a pipeline that takes its batches and computes nothing."""

    takes_batches_on_host = False

    def __init__(self, setup):
        self.setup = setup
        self.share = setup.mesh.share(setup.world.rank)

    def train(self, batches, on_update):
        for _ in batches:
            on_update(None)

    def share_buffers(self):
        pass


@pytest.mark.parametrize(
    ("layout", "seconds_by_rank", "wait"),
    [
        ([4], [1, 2, 3, 6], 3),
        ([1, 1, 1, 1], [8, 0, 0, 0], 8),
        ([2, 1, 1], [4, 8, 0, 1], 6),
        ([1, 1, 1, 1], [2, 0, 0, 5], 5),
    ],
)
def test_the_wait_for_data_is_not_diluted_by_ranks_that_read_less(
    layout, seconds_by_rank, wait, monkeypatch
):
    """Each rank is a thread with a clock of its own, which moves only while it reads."""
    this_rank = threading.local()
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: this_rank.now))

    def read_slowly(*_):
        this_rank.now += this_rank.seconds_per_batch
        return None, None

    monkeypatch.setattr(SyntheticSamples, "read", read_slowly)
    settings = {"workers": 4, "workers_per_node": 4, "batch_size": 8, "lr": 0.01}
    config = Config(implementation="pipedream", steps=10, warmup_steps=2, **settings)
    workload = Workload(Model("linear"), Data("noise", [2], 2, 43, 0, "", "plain"))
    store = dist.HashStore()

    def run_rank(rank):
        this_rank.now = 0.0
        this_rank.seconds_per_batch = seconds_by_rank[rank]
        world = World(rank, 4, 0, "127.0.0.1", "lo", CPU, store)
        setup = Setup(config=config, workload=workload, model=None, mesh=Mesh(layout), world=world)
        training = Training(OnlyReading(setup), Path(), seed=0)
        training.run()
        return training.figures()["data_wait_seconds"]

    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(run_rank, range(4))) == [10 * wait] * 4


def test_the_longest_window_of_any_rank_is_the_one_that_counts(monkeypatch):
    times = iter([0, 0, 1, 5])
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: next(times)))
    other_rank = [4.5, 4.25, 0, 0]
    world = SimpleNamespace(
        devices=CPU, barrier=lambda: None, gather=lambda this_rank: [this_rank, other_rank]
    )
    watch = clock.Clock(world)
    watch.start()
    watch.end_warmup()
    watch.stop()
    assert (watch.training_seconds, watch.timed_seconds) == (5, 4.25)


def test_a_long_warm_up_does_not_hide_another_ranks_pause_in_the_timed_steps(monkeypatch):
    times = iter([0, 0, 990, 1000])
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: next(times)))
    other_rank = [1000, 10, 3, 3]
    world = SimpleNamespace(
        devices=CPU, barrier=lambda: None, gather=lambda this_rank: [this_rank, other_rank]
    )
    watch = clock.Clock(world)
    watch.start()
    watch.end_warmup()
    watch.stop()
    assert watch.disturbance() == "suspended for 3 s of the 10 s measured"
