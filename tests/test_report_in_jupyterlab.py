"""The report and its charts in real JupyterLab, whose Vega-Lite is older than the report's."""

import json
import os
import re
import subprocess
import sys

import made_up
import nbformat
import pytest
from helpers import wait_for
from nbformat.sign import NotebookNotary
from playwright.sync_api import expect, sync_playwright

from ddlbench.analysis.outputs import bundle
from ddlbench.analysis.report import render
from ddlbench.analysis.sections import Analysis

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]
PATIENCE = 90_000


def write_notebook_and_report(folder, data_dir):
    """The notebook is trusted, as it is after its reader has run it."""
    made_up.add(folder / "study", "ddp", 2, [100], model="a", dataset="x")
    made_up.add(folder / "study", "ddp", 2, [200], model="b", dataset="y")
    chart = Analysis(folder / "study").scaling()[0].to_dict()
    output = nbformat.v4.new_output("display_data", bundle(chart))
    cells = [nbformat.v4.new_markdown_cell("## Rates"), nbformat.v4.new_code_cell(outputs=[output])]
    kernel = {"name": "python3", "display_name": "Python 3"}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    NotebookNotary(data_dir=str(data_dir)).sign(notebook)
    nbformat.write(notebook, folder / "charts.ipynb")
    (folder / "report.html").write_text(render(folder / "charts.ipynb"))


@pytest.fixture(scope="module")
def open_in_lab(tmp_path_factory, chromium):
    folder, private = tmp_path_factory.mktemp("files"), tmp_path_factory.mktemp("jupyter")
    write_notebook_and_report(folder, private)
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    offline = {
        "news_url": None,
        "extension_manager": "readonly",
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    }
    command = [sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", "--port=0", "--no-browser"]
    command += ["--allow-root", *(f"--LabApp.{key}={value}" for key, value in offline.items())]
    env = os.environ | dict.fromkeys(places, str(private))
    with subprocess.Popen(command, cwd=folder, env=env) as lab, sync_playwright() as playwright:
        try:
            wait_for(lambda: list(private.glob("jpserver-*.html")))
            server = json.loads(next(private.glob("jpserver-*.json")).read_text())
            browser = playwright.chromium.launch(executable_path=chromium)

            def open_file(name):
                page = browser.new_page(viewport={"width": 1366, "height": 900})
                page.set_default_timeout(PATIENCE)
                path = f"lab/workspaces/{name.partition('.')[0]}/tree/{name}"
                page.goto(f"{server['url']}{path}?token={server['token']}")
                return page

            yield open_file
        finally:
            lab.terminate()


def test_the_report_shows_pictures_until_it_is_trusted(open_in_lab):
    page = open_in_lab("report.html")
    report = page.frame_locator(".jp-HTMLViewer iframe")
    expect(report.locator("figcaption")).to_contain_text("Trust HTML", timeout=PATIENCE)
    assert report.locator("figure img").evaluate("image => image.naturalWidth") > 300
    page.get_by_role("button", name="Trust HTML").click()
    expect(report.locator("svg.marks")).to_contain_text("a on x", timeout=PATIENCE)
    expect(report.locator("figure img, figcaption")).to_have_count(0)
    report.locator("select").select_option(label="b on y")
    report.get_by_role("link", name="Rates").click()
    assert report.locator("html").evaluate("() => location.protocol") == "blob:"
    expect(report.locator("svg.marks")).to_contain_text("b on y")


def test_a_notebooks_chart_has_its_menu_tooltip_and_file_name(open_in_lab):
    page = open_in_lab("charts.ipynb")
    chart = page.locator(".vega-embed")
    expect(chart.locator("option")).to_have_text(["a on x", "b on y"], timeout=PATIENCE)
    link = chart.locator("a[download]").first
    expect(link).to_have_attribute("download", "throughput-against-workers.svg")
    chart.locator("select").select_option(label="b on y")
    # The chart is a canvas. Its only dot is at the top of the panel, in the middle.
    box = chart.locator("canvas").bounding_box()
    tooltip = page.locator("#vg-tooltip-element.visible")
    for down, across in (
        (down, across) for down in range(60, 100, 6) for across in range(340, 390, 6)
    ):
        page.mouse.move(box["x"] + across, box["y"] + down)
        if tooltip.count():
            break
    expect(tooltip).to_have_text(re.compile(r"^run:?ddp on 2 workerssamples/s:?200repeats:?1$"))
