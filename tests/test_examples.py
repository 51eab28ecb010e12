"""Each example learns, and its score is what plain PyTorch gets from its saved weights."""

import runpy

import pytest
import torch
import yaml
from helpers import ROOT, benchmark
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from ddlbench import Study

pytestmark = pytest.mark.slow
#: The training scripts have tests of their own.
MODEL_FILES = [it.stem for it in ROOT.glob("examples/*/*.py") if it.parent.name != "scripts"]


def tagging(model, batch, own):
    logits, labels = model(batch["words"]), batch["labels"]
    return cross_entropy(logits.transpose(1, 2), labels), own["metric"](logits, labels)


def finetuning(model, batch, own):
    logits, labels = model(batch[0]), batch[1]
    return own["loss"](logits, labels), (logits.argmax(1) == labels).float().mean()


def regression(model, batch, own):
    predicted, wanted = model(*batch[0]), batch[1]
    total, weight = own["loss"](predicted, wanted)
    return total / weight, own["metric"](predicted, wanted)


def own_loss(model, batch, own):
    output, labels = model(**batch), batch["labels"][:, 1:]
    is_correct = output["logits"][:, :-1].argmax(2) == labels
    return output["loss"], is_correct[labels != -100].float().mean()


def segmentation(model, batch, own):
    output = model(batch[0])
    return own["loss"](output, batch[1]), own["metric"](output, batch[1])


def contrastive(model, batch, own):
    embeddings = model(batch[0])
    return own["loss"](embeddings, batch[1]), own["metric"](embeddings, batch[1]).mean()


#: The function that gives the held-out loss and the score, and the factory's arguments.
EXAMPLES = {
    "tagging": (tagging, (), 4),
    "finetuning": (finetuning, (), 3),
    "regression": (regression, (), 1),
    "own_loss": (own_loss, (), 20),
    "segmentation": (segmentation, (), 3),
    "contrastive": (contrastive, (12,), 6),
}


@pytest.mark.parametrize("name", MODEL_FILES)
def test_an_example(tmp_path, monkeypatch, name):
    monkeypatch.chdir(ROOT / "examples" / name)
    keys = yaml.safe_load((ROOT / "examples" / name / "study.yaml").read_text())
    keys |= {"device": "cpu", "repeats": 1, "breakdown": False, "save_weights": True}
    if {"gpipe-dist", "pipedream-flush"} & set(keys["implementations"]):
        keys["cuts"] = [1]  # This saves making a profile.
    runs = benchmark(tmp_path, **keys)

    scores_of, shape, classes = EXAMPLES[name]
    code = runpy.run_path(f"{name}.py")
    torch.manual_seed(0)
    own = code["data"]()
    batch = own.get("collate", default_collate)(list(own["held_out"]))
    model = code["model"](shape, classes).eval()
    for run in runs:
        assert run["status"] == "ok", run["reason"]
        if name == "contrastive" and run["workers"] > 1:
            assert run["verified"] is None
            assert "how the batch is split" in run["verified_reason"]
        else:
            assert run["verified"], run["verified_reason"]
        model.load_state_dict(torch.load(tmp_path / "runs" / run["run_id"] / "weights.pt"))
        with torch.no_grad():
            loss, score = scores_of(model, batch, own)
        assert run["score"] == pytest.approx(float(score), rel=1e-4)
        assert run["score"] < 0.3 if name == "regression" else run["score"] > 0.9
        assert run["eval_loss"] == pytest.approx(float(loss), rel=1e-3)


def test_the_llama_learns_alike_in_every_layout(tmp_path):
    keys = Study.load(ROOT / "examples" / "llama" / "study.yaml").given()
    runs = benchmark(tmp_path, **keys, device="cpu", repeats=1, breakdown=False, cuts=[2])
    assert [(run["status"], run["verified"]) for run in runs] == [("ok", True)] * 4
    perplexities = [run["perplexity"] for run in runs]
    assert perplexities == pytest.approx([perplexities[0]] * 4, rel=1e-3)
    assert perplexities[0] < 512 / 4
