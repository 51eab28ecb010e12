"""Loader processes: what they read, when they are forked, and which cores they get."""

import json
import math
import multiprocessing
import os
import signal
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from datafiles import encoded, write
from helpers import benchmark, wait_for
from torch import nn

from ddlbench.core.config import Config
from ddlbench.core.data import Model
from ddlbench.core.errors import InputError, one_line
from ddlbench.core.mesh import Mesh, Share
from ddlbench.implementations.base import Setup
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import World
from ddlbench.worker import cores, loading, profiling
from ddlbench.worker.loading import Decoders, RankCores
from ddlbench.worker.training import Training
from ddlbench.workloads import nested, userdata
from ddlbench.workloads.batches import Batches
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.loaders import Loaders
from ddlbench.workloads.sources import imagesets
from ddlbench.workloads.sources.prepare import prepare
from ddlbench.workloads.workload import Workload

CPU = [torch.device("cpu")]
FACTORIES = """
import multiprocessing, pathlib, random, threading, time, torch

class Samples(torch.utils.data.Dataset):
    def __init__(self, make):
        self.make, self.lock = make, threading.Lock()  # Neither can be pickled.
    def __len__(self): return 23
    def __getitem__(self, i): return self.make(i)

def both(make): return Samples(make), Samples(make)
def vectors(): return both(lambda i: (torch.randn(3) + random.random(), i % 4))
def fields():
    return both(lambda i: {"x": (torch.randn(2), None), "name": str(i), "labels": i % 4})
def collated():
    train, held_out = both(lambda i: (torch.randn(1 + i % 5), i % 4))
    def collate(samples):
        x, y = zip(*samples)
        return torch.nn.utils.rnn.pad_sequence(x, batch_first=True), torch.tensor(y)
    return {"train": train, "held_out": held_out, "collate": collate}

def open_file():
    path = pathlib.Path(__file__).with_name("records")
    if not path.exists():
        path.write_bytes(bytes(range(23)))
    file = open(path, "rb", buffering=0)
    def make(i):
        file.seek(i)
        time.sleep(0.002)  # Meanwhile, the other loaders seek too.
        return torch.full([3], float(file.read(1)[0])), i % 4
    return both(make)

def meeting():
    '''In a loader, a sample is ready only once four loaders are reading at the same time.'''
    barrier = multiprocessing.Barrier(4)
    def make(i):
        if multiprocessing.parent_process():
            barrier.wait(60)
        return torch.zeros(3), i % 4
    return both(make)
"""


def prepared(name, folder):
    if name == "jpeg":
        return replace(prepare("imagenet", "jpeg", folder / "data", folder), held_out=23)
    write(folder, {"own.py": FACTORIES})
    return prepare(f"{folder}/own.py:{name}", None, folder / "data", folder)


def as_lists(batch):
    described = nested.map_tensors(lambda it: (it.dtype, it.stride(), it.numpy().tobytes()), batch)
    return described.inputs, described.labels, described.size


@pytest.mark.parametrize("name", ["jpeg", "vectors", "fields", "collated", "open_file"])
def test_a_batch_that_several_loaders_share_is_the_one_that_a_rank_reads_alone(name, tmp_path):
    data = prepared(name, tmp_path)
    with Loaders(3, read_ahead=2) as loaders:
        # The last held-out batch has two samples, so the third replica has none of them.
        for share in (Share(), Share(2, 3), Share(0, 2, microbatches=2)):
            for training, steps in ((True, [0, 5]), (False, [0, 3])):
                stream = partial(Batches(data, tmp_path, training, 7, share, 1).stream, steps, CPU)
                shared = stream(loaders, torch.float32, channels_last=True)
                alone = stream(None, torch.float32, channels_last=True)
                assert list(map(as_lists, shared)) == list(map(as_lists, alone))


def test_four_loaders_work_at_once_though_they_may_read_only_two_batches_ahead(tmp_path):
    batches = Batches(prepared("meeting", tmp_path), tmp_path, True, 4, Share(), 0)
    with Loaders(4, read_ahead=2) as loaders:
        assert len(list(batches.stream(2, CPU, loaders, torch.float32))) == 2
        assert batches.busy_loaders(loaders) == 4


