"""Naming, fetching and building Hugging Face and timm models."""

import copy
import json
import math
import shutil
from pathlib import Path

import fake_hub
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import tiny_models
import torch
import transformers
from helpers import benchmark

from ddlbench import Study, load_curves
from ddlbench.analysis.sections import Analysis
from ddlbench.app import model_summary, workflow
from ddlbench.core.errors import InputError
from ddlbench.workloads import blocks, deferred, models
from ddlbench.workloads.workload import Workload

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    return tiny_models.write_all(tmp_path_factory.mktemp("models"))


@pytest.fixture
def hub(tmp_path):
    with fake_hub.serving(tmp_path / "cache") as served:
        yield served


def planned(folder=None, **keys):
    return workflow.plan_study(Study(repeats=1, device="cpu", **keys), folder)


def only_run(folder=None, **keys):
    plan = planned(folder, **keys)
    assert not plan.unsupported
    (run,) = plan.runs
    return run


def built(run, seed=0):
    return Workload(run.model, run.data).build(seed)


def refusal(**keys):
    (reason,) = planned(**keys).unsupported.values()
    return reason


# The hub.


def test_weights_are_fetched_only_to_prepare_and_a_study_keeps_its_revision(
    hub, subjects, tmp_path
):
    first = hub.publish("lab/tiny", subjects["llama"]["models"])
    keys = subjects["llama"] | {"models": "hf://lab/tiny"}
    shown = only_run(**keys)
    assert not any("safetensors" in path for path in hub.requests)
    run = only_run(tmp_path / "study", **keys)
    assert (run.config.id, run.config.model) == (shown.config.id, "tiny")
    assert run.model.library.revision == first

    second = hub.publish("lab/tiny", tiny_models.save(tmp_path / "wider", "llama", hidden_size=32))
    hub.requests.clear()
    assert only_run(tmp_path / "study", **keys).config.id == run.config.id
    assert built(run).config.hidden_size == 16
    assert hub.requests == []
    shutil.rmtree(tmp_path / "cache")
    assert built(only_run(tmp_path / "study", **keys)).config.hidden_size == 16
    assert only_run(tmp_path / "new", **keys).model.library.revision == second
    assert only_run(**keys | {"models": f"hf://lab/tiny@{first}"}).model.library.revision == first


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://lab/missing", "hf://lab/missing is not on the hub"),
        ("hf://lab/gated", "is gated; accept its terms"),
        ("hf://lab/tiny@v9", "has no such revision"),
        ("hf://lab/empty", "has no config.json"),
        ("hf://a/b/c", "is not like hf://OWNER/NAME"),
        ("lab/tiny", "for a model on the hub, write hf://lab/tiny"),
        ("timm://resnet1", "unknown timm model"),
        ("timm://resnet18.nothing", "unknown timm model"),
        ("timm://resnet18", "With pretrained: false, resnet18 needs no download"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(hub, subjects, tmp_path, name, message):
    hub.publish("lab/tiny", subjects["llama"]["models"])
    (tmp_path / "empty").mkdir()
    hub.publish("lab/empty", tmp_path / "empty")
    hub.gated.add("lab/gated")
    with pytest.raises(InputError, match=message):
        planned(**subjects["llama"] | {"models": name})


def test_offline_the_cache_serves_and_missing_weights_are_not_replaced(
    hub, subjects, tmp_path, monkeypatch
):
    for name in ("shown", "fetched"):
        hub.publish(f"lab/{name}", subjects["llama"]["models"])
    keys = {
        it: subjects["llama"] | {"models": f"hf://lab/{it}"} for it in ("shown", "fetched", "new")
    }
    only_run(**keys["shown"])
    online = only_run(tmp_path / "online", **keys["fetched"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert only_run(tmp_path / "offline", **keys["fetched"]).config.id == online.config.id
    with pytest.raises(
        InputError, match=r"has no model.safetensors in the cache .* HF_HUB_OFFLINE is set"
    ):
        planned(tmp_path / "offline", **keys["shown"])
    with pytest.raises(InputError, match="hf download lab/new"):
        planned(**keys["new"])


OWN_CODE = """
from pathlib import Path
import transformers

Path({mark!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("model_type", ["own", "llama"])
def test_a_models_own_code_runs_only_if_the_study_asks(subjects, tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    folder = Path(tiny_models.save(tmp_path / f"own_{model_type}", "llama"))
    mark = tmp_path / "it ran"
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | {"model_type": model_type, "auto_map": classes})
    )
    keys = subjects["llama"] | {"models": str(folder)}
    if model_type == "own":
        with pytest.raises(InputError, match="set trust_remote_code: true"):
            planned(**keys)
    else:
        assert type(built(only_run(**keys))) is transformers.LlamaForCausalLM
    assert not mark.exists()
    if model_type == "own":
        assert type(built(only_run(**keys, trust_remote_code=True))).__name__ == "OwnModel"


def test_a_job_refuses_a_folder_that_has_changed_since_planning(subjects, tmp_path):
    folder = tiny_models.save(tmp_path / "llama", "llama")
    run = only_run(**subjects["llama"] | {"models": folder})
    models.check_files(run.model)
    tiny_models.save(folder, "llama", initializer_range=0.5)
    with pytest.raises(InputError, match="has changed since planning"):
        models.check_files(run.model)
    assert only_run(**subjects["llama"] | {"models": folder}).config.id != run.config.id


def test_a_built_in_model_is_not_taken_for_a_pretrained_one():
    with pytest.raises(InputError, match="resnet18 has no published weights here"):
        planned(models="resnet18", datasets="imagenet", synthetic=True, pretrained=True)


# Building.


def test_a_checkpoint_in_bf16_and_in_several_files_is_loaded_exactly(subjects, tmp_path):
    folder = tiny_models.save(tmp_path / "whole", "llama", dtype=torch.bfloat16, vocab_size=4096)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    Path(folder, "model.safetensors").unlink()
    copy.deepcopy(expected).bfloat16().save_pretrained(folder, max_shard_size="20KB")
    assert len(list(Path(folder).glob("*.safetensors"))) > 1
    run = only_run(**subjects["llama"] | {"models": folder})
    for _ in range(2):  # Releasing what has been read must not harm a later reading.
        model = built(run)
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(
            dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0
        )
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_head_that_the_checkpoint_does_not_tie_stays_apart(subjects, tmp_path):
    """Flan-T5 is saved like this."""
    folder = Path(tiny_models.save(tmp_path / "t5", "t5"))
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    saved["lm_head.weight"] = torch.randn_like(saved["shared.weight"])
    safetensors.torch.save_file(saved, folder / "model.safetensors", {"format": "pt"})
    model = built(only_run(**subjects["t5"] | {"models": str(folder)}))
    assert torch.equal(model.lm_head.weight, saved["lm_head.weight"])
    assert torch.equal(model.shared.weight, saved["shared.weight"])


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "vit"])
def test_new_weights_are_drawn_by_the_models_own_rule(subjects, tmp_path, name):
    wide = {"gpt2": {"n_embd": 64}, "t5": {"d_model": 64}}.get(name, {"hidden_size": 64})
    folder = tiny_models.save(tmp_path / name, name, weights=False, **wide)
    run = only_run(**subjects[name] | {"models": folder})
    model = built(run)
    theirs = type(model)(model.config).state_dict()
    for key, weight in model.state_dict().items():
        if weight.numel() > 500:
            assert weight.std() == pytest.approx(float(theirs[key].std()), rel=0.15), key
        elif theirs[key].unique().numel() == 1:
            assert torch.equal(weight, theirs[key]), key
    torch.testing.assert_close(
        dict(model.named_buffers()), dict(type(model)(model.config).named_buffers())
    )
    matrices = [it for it in model.parameters() if it.numel() > 500]
    assert len({it.sum().item() for it in matrices}) == len(matrices)
    assert not torch.equal(
        matrices[-1], [it for it in built(run, 1).parameters() if it.numel() > 500][-1]
    )

    # A rank that holds only the last block draws the same values for it, and none for the others.
    waiting = Workload(run.model, run.data).build_deferred(seed=0)
    last = blocks.blocks(waiting)[-1]
    deferred.materialise(last.parameters())
    torch.testing.assert_close(
        last.state_dict(), blocks.blocks(model)[-1].state_dict(), rtol=0, atol=0
    )
    assert all(it.is_meta for it in set(waiting.parameters()) - set(last.parameters()))


def test_the_flops_count_attention(subjects):
    length, width, hidden, tokens = 8, 16, 32, tiny_models.VOCABULARY
    projections = 2 * width * width + 2 * width * width // 2 + 3 * width * hidden
    attention = 2 * length * width
    by_hand = 2 * length * (2 * (projections + attention) + width * tokens)
    plan = planned(**subjects["llama"])
    (inspection,) = plan.inspections.values()
    assert plan.runs[0].model.flops == by_hand
    # Each layer of the summary computes the table of positions again.
    assert sum(layer.flops for layer in inspection.summary()) == pytest.approx(by_hand, rel=0.005)


def test_a_model_of_seven_billion_weights_is_planned_without_them(tmp_path):
    transformers.LlamaConfig(num_hidden_layers=32).save_pretrained(tmp_path)
    keys = {"tensor_parallel": 2, "pipeline_parallel": 2, "workers": 4, "implementations": "mesh"}
    site = tmp_path.parent / "large.yaml"
    site.write_text("scheduler: local\ncores_per_node: 64")
    plan = planned(models=str(tmp_path), datasets="tokens", site=str(site), **keys)
    (inspection,) = plan.inspections.values()
    assert not plan.unsupported and inspection.parameters == 6_738_415_616
    assert len(inspection.layers) == 35 and plan.runs[0].data.classes == 32_000


def test_recipes_suit_fine_tuning(subjects):
    plan = planned(**subjects["bert"], pretrained=[True, False], lora=[0, 4])
    rates = {run.config.model_label: (run.config.optimizer, run.config.lr) for run in plan.runs}
    assert rates == {
        "bert": ("adamw", 5e-5),
        "bert (LoRA rank 4)": ("adamw", 3e-4),
        "bert (not pretrained)": ("adamw", 3e-4),
        "bert (not pretrained, LoRA rank 4)": ("adamw", 3e-4),
    }
    assert len({run.profile_id for run in plan.runs}) == 4
    trained = [name for name, it in built(plan.runs[1]).named_parameters() if it.requires_grad]
    assert [name for name in trained if "lora_" not in name] == [
        "classifier.weight",
        "classifier.bias",
    ]


@pytest.mark.parametrize(
    ("model", "data", "keys", "reason"),
    [
        ("bert", "llama", {}, "has no head for causal-lm; it needs samples with labels"),
        ("t5", "llama", {}, "it needs parallel text files or a table of pairs of texts"),
        ("llama", "vit", {}, "takes text"),
        ("vit", "llama", {}, "takes images"),
        ("gpt2", "gpt2", {"sequence_length": 65}, "up to 64 tokens, not 65"),
        ("llama", "llama", {"tensor_parallel": 4}, "does not divide the 2 key-value heads"),
        ("bert", "bert", {"tensor_parallel": 2}, "has no tp_plan"),
        ("llama", "llama", {"tensor_parallel": 3}, "need a multiple of 3 workers, not 4"),
        (
            "llama",
            "llama",
            {"pipeline_parallel": 4, "pipeline_schedule": "interleaved"},
            "8 stages are more than the 5 layers",
        ),
        (
            "llama",
            "llama",
            {"pipeline_parallel": 2, "pipeline_schedule": "zero-bubble", "checkpoint": "always"},
            "would recompute",
        ),
        (
            "llama",
            "llama",
            {"pipeline_parallel": 4, "microbatches": 2},
            "at least as many micro-batches",
        ),
    ],
)
def test_what_cannot_work_is_unsupported(subjects, model, data, keys, reason):
    keys = subjects[data] | {"models": subjects[model]["models"]} | keys
    assert reason in refusal(**keys, implementations="mesh", workers=4)


def test_a_plan_that_the_model_cannot_follow_is_refused(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 64}
    transformers.CohereConfig(**sizes, num_attention_heads=4, use_qk_norm=True).save_pretrained(
        tmp_path
    )
    keys = {"implementations": "mesh", "workers": 2, "tensor_parallel": 2}
    assert "split as its tp_plan says" in refusal(models=str(tmp_path), datasets="tokens", **keys)


def test_roberta_has_two_positions_fewer_than_its_table(tmp_path):
    sizes = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 64}
    transformers.RobertaConfig(**sizes, max_position_embeddings=20).save_pretrained(tmp_path)
    assert only_run(models=str(tmp_path), datasets="tokens").data.shape == [18]
    assert "up to 18 tokens" in refusal(models=str(tmp_path), datasets="tokens", sequence_length=19)


def test_a_configuration_that_disagrees_with_its_weights_is_an_error(subjects, tmp_path):
    folder = tiny_models.save(tmp_path, "llama")
    tiny_models.save(tmp_path, "llama", weights=False, intermediate_size=48)
    with pytest.raises(InputError, match="another shape than its weights have"):
        planned(**subjects["llama"] | {"models": folder})


def test_random_tokens_take_the_form_and_the_vocabulary_of_each_model(subjects):
    for name, labels in {"llama": [8], "bert": [], "t5": [8]}.items():
        run = only_run(models=subjects[name]["models"], datasets="tokens", sequence_length=8)
        workload = Workload(run.model, run.data)
        batch = next(
            workload.batches(Path(), 512).stream(1, [torch.device("cpu")], 0, torch.float32)
        )
        ids = batch.inputs if name == "llama" else batch.inputs["input_ids"]
        assert ids.max() == tiny_models.VOCABULARY - 1 and list(batch.labels.shape[1:]) == labels
        assert workload.loss(
            workload.forward(built(run), batch.inputs), batch.labels
        ).mean.isfinite()


def test_timm_gets_its_weights_and_its_own_form_of_the_images(hub, subjects, tmp_path):
    published = timm.create_model("test_vit")
    (tmp_path / "timm").mkdir()
    (tmp_path / "timm" / "config.json").write_text("{}")
    safetensors.torch.save_file(published.state_dict(), tmp_path / "timm" / "model.safetensors")
    hub.publish(published.pretrained_cfg["hf_hub_id"], tmp_path / "timm")
    run = only_run(
        tmp_path / "study", models="timm://test_vit", datasets=subjects["vit"]["datasets"]
    )
    model = built(run)
    assert run.config.model == "timm/test_vit" and model.head.out_features == 3
    assert torch.equal(model.blocks[0].mlp.fc1.weight, published.blocks[0].mlp.fc1.weight)

    batches = Workload(run.model, run.data).batches(tmp_path / "study", 2, training=False)
    images = next(batches.stream(1, [torch.device("cpu")], 0, torch.float32)).inputs
    grey = np.load(tmp_path / "study" / run.data.location / "x_test.npy")[0].mean()
    assert images.shape == (2, 3, 160, 160)
    assert images[0].mean((1, 2)).tolist() == pytest.approx(
        [(grey / 255 - 0.5) / 0.5] * 3, abs=1e-4
    )


def test_the_summary_lists_the_blocks(subjects):
    *_, table = model_summary.of_one(subjects["llama"]["models"], None)
    assert [row["name"] for row in table.rows][:3] == [
        "model.embed_tokens",
        "model.layers.0",
        "model.layers.1",
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(subjects["llama"]["models"])
    assert sum(row["parameters"] for row in table.rows) == model.num_parameters()


def test_a_whole_study_starts_from_the_perplexity_that_transformers_computes(subjects, tmp_path):
    keys = subjects["llama"] | {
        "implementations": ["fsdp", "mesh"],
        "workers": 2,
        "pipeline_parallel": 2,
    }
    rows = benchmark(tmp_path, **keys, device="cpu", repeats=1, epochs=1, lr=0.01)

    tokenizer = transformers.AutoTokenizer.from_pretrained(keys["models"])
    model = transformers.AutoModelForCausalLM.from_pretrained(keys["models"])
    ids = tokenizer(
        Path(keys["datasets"]).read_text(encoding="utf-8"), return_tensors="pt"
    ).input_ids[0]
    windows = ids[len(ids) * 9 // 10 :].unfold(0, 9, 8)
    expected = math.exp(model(windows, labels=windows).loss.item())
    for row in rows:
        assert (row["status"], row["verified"]) == ("ok", True)
        assert row["initial_score"] == pytest.approx(expected, rel=1e-5)
        assert row["perplexity"] < 0.7 * expected
        assert row["tokens_per_second"] == pytest.approx(8 * row["samples_per_second"])
    assert load_curves(tmp_path)["step"].min() == 0
    table = Analysis(tmp_path).figures()[1]
    assert {"tokens/s", "TFLOP/s", "initial perplexity", "final perplexity"} <= set(table.rows[0])
