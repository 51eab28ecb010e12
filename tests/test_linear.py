"""The linear models and the perceptrons. benchmarks/linear.py prints the gaps to scikit-learn."""

from dataclasses import replace

import linear as comparison
import numpy as np
import planned_runs
import pytest
import torch
from exports import check_every_run
from helpers import benchmark, serial_weights, share_of_update
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from ddlbench import Study
from ddlbench.core.data import Model
from ddlbench.core.errors import Unsupported
from ddlbench.workloads.catalog import DATASETS, recipe_for
from ddlbench.workloads.workload import Workload

EPSILON = DATASETS["epsilon"]
TARGETS = replace(EPSILON, shape=[7], classes=2, label_shape=[2], metric="rmse")


@pytest.mark.parametrize(
    ("name", "data", "parameters"),
    [
        ("logistic", EPSILON, 2000),
        ("logistic-intercept", EPSILON, 2001),
        ("logistic", DATASETS["cifar10"], 3 * 32 * 32 * 10),
        ("linear", TARGETS, 8 * 2),
        (
            "deep-mnist",
            DATASETS["mnist"],
            785 * 2500 + 2501 * 2000 + 2001 * 1500 + 1501 * 1000 + 1001 * 500 + 501 * 10,
        ),
        (
            "deep-mnist",
            TARGETS,
            8 * 2500 + 2501 * 2000 + 2001 * 1500 + 1501 * 1000 + 1001 * 500 + 501 * 2,
        ),
        ("acoustic-model", DATASETS["acoustic-frames"], 541 * 2048 + 4 * 2049 * 2048 + 2049 * 8192),
    ],
)
def test_parameters_and_outputs(name, data, parameters):
    workload = Workload(Model(name), data)
    module = workload.build(seed=0)
    assert sum(weight.numel() for weight in module.parameters()) == parameters
    assert module(workload.example(3, "cpu")).shape == (3, data.classes)


def test_two_classes_have_the_binary_cross_entropy():
    workload = Workload(Model("logistic"), EPSILON)
    module = workload.build(seed=0)
    x, y = 5 * workload.example(9, "cpu"), torch.arange(9) % 2
    expected = binary_cross_entropy_with_logits(x @ module.fc.weight[0], y.float())
    torch.testing.assert_close(workload.loss(module(x), y).mean, expected)


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("logistic", TARGETS, "set models: linear"),
        ("deep-mnist", DATASETS["tokens"], "not text"),
        ("linear", replace(DATASETS["mnist"], label_shape=[28, 28]), "not a mask"),
    ],
)
def test_data_that_does_not_fit_is_refused(name, data, reason):
    with pytest.raises(Unsupported, match=reason):
        Workload(Model(name), data).build(seed=0)


def test_other_spellings_and_the_meaning_of_all():
    study = Study(models=["Logistic_Regression", "deep_mnist", "acoustic_model"], datasets="all")
    assert list(study.models) == ["logistic", "deep-mnist", "acoustic-model"]
    assert not {"epsilon", "acoustic-frames"}.intersection(study.datasets)


def test_only_linear_models_get_the_high_rate_of_epsilon():
    assert recipe_for(EPSILON, Model("logistic"), None).lr == 4
    assert recipe_for(EPSILON, Model("deep-mnist"), None).lr == 0.01


def test_the_intercept_is_penalised_as_by_liblinear(tmp_path):
    table = comparison.save("breast-cancer", "csv", tmp_path)
    fit = LogisticRegression(C=comparison.C, solver="liblinear", tol=1e-10).fit(table.x, table.y)
    value = comparison.objective(table, np.column_stack([fit.coef_, fit.intercept_]))
    assert value == pytest.approx(comparison.optimum(table, "logistic-intercept"), abs=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form", "model"),
    [
        ("breast-cancer", "csv", "logistic"),
        ("breast-cancer", "libsvm", "logistic-intercept"),
        ("wine", "csv", "logistic-intercept"),
        ("wine", "libsvm", "logistic"),
    ],
)
def test_it_reaches_the_optimum_of_scikit_learn(tmp_path, name, form, model):
    table = comparison.save(name, form, tmp_path)
    rows = benchmark(tmp_path / "out", models=model, **comparison.study_keys(table))
    assert sorted((row["workers"], row["status"]) for row in rows) == [(1, "ok"), (2, "ok")]
    assert all(row["verified"] for row in rows if row["workers"] == 2)
    for row in rows:
        reached = comparison.reached(table, tmp_path / "out" / "runs" / row["run_id"])
        assert reached == pytest.approx(comparison.optimum(table, model), abs=1e-3)


@pytest.mark.slow
def test_every_implementation_trains_it_alike_or_has_nothing_to_cut(tmp_path):
    table = comparison.save("breast-cancer", "libsvm", tmp_path)
    keys = {"models": "logistic", "datasets": str(table.path), "batch_size": len(table.y)}
    keys |= {"lr": 0.5, "momentum": 0, "weight_decay": 0.1, "epochs": 3}
    outcomes = planned_runs.outcomes({"logistic": keys}, tmp_path)
    x, y = torch.tensor(table.x).float(), torch.tensor(table.y).float()
    serial = serial_weights(
        lambda: nn.ModuleDict({"fc": nn.Linear(30, 1, bias=False)}),
        lambda model: binary_cross_entropy_with_logits(model.fc(x)[:, 0], y),
        steps=3,
        lr=0.5,
        weight_decay=0.1,
    )
    for name in planned_runs.NAMES:
        outcome = outcomes[f"logistic {name}"]
        if name.startswith(("gpipe", "pipedream")):
            assert "only one layer with weights" in outcome["reason"], name
        else:
            assert outcome["status"] == "ok" and outcome["verified"], (name, outcome)
            assert share_of_update(torch.load(outcome["weights"]), *serial) < 1e-5, name


@pytest.mark.slow
def test_an_exported_script_reaches_the_same_weights(tmp_path):
    table = comparison.save("breast-cancer", "libsvm", tmp_path)
    keys = {"datasets": str(table.path), "implementations": "pytorch", "device": "cpu"}
    keys |= {"steps": 4, "warmup_steps": 0, "repeats": 1, "save_weights": True, "verify": False}
    benchmark(tmp_path / "study", models=["logistic", "deep-mnist"], **keys)
    check_every_run(tmp_path / "study", tmp_path)
