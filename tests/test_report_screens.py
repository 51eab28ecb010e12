"""Every kind of chart and table, on a laptop, on a phone, without scripts and in JupyterLab."""

import csv
import json
import re
import resource
from contextlib import contextmanager
from urllib.parse import unquote

import made_up
import pytest
from helpers import ddlbench
from playwright.sync_api import expect, sync_playwright
from released.released_files import unpack_finished

from ddlbench.analysis.report import render
from ddlbench.analysis.tables import Table

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]

LAPTOP = 1280
PHONE = 375
SCROLL_BAR = 15
HINT = "click “Trust HTML” in JupyterLab"
#: The height in pixels of a chart's smallest text, after the chart is scaled to the page.
SMALLEST_TEXT = """svg => {
  const sizes = [...svg.querySelectorAll("text")].map(text => getComputedStyle(text).fontSize);
  return Math.min(...sizes.map(parseFloat)) * svg.getScreenCTM().a;
}"""
OVERFLOWS = "element => element.scrollWidth > element.clientWidth"
TOOLTIPS = """() => [...document.querySelectorAll(".role-mark > *")]
  .map(mark => mark.__data__?.tooltip).filter(Boolean)
  .flatMap(tooltip => Object.entries(tooltip).map(([key, value]) => `${key}: ${value}`))"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The released study has nearly every kind of chart. The other has long names and a sweep."""
    folder = tmp_path_factory.mktemp("screens")
    released = unpack_finished(folder)
    more = folder / "more"
    failure = {0: {"status": "failed", "reason": f"no file /{'long' * 40}", "platform_id": None}}
    made_up.add(more, "horovod", 2, [1], failure)
    for stage, checkpoint in ((1, "never"), (3, "except_last")):
        for workers in (2, 4):
            made_up.add(more, "deepspeed", workers, [900], zero_stage=stage, checkpoint=checkpoint)
    for size in range(1, 9):
        made_up.add(more, "ddp", 2, [100 * size], model="swept", batch_size=8 * size)
    done = ddlbench("report", more, released, "--out", folder / "report.html")
    assert done.returncode == 0, done.stderr
    return folder / "report.html"


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@contextmanager
def opened(browser, report, width, scripts=True):
    viewport = {"width": width, "height": 800}
    with browser.new_context(viewport=viewport, java_script_enabled=scripts) as context:
        context.set_offline(True)
        page = context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(report.as_uri())
        if scripts:
            expect(page.locator(".static")).to_have_count(0, timeout=60_000)
        yield page
    assert errors == []


@pytest.fixture(scope="module")
def laptop(browser, report):
    with opened(browser, report, LAPTOP) as page:
        yield page


def test_on_a_phone_all_text_is_readable_and_the_page_does_not_scroll_sideways(browser, report):
    with opened(browser, report, PHONE) as page:
        charts = page.locator("svg.marks").all()
        assert len(charts) >= 20
        for chart in charts:
            assert chart.evaluate(SMALLEST_TEXT) >= 10, chart.text_content()
            assert "…" not in chart.text_content()
        assert not any(place.evaluate(OVERFLOWS) for place in page.locator("html, figure").all())
        # A phone that is turned gets the other layout, and keeps what was chosen.
        first = page.locator(".chart").first
        first.locator("select").select_option(label="lenet on mnist-5k")
        page.set_viewport_size({"width": 1000, "height": 400})
        expect(first.locator("svg.marks")).to_have_attribute("width", re.compile("^[6-9]"))
        expect(first.locator("svg.marks")).to_contain_text("lenet on mnist-5k")


@pytest.mark.parametrize("width", [PHONE, LAPTOP])
def test_without_scripts_every_chart_is_a_readable_picture_with_a_hint(browser, report, width):
    with opened(browser, report, width, scripts=False) as page:
        figures = page.locator("figure").all()
        assert len(figures) >= 20
        for figure in figures:
            assert HINT in figure.inner_text()
            picture = figure.locator("img")
            svg = unquote(picture.evaluate("image => image.currentSrc"))
            smallest = min(map(float, re.findall(r'font-size="([\d.]+)px"', svg)))
            assert smallest * picture.evaluate("image => image.width / image.naturalWidth") >= 10
            assert "role-mark" in svg
        assert not page.locator("html").evaluate(OVERFLOWS)


def test_a_chart_that_has_no_picture_says_why(browser, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))

    made_up.add(tmp_path, "pytorch", 1, [100, 101])
    assert ddlbench("report", tmp_path, preexec_fn=limit).returncode == 0
    with opened(browser, tmp_path / "report.html", LAPTOP, scripts=False) as page:
        text = page.locator("figure", has_text="Throughput against workers").inner_text()
    assert "no static picture" in text and "`ulimit -v 8388608`" in text and HINT in text


