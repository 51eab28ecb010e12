"""A study folder that ddlbench 0.1.0 finished still opens, and is still finished.

finished.tar.xz was made with that release, by `ddlbench run` on the study.yaml that it holds. The
host's name and kernel were replaced, and code/, data/, jobs/, notebooks/, the logs, report.html and
results.csv were left out. The files in expected/ hold what that release's loaders then gave.
"""

import csv
import json
import re
import shutil

import pytest
from helpers import ddlbench
from released_files import HERE, as_rows, expected, measurements, unpack_finished

from ddlbench import InputError, load_collectives, load_curves, load_results

LOADERS = {"results": load_results, "curves": load_curves, "collectives": load_collectives}


@pytest.fixture
def finished(tmp_path):
    return unpack_finished(tmp_path)


def released_rows(name):
    table = expected(name)
    return [dict(zip(table["dtype_kinds"], row, strict=True)) for row in table["rows"]]


def assert_released(rows, name):
    """New columns may follow the released ones, which keep their places and values."""
    for row, released in zip(rows, released_rows(name), strict=True):
        assert list(row.items())[: len(released)] == list(released.items())


def faster_copy(folder, factor):
    copy = shutil.copytree(folder, folder.with_name("faster"))
    for path in copy.glob("runs/*/result.json"):
        result = json.loads(path.read_text())
        result["ended_at"] += 3600
        if result.get("samples_per_second"):
            result["samples_per_second"] *= factor
            result["timed_seconds"] /= factor
            result["step_seconds"] /= factor
        path.write_text(json.dumps(result))
    return copy


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gives_the_released_columns_types_and_values(name, finished):
    table, kinds = LOADERS[name](str(finished)), expected(name)["dtype_kinds"]
    assert_released(as_rows(table), name)
    assert {column: table[column].dtype.kind for column in kinds} == kinds


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_joins_several_folders(name, finished):
    count = len(released_rows(name))
    table = LOADERS[name](finished, faster_copy(finished, 2))
    assert list(table.study) == ["finished"] * count + ["faster"] * count


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_refuses_a_folder_that_holds_no_study(name, tmp_path):
    with pytest.raises(InputError):
        LOADERS[name](tmp_path)


def test_results_prints_the_released_rows_as_json(finished):
    done = ddlbench("results", finished, "--format", "json")
    assert done.returncode == 0, done.stderr
    assert_released(json.loads(done.stdout), "results")


def test_results_prints_csv_by_default(finished):
    done = ddlbench("results", finished)
    assert done.returncode == 0, done.stderr
    lines = (HERE / "expected" / "results.csv").read_text().splitlines()
    rows = csv.reader(done.stdout.splitlines())
    for row, released in zip(rows, csv.reader(lines), strict=True):
        assert row[: len(released)] == released


def test_results_lists_runs_that_have_left_the_study_only_with_all(finished):
    plan = json.loads((finished / "plan.json").read_text())
    plan["tasks"] = [task for task in plan["tasks"] if "pipedream" not in task]
    (finished / "plan.json").write_text(json.dumps(plan))
    assert len(json.loads(ddlbench("results", finished, "--format", "json").stdout)) == 8
    assert len(json.loads(ddlbench("results", finished, "--format", "json", "--all").stdout)) == 10


def test_status_counts_the_runs_and_cancel_keeps_them(finished):
    before = measurements(finished)
    assert ddlbench("cancel", finished).returncode == 0
    done = ddlbench("status", finished)
    assert done.returncode == 0, done.stderr
    assert re.search(r"\b8\b.*\bok\b|\bok\b.*\b8\b", done.stdout)
    assert measurements(finished) == before


@pytest.mark.parametrize(
    "options", [[], ["--workers", "16", "--bandwidth", "25Gbit", "--scaling", "weak"]]
)
def test_advise_predicts_from_the_stored_profile(options, finished):
    done = ddlbench("advise", finished, *options)
    assert done.returncode == 0, done.stderr
    workers = 16 if options else 2
    for name in ("ddp", "pipedream"):
        assert re.search(rf"\b{name}\b.*\s{workers}\s", done.stdout)


def test_compare_exits_0_only_if_every_configuration_passes(finished):
    """The factor is large because two repeats give wide intervals."""
    faster = faster_copy(finished, 100)
    assert ddlbench("compare", finished, faster).returncode == 0
    assert ddlbench("compare", faster, finished).returncode == 1
    assert ddlbench("compare", faster, finished, "--threshold", "99.99%").returncode == 0


@pytest.mark.slow
def test_a_second_run_launches_nothing_and_changes_no_result(finished):
    before, table = measurements(finished), load_results(finished).query("status == 'ok'")
    done = ddlbench("run", finished / "study.yaml", "--out", finished, cwd=finished.parent)
    assert done.returncode == 0, done.stderr
    assert measurements(finished) == before
    assert as_rows(load_results(finished).query("status == 'ok'")) == as_rows(table)
    page = (finished / "report.html").read_text(encoding="utf-8")
    assert "pipedream" in page and "7,653" in page  # This is the mean rate of ddp.
    assert (finished / "results.csv").read_text() == ddlbench("results", finished).stdout
    notebooks = sorted(path.stem for path in (finished / "notebooks").glob("*.ipynb"))
    assert notebooks == ["1_prepare", "2_models", "3_benchmark", "4_analysis"]
