"""The front end, driven in real JupyterLab under Chromium."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, processes_in, wait_for, write_workload
from playwright.sync_api import expect, sync_playwright

from ddlbench import Study
from ddlbench.analysis.results import rows

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]


@pytest.fixture
def page(tmp_path, chromium):
    shutil.copy(ROOT / "notebooks" / "explore.ipynb", tmp_path)
    private = tmp_path / ".jupyter"
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env |= {f"JUPYTER_{name}_DIR": str(private) for name in ("CONFIG", "DATA", "RUNTIME")}
    options = ["--ip=127.0.0.1", "--port=0", "--no-browser", "--allow-root"]
    options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=env)
    try:
        wait_for(lambda: list(private.glob("jpserver-*.html")))
        info = json.loads(next(private.glob("jpserver-*.json")).read_text())
        expect.set_options(timeout=90_000)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium)
            page = browser.new_page(viewport={"width": 1366, "height": 1500})
            page.set_default_timeout(120_000)
            page.goto(f"{info['url']}lab/tree/explore.ipynb?token={info['token']}")
            yield page
    finally:
        server.terminate()
        server.wait()


def test_design_start_watch_cancel_and_read_a_log(page, tmp_path):
    write_workload(tmp_path, "faulty")
    # Under ddp a rank fails; under pytorch the run stands still after its first evaluations.
    (tmp_path / "FAULT").write_text(
        "assert os.environ['WORLD_SIZE'] == '1', 'the <real> cause'\ntime.sleep(300)"
    )
    expect(page.get_by_text("| Idle")).to_be_visible()
    page.locator(".jp-CodeCell .cm-content").first.click()
    page.keyboard.press("Shift+Enter")
    front = page.locator(".widget-tab")
    expect(front).to_contain_text("The plan: 9 runs")
    front.get_by_label("horovod").check()
    expect(front).to_contain_text("The plan: 15 runs")
    front.get_by_label("workers").fill("two")
    expect(front).to_contain_text('workers: "two" is not a number')
    for name in ("horovod", "lenet", "mnist-5k"):
        front.get_by_label(name, exact=True).uncheck()
    fields = {"workers": "2", "repeats": "1", "batch size": "10", "other data": "points.npz"}
    fields |= {"other models": "net.py:faulty", "name": "trial"}
    fields["other keys"] = "evals_per_epoch: 5\nbreakdown: false\ndevice: cpu"
    for label, text in fields.items():
        front.get_by_label(label, exact=True).fill(text)
    expect(front).to_contain_text("The plan: 2 runs")
    if shots := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{shots}/design.png")
    front.get_by_role("button", name="Save study file").click()
    expect(front).to_contain_text("Saved")
    assert Study.load(tmp_path / "trial.yaml").implementations == ["pytorch", "ddp"]

    out = tmp_path / "results" / "trial"
    front.get_by_role("button", name="Start").click()
    try:
        expect(front.locator("h4", has_text="1 failed")).to_contain_text("1 running")
        expect(front.locator(".vega-embed")).to_be_visible()  # the curve so far
        page.locator(".jp-CodeCell .cm-content").last.fill("6 * 7007")
        page.keyboard.press("Control+Enter")
        expect(page.get_by_text("42042")).to_be_visible()  # the kernel is free
        front.get_by_label("status").select_option("failed")
        expect(front.locator("table:visible tbody tr")).to_have_count(1)
        front.get_by_label("log of").select_option(index=1)
        expect(front.locator("pre", has_text="Traceback").last).to_contain_text("Error")
        expect(front).to_contain_text("AssertionError: the <real> cause")
        if shots:
            page.screenshot(path=f"{shots}/watch.png")
        front.get_by_role("button", name="Cancel").click()
        expect(front).to_contain_text("1 cancelled")
        wait_for(lambda: not processes_in(out))
    finally:
        subprocess.run([sys.executable, "-m", "ddlbench", "cancel", out], check=False)
    assert [run["status"] for run in rows(out)] == ["cancelled", "failed"]

    shutil.copytree(out, tmp_path / "earlier")
    front.get_by_label("study folder").fill("nowhere")
    expect(front).to_contain_text("does not exist")
    front.get_by_label("study folder").fill("earlier")
    expect(front).to_contain_text("2 runs: 1 cancelled, 1 failed")