def test_tables_fit_a_laptop_and_their_csv_has_only_plain_numbers(laptop):
    laptop.locator(".folded").evaluate_all("all => all.forEach(it => it.open = true)")
    tables = laptop.locator(".table").all()
    assert max(table.locator("th").count() for table in tables) >= 12
    assert [table.inner_text() for table in tables if table.evaluate(OVERFLOWS)] == []
    dressed_number = re.compile(
        r"['~+\N{MINUS SIGN}].*\d.*|[\d.]+%|.*\d \([\d.,]+ to .*|\d+(,\d{3})+"
    )
    for link in laptop.get_by_role("link", name="CSV").all():
        text = unquote(link.get_attribute("href").partition(",")[2])
        cells = [cell for row in csv.reader(text.splitlines()) for cell in row]
        assert list(filter(dressed_number.fullmatch, cells)) == []


def test_the_widest_table_of_advice_fits_a_laptop(browser, tmp_path):
    headings = """rank;implementation;workers;measured seconds to target;seconds to target;measured
    samples/s;samples/s;nodes;layout;cuts;micro-batches;batch;MiB per worker;efficiency;limited
    by;device-hours per epoch;device-hours to target"""
    cells = """12;pipedream-flush (checkpoint always);1,024;12,345;~12,345;123,456;~123,456;128;\
straight;3,7,11,15,19,23,27;32;16,384;~79,000;~100%;small batches per pass (18% of a step);\
~0.000271;~0.000271"""
    table = Table([dict(zip(headings.split(";"), cells.split(";"), strict=True))])
    output = {"data": {"text/html": table._repr_html_(), **table._repr_mimebundle_()}}
    cell = {"cell_type": "code", "metadata": {}, "outputs": [output]}
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": [cell]}))
    (tmp_path / "a.html").write_text(render(tmp_path / "a.ipynb"))
    for width in (LAPTOP, 1366):
        with opened(browser, tmp_path / "a.html", width - SCROLL_BAR) as page:
            assert not page.locator(".table").evaluate(OVERFLOWS)


def test_a_long_section_is_folded(browser, report):
    with opened(browser, report, LAPTOP, scripts=False) as page:
        heading = page.locator(".folded h3", has_text="batch size 64").last
        expect(heading).to_be_hidden()
        page.locator(".folded summary").last.click()
        expect(heading).to_be_visible()


def test_no_tooltip_shows_a_blank(laptop):
    lines = laptop.evaluate(TOOLTIPS)
    assert "repeats: 1" in lines and any(line.startswith("95% interval from: ") for line in lines)
    assert {line for line in lines if re.search(r": (null|undefined|NaN|)$", line)} == set()


def test_every_entry_of_every_legend_chooses_some_of_the_marks(laptop):
    for chart in laptop.locator(".chart").all():
        marks = chart.locator(".role-mark > *")
        everything = marks.count()
        coloured = chart.locator(".role-mark:is(.mark-symbol, .mark-rect) > *")
        for legend in chart.locator(".role-legend").all():
            entries = legend.locator(".role-legend-label").all()
            for entry in entries if len(entries) > 1 else []:
                entry.click(force=True)
                expect(marks).not_to_have_count(everything)
                assert coloured.count(), entry.text_content()
            chart.locator("svg.marks").click(position={"x": 1, "y": 1})
            expect(marks).to_have_count(everything)


def test_a_click_on_a_legend_does_not_empty_another_view(browser, report):
    with opened(browser, report, LAPTOP) as page:
        chart = page.locator(".chart", has_text="Throughput against workers")
        chart.locator(".role-legend-label").first.click(force=True)
        chart.locator("select").select_option(label="swept on mnist (batch size 16)")
        expect(chart.locator(".role-legend-label")).to_have_text(["ddp (more)"])
        expect(chart.locator(".role-mark.mark-symbol > *")).to_have_count(1)
        curves = page.locator(".chart", has_text="curves against time")
        expect(curves.locator("svg.marks")).to_contain_text("batch size 16")
        chart.locator("summary").click()
        with page.expect_download() as download:
            chart.get_by_text("Save as PNG").click()
        name = download.value.suggested_filename
    assert name == "throughput-against-workers-swept-on-mnist-batch-size-16.png"


def test_every_saved_file_has_a_name_of_its_own(laptop):
    names = laptop.locator("a[download]").evaluate_all("links => links.map(it => it.download)")
    assert len(set(names)) == len(names) > 60
