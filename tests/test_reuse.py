"""A second `run` skips the notebooks only if they would change nothing."""

import json
import os
import shutil

import numpy as np
import pytest
from helpers import ddlbench, write_study, write_workload

from ddlbench import Study, load_results
from ddlbench.app import workflow

pytestmark = pytest.mark.slow


class NotebooksWouldRun(Exception):
    pass


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with a finished study in out/. A backup keeps the times of all its files."""
    folder = tmp_path_factory.mktemp("reuse") / "work"
    folder.mkdir()
    keys = write_workload(folder) | {"steps": 2, "verify": False, "save_weights": True}
    write_study(folder / "study.yaml", **keys)
    done = ddlbench("run", "study.yaml", "--out", "out", cwd=folder)
    assert done.returncode == 0, done.stderr
    shutil.copytree(folder, folder.with_name("backup"))
    return folder


@pytest.fixture
def work(finished):
    yield finished
    shutil.rmtree(finished)
    shutil.copytree(finished.with_name("backup"), finished)


def skips_the_notebooks(work, monkeypatch, **changes):
    def refuse():
        raise NotebooksWouldRun

    monkeypatch.setattr(workflow, "start_kernel", refuse)
    try:
        workflow.run_notebooks(Study.load(work / "study.yaml", **changes), work / "out")
    except NotebooksWouldRun:
        return False
    return True


def test_with_nothing_to_do_it_prints_the_results_without_torch_or_a_kernel(work):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = ddlbench("run", "study.yaml", "--out", "out", cwd=work, env=env)
    assert done.returncode == 0 and "ddlbench.app.workflow" in done.stderr
    assert "Reusing 1 result" in done.stdout and "Nothing to run." in done.stdout
    assert "samples/s" in done.stdout and done.stdout.endswith("out/report.html\n")
    assert " torch." not in done.stderr and "papermill" not in done.stderr
    assert list(load_results(work / "out").status) == ["ok"]


def edit_the_model(work):
    with (work / "net.py").open("a") as file:
        file.write("# edited")


def edit_the_data(work):
    arrays = dict(np.load(work / "points.npz"))
    np.savez(work / "points.npz", **arrays | {"x_train": arrays["x_train"] + 1})


def damage_the_result(work):
    next(work.glob("out/runs/*/result.json")).write_text("{")


def rewrite_the_result(work):
    file = next(work.glob("out/runs/*/result.json"))
    file.write_text(file.read_text())


@pytest.mark.parametrize(
    "change", [edit_the_model, edit_the_data, damage_the_result, rewrite_the_result]
)
def test_a_changed_file_is_noticed(work, monkeypatch, change):
    assert skips_the_notebooks(work, monkeypatch)
    change(work)
    assert not skips_the_notebooks(work, monkeypatch)


@pytest.mark.parametrize(
    "pattern",
    ["report.html", "results.csv", "notebooks/2_*", "runs/*/result.json", "runs/*/weights.pt"],
)
def test_a_deleted_file_is_noticed(work, monkeypatch, pattern):
    assert skips_the_notebooks(work, monkeypatch)
    next((work / "out").glob(pattern)).unlink()
    assert not skips_the_notebooks(work, monkeypatch)


def test_a_run_that_finished_before_weights_were_asked_for_is_noticed(work, monkeypatch):
    (task_folder,) = work.glob("out/runs/*")
    stored = json.loads((task_folder / "spec.json").read_text())
    (task_folder / "spec.json").write_text(json.dumps(stored | {"save_weights": False}))
    (task_folder / "weights.pt").unlink()
    assert not skips_the_notebooks(work, monkeypatch)


@pytest.mark.parametrize("changes", [{"repeats": 2}, {"lr": 0.5}, {"memory_run": True}])
def test_a_changed_key_is_noticed(work, monkeypatch, changes):
    assert not skips_the_notebooks(work, monkeypatch, **changes)


def test_another_version_of_ddlbench_is_noticed(work, monkeypatch, tmp_path):
    (tmp_path / "new.py").touch()
    monkeypatch.setattr("ddlbench.study.plan.PACKAGE", tmp_path)
    assert not skips_the_notebooks(work, monkeypatch)
