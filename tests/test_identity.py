"""A changed model is a new model, and an unchanged one keeps its name and its results."""

import json
import os
import shutil
import sys

import pytest
from helpers import benchmark, write_workload

from ddlbench import Study
from ddlbench.app import workflow

NET = """
import json, os, sys
from pathlib import Path
from torch import nn

HERE = Path(__file__).parent
{preamble}

def model(shape, classes):
    return nn.Sequential(nn.Linear(6, 8), {middle}, nn.Linear(8, classes))
"""


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "code").mkdir()
    study = {"implementations": "pytorch", "steps": 2, "warmup_steps": 0, "verify": False}
    return write_workload(tmp_path) | study | {"models": f"{tmp_path}/code/net.py:model"}


def write_net(tmp_path, middle, preamble=""):
    (tmp_path / "code" / "net.py").write_text(NET.format(preamble=preamble, middle=middle))


def ids(keys, out):
    return {run.config.model: run.config.id for run in workflow.prepare(Study(**keys), out).runs}


@pytest.mark.parametrize(
    ("middle", "preamble"),
    [
        ("nn.Dropout(json.loads((HERE / 'settings.json').read_text())['rate'])", ""),
        ("nn.Dropout(RATE)", "RATE = json.load(open(HERE / 'settings.json'))['rate']"),
        ("nn.Dropout(far.RATE)", "sys.path.append(str(HERE.parent / 'library')); import far"),
        ("nn.Dropout(float(os.environ['NET_RATE']))", ""),
    ],
    ids=["read when built", "read on import", "sys.path", "variable"],
)
def test_the_id_follows_what_the_code_reads(tmp_path, keys, monkeypatch, middle, preamble):
    """The rate of dropout changes neither the classes nor the weights' shapes."""
    (tmp_path / "library").mkdir()
    monkeypatch.setattr("sys.path", [*sys.path])
    write_net(tmp_path, middle, preamble)

    def id_with(rate):
        (tmp_path / "code" / "settings.json").write_text(json.dumps({"rate": rate}))
        (tmp_path / "library" / "far.py").write_text(f"RATE = {rate}")
        monkeypatch.setenv("NET_RATE", str(rate))
        return ids(keys, tmp_path / "out")

    first = id_with(0.1)
    assert id_with(0.2) != first
    assert id_with(0.1) == first


def test_the_id_follows_what_was_built_even_if_the_cause_is_not_seen(tmp_path, keys):
    write_net(tmp_path, "*[nn.Linear(8, 8) for _ in HERE.glob('layer*')]")
    first = ids(keys, tmp_path / "out")
    (tmp_path / "code" / "layer1").mkdir()
    assert ids(keys, tmp_path / "out") != first


def test_adding_a_model_of_the_same_name_renames_no_other(tmp_path, keys):
    write_net(tmp_path, "nn.Tanh()")
    shutil.copytree(tmp_path / "code", tmp_path / "other")
    alone = ids(keys, tmp_path / "out")
    both = [f"{tmp_path}/other/net.py:model", keys["models"]]
    together = ids(keys | {"models": both}, tmp_path / "out")
    assert len(together) == 2
    assert alone.items() < together.items()


@pytest.mark.slow
def test_each_width_is_run_and_reported_by_itself(tmp_path, keys):
    width = "json.loads((HERE / 'settings.json').read_text())"
    write_net(tmp_path, f"nn.Linear(8, {width}), nn.Linear({width}, 8)")
    runs = []
    for text in ("2", "200"):
        (tmp_path / "code" / "settings.json").write_text(text)
        runs += benchmark(tmp_path / "out", **keys)
    narrow, wide = runs
    assert narrow["config_id"] != wide["config_id"]
    assert wide["parameters"] - narrow["parameters"] == 198 * 17


@pytest.mark.slow
def test_runs_with_different_versions_of_a_package_are_kept_apart(tmp_path, keys, monkeypatch):
    packages = tmp_path / "site-packages"
    (packages / "layerkit.dist-info").mkdir(parents=True)
    (packages / "layerkit.py").write_text("from torch.nn import Tanh")
    (packages / "layerkit.dist-info" / "top_level.txt").write_text("layerkit")
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    write_net(tmp_path, "layerkit.Tanh()", "import layerkit")
    for repeats, version in enumerate(["1.0", "2.0"], 1):
        metadata = f"Name: layerkit\nVersion: {version}\n"
        (packages / "layerkit.dist-info" / "METADATA").write_text(metadata)
        runs = benchmark(tmp_path / "out", **keys | {"repeats": repeats})
    results = [(tmp_path / "out" / "runs" / run["run_id"] / "result.json") for run in runs]
    versions = [json.loads(file.read_text())["environment"]["layerkit"] for file in results]
    assert versions == ["1.0", "2.0"]
    assert runs[0]["environment_id"] != runs[1]["environment_id"]


@pytest.mark.slow
def test_a_profile_and_its_cuts_are_made_again_in_another_environment(tmp_path, keys, monkeypatch):
    write_net(tmp_path, "nn.Tanh()")
    keys |= {"implementations": "pipedream", "workers": 2}
    out = tmp_path / "out"

    def written_at(repeats):
        assert {run["status"] for run in benchmark(out, **keys | {"repeats": repeats})} == {"ok"}
        files = [*out.glob("profiles/*/layers-*.json"), *out.glob("partitions/*")]
        return [file.stat().st_mtime_ns for file in files]

    first = written_at(repeats=1)
    assert written_at(repeats=2) == first
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    again = written_at(repeats=3)
    assert len(again) == len(first) > 1
    assert min(again) > max(first)
