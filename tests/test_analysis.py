"""Statistics and comparisons, on records made up here."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from ddlbench import InputError, load_results, records
from ddlbench.analysis import statistics
from ddlbench.analysis.sections import Analysis
from ddlbench.spec import Config, Model, Spec
from ddlbench.workloads.catalog import DATASETS

BASE = Config(
    "pytorch", "mnist", "lenet", "", None, 1, 1, "cpu", 1, "fp32", False, "strong", 64, 5,
    0.1, 0.9, 0.0, "constant", epochs=1, evals_per_epoch=1, target=0.9,
)  # fmt: skip


@pytest.fixture
def add(tmp_path):
    tasks = []

    def add(implementation, workers, rates, results=(), **settings):
        config = replace(BASE, implementation=implementation, workers=workers, **settings)
        for repeat, rate in enumerate(rates):
            spec = Spec("run", config, DATASETS["mnist"], Model("lenet"), "local", workers, repeat)
            spec.save(tmp_path)
            result = {
                "status": "ok",
                "samples_per_second": rate,
                "seconds_to_target": 2.0,
                "score": 0.95,
            }
            result |= {"environment_id": "e", "platform_id": "p", "environment": {}, "ended_at": 1}
            records.write(
                tmp_path / spec.path / "result.json", result | dict(results).get(repeat, {})
            )
            tasks.append(spec.path)
        records.write(tmp_path / "plan.json", {"tasks": tasks})
        return Analysis(tmp_path)

    return add


def words(analysis):
    return "\n".join(map(repr, analysis.findings()))


def test_intervals_and_tests_agree_with_scipy():
    a, b = [100, 120, 90, 105], [50, 70, 65]
    own = stats.ttest_1samp(np.log(a), 0).confidence_interval()
    assert statistics.geometric_mean(a) == pytest.approx([stats.gmean(a), *np.exp(own)])
    welch = stats.ttest_ind(np.log(a), np.log(b), equal_var=False)
    assert statistics.ratio(a, b)[1:] == pytest.approx(np.exp(welch.confidence_interval()))
    assert statistics.p_value(a, b) == pytest.approx(welch.pvalue)
    assert statistics.holm([0.04, 0.01, 0.03]) == [False, True, False]


def test_a_winner_a_tie_and_the_baseline(add):
    add("pytorch", 1, [100, 101, 99])
    analysis = add("ddp", 2, [200, 202, 198])
    assert "Fastest is ddp on 2 workers" in words(analysis)
    assert analysis.workloads[0].pools[1].speed_up.value == pytest.approx(2)
    assert "cannot separate it from ddp on 2 workers" in words(add("horovod", 2, [199, 204, 203]))


def test_one_repeat_gives_no_interval_and_no_winner(add):
    add("pytorch", 1, [100])
    analysis = add("ddp", 2, [900])
    assert "cannot name a winner" in words(analysis)
    assert math.isnan(analysis.workloads[0].pools[1].speed_up.low)


def test_without_the_baseline_each_is_compared_with_its_smallest_size(add):
    add("ddp", 2, [100, 100.1])
    (chart,) = add("ddp", 4, [150, 150.15]).speed_up()
    assert "each implementation's smallest size" in chart.title.subtitle[0]
    assert [row["value"] for row in chart.data.values] == pytest.approx([1, 1.5])


def test_unfair_and_unverified_runs_get_no_rank(add, tmp_path):
    records.write(tmp_path / "verdicts/a.json", {"implementation": "horovod", "verified": False})
    add("gpipe", 2, [900, 901])
    add("horovod", 2, [900, 901])
    add("ddp", 8, [900, 901], {0: {"oversubscribed": True}})
    analysis = add("pytorch", 1, [100, 101])
    assert [pool.name for pool in analysis.workloads[0].ranked] == ["pytorch on 1 worker"]
    verdicts = {row["implementation"]: row["verdict"] for row in analysis.verification()[0].rows}
    assert (verdicts["horovod"], verdicts["ddp"]) == ("failed", "not verified")


def test_a_miss_leaves_the_mean_blank(add):
    lost = {
        "status": "diverged",
        "samples_per_second": None,
        "seconds_to_target": None,
        "score": None,
    }
    analysis = add("pipedream", 2, [100, 101, 102], {1: lost})
    assert "2 of 3 reached" in words(analysis) and "1 diverged" in words(analysis)
    assert analysis.workloads[0].pools[0].score is None


def test_what_differs_is_never_pooled_and_is_named(add):
    add("pytorch", 1, [1, 2], {1: {"environment_id": "f", "platform_id": "q"}})
    add("gpipe-dist", 2, [1, 2], microbatches=2, lr=0.5)
    add("gpipe-dist", 2, [1, 2], microbatches=8, lr=0.5)
    analysis = add("pipedream", 2, [1], {0: {"layout": "2"}}, layout="auto", lr=0.5)
    assert len({workload.title for workload in analysis.workloads}) == 3
    assert [pool.series for pool in analysis.workloads[2].pools] == [
        "gpipe-dist (microbatches 2)",
        "gpipe-dist (microbatches 8)",
        "pipedream (plain data parallelism)",
    ]


def test_only_a_whole_record_counts(add, tmp_path):
    add("pytorch", 1, [100, 101, 102])
    half, gone, whole = (next(tmp_path.glob(f"runs/*-r{n}-*/result.json")) for n in range(3))
    half.write_text(half.read_text()[:40])
    gone.unlink()
    assert list(load_results(tmp_path, tmp_path).status) == ["failed", "pending", "ok"]
    whole.write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer ddlbench"):
        load_results(tmp_path)
