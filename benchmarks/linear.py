"""How close ddlbench's logistic regression comes to scikit-learn's optimum, on real tables.

python benchmarks/linear.py

Each table is saved as a user would save it, and trained on one worker and on two. The objective is
then computed here, from the saved weights and the original table.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import log_softmax
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import ddlbench

TOLERANCE = 1e-3
#: scikit-learn's default strength of regularisation.
C = 1.0
TABLES = {"breast-cancer": datasets.load_breast_cancer, "wine": datasets.load_wine}


class Table(NamedTuple):
    path: Path
    #: The training set, as the docs say that the model gets it.
    x: np.ndarray
    y: np.ndarray


def save(name: str, form: str, folder: Path) -> Table:
    """As `csv` it has its raw values. As `libsvm` it is scaled first, as LIBSVM's guide advises."""
    x, y = TABLES[name](return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=0)
    scaler = StandardScaler().fit(x_train)
    path = folder / f"{name}-{form}"
    if form == "libsvm":
        for suffix, x, y in (("", x_train, y_train), (".t", x_test, y_test)):
            datasets.dump_svmlight_file(scaler.transform(x), y, f"{path}{suffix}", zero_based=False)
        return Table(path, scaler.transform(x_train), y_train)
    path.mkdir()
    for split, x, y in (("train", x_train, y_train), ("test", x_test, y_test)):
        table = pd.DataFrame(x).add_prefix("feature").assign(label=y)
        table.to_csv(path / f"{split}.csv", index=False)
    is_large = np.sqrt(np.mean(x_train**2, axis=0)) > 10
    return Table(path, np.where(is_large, scaler.transform(x_train), x_train), y_train)


def study_keys(table: Table) -> dict[str, Any]:
    """Every step takes the whole training set, so that no noise keeps it from the optimum."""
    return {
        "datasets": str(table.path),
        "implementations": ["pytorch", "ddp"],
        "workers": 2,
        "device": "cpu",
        "weight_decay": 1 / (C * len(table.y)),
        "batch_size": len(table.y),
        "lr": 0.1,
        "momentum": 0.95,
        "epochs": 500,
        "repeats": 1,
        "breakdown": False,
        "save_weights": True,
    }


def objective(table: Table, weights: np.ndarray) -> float:
    """The mean loss plus the penalty. An intercept is the weight of a last column of ones."""
    scores = _with_ones(table.x)[:, : weights.shape[1]] @ weights.T
    if len(weights) == 1:
        losses = np.logaddexp(0, np.where(table.y == 1, -scores[:, 0], scores[:, 0]))
    else:
        losses = -log_softmax(scores, axis=1)[np.arange(len(scores)), table.y]
    return float(losses.mean() + np.sum(weights**2) / (2 * C * len(scores)))


def optimum(table: Table, model: str) -> float:
    x = _with_ones(table.x) if model == "logistic-intercept" else table.x
    solver = LogisticRegression(C=C, fit_intercept=False, tol=1e-10, max_iter=10_000)
    return objective(table, solver.fit(x, table.y).coef_)


def reached(table: Table, run_folder: Path) -> float:
    saved = torch.load(run_folder / "weights.pt")
    parts = [saved[name].double().numpy() for name in ("fc.weight", "fc.bias") if name in saved]
    return objective(table, np.column_stack(parts))


def _with_ones(x: np.ndarray) -> np.ndarray:
    return np.column_stack([x, np.ones(len(x))])


def measure(name: str, form: str, folder: Path) -> list[dict[str, Any]]:
    table = save(name, form, folder)
    out = folder / f"study-{name}-{form}"
    study = ddlbench.Study(models=["logistic", "logistic-intercept"], **study_keys(table))
    return [
        {
            "table": name,
            "form": form,
            "model": run.model,
            "workers": run.workers,
            "scikit-learn": optimum(table, run.model),
            "ddlbench": reached(table, out / "runs" / run.run_id),
        }
        for run in ddlbench.run(study, out).sort_values(["model", "workers"]).itertuples()
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        cases = [(name, form) for name in TABLES for form in ("csv", "libsvm")]
        figures = pd.DataFrame([row for case in cases for row in measure(*case, Path(scratch))])
    gaps = (figures["ddlbench"] - figures["scikit-learn"]).abs()
    print(figures.assign(gap=gaps.map("{:.1e}".format)).to_string(index=False))
    print(f"largest gap {gaps.max():.1e}; target {TOLERANCE:g}")
    sys.exit(not (gaps <= TOLERANCE).all())
