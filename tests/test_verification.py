"""Every layout against the oracle, on four real ranks; and proof that the check can fail."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, ddlbench, wait_for, write_study
from ranks import check

from ddlbench.implementations.world import World

pytestmark = pytest.mark.slow


def case(implementation, layout, **more):
    name = " ".join(map(str, [implementation, layout, *more.values()]))
    return {name: {"implementation": implementation, "layout": layout, **more}}


RIGHT, WRONG, DRAINING = case("ddp", "4"), {}, {}
for layout in ("1-1-1-1", "1-3", "3-1", "2-2", "2-1-1", "1-2-1", "4"):
    RIGHT |= case("pipedream", layout) | case("pipedream-2bw", layout, microbatches=4)
for layout in ("1-1-1-1", "1-3", "2-1-1"):
    RIGHT |= case("pipedream", layout, patch="nccl_order")
    for steps in (1, 2, 5):
        DRAINING |= case("pipedream", layout, drains=steps)
    DRAINING |= case("pipedream-2bw", layout, microbatches=5, drains=1)
for name in ("gpipe-dist", "pipedream-flush"):
    for layout in ("1-1-1-1", "2-2", "4"):
        RIGHT |= case(name, layout, microbatches=4)
    DRAINING |= case(name, "2-2", microbatches=2, drains=2)
for name in ("gpipe-dist", "pipedream-flush", "pipedream-2bw"):
    RIGHT |= case(name, "1-1-1-1", microbatches=4, model="bare stages")
    WRONG |= case(name, "2-2", microbatches=4, patch="dropped_microbatch")
DRAINING |= case("ddp", "4", drains=2)
WRONG |= case("ddp", "4", patch="summed") | case("pipedream", "2-2", patch="summed")
WRONG |= case("pipedream", "1-1-1-1", patch="no_stashing") | case(
    "pipedream", "3-1", patch="no_stashing"
)

EVERYTHING = {"optimizer": "adamw", "clip": 1, "accumulation": 3, "checkpoint": "always"}
FRAMEWORKS = [name for name in ("lightning", "deepspeed", "horovod") if find_spec(name)]
for name in ("ddp", "allreduce", "fsdp", *FRAMEWORKS):
    own = {"zero_stage": 3} if name == "deepspeed" else {}
    RIGHT |= case(name, "4", **own) | case(name, "4", **own, **EVERYTHING)
    RIGHT |= case(name, "4", **own, model="gpt-tiny")
    DRAINING |= case(name, "4", **own, drains=2)
    WRONG |= case(name, "4", **own, patch="summed", optimizer="adamw")
WRONG |= case("ddp", "4", patch="summed", clip=1)  # though clipping hides a scale
for stage in (0, 1, 2) if "deepspeed" in FRAMEWORKS else ():
    RIGHT |= case("deepspeed", "4", zero_stage=stage)
    RIGHT |= case("deepspeed", "4", zero_stage=stage, **EVERYTHING)
RIGHT |= case("fsdp", "4", sharding="node", workers_per_node=2)
RIGHT |= case("pipedream", "3-1", optimizer="adamw") | case(
    "pipedream", "1-1-1-1", model="gpt-tiny"
)
for name in ("gpipe-dist", "pipedream-flush", "pipedream-2bw"):
    RIGHT |= case(name, "2-2", microbatches=2, model="gpt-tiny", optimizer="adamw")
RIGHT |= case("pipedream-flush", "2-2", microbatches=2, clip=1)
WRONG |= case("pipedream-flush", "2-2", microbatches=2, clip=1, patch="local_norm")


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "cases.json").write_text(json.dumps(RIGHT | WRONG | DRAINING))
    script = [sys.executable, ROOT / "tests" / "ranks.py"]
    ranks = [subprocess.Popen([*script, str(rank), "4", folder]) for rank in range(4)]
    try:
        wait_for(lambda: any(r.poll() for r in ranks) or all(r.poll() == 0 for r in ranks), 400)
        assert [rank.poll() for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return json.loads((folder / "rank0.json").read_text())


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_implementation_is_verified(found, name):
    assert found[name]["verified"], found[name]["reason"]
    assert found[name]["steps"] > 2 * len(RIGHT[name]["layout"].split("-"))


@pytest.mark.parametrize("name", WRONG)
def test_a_fault_is_caught(found, name):
    assert not found[name]["verified"]
    assert found[name]["error"] > 1e-5


@pytest.mark.parametrize("name", DRAINING)
def test_short_stretches_between_evaluations_do_not_deadlock(found, name):
    steps = DRAINING[name]["drains"]
    assert (found[name]["updates"], found[name]["eval_samples"]) == (3 * steps, steps % 2 + 1)


@pytest.mark.parametrize("checkpoint", ["never", "except_last", "always"])
@pytest.mark.parametrize("deferred", [False, True])
def test_torchgpipe_in_every_mode(checkpoint, deferred):
    world = World(0, 1, 0, "127.0.0.1", "lo", [torch.device("cpu")] * 3, dist.HashStore())
    options = {"microbatches": 4, "checkpoint": checkpoint, "deferred_batch_norm": deferred}
    verdict = check(world, "gpipe", "1-1-1", **options)
    assert verdict["verified"], verdict["reason"]


@pytest.mark.parametrize(("name", "layout"), [("gpipe", "1-1-1"), ("pytorch", "1")])
def test_a_decoder_under_adamw_with_clipping_in_one_process(name, layout):
    devices = [torch.device("cpu")] * len(layout.split("-"))
    world = World(0, 1, 0, "127.0.0.1", "lo", devices, dist.HashStore())
    own = (
        {"microbatches": 2, "deferred_batch_norm": False}
        if name == "gpipe"
        else {"accumulation": 2}
    )
    verdict = check(
        world,
        name,
        layout,
        model="gpt-tiny",
        optimizer="adamw",
        clip=1,
        checkpoint="except_last",
        **own,
    )
    assert verdict["verified"], verdict["reason"]


SNEAKY = """
import os, torch
from torch import nn

def honest(shape, classes):
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, classes))

class ByRank(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 + int(os.environ.get("RANK", 0)))

def by_rank(shape, classes):
    return ByRank(6, classes)
"""


@pytest.mark.parametrize(
    ("factory", "name", "status"), [("honest", "pipedream", 0), ("by_rank", "ddp", 1)]
)
def test_the_verify_command_uses_the_studys_own_model(tmp_path, workload, factory, name, status):
    (tmp_path / "own.py").write_text(SNEAKY)
    keys = workload | {"models": f"own.py:{factory}", "implementations": name, "workers": 3}
    study = write_study(tmp_path / "study.yaml", **keys, layout="2-1", cuts=3, lr=1e-12)
    done = ddlbench("verify", study, cwd=tmp_path)
    assert done.returncode == status, done.stdout + done.stderr
    assert ["verified", "failed"][status] in done.stdout.split("verdict")[1]
    assert len(list(tmp_path.glob("ddlbench-verify-*"))) == status  # kept only as evidence
