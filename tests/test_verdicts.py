"""A verdict is about one run, however and whenever its check is made."""

import json

import pytest
from helpers import benchmark, write_workload

from ddlbench.analysis import verification
from ddlbench.analysis.sections import Analysis

pytestmark = pytest.mark.slow

MODELS = """
import os
from pathlib import Path
import torch
from torch import nn

def honest(shape, classes):
    return nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, classes))

def hooked(hook):
    net = honest((6,), 3)
    net[0].register_forward_hook(lambda module, inputs, x: hook(x))
    return net

def centred(shape, classes):
    return hooked(lambda x: x - x.mean(0))

def only_fp32(shape, classes):
    mixing = torch.randn(8, 8, device="cpu")
    return hooked(lambda x: x @ mixing)

def noisy(shape, classes):
    return hooked(lambda x: x + torch.randn_like(x))

def crashing(shape, classes):
    '''Only a check runs in fp64. Each file beside this one makes one check crash.'''
    def crash(x):
        for order in Path(__file__).parent.glob("crash*") if x.dtype == torch.float64 else ():
            order.unlink()
            os._exit(9)
    return hooked(crash)
"""


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "own.py").write_text(MODELS)
    return write_workload(tmp_path) | {"implementations": "pytorch", "steps": 3, "workers": 2}


def test_a_verdict_belongs_to_its_model_and_its_variant(tmp_path, keys):
    keys["models"] = [f"{tmp_path}/own.py:{name}" for name in ("honest", "centred")]
    runs = benchmark(tmp_path / "out", **keys, accumulation=[1, 2])
    assert {(run["model"], run["accumulation"]): run["verified"] for run in runs} == {
        ("own.py:honest", 1): True,
        ("own.py:honest", 2): True,
        ("own.py:centred", 1): True,
        ("own.py:centred", 2): False,
    }
    assert {run["status"] for run in runs} == {"ok"}
    (failed,) = [run for run in runs if not run["verified"]]
    analysis = Analysis(tmp_path / "out")
    assert failed["verified_reason"] in " ".join(str(analysis.figures()).split())
    estimates = analysis.tables.estimates
    assert estimates[estimates.config_id == failed["config_id"]]["rank"].isna().all()


def test_a_model_without_fp64_is_checked_in_fp32_and_a_random_one_gets_no_verdict(tmp_path, keys):
    keys["models"] = [f"{tmp_path}/own.py:{name}" for name in ("only_fp32", "noisy")]
    only_fp32, noisy = benchmark(tmp_path / "out", **keys | {"implementations": "ddp"})
    assert only_fp32["verified"] is True
    assert "cannot run in fp64" in only_fp32["verified_reason"]
    assert noisy["verified"] is None
    assert "random numbers" in noisy["verified_reason"]


def test_turning_verify_on_checks_the_finished_runs(tmp_path, keys):
    keys |= {"models": f"{tmp_path}/own.py:honest", "repeats": 2}
    before = benchmark(tmp_path / "out", **keys, verify=False)
    assert {run["verified"] for run in before} == {None}
    assert verification.warnings(Analysis(tmp_path / "out").stored_runs) == []
    after = benchmark(tmp_path / "out", **keys)
    assert [run["verified"] for run in after] == [True, True]
    assert [run["ended_at"] for run in after] == [run["ended_at"] for run in before]
    assert len(list((tmp_path / "out" / "checks").iterdir())) == 1


def test_a_crash_in_the_check_is_no_verdict_and_is_tried_again(tmp_path, keys):
    keys["models"] = f"{tmp_path}/own.py:crashing"
    for attempt in ("within the run", "by itself"):
        (tmp_path / f"crash {attempt}").touch()
    (crashed,) = benchmark(tmp_path / "out", **keys)
    assert (crashed["status"], crashed["verified"]) == ("ok", None)
    assert "did not finish" in crashed["verified_reason"]
    assert list(tmp_path.glob("crash*")) == []
    (checked,) = benchmark(tmp_path / "out", **keys)
    assert (checked["verified"], checked["ended_at"]) == (True, crashed["ended_at"])
    (verdict,) = (tmp_path / "out").glob("verdicts/*.json")
    assert json.loads(verdict.read_text())["checked"] == "batches of 10 in fp64"
