"""The reference study's records of format 1 give the figures that version 0.1.0 published."""

import ast
import csv
import json
import re

import altair as alt
import pytest
from helpers import ROOT

import reference
from ddlbench import notebook
from ddlbench.analysis.figures import Figure
from ddlbench.analysis.tables import Table

RECORDS = ROOT / "tests" / "data" / "reference-format-1.tar.xz"
PUBLISHED = ROOT / "tests" / "reference_figures.txt"
NOTEBOOKS = {
    "current": ROOT / "reference" / "report.ipynb",
    # Users have edited copies of this one.
    "released": ROOT / "tests" / "released" / "notebooks" / "report.ipynb",
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return reference.unpack(tmp_path_factory.mktemp("reference"), RECORDS)


def outputs_of(path, folders, monkeypatch):
    """Runs a notebook's code without a kernel, and gives everything that it shows."""
    shown = []
    monkeypatch.setattr(notebook, "show", shown.extend)
    namespace = {"out": folders[0], "more_folders": folders[1:], "public": False}
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] != "code" or "parameters" in cell["metadata"].get("tags", []):
            continue
        statements = ast.parse("".join(cell["source"])).body
        last = statements.pop() if isinstance(statements[-1], ast.Expr) else None
        exec("\n".join(map(ast.unparse, statements)), namespace)
        if last:
            shown.append(eval(ast.unparse(last), namespace))
    return shown


def lines_of(output):
    if isinstance(output, Figure):
        fields = ("series", "x", "value", "low", "high", "predicted")
        rows = output.to_dict()["datasets"]["rows"]
        return [json.dumps([row.get(field) for field in fields]) for row in rows]
    # The settings are not results, and their columns have no fixed order.
    if isinstance(output, Table) and output.name != "settings":
        return repr(output).splitlines()[1:]
    return []


def numbers_in(line):
    return re.findall("[-+\N{MINUS SIGN}]?[0-9]+(?:\\.[0-9]+|,[0-9]{3}\\b)*", line)


def without_bounds_of_speed_up(line):
    """These now use all of a workload's runs. A speed-up is the second interval in its line."""
    intervals = list(re.finditer(r" \([\d.,]+ to [\d.,]+\)", line))
    if not re.match("horovod|ddp|gpipe-dist|pipedream", line) or len(intervals) < 2:
        return line
    return line[: intervals[1].start()] + line[intervals[1].end() :]


def figures_in(line):
    """The release put a step's losses down to fewer causes, and so gave those other shares."""
    return numbers_in(re.sub(r"\(\d+% of a step\)", "", without_bounds_of_speed_up(line)))


def shown_by(which, folders, monkeypatch):
    with alt.renderers.enable(alt.renderers.active):  # The notebook changes the renderer.
        return outputs_of(NOTEBOOKS[which], folders, monkeypatch)


def published_lines():
    lines = PUBLISHED.read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


def test_the_released_notebook_gives_the_published_figures(folders, monkeypatch):
    outputs = shown_by("released", folders, monkeypatch)
    lines = [line for output in outputs for line in lines_of(output)]
    published = [
        line if line.startswith("[") else "  ".join(next(csv.reader([line])))
        for line in published_lines()
    ]
    assert list(map(figures_in, lines)) == list(map(figures_in, published))
    # The first table is the answer, in which the words matter too.
    assert [line.split() for line in lines[:6]] == [line.split() for line in published[:6]]


def test_todays_notebook_has_the_same_ratios_and_calls_no_wide_interval_a_tie(folders, monkeypatch):
    answer = shown_by("current", folders, monkeypatch)[1]
    cells = [row[pipeline] for row in answer.rows for pipeline in ("pipedream", "gpipe-dist")]
    released = [cell for row in csv.reader(published_lines()[:6]) for cell in row[2:]]
    for cell, earlier in zip(cells, released, strict=True):
        assert numbers_in(cell)[0] == numbers_in(earlier)[0]
        expected = "faster" if cell.low > 1 else "slower" if cell.high < 1 else "undecided"
        assert cell.note == expected
    ties = [(now, then) for now, then in zip(cells, released, strict=True) if "a tie" in then]
    widest_then = max(float(numbers_in(it)[2]) - float(numbers_in(it)[1]) for _, it in ties)
    assert max(it.high - it.low for it, _ in ties) < 0.6 * widest_then
