"""Scripts that use Lightning and transformers, and scripts under Slurm and on the CUDA stand-in."""

import json

import cuda_stand_in
import pytest
from helpers import ROOT, benchmark, ddlbench, write_study
from user_scripts import DESCRIBE, WARMUP_STEPS, run_script, script_keys, seen_by, trained

from ddlbench import Study
from ddlbench.analysis.results import rows

pytestmark = pytest.mark.slow


def test_transformers_trainer_with_accumulation_and_short_epochs(tmp_path):
    """Each rank has 27 samples, so an epoch's steps take 4 + 4, 4 + 4, 4 + 4 and 3 of them."""
    path = ROOT / "examples" / "scripts" / "train_transformers.py"
    words = [str(path), "--batch-size", "4", "--accumulation", "2", "--samples", "54"]
    keys = script_keys(tmp_path, "") | {"script": words, "warmup_steps": 3, "steps": 6}
    (run,) = benchmark(tmp_path / "out", **keys)
    assert run["status"] == "ok", run["reason"]
    # accelerate fills up the last batch of 3 with samples from the start of the epoch.
    assert run["samples"] == 2 * (4 + 8 + 8 + 8 + 4 + 8)
    assert (run["global_batch"], run["samples_per_epoch"]) == (16, 54)
    (result,) = tmp_path.glob("out/runs/*/result.json")
    assert json.loads(result.read_text())["environment"]["transformers"]


@pytest.mark.needs("cuda_stand_in")
def test_on_the_stand_in_for_cuda(tmp_path, stand_in):
    body = """
        device = f"cuda:{RANK}" if WORLD == 2 else "cpu"
        dist.init_process_group("nccl")
        model = nn.Linear(6, 4).to(device)
        train(DDP(model) if WORLD == 2 else model, ((x.to(device),) for (x,) in epochs(loader(10))))
    """
    keys = script_keys(tmp_path, body) | {"device": "cuda", "workers": [1, 2]}
    file = write_study(tmp_path / "study.yaml", **keys)
    ddlbench("run", file, "--out", tmp_path / "out", env=cuda_stand_in.environment(stand_in, 2))
    on_the_cpu, on_gpus = rows(tmp_path / "out")
    assert "has put nothing on cuda:0" in on_the_cpu["reason"]
    assert (on_gpus["status"], on_gpus["memory_kind"]) == ("ok", "allocated"), on_gpus["reason"]
    assert on_gpus["global_batch"] == 20 and on_gpus["peak_memory_bytes"] > 0


@pytest.mark.needs("slurm")
@pytest.mark.needs("lightning")
def test_two_nodes_under_slurm(tmp_path, lab):
    on_two_nodes = {"site": "slurm", "workers_per_node": 1, "fork": False}
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "beside.py").touch()
    body = DESCRIBE + "    describe()\n    train(join(), epochs(loader(10)))"
    run = run_script(tmp_path, body, "{nodes}", **on_two_nodes)
    assert (run["status"], len(run["hosts"].split())) == ("ok", 2), run["reason"]
    assert run["samples"] == sum(trained(tmp_path)[WARMUP_STEPS:])
    seen = seen_by(tmp_path, 1)
    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    assert [seen["argv"][1], *map(seen["variables"].get, names)] == ["2", "1", "0", "1", "1"]

    study = Study.load(ROOT / "examples" / "scripts" / "lightning.yaml")
    keys = script_keys(tmp_path, "") | on_two_nodes | {"batch_size": 8}
    keys["script"] = f"{study.script[0]} --accumulation 2"
    (run,) = benchmark(tmp_path / "lightning", **keys)
    assert run["status"] == "ok", run["reason"]
    assert (run["samples_per_step"], run["samples_per_epoch"]) == (16, 4096)