def test_batches_with_a_collate_function_keep_only_as_many_loaders_busy_as_are_read_ahead(tmp_path):
    batches = Batches(prepared("collated", tmp_path), tmp_path, True, 4, Share(), 0)
    with Loaders(4, read_ahead=2) as loaders:
        assert batches.busy_loaders(loaders) == 2


class Eager(PyTorch):
    """Like Lightning, it takes each batch a step before it needs it."""

    def train(self, batches, on_update):
        super().train((batch for batch, _ in pairwise(chain(batches, [None]))), on_update)


@pytest.mark.parametrize(
    ("trainer_class", "read_by_each_step"),
    [(PyTorch, [3, 4, 5, 5, 5, 8, 9, 10, 10, 10]), (Eager, [4, 5, 5, 5, 6, 9, 10, 10, 10, 10])],
)
def test_loaders_read_two_batches_ahead_but_not_while_the_clock_stands(
    trainer_class, read_by_each_step, tmp_path, monkeypatch
):
    """An epoch has five steps, and ends with an evaluation."""
    data = prepared("vectors", tmp_path)
    settings = {"workers": 1, "workers_per_node": 1, "batch_size": 4, "lr": 0.1, "epochs": 2}
    setup = Setup(
        config=Config(implementation="pytorch", **settings),
        workload=Workload(Model("linear"), data),
        model=nn.Linear(3, 4),
        mesh=Mesh([1]),
        world=World(0, 1, 0, "127.0.0.1", "lo", CPU, dist.HashStore()),
    )
    asked_for, seen_at_each_step = [], []
    requests = Batches._requests

    def noting(batches, *arguments):
        for pieces in requests(batches, *arguments):
            asked_for.append(batches.training)
            yield pieces

    def note_step(module, _):
        if module.training:
            seen_at_each_step.append(sum(asked_for))

    monkeypatch.setattr(Batches, "_requests", noting)
    setup.model.register_forward_pre_hook(note_step)
    with Loaders(4, data.read_ahead(threads=1)) as loaders:
        Training(trainer_class(setup), tmp_path, seed=0, loaders=loaders).run()
    assert seen_at_each_step == read_by_each_step


# Faults.


class TwoPartError(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} in {where}")


def fail(error_class, *arguments):
    raise error_class(*arguments)


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (partial(fail, InputError, "a.jpg is spoilt"), "a.jpg is spoilt"),
        (partial(fail, KeyError, 7), "KeyError: 7"),
        (partial(fail, TwoPartError, "a gap", "row 3"), "TwoPartError: a gap in row 3"),
        (partial(os._exit, 1), "a loader process has died"),
    ],
)
@pytest.mark.parametrize("pinned_for", [None, "a GPU"])
def test_the_reason_of_a_failed_run_is_the_loaders_own_error(
    request_, reason, pinned_for, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: None)
    with Loaders(1, read_ahead=2) as loaders, pytest.raises(Exception) as raised:
        next(loaders.read([[request_]], pinned_for))
    assert reason in one_line(raised.value)


def test_pieces_of_different_shapes_are_refused_as_samples_are():
    with pytest.raises(InputError, match=r"shapes \(3,\) and \(5,\).*collate"):
        userdata.joined([torch.zeros(2, 3), torch.zeros(1, 5)])


def hold_loaders(ready):
    with Loaders(2, read_ahead=2):
        ready.set()
        signal.pause()


def test_loaders_die_with_their_rank():
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    rank = context.Process(target=hold_loaders, args=(ready,))
    rank.start()
    try:
        assert ready.wait(60)
        loaders = psutil.Process(rank.pid).children()
    finally:
        rank.kill()
    assert len(loaders) == 2

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(has_ended, loaders)), seconds=30)
    rank.join()


# Cores.


