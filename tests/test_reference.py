"""The reference study's records give the figures that were published with the release."""

import ast
import json
import re

import altair as alt
import pytest
from helpers import ROOT

import reference
from ddlbench import notebook
from ddlbench.analysis.figures import Figure
from ddlbench.analysis.tables import Table

PUBLISHED = ROOT / "tests" / "reference_figures.txt"
NOTEBOOKS = {
    "current": ROOT / "reference" / "report.ipynb",
    # Users have edited copies of this one.
    "released": ROOT / "tests" / "released" / "notebooks" / "report.ipynb",
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return reference.unpack(tmp_path_factory.mktemp("reference"))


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
        return output.to_csv().splitlines()[1:]
    return []


def numbers_in(line):
    return re.findall("[-+\N{MINUS SIGN}]?[0-9]+(?:[.,][0-9]+)*", line)


@pytest.mark.parametrize("which", NOTEBOOKS)
def test_the_reference_notebook_gives_the_published_figures(which, folders, monkeypatch):
    with alt.renderers.enable(alt.renderers.active):  # The notebook changes the renderer.
        outputs = outputs_of(NOTEBOOKS[which], folders, monkeypatch)
    lines = [line for output in outputs for line in lines_of(output)]
    published = PUBLISHED.read_text(encoding="utf-8").splitlines()
    published = [line for line in published if not line.startswith("#")]
    assert [numbers_in(line) for line in lines] == [numbers_in(line) for line in published]
    # The first table is the answer, in which the words matter too.
    assert lines[:6] == published[:6]
