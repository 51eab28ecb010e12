"""Trained weights, the held-out score of inference, and how the report shows it."""

import json
import shutil

import numpy as np
import pytest
import torch
from engine_runs import KEYS, Run
from helpers import HELD_OUT, benchmark, forked_ranks
from torch import nn

from ddlbench import InputError, Study
from ddlbench.analysis.figures import by_series
from ddlbench.analysis.sections import Analysis
from ddlbench.app import workflow
from ddlbench.worker.runs import setup_of

slow = pytest.mark.slow
PYTORCH = {"implementations": "pytorch"}
FACTORIES = """
from pathlib import Path
import torch
from torch import nn

def random(shape, classes):
    return nn.Linear(shape[0], classes)

def seeded(shape, classes):
    torch.manual_seed(5)
    return random(shape, classes)

def loaded(shape, classes):
    model = seeded(shape, classes)
    model.load_state_dict(torch.load(Path(__file__).with_name("linear.pt")))
    return model

def frozen(shape, classes):
    return loaded(shape, classes).requires_grad_(False).eval()

def new_head(shape, classes):
    return nn.Sequential(loaded(shape, classes), nn.Linear(classes, classes))

def with_worst_class():
    x = torch.randn(60, 6, generator=torch.Generator().manual_seed(0))
    labels = torch.where(torch.arange(60) % 4 == 0, 0, x[:, :3].argmax(1))
    torch.save((x[30:], labels[30:]), Path(__file__).with_name("held_out.pt"))

    def worst_recall(logits, y):
        return min((logits.argmax(1) == y)[y == it].float().mean() for it in y.unique())

    samples = list(zip(x, labels.tolist()))
    return {"train": samples[:30], "held_out": samples[30:], "metric": worst_recall}

class Exported(nn.Linear):
    def forward(self, x):
        return super().forward(x).flip(1) if torch.compiler.is_exporting() else super().forward(x)

def exported(shape, classes):
    return Exported(shape[0], classes)
"""
#: A label is the largest of the first three features, so these weights are always right.
PERFECT = {"weight": torch.eye(6)[:3].clone(), "bias": torch.zeros(3)}


@pytest.fixture
def linear(tmp_path, workload):
    (tmp_path / "linear.py").write_text(FACTORIES)
    torch.save(PERFECT, tmp_path / "linear.pt")
    return lambda factory: workload | {"models": f"{tmp_path}/linear.py:{factory}"}


@slow
@pytest.mark.parametrize("factory", ["random", "seeded", "loaded", "frozen", "new_head"])
def test_only_a_factory_that_loads_all_its_weights_is_scored(tmp_path, linear, factory):
    scores = Run(tmp_path / "out", **linear(factory), **PYTORCH).scores()
    if factory in ("loaded", "frozen"):
        assert (scores["accuracy"], scores["eval_samples"]) == (1, HELD_OUT)
    else:
        assert list(scores) == ["score_reason"] and "random" in scores["score_reason"]


@slow
def test_a_users_metric_is_that_of_the_whole_set_even_for_a_frozen_model(tmp_path, linear):
    keys = linear("frozen") | {"datasets": f"{tmp_path}/linear.py:with_worst_class"}
    score = Run(tmp_path / "out", **keys | {"batch_size": 4}, **PYTORCH).scores()["score"]
    x, labels = torch.load(tmp_path / "held_out.pt")
    is_right = x[:, :3].argmax(1) == labels
    assert score == pytest.approx(float(is_right[labels == 0].float().mean())) and score < 1


@slow
def test_the_id_follows_the_content_of_the_weights_and_not_their_path(tmp_path, linear):
    def planned(name, **keys):
        return Run(tmp_path / name, **linear("random"), **PYTORCH, **keys)

    file = tmp_path / "linear.pt"
    first = planned("first", weights=file)
    moved = planned("moved", weights=shutil.copy(file, tmp_path / "moved.pt"))
    wrapped = {f"module.{name}": -tensor for name, tensor in PERFECT.items()}
    torch.save({"epoch": 3, "state_dict": wrapped}, file)
    changed = planned("changed", weights=file)
    assert first.task.config.id == moved.task.config.id != changed.task.config.id
    assert (moved.scores()["accuracy"], changed.scores()["accuracy"]) == (1, 0)
    with pytest.raises(InputError, match="has changed since planning"):
        setup_of(first.task, first.setup.world, first.folder)


@slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weight": PERFECT["weight"]}, "it lacks bias"),
        ({f"net.{key}": it for key, it in PERFECT.items()}, "has net.weight and 1 more instead"),
        (PERFECT | {"other": torch.ones(1)}, "the model has no other"),
        (PERFECT | {"bias": torch.ones(4)}, r"its bias is \(4,\), not \(3,\)"),
        (nn.Linear(6, 3), "is not a state dict of tensors"),
        ([1, 2], "holds no state dict"),
        (b"", "cannot be read"),
        (None, "has no weights.pt; train with save_weights"),
    ],
)
def test_weights_that_do_not_fit_stop_planning(tmp_path, linear, content, message):
    file = tmp_path / "bad"
    if content is None:
        file.mkdir()
    elif isinstance(content, bytes):
        file.write_bytes(content)
    else:
        torch.save(content, file)
    with pytest.raises(InputError, match=message):
        workflow.prepare(Study(**KEYS | linear("random"), weights=file), tmp_path / "out")


