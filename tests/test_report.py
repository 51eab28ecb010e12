"""The report in a real browser, its exports, and a user's own analysis notebook."""

import csv
import json
import os
from contextlib import contextmanager

import made_up
import pytest
from helpers import ROOT, ddlbench
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.slow
ODD = "=1+1</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    for model, rate in (("lenet", 100), (ODD, 7000)):
        made_up.add(folder / "study", "pytorch", 1, [rate, rate * 1.01], model=model)
        made_up.add(folder / "study", "ddp", 2, [rate * 1.5, rate * 1.5 * 1.01], model=model)
    edited = json.loads((ROOT / "notebooks" / "4_analysis.ipynb").read_text())
    source = """import altair as alt, ddlbench
print("<my own words>")
alt.Chart(ddlbench.load_results(out)[["workers"]], title="Mine").mark_tick().encode(x="workers")"""
    edited["cells"].append(edited["cells"][3] | {"source": source, "id": "mine", "metadata": {}})
    (folder / "mine.ipynb").write_text(json.dumps(edited))
    options = ["--notebook", folder / "mine.ipynb", "--export", folder / "files"]
    done = ddlbench(
        "report", folder / "study", *options, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert " torch." not in done.stderr
    return folder


@contextmanager
def opened(built, chromium):
    trouble = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_context(offline=True).new_page()
        for event in ("pageerror", "dialog", "requestfailed"):
            page.on(event, lambda happening: trouble.append(happening))
        page.goto((built / "study" / "report-mine.html").as_uri())
        expect(page.locator(".chart svg.marks")).to_have_count(
            page.locator(".chart").count(), timeout=60_000
        )
        yield page
    assert trouble == []


@pytest.mark.needs("chromium")
def test_a_selector_the_legend_a_tooltip_and_the_downloads(built, chromium):
    with opened(built, chromium) as page:
        ranking, throughput, speed_up = page.locator(".chart").all()[:3]
        ranking.locator(".mark-symbol.role-mark path").last.hover()
        expect(page.locator("#vg-tooltip-element")).to_contain_text("pytorch on 1 worker")
        dots = throughput.locator(".mark-symbol.role-mark path")
        expect(dots).to_have_count(2)
        dots.last.hover()
        expect(page.locator("#vg-tooltip-element")).to_contain_text("ddp on 2 workers")
        expect(page.locator("#vg-tooltip-element")).to_contain_text("150.8")
        throughput.locator("select").select_option(label=f"{ODD} on mnist")
        expect(speed_up.locator("svg.marks")).to_contain_text(f"{ODD} on mnist")  # it follows
        throughput.locator(".role-legend-label", has_text="pytorch").click(force=True)
        expect(dots).to_have_count(1)
        dots.hover()
        expect(page.locator("#vg-tooltip-element")).to_contain_text("7,035")

        throughput.locator("summary").click()
        with page.expect_download() as download:
            throughput.get_by_text("Save as SVG").click()
        assert "Throughput against workers" in download.value.path().read_text()
        with page.expect_download() as download:
            page.get_by_text("CSV").first.click()
        assert download.value.suggested_filename == "figures-lenet-on-mnist.csv"
        baseline, ddp = csv.DictReader(download.value.path().open())
        assert (baseline["implementation"], ddp["implementation"]) == ("pytorch", "ddp")
        assert float(ddp["samples/s"]) == pytest.approx(150 * 1.01**0.5, rel=1e-5)
        assert float(ddp["samples/s low"]) < 150 < 151.5 < float(ddp["samples/s high"])

        contents = page.locator("nav a").all_inner_texts()
        assert contents == page.locator("h2").all_inner_texts()
        assert "Scaling" in contents and "Memory" not in contents
        text = page.inner_text("main")
        assert ODD in text and "<my own words>" in text and "Mine" in text
        assert "host7" in text


def test_every_chart_and_table_is_exported(built):
    files = built / "files"
    assert len(list(files.glob("*throughput-against-workers*.svg"))) == 2  # one for each model
    assert all(path.with_suffix(".png").read_bytes()[1:4] == b"PNG" for path in files.glob("*.svg"))
    assert "| ddp | 2 | 2 | 151 (" in next(files.glob("*figures-lenet*.md")).read_text()
    (settings,) = files.glob("*settings.csv")
    assert [row["workload"] for row in csv.DictReader(settings.open())][1] == f"'{ODD} on mnist"


def test_a_public_report_names_no_host_or_path_and_writes_nothing_else(built):
    (built / "study" / "results.csv").unlink()
    assert ddlbench("report", built / "study", "--public").returncode == 0
    page = (built / "study" / "report-public.html").read_text()
    assert "lenet on mnist" in page and "host7" not in page and str(built) not in page
    assert not (built / "study" / "results.csv").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--notebook=gone.ipynb", "does not exist"),
        ("--notebook=study/plan.json", "not a Jupyter notebook"),
        ("--export=study", "not an empty folder"),
    ],
)
def test_bad_options(built, option, message):
    done = ddlbench("report", "study", option, cwd=built)
    assert done.returncode == 2 and message in done.stderr
