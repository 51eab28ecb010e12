"""What `mesh` sends and holds. test_hugging_face_training.py checks the weights that it reaches."""

import numpy as np
import planned_runs
import pytest
import ranks
import tiny_models
import torch

from ddlbench import Study
from ddlbench.app import workflow
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

ONE_STEP = {"implementations": "mesh", "batch_size": 8, "warmup_steps": 0, "steps": 1}
GPT = {"models": "gpt-tiny", "sequence_length": 8}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("mesh")


@pytest.fixture(scope="module")
def text(home):
    (home / "corpus.txt").write_text("\n".join(tiny_models.sentences(150)), encoding="utf-8")
    return {"datasets": str(home / "corpus.txt"), "sequence_length": 8}


@pytest.fixture(scope="module")
def traffic(home, text):
    def model(name, layers):
        depth = {"n_layer" if name == "gpt2" else "num_hidden_layers": layers}
        return {"models": tiny_models.save(home / f"{name}{layers}", name, **depth)}

    sliced = ONE_STEP | text | {"tensor_parallel": 2}
    studies = {f"{name}{n}": sliced | model(name, n) for name in ("llama", "gpt2") for n in (1, 3)}
    studies["built-in"] = sliced | GPT
    studies["bf16"] = ONE_STEP | text | model("llama", 2) | {"precision": "bf16"}
    studies["bf16"] |= {"implementations": ["fsdp", "mesh"], "pipeline_parallel": 2, "cuts": [2]}
    return planned_runs.outcomes(studies, home, ranks.traffic_as_planned)


@pytest.mark.slow
def test_a_layer_costs_four_all_reduces(traffic):
    for name in ("llama", "gpt2"):
        assert (
            traffic[f"{name}3 mesh"]["all_reduces"] - traffic[f"{name}1 mesh"]["all_reduces"] == 8
        )
    assert traffic["built-in mesh"]["all_reduces"] == 4 * 4


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["fsdp", "mesh"])
def test_bf16_gathers_in_bf16_and_keeps_fp32_weights(traffic, implementation):
    seen = traffic[f"bf16 {implementation}"]
    assert (seen["types"], seen["stored_types"]) == (["torch.bfloat16"], ["torch.float32"])
    assert seen["deferred_weights"] == 20  # The trainer was given none of them.


@pytest.mark.slow
def test_a_large_vocabulary_is_gathered_once_in_a_step(tmp_path, text):
    sizes = {"vocab_size": 70_000, "tie_word_embeddings": False}
    keys = ONE_STEP | text | {"models": tiny_models.save(tmp_path / "llama", "llama", **sizes)}
    counted = {"counted": keys | {"implementations": "fsdp"}}
    seen = planned_runs.outcomes(counted, tmp_path, ranks.traffic_as_planned)["counted fsdp"]
    # Each of two layers twice; the embedding, the head and the last norm once.
    assert seen["all_gathers"] == 2 * 2 + 3

    keys |= {"steps": 2, "checkpoint": "always"}
    studies = {
        "accumulated": keys | {"implementations": "fsdp", "accumulation": 2},
        "sliced": keys | {"workers": 4, "tensor_parallel": 2},
    }
    outcomes = planned_runs.outcomes(studies, tmp_path)
    assert [(it["status"], it.get("verified")) for it in outcomes.values()] == [("ok", True)] * 2


@pytest.mark.slow
def test_built_in_models_are_verified(tmp_path, text):
    pixels = np.random.default_rng(0).integers(256, size=(90, 8, 8, 3), dtype="u1")
    np.savez(tmp_path / "images.npz", x=pixels, y=np.arange(90) % 3)
    images = ONE_STEP | {"models": "resnet20", "datasets": str(tmp_path / "images.npz")}
    studies = {
        "gpt": ONE_STEP
        | text
        | GPT
        | {"workers": 4, "tensor_parallel": 2, "pipeline_parallel": 2, "cuts": [3], "lora": 2},
        "batch-norm": images
        | {"workers": 4, "pipeline_parallel": 2, "cuts": [5], "precision": "bf16"},
    }
    outcomes = planned_runs.outcomes(studies, tmp_path)
    assert [(it["status"], it.get("verified")) for it in outcomes.values()] == [("ok", True)] * 2
    assert all(
        it.isfinite().all() for it in torch.load(outcomes["batch-norm mesh"]["weights"]).values()
    )


@pytest.mark.slow
def test_a_model_too_large_to_verify_is_stood_in_for(tmp_path):
    keys = {"implementation": "mesh", "layout": "1-1", "weight_bytes": 2**60, "microbatches": 2}
    extra = {"tensor_parallel": 2, "pipeline_parallel": 2, "pipeline_schedule": "interleaved"}
    (verdict,) = ranks.run(
        {"it": ranks.case(ranks.verify, 4, keys | {"extra": extra})}, tmp_path
    ).values()
    assert verdict["verified"] is None and "passed on a generated model" in verdict["reason"]


def test_the_other_workers_are_data_parallel(tmp_path):
    site = tmp_path / "site.yaml"
    site.write_text("scheduler: slurm\ngpus_per_node: 4\ncores_per_node: 32\nnodes: 8")
    keys = {
        "workers": 32,
        "tensor_parallel": 2,
        "pipeline_parallel": 2,
        "sharding": ["all", "node", "none"],
    }
    study = Study(
        models="gpt-tiny",
        datasets="tokens",
        implementations="mesh",
        batch_size=64,
        repeats=1,
        site=str(site),
        **keys,
    )
    plan = workflow.plan_study(study)
    meshes = [IMPLEMENTATIONS["mesh"].mesh(run.config) for run in plan.runs]
    assert not plan.unsupported
    assert [(it.replicas, it.shards) for it in meshes] == [([8, 8], 8), ([8, 8], 2), ([8, 8], 1)]
    assert meshes[0].tensor_groups()[:2] == [[0, 1], [2, 3]]
