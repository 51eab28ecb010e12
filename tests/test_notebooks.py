"""The notebooks, the command line around them, and the report in a real browser."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, ddlbench, write_study, write_workload
from playwright.sync_api import sync_playwright

import ddlbench as package
from ddlbench import InputError, Study, notebook
from ddlbench.analysis.report import CHART
from ddlbench.core import folder as folders

NOTEBOOKS = sorted((ROOT / "notebooks").glob("[1-4]_*.ipynb"))
HOSTILE = "=1+1<img src=x onerror=alert(1)><!--<script>"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    keys = write_workload(folder)
    Path(keys["datasets"]).rename(folder / f"{HOSTILE}.npz")
    keys |= {"datasets": f"{HOSTILE}.npz", "implementations": "pytorch, pipedream", "workers": 2}
    keys |= {"breakdown": True}
    study = write_study(folder / "s.yaml", **keys, epochs=2, target=0.5, trace=True)
    done = ddlbench("run", study, "--out", folder / "a {b}", "--set", "repeats=2")
    assert done.returncode == 0, done.stderr
    assert "[6/6]" in done.stdout and "samples/s" in done.stdout
    assert done.stdout.endswith(f"Report: {folder}/a {{b}}/report.html\n")
    return folder / "a {b}"


@slow
def test_run_leaves_executed_notebooks_and_results(out):
    for path in NOTEBOOKS:
        cells = json.loads((out / "notebooks" / path.name).read_text())["cells"]
        assert all(cell["execution_count"] for cell in cells if cell["cell_type"] == "code")
    drawn = [
        o["data"] for cell in cells for o in cell.get("outputs", []) if CHART in o.get("data", {})
    ]
    assert len(drawn) > 8 and all("image/png" in data for data in drawn)  # for GitHub
    text = ddlbench("results", out, "--format", "csv").stdout
    assert text == (out / "results.csv").read_text()
    assert {row["dataset"] for row in csv.DictReader(io.StringIO(text))} == {f"'{HOSTILE}.npz"}
    runs = json.loads(ddlbench("results", out, "--format", "json").stdout)
    assert [(run["status"], run["reason"]) for run in runs] == [("ok", None)] * 4
    assert list(package.load_results(out).run_id) == [run["run_id"] for run in runs]


@slow
@pytest.mark.needs("chromium")
def test_the_report_of_a_moved_study_draws_offline(out, tmp_path, chromium):
    shutil.copytree(out, tmp_path / "moved", ignore=shutil.ignore_patterns("data", "code"))
    assert ddlbench("report", tmp_path / "moved", "--out", tmp_path / "r.html").returncode == 0
    requests, trouble = [], []
    with sync_playwright() as playwright:
        page = (
            playwright.chromium.launch(executable_path=chromium)
            .new_context(offline=True)
            .new_page()
        )
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: trouble.append(dialog))
        page.goto((tmp_path / "r.html").as_uri())
        drawn = "document.querySelectorAll('.chart svg.marks').length"
        page.wait_for_function(f"{drawn} == document.querySelectorAll('.chart').length")
        throughput = page.locator(".chart svg.marks", has_text="Throughput against workers")
        timeline = page.locator(".chart svg.marks", has_text="passes over time")
        assert (
            "compute"
            in page.locator(".chart", has_text="time goes").locator(".role-legend").text_content()
        )
        assert throughput.locator(".mark-symbol.role-mark path").count() == 2
        assert throughput.locator(".mark-rule.role-mark line").count() == 2  # the intervals
        assert timeline.locator(".mark-rect.role-mark path").count() > 20
        assert HOSTILE in throughput.text_content()
        text = page.inner_text("body")
    assert HOSTILE in text and "notebook.show" not in text
    assert (requests, trouble) == ([(tmp_path / "r.html").as_uri()], [])


@slow
@pytest.mark.parametrize("command", [["--help"], ["status"], ["results"]])
def test_light_commands_load_no_torch(out, command):
    done = ddlbench(*command, out, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0 and "ddlbench.app.cli" in done.stderr
    assert " torch." not in done.stderr


def papermill(name, tmp_path, *arguments):
    command = [
        sys.executable,
        "-m",
        "papermill",
        ROOT / "notebooks" / name,
        tmp_path / name,
        *arguments,
    ]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.run(command, capture_output=True, text=True, env=env, cwd=tmp_path)


@slow
def test_bare_papermill_gives_the_same_study(tmp_path):
    write_workload(tmp_path)
    keys = {"models": "net.py:mlp", "datasets": "points.npz", "batch_size": 10, "steps": 2}
    study = write_study(tmp_path / "s.yaml", **keys, device="cpu", repeats=1)
    for path in NOTEBOOKS:
        done = papermill(
            path.name, tmp_path, "-f", study, "-p", "out", "out", "-p", "verify", "false"
        )
        assert done.returncode == 0, done.stderr
        assert f"Folder: {tmp_path}/out" in (tmp_path / path.name).read_text()
        assert "Ignored" not in done.stderr
    (before,) = csv.DictReader((tmp_path / "out" / "results.csv").open())
    assert (before["status"], before["verified"]) == ("ok", "")
    assert list(package.run(study, tmp_path / "out").job_id) == [before["job_id"]]  # it was reused


@slow
def test_bare_papermill_stops_at_a_misspelt_parameter(tmp_path):
    done = papermill("3_benchmark.ipynb", tmp_path, "-p", "epoch", "1", "-p", "out", "out")
    assert done.returncode and 'unknown parameter "epoch"; did you mean "epochs"?' in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_notebook_is_clean_takes_every_key_and_defaults_to_the_quickstart(
    path, tmp_path, monkeypatch
):
    cells = json.loads(path.read_text())["cells"]
    assert not any(cell.get("outputs") for cell in cells)
    (source,) = ["".join(c["source"]) for c in cells if c["metadata"].get("tags") == ["parameters"]]
    namespace = {"In": [source]}
    exec(source, namespace)
    monkeypatch.chdir(tmp_path)
    assert notebook.study_of(namespace) == Study.load("quickstart")
    assert notebook.study_of(namespace | {"workers": "2,4"}) == Study.load(
        "quickstart", workers=[2, 4]
    )
    assert notebook.study_of(namespace | {"zero_stage": 3}).zero_stage == [3]  # No cell lists it.
    assert notebook.study_of(namespace | {"models": "vgg11"}) == Study(models="vgg11")
    with pytest.raises(InputError, match='did you mean "out"'):
        notebook.study_of(namespace | {"In": ["# Parameters\nuot = 'a'"], "uot": "a"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run quickstrat --out out", 'did you mean "quickstart"'),
        ("run gone.yaml --out out", "gone.yaml does not exist"),
        ("run quickstart --out out --set worker=2", 'did you mean "workers"'),
        ("run quickstart --out out --set workers", "KEY=VALUE"),
        ("run quickstart --out out --set repeats=9999", "the limit is 10,000"),
        ("run quickstart --out .", "not a study folder, and holds mine.txt"),
        ("results .", "not a study folder"),
        ("status out", "does not exist"),
        pytest.param(
            "run quickstart --out out --set datasets=imagenet", "imagenet is not in", marks=slow
        ),
        pytest.param("summary alexnet --dataset mnist", "cannot take 1x28x28", marks=slow),
    ],
)
def test_bad_input_exits_2_with_one_line_and_leaves_nothing(tmp_path, arguments, message):
    (tmp_path / "mine.txt").touch()
    done = ddlbench(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and message in done.stderr, (
        done.stderr
    )
    assert os.listdir(tmp_path) == ["mine.txt"]  # noqa: PTH208


@slow
@pytest.mark.parametrize("out", ["absent/../mine", "mine/results/..", "mine/new/deeper"])
def test_a_refused_run_removes_only_what_it_made(tmp_path, out):
    (tmp_path / "mine" / ".git").mkdir(parents=True)
    (tmp_path / "mine" / "thesis.ipynb").write_text("my work")
    before = sorted(tmp_path.rglob("*"))
    done = ddlbench("run", "quickstart", "--out", out, "--set", "datasets=imagenet", cwd=tmp_path)
    assert done.returncode == 2 and "imagenet is not in" in done.stderr
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("arguments", "name", "is_study", "metadata"),
    [
        ("run quickstart --out .", "1_prepare", False, {}),
        ("run quickstart --out .", "4_analysis", False, {"papermill": {}}),
        # Bare papermill or `advise` has made a study of the folder that holds the user's copies.
        ("run quickstart --out .", "3_benchmark", True, {}),
        ("report .", "4_analysis", True, {}),
    ],
)
def test_a_users_own_notebook_is_not_overwritten(tmp_path, arguments, name, is_study, metadata):
    mine = tmp_path / "notebooks" / f"{name}.ipynb"
    mine.parent.mkdir()
    text = json.dumps({"cells": [], "metadata": metadata, "nbformat": 4, "nbformat_minor": 5})
    mine.write_text(text)
    if is_study:
        folders.claim(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    done = ddlbench(*arguments.split(), cwd=tmp_path)
    assert done.returncode == 2 and f"{mine} would be overwritten" in done.stderr
    assert (sorted(tmp_path.rglob("*")), mine.read_text()) == (before, text)


@slow
def test_report_replaces_an_executed_or_damaged_notebook(out, tmp_path):
    study = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns("data", "code"))
    folders.check_notebooks_are_replaceable(study, [path.stem for path in NOTEBOOKS])
    analysis = study / "notebooks" / "4_analysis.ipynb"
    analysis.write_text(analysis.read_text()[:100])
    assert ddlbench("report", study).returncode == 0
    assert "papermill" in json.loads(analysis.read_text())["metadata"]


@slow
def test_plan_and_summary_print_and_write_nothing(tmp_path):
    text = ddlbench("plan", "quickstart", cwd=tmp_path).stdout
    assert "#!/bin/bash" in text and "10 runs (0 unsupported) in 11 jobs" in text
    assert (
        "11,173,962 parameters"
        in ddlbench("summary", "ResNet18", "--dataset", "cifar10", cwd=tmp_path).stdout
    )
    assert not any(tmp_path.iterdir())
