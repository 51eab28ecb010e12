"""The score is that of the whole held-out set, and evaluation keeps no more than it has to."""

import runpy

import pytest
import torch
import torch.distributed as dist

from ddlbench import Study
from ddlbench.app.workflow import plan_study
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import World
from ddlbench.worker import runs
from ddlbench.worker.evaluation import evaluate
from ddlbench.workloads.rehearsal import pooling

SOURCE = """
import torch
from torch import nn
from torch.nn import functional as F

def model(shape, classes):
    return nn.Linear(6, 3)

def samples(count):
    x = torch.randn(count, *{places}, 6, generator=torch.Generator().manual_seed(count))
    classes = x[..., :3].argmax(-1)
    return x, {labels}

def f1(logits, labels):
    predicted, wanted = logits.argmax(1) == 1, labels == 1
    return 2 * (predicted & wanted).sum() / (predicted.sum() + wanted.sum())

def rmse(output, targets):
    return (output - targets).square().mean().sqrt()

def median_error(output, targets):
    return (output - targets).abs().median()

def data():
    sets = [torch.utils.data.TensorDataset(*samples(count)) for count in (20, 45)]
    return *sets, {loss}, {metric}
"""
#: Training passes this many samples at once, and evaluation must not pass more.
MICROBATCH = 4


def planned(folder, labels="classes", places=(), loss=None, metric=None):
    file = folder / "mine.py"
    file.write_text(SOURCE.format(labels=labels, places=places, loss=loss, metric=metric))
    keys = {"models": f"{file}:model", "datasets": f"{file}:data", "implementations": "pytorch"}
    return plan_study(Study(**keys, device="cpu", batch_size=8, accumulation=2, epochs=1))


def evaluated(folder, plan):
    """The figures of the untrained model; then its output for all samples, and their labels."""
    world = World(0, 1, 0, "127.0.0.1", "lo", [torch.device("cpu")], dist.HashStore())
    setup = runs.setup_of(plan.runs[0], world, folder)
    trainer, sizes = PyTorch(setup), []
    batches = setup.workload.batches(folder, 8, trainer.share, training=False)
    with setup.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        point = evaluate(trainer, batches.stream(batches.per_epoch, world.devices, 0, setup.dtype))
    assert max(sizes) == MICROBATCH
    x, labels = runpy.run_path(folder / "mine.py")["samples"](45)
    return point, setup.model(x).detach(), labels


def test_padding_counts_in_neither_the_loss_nor_the_accuracy(tmp_path):
    padded = "classes.masked_fill(x[..., :1, 5] < torch.arange(5) / 3 - 0.5, -100)"
    point, logits, labels = evaluated(tmp_path, planned(tmp_path, padded, places=(5,)))
    assert (labels == -100).all(1).any()
    logits, labels = logits[labels != -100], labels[labels != -100]
    assert point["accuracy"] == pytest.approx(float((logits.argmax(1) == labels).float().mean()))
    assert point["eval_loss"] == pytest.approx(float(torch.nn.CrossEntropyLoss()(logits, labels)))


@pytest.mark.parametrize("loss", [None, "lambda output, y: F.cross_entropy(output, y[:, 0])"])
def test_labels_in_a_column_are_compared_one_to_one(tmp_path, loss):
    point, logits, labels = evaluated(tmp_path, planned(tmp_path, "classes[:, None]", loss=loss))
    correct = logits.argmax(1) == labels[:, 0]
    assert point["accuracy"] == pytest.approx(float(correct.float().mean()))


def test_a_binary_classifier_with_one_logit_has_an_accuracy(tmp_path):
    loss = "lambda output, y: F.binary_cross_entropy_with_logits(output[:, 0], y.float())"
    point, logits, labels = evaluated(tmp_path, planned(tmp_path, "classes % 2", loss=loss))
    assert point["accuracy"] == pytest.approx(float(((logits[:, 0] > 0) == labels).float().mean()))


REGRESSION = {"labels": "x[:, :3] ** 3", "loss": "F.mse_loss"}


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("metric", "settings", "kept_if_large"),
    [("f1", {}, "argmax"), ("rmse", REGRESSION, "rms"), ("median_error", REGRESSION, "whole")],
)
def test_a_metric_that_is_no_mean(tmp_path, monkeypatch, metric, settings, kept_if_large, is_large):
    if is_large:
        monkeypatch.setattr(pooling, "_FREELY_KEPT_BYTES", 0)
    plan = planned(tmp_path, metric=metric, **settings)
    assert plan.runs[0].model.scoring.pooling == (kept_if_large if is_large else "whole")
    point, output, labels = evaluated(tmp_path, plan)
    expected = runpy.run_path(tmp_path / "mine.py")[metric](output, labels)
    assert point["score"] == pytest.approx(float(expected))


def test_a_metric_that_would_need_too_much_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pooling, "_FREELY_KEPT_BYTES", 0)
    monkeypatch.setattr(pooling, "MOST_KEPT_BYTES", 100)
    (reason,) = planned(tmp_path, metric="median_error", **REGRESSION).unsupported.values()
    assert "(sum, weight)" in reason
