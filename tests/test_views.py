"""What a chart's menu offers, above all in a long sweep."""

import json

import made_up
import pytest

from ddlbench.analysis.outputs import bundle, file_stem
from ddlbench.analysis.sections import Analysis
from ddlbench.analysis.views import menu_labels, only_view


def views_of(figure):
    """The rows that are drawn for each label of the menu."""
    chart = figure.to_dict()
    return {
        label: only_view(chart, number)["datasets"]["rows"]
        for number, label in enumerate(menu_labels(chart))
    }


def distinct(rows, field):
    return {row[field] for row in rows if field in row}


def test_a_menu_offers_only_the_pairs_that_its_chart_draws(tmp_path):
    made_up.add(tmp_path, "ddp", 2, [100], model="a", dataset="x", device="cuda")
    made_up.add(tmp_path, "ddp", 2, [200], model="b", dataset="y", device="cuda")
    made_up.add(tmp_path, "ddp", 2, [300], model="b", dataset="z")  # It has no peak memory.
    analysis = Analysis(tmp_path)
    rates = {
        label: distinct(rows, "value") for label, rows in views_of(analysis.scaling()[0]).items()
    }
    assert rates == {"a on x": {100}, "b on y": {200}, "b on z": {300}}
    assert list(views_of(analysis.memory()[0])) == ["a on x", "b on y"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    study = tmp_path_factory.mktemp("sweep")
    for step in range(100):
        made_up.add(study, "ddp", 2, [1000 + step], lr=step / 100)
    return Analysis(study)


def test_a_sweep_shows_one_value_at_a_time_and_hides_none(swept):
    rates = views_of(swept.scaling()[0])
    assert [distinct(rows, "value") for rows in rates.values()] == [{1000 + n} for n in range(100)]
    assert list(rates)[7] == "lenet on mnist (lr 0.07)"
    cells = views_of(swept.grid()[0]).values()
    assert [len(rows) for rows in cells] == [30, 30, 30, 10]
    assert len({row["run_id"] for rows in cells for row in rows}) == 100


def test_a_sweep_gets_charts_against_its_setting(swept):
    throughput, score, _ = swept.batches()
    assert (throughput.title, score.title) == ("Throughput against lr", "Final score against lr")
    assert [(row["x"], row["value"]) for row in throughput.rows] == [
        (step / 100, 1000 + step) for step in range(100)
    ]
    # A logarithmic axis has no place for 0.
    assert '"log"' not in json.dumps(throughput.to_dict()["spec"])


def test_a_sweep_takes_little_room_in_a_notebook(swept):
    output = bundle(swept.learning()[0].to_dict())
    assert "image/png" in output and len(json.dumps(output, indent=1)) < 400_000


def test_many_variants_are_shown_in_parts_with_the_ideal_line_in_each(tmp_path):
    made_up.add(tmp_path, "pytorch", 1, [100])
    for count in range(1, 21):
        made_up.add(tmp_path, "gpipe-dist", 2, [100 + count], microbatches=count)
    parts = views_of(Analysis(tmp_path).scaling()[0]).values()
    assert [len(distinct(rows, "series")) for rows in parts] == [8, 8, 5]
    assert len({series for rows in parts for series in distinct(rows, "series")}) == 21
    assert all(any("series" not in row for row in rows) for rows in parts)


def test_a_wide_interval_is_cut_off_and_the_chart_says_so(tmp_path):
    made_up.add(tmp_path, "ddp", 2, [100, 400])
    chart = Analysis(tmp_path).scaling()[0]
    (row,) = chart.rows
    assert row["upper"] == 400 and row["high"] > 10_000
    assert "A dotted interval is cut off." in chart.to_dict()["title"]["subtitle"]


def test_file_names_keep_what_tells_them_apart():
    assert file_stem("Speed-up: réseau on ../数据 (lr 0.01)") == "speed-up-réseau-on-数据-lr-0.01"
    assert len(file_stem("数" * 300).encode()) <= 100