def input_cores(layout, kind="files", per_node=4):
    """The cores that decode inputs, if each rank has two of its own."""
    mesh, data = Mesh(layout), replace(DATASETS["imagenet"], kind=kind)
    ranks = [
        RankCores(it // per_node, data.needs_loaders(mesh.share(it)), 2, [2 * it, 2 * it + 1])
        for it in range(mesh.size)
    ]
    first_stage = [Decoders(str(it.node), *loading.allot(it, ranks)) for it in ranks[: layout[0]]]
    return loading.count_cores(first_stage, quota=math.inf)


def test_every_layout_on_one_node_decodes_files_on_all_of_its_cores():
    assert {input_cores(layout) for layout in ([4], [1, 1, 1, 1], [3, 1], [2, 2], [1, 3])} == {8}


def test_cores_are_not_lent_to_another_node_or_by_a_rank_that_reads_labels():
    assert (input_cores([4], per_node=2), input_cores([1, 1, 1, 1], per_node=2)) == (8, 4)
    assert (input_cores([1, 1], "factory"), input_cores([1, 1, 1, 1], "factory")) == (2, 4)


def test_cores_that_are_shared_or_beyond_a_containers_quota_count_once():
    two_ranks = [Decoders("here", busy=4, cpus=[0, 1, 2])] * 2
    assert (loading.count_cores(two_ranks, math.inf), loading.count_cores(two_ranks, 2)) == (3, 2)


@pytest.mark.parametrize(("name", "expected"), [("vectors", 2), ("collated", 1)])
def test_replicas_that_each_read_the_whole_batch_count_as_one(
    name, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(cores, "quota", lambda: math.inf)
    batches = Batches(prepared(name, tmp_path), tmp_path, True, 4, Share(0, 2), 0)
    two_nodes = SimpleNamespace(gather=lambda it: [it, it._replace(machine="another")])
    with Loaders(1, read_ahead=2) as loaders:
        assert loading.input_cores(two_nodes, batches, loaders) == expected


@pytest.mark.parametrize(
    ("name", "reader"), [("jpeg", "files"), ("vectors", "samples"), ("collated", "whole batches")]
)
def test_the_profile_records_how_a_dataset_is_read(name, reader, tmp_path):
    batches = Batches(prepared(name, tmp_path), tmp_path, True, 4, Share(), 0)
    assert profiling._input_path(batches, CPU[0]).reader == reader


# Whole runs.

WATCHED_MODEL = """
import json, os, pathlib
import torch.distributed as dist
from torch import nn

def note(name, value):
    if "RANK" in os.environ:
        with open(pathlib.Path(__file__).with_name(name), "a") as file:
            print(json.dumps(value), file=file)

os.register_at_fork(before=lambda: note("forks", dist.is_initialized()))

def make(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 4), nn.Tanh(), nn.Linear(4, classes))
"""


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
def photographs(tmp_path, monkeypatch):
    """The keys of a study on image files, which are streamed."""
    monkeypatch.setattr(imagesets, "DECODED_BYTES", 0)
    pixels = np.random.default_rng(0).integers(256, size=(2, 8, 16, 16, 3), dtype=np.uint8)
    files = {
        f"photographs/{split}/{number % 2}/{number}.png": encoded(image)
        for split, images in zip(("train", "val"), pixels, strict=True)
        for number, image in enumerate(images)
    }
    write(tmp_path, {"net.py": WATCHED_MODEL, **files})
    keys = {"models": f"{tmp_path}/net.py:make", "datasets": f"{tmp_path}/photographs"}
    return keys | {"device": "cpu", "workers": 2, "batch_size": 4, "repeats": 1}


def outcomes_in(out):
    return [json.loads(file.read_text()) for file in out.glob("runs/*/result.json")]


@pytest.mark.slow
@pytest.mark.skipif(len(cores.physical_cores()) < 2, reason="there is only one core")
def test_pipelines_decode_on_the_cores_of_ddp_and_nothing_forks_after_a_framework_has_started(
    photographs, tmp_path
):
    implementations = ["ddp", "pipedream", "gpipe"]
    rows = benchmark(tmp_path / "out", implementations=implementations, epochs=2, **photographs)
    assert [row["status"] for row in rows] == ["ok"] * 3
    assert [outcome["loader_cores"] for outcome in outcomes_in(tmp_path / "out")] == [2, 2, 2]
    # Two for DDP, three for PipeDream, two for GPipe, and one for the profile that cuts the model.
    assert lines_of(tmp_path / "forks") == [False] * 8
