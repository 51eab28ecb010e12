"""Inference, collectives, recomputation, and an implementation from another package."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import vl_convert
from helpers import ROOT, benchmark, ddlbench, write_study
from made_up import BASE

from ddlbench import InputError, Study, load_collectives
from ddlbench.analysis.results import rows
from ddlbench.analysis.sections import Analysis
from ddlbench.app.support import implementations_table
from ddlbench.core.config import Config
from ddlbench.core.data import Model
from ddlbench.implementations.world import World
from ddlbench.worker import collectives
from ddlbench.workloads import blocks
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.layers import forward_keeping
from ddlbench.workloads.workload import Workload

slow = pytest.mark.slow
SLEEPY = """
import time, torch

class Sleepy(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        if x.device.type == "cpu":
            assert not (self.training or torch.is_grad_enabled())
            self.calls += 1
            time.sleep(0.3 * (self.calls % 40 == 0))
        return super().forward(x)

def make(shape, classes):
    return Sleepy(shape[0], classes)
"""


@slow
def test_inference_gives_percentiles_only_where_there_are_batches_enough(tmp_path, workload):
    (tmp_path / "own.py").write_text(SLEEPY)
    keys = workload | {"models": f"{tmp_path}/own.py:make", "implementations": "pytorch, replicas"}
    keys |= {"phase": "inference", "workers": 2, "scaling": "weak", "steps": 80, "lr": [1, 2]}
    one, two = benchmark(tmp_path / "out", **keys)
    assert (two["status"], two["samples"], two["train_loss"]) == ("ok", 1600, None), two["reason"]
    assert one["latency_p99_seconds"] is None and two["verified"] is None
    assert (
        two["latency_p50_seconds"] < two["latency_p95_seconds"] < 0.3 <= two["latency_p99_seconds"]
    )
    (chart,) = Analysis(tmp_path / "out").batches()
    assert "99th percentile" in vl_convert.vegalite_to_svg(chart.to_dict(), vl_version="5.20")


@slow
@pytest.mark.needs("horovod")
def test_collectives_on_three_workers(tmp_path):
    keys = {"phase": "collectives", "implementations": "distributed, horovod", "models": "all"}
    runs = benchmark(tmp_path, **keys, workers=3, device="cpu", max_message=100, repeats=1)
    assert [(run["status"], run["reason"]) for run in runs] == [("ok", None)] * 2
    table = load_collectives(tmp_path)
    assert table.groupby("implementation").collective.nunique().to_dict() == {
        "distributed": 5,
        "horovod": 4,
    }
    own = table[table.implementation == "distributed"].set_index("collective")
    assert list(own.bytes["all-reduce"]) == [4, 16, 64, 100]
    assert list(own.bytes["all-gather"]) == [12, 60, 96]
    factors = (own.bus_bytes_per_second * own.seconds / own.bytes).groupby(level=0).mean()
    assert list(factors) == pytest.approx([2 / 3, 4 / 3, 1, 1, 2 / 3])
    analysis = Analysis(tmp_path)
    assert "horovod over gloo" in repr(analysis.findings() + analysis.figures())
    for chart in analysis.collectives():
        assert ">4 B<" in vl_convert.vegalite_to_svg(chart.to_dict(), vl_version="5.20")


def test_a_collective_with_wrong_values_fails():
    world = World(0, 1, 0, "127.0.0.1", "lo", [torch.device("cpu")], dist.HashStore())
    config = Config.from_settings(
        BASE.settings() | {"collectives": "all-reduce", "max_message": 16}
    )
    with pytest.raises(RuntimeError, match="all-reduce of 16 bytes gave wrong values"):
        collectives.measure(config, world, {"all-reduce": lambda x, _: x.flip(0)})
    with pytest.raises(InputError, match="only with phase: collectives"):
        Study(collectives="all_reduce")


def test_recomputing_keeps_far_less_for_the_backward_pass():
    workload = Workload(Model("resnet20"), DATASETS["cifar10"])
    model, x = workload.build(seed=0), workload.example(2, "cpu")
    whole, names = forward_keeping(workload, model, x)[1], list(model.state_dict())
    blocks.recompute(model, "always")
    assert len(blocks.blocks(model)) == 10 and list(model.state_dict()) == names
    assert forward_keeping(workload, model, x)[1] < whole / 3


def test_the_manuals_support_table_is_the_codes():
    assert (
        implementations_table().to_markdown() in (ROOT / "docs" / "implementations.md").read_text()
    )


OUTSIDE = {
    "pyproject.toml": """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "outside"
version = "1"
entry-points."ddlbench.implementations" = {mine = "outside:MINE", broken = "outside:NOTHING"}
""",
    "outside/__init__.py": """
from ddlbench.implementations.descriptions import Description

MINE = Description("mine", "a loop of my own", "outside.trainer:Mine", one_worker=True)
""",
    "outside/trainer.py": """
from ddlbench.implementations.base import step
from ddlbench.implementations.pytorch import PyTorch

class Mine(PyTorch):
    def train(self, batches, on_update):
        for batch in batches:
            loss = self.setup.loss(self.module(batch.inputs), batch.labels, batch.size)
            loss.backward()
            step(self.optimizer, batch.lr)
            if not on_update(loss.detach()):
                return
""",
}


@slow
def test_another_package_adds_an_implementation(tmp_path, workload):
    (tmp_path / "source" / "outside").mkdir(parents=True)
    for name, text in OUTSIDE.items():
        (tmp_path / "source" / name).write_text(text)
    install = ["install", "--no-index", "--no-build-isolation", "--target=site", "./source"]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=tmp_path, check=True)
    study = write_study(tmp_path / "s.yaml", **workload, implementations="Mine", steps=2)
    env = os.environ | {"PYTHONPATH": f"{tmp_path}/site:{ROOT}"}
    code = f"import ddlbench.notebook as n; n.benchmark(n.Study.load({str(study)!r}), 'out')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)
    (run,) = rows(tmp_path / "out")  # here, where the package is not installed
    assert (run["implementation"], run["status"], run["verified"]) == ("mine", "ok", True)
    assert Analysis(tmp_path / "out").scaling()
    done = ddlbench("support", env=env)
    assert "a loop of my own" in done.stdout and "outside:NOTHING was not added" in done.stderr