def test_each_implementation_of_inference_has_its_own_colour():
    names = ["pytorch", "replicas", "onnxruntime", "tensorrt"]

    def colours(shown):
        colour, _, _ = by_series([{"series": it, "implementation": it} for it in shown])
        return colour.to_dict()["scale"]["range"]

    assert len(set(colours(names))) == 4 and colours(names[::-1]) == colours(names)[::-1]


@slow
@pytest.mark.needs("onnxruntime")
def test_trained_weights_side_by_side_under_torch_and_in_int8(tmp_path, workload):
    training = {"steps": 30, "lr": 0.1, "save_weights": True, "verify": False}
    (trained,) = benchmark(tmp_path / "trained", **workload, **training)
    layers = [nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)]
    model = nn.Sequential(*layers)
    model.load_state_dict(torch.load(tmp_path / f"trained/runs/{trained['run_id']}/weights.pt"))
    arrays = np.load(workload["datasets"])
    predicted = model(torch.from_numpy(arrays["x_test"])).argmax(1).numpy()
    accuracy = (predicted == arrays["y_test"]).mean()
    assert accuracy > 0.6

    keys = KEYS | workload | {"implementations": "pytorch, replicas, onnxruntime, tensorrt"}
    keys |= {"precision": "fp32, int8", "workers": [1, 2], "batch_size": 9, "steps": 20}
    keys["exclude"] = [
        {"implementation": "onnxruntime", "workers": 1, "precision": "fp32"},
        {"implementation": "onnxruntime", "workers": 2, "precision": "int8"},
        {"implementation": ["replicas", "tensorrt"], "workers": 1},
    ]
    rows = benchmark(tmp_path / "out", **keys, weights=tmp_path / "trained")
    ok = {(row["implementation"], row["precision"]): row for row in rows if row["status"] == "ok"}
    assert [row["status"] for row in rows if row["status"] != "ok"] == ["unsupported"] * 4
    int8 = ok.pop(("onnxruntime", "int8"))
    assert [(row["accuracy"], row["eval_samples"]) for row in ok.values()] == [(accuracy, 37)] * 3
    assert [row["verified"] for row in ok.values()] == [None, None, True]
    assert int8["accuracy"] == pytest.approx(accuracy, abs=2 / HELD_OUT) and int8["verified"]
    assert int8["eval_loss"] != pytest.approx(ok["pytorch", "fp32"]["eval_loss"], rel=1e-5)
    assert (int8["provider"], int8["int8_share"]) == ("CPUExecutionProvider", 1)

    analysis = Analysis(tmp_path / "out")
    (table,) = [part for part in analysis.answer_in_words() if hasattr(part, "rows")]
    (shown,) = [row for row in table.rows if row["precision"] == "int8"]
    speed_up = int8["samples_per_second"] / ok["pytorch", "fp32"]["samples_per_second"]
    assert len(table.rows) == 4 and shown["speed-up"].value == pytest.approx(speed_up)
    assert shown["accuracy"] == f"{int8['accuracy']:.2%}"
    assert shown["note"].split("; ")[0] == "lossy"  # A note on the short window may follow.
    verdicts = {row["with"]: row["verdict"] for row in analysis.verification()[-1].rows}
    assert verdicts == {"fp32": "verified", "int8": "verified as lossy"}
    analysis.save()
    text = " ".join(json.loads((tmp_path / "out/answer.json").read_text())["answers"][1]["text"])
    assert f"against {accuracy:.2%} for pytorch in fp32" in text and "int8 is lossy" in text
    assert str(tmp_path) not in repr(Analysis(tmp_path / "out", public=True).methods())


@slow
@pytest.mark.needs("onnxruntime")
def test_an_engine_that_fails_the_check_is_not_recommended(tmp_path, linear):
    keys = KEYS | linear("exported") | {"implementations": "pytorch, onnxruntime", "steps": 5}
    rows = benchmark(tmp_path / "out", **keys)
    assert [(row["verified"], row["accuracy"]) for row in rows] == [(None, None), (False, None)]
    analysis = Analysis(tmp_path / "out")
    assert analysis.answers[0].recommended.implementation == "pytorch"
    text = repr(analysis.answer_in_words())
    assert "failed verification" in text and "Accuracy was not measured, because" in text
    with forked_ranks():
        (verdict,) = workflow.verify(Study(**keys), tmp_path / "check")
    assert verdict["verified"] is False and "off from torch's" in verdict["reason"]
