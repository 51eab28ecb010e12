"""The answer, its file and its chart, on records that are made up here."""

import json

import made_up
import pytest
import vl_convert

from ddlbench.analysis.estimates import TIME_TO_TARGET
from ddlbench.analysis.results import rows
from ddlbench.analysis.sections import Analysis
from ddlbench.core import records

SPEED_RUN = {"epochs": None, "evals_per_epoch": None, "target": None, "steps": 5}
TWO_STAGES = {"layout": "1-1", "cuts": [2]}


def ended(status):
    return {
        "status": status,
        "reason": "why",
        "samples_per_second": None,
        "seconds_to_target": None,
    }


def each(**changes):
    return dict.fromkeys(range(3), changes)


@pytest.fixture
def add(tmp_path):
    def add(implementation, workers, rate, results=None, **settings):
        rates = rate if isinstance(rate, list) else [rate, rate * 1.01, rate * 0.99]
        made_up.add(tmp_path, implementation, workers, rates, results, **settings)

    return add


@pytest.fixture
def answers(tmp_path):
    def answers():
        Analysis(tmp_path).save()
        stored = json.loads((tmp_path / "answer.json").read_text())["answers"]
        return [answer | {"text": "\n".join(answer["text"])} for answer in stored]

    return answers


def gist(answer):
    return answer["verdict"], answer["implementation"], answer["workers"]


def test_a_winner_with_its_lead_its_certainty_its_learning_and_the_left_out(add, answers, tmp_path):
    add("pytorch", 1, 100, each(score=0.96))
    add("horovod", 2, 150)
    add("ddp", 2, 180, each(score=0.958))
    add("gpipe", 2, 900)
    add("fsdp", 2, 1, each(**ended("out_of_memory"), platform_id=None))
    (answer,) = answers()
    assert gist(answer) == ("faster", "ddp", 2)
    assert (answer["model"], answer["dataset"]) == ("lenet", "mnist")
    assert {answer["config_id"]} == {
        row["config_id"] for row in rows(tmp_path) if row["implementation"] == "ddp"
    }
    assert answer["lead"]["implementation"] == "horovod"
    assert answer["lead"]["value"] == pytest.approx(1.2)
    assert [entry["implementation"] for entry in answer["ranking"]] == ["ddp", "horovod", "pytorch"]
    assert [entry["implementation"] for entry in answer["left_out"]] == ["gpipe", "fsdp"]
    for words in (
        "Use ddp on 2 workers. It reaches 90% accuracy in 142 s",
        "times as fast as horovod on 2 workers, and 1.80 (",
        "faster than each of its 2 rivals, with 95% confidence, from 9 launches",
        "It learns as well: its final accuracy is 95.8%, against 96.0% for pytorch on 1 worker",
        "fsdp on 2 workers (out of memory: why)",
    ):
        assert words in answer["text"]


def test_among_equivalents_the_fewest_workers_are_recommended(add, answers):
    for workers, rate in ((2, 100), (4, 196), (8, 200)):
        add("ddp", workers, rate)
    (answer,) = answers()
    assert gist(answer) == ("equivalent", "ddp", 4) and "fewest workers" in answer["text"]


def test_the_studys_margin_is_used(add, answers, tmp_path):
    add("pytorch", 1, 100)
    add("ddp", 2, 112)
    assert gist(answers()[0]) == ("faster", "ddp", 2)
    records.write(tmp_path / "plan.json", records.read(tmp_path / "plan.json") | {"margin": 0.2})
    assert gist(answers()[0]) == ("equivalent", "pytorch", 1)


def test_a_wide_interval_is_undecided_and_comes_with_the_repeats_needed(add, answers):
    add("ddp", 2, [100, 140, 75])
    add("horovod", 2, [130, 80, 160])
    (answer,) = answers()
    assert gist(answer) == ("undecided", "horovod", 2) and answer["repeats_needed"] > 10
    assert f"About {answer['repeats_needed']} repeats" in answer["text"]
    assert " tie" not in answer["text"] and "Use " not in answer["text"]


@pytest.mark.parametrize("status", ["timeout", "failed", "out_of_memory"])
def test_repeats_that_are_lost_stay_in_the_denominator(add, answers, tmp_path, status):
    add("pytorch", 1, 100)
    add("horovod", 2, 150)
    add("ddp", 2, 9770, {1: ended(status), 2: ended(status)})
    (answer,) = answers()
    # A crash may have been bad luck, so the question stays open until it has been tried again.
    assert gist(answer) == ("undecided" if status == "failed" else "faster", "horovod", 2)
    assert f"2 of 3 repeats ended as {status.replace('_', ' ')}" in answer["text"]
    analysis = Analysis(tmp_path)
    assert "ddp" not in [row.implementation for row in analysis.tables.rows(TIME_TO_TARGET)]
    shown = repr(analysis.figures() + analysis.findings())
    assert "1 of 3 reached" in shown and "2.62" not in shown


def test_a_failed_repeat_keeps_the_answer_open_if_the_others_reach_the_target_first(add, answers):
    add("pytorch", 1, 100)
    add("horovod", 2, 600)
    add("ddp", 2, 550, each(seconds_to_target=3) | {2: ended("failed")})
    (answer,) = answers()
    assert gist(answer) == ("undecided", "horovod", 2) and "ddp on 2 workers may" in answer["text"]


def test_without_pytorch_the_best_score_is_the_reference_and_proves_nothing(add, answers):
    add("ddp", 2, 200, each(score=0.3), target=None)
    add("pipedream", 2, 100, each(score=0.94, **TWO_STAGES), target=None)
    (answer,) = answers()
    assert (answer["implementation"], answer["learning"]["verdict"]) == (
        "pipedream",
        "not measured",
    )
    assert "learns worse than pipedream" in answer["text"] and "stale weights" in answer["text"]


def test_reaching_the_target_and_then_diverging_gives_no_time_and_no_praise(add, tmp_path):
    add("pytorch", 1, 100)
    add("ddp", 2, 200, {1: {"status": "diverged"}})
    analysis = Analysis(tmp_path)
    shown = repr(analysis.figures() + analysis.findings())
    assert "2 of 3 reached" in shown and "pays off" not in shown


def test_what_misses_the_target_once_is_left_out_however_fast(add, answers):
    add("pytorch", 1, 100)
    add("ddp", 2, 150)
    add("pipedream", 2, 900, {2: {"seconds_to_target": None}})
    (answer,) = answers()
    assert gist(answer) == ("faster", "ddp", 2)
    assert "despite a higher throughput (it reached the target in 2 of 3" in answer["text"]


def test_if_nothing_reaches_the_target_the_ranking_is_by_throughput_and_says_so(add, answers):
    add("pytorch", 1, 100, each(seconds_to_target=None))
    add("ddp", 2, 150, each(seconds_to_target=None))
    (answer,) = answers()
    assert (gist(answer), answer["ranked_by"]) == (("faster", "ddp", 2), "samples_per_second")
    assert "nothing in it reached 90% accuracy" in answer["text"]


@pytest.mark.parametrize(
    ("target", "score", "recommended", "learns"),
    [
        (None, 0.93, "pytorch", "as well"),
        (0.9, 0.93, "pipedream", "worse"),
        (0.9, 0.5, "pytorch", "as well"),
        (None, 0.99, "pipedream", "as well"),
    ],
)
def test_what_learns_worse_is_left_out_or_marked(add, answers, target, score, recommended, learns):
    add("pytorch", 1, 100, each(score=0.96), target=target)
    add("pipedream", 2, 200, each(score=score), target=target)
    (answer,) = answers()
    assert (answer["implementation"], answer["learning"]["verdict"]) == (recommended, learns)
    assert ("learns worse" in answer["text"]) == (score < 0.96)


def test_a_lower_score_is_better_where_the_metric_says_so(add, answers, tmp_path):
    add("pytorch", 1, 100, each(score=2.0), target=None)
    add("ddp", 2, 150, each(score=1.0), target=None)
    add("horovod", 2, 200, each(score=3.0), target=None)
    for path in tmp_path.glob("runs/*/spec.json"):
        spec = records.read(path)
        spec["data"] |= {"metric": "rmse", "higher_is_better": False}
        records.write(path, spec)
    assert gist(answers()[0]) == ("faster", "ddp", 2)


def test_a_run_that_diverged_rules_its_configuration_out(add, answers):
    add("pytorch", 1, 100, **SPEED_RUN)
    add("pipedream", 2, 200, {0: {"status": "diverged"}}, **SPEED_RUN)
    (answer,) = answers()
    assert answer["implementation"] == "pytorch" and "diverged in 1 of 3" in answer["text"]


def test_a_speed_run_says_that_learning_was_not_measured_and_what_may_differ(add, answers):
    add("pytorch", 1, 100, **SPEED_RUN, scaling="weak")
    add("ddp", 2, 200, **SPEED_RUN, scaling="weak")
    add("pytorch", 1, 100, **SPEED_RUN)
    add("pipedream", 2, 200, each(**TWO_STAGES), **SPEED_RUN)
    weak, stale = answers()
    assert weak["learning"]["verdict"] == stale["learning"]["verdict"] == "not measured"
    assert "global batch is larger" in weak["text"] and "stale weights" in stale["text"]


def test_a_configuration_that_has_not_run_yet_keeps_the_answer_open(add, answers):
    add("pytorch", 1, 100)
    add("ddp", 2, 150)
    add("horovod", 2, 1, each(**ended("cancelled"), platform_id=None))
    (answer,) = answers()
    assert gist(answer) == ("undecided", "ddp", 2)
    assert "horovod on 2 workers may yet win" in answer["text"]


def test_every_workload_has_an_answer_even_if_nothing_of_it_ran(add, answers):
    add("ddp", 2, 150, batch_size=32)
    add("ddp", 2, 1, each(**ended("out_of_memory"), platform_id=None), batch_size=4096)
    ran, lost = answers()
    assert gist(ran) == ("undecided", "ddp", 2) and not ran["left_out"]
    assert gist(lost) == ("undecided", None, None)
    assert lost["workload"] == "lenet on mnist (batch size 4096)"


def test_many_workloads_are_answered_in_a_table(add, tmp_path):
    for batch_size in range(1, 7):
        add("pytorch", 1, 100, batch_size=batch_size)
        add("ddp", 2, 28 * batch_size, batch_size=batch_size)
    (table,) = Analysis(tmp_path).answer_in_words()
    assert [row["use"] for row in table.rows] == ["pytorch"] * 3 + ["ddp"] * 3


def test_the_chart_is_in_the_order_of_the_ranking(add, tmp_path):
    add("pytorch", 1, [99, 100, 101])
    add("ddp", 2, 200)
    add("horovod", 2, 199.5)
    chart = Analysis(tmp_path).answer()[-1]
    assert [(row["name"], round(row["value"]), row["verdict"]) for row in chart.rows] == [
        ("ddp on 2 workers", 100, "the fastest"),
        ("horovod on 2 workers", 100, "equivalent"),
        ("pytorch on 1 worker", 50, "slower"),
    ]
    assert chart.rows[2]["low"] < 50 < chart.rows[2]["high"]
    drawn = vl_convert.vegalite_to_svg(chart.to_dict())
    assert drawn.index(">ddp on") < drawn.index(">horovod on") < drawn.index(">pytorch on")


def test_a_users_own_answer_file_is_kept(add, tmp_path):
    add("ddp", 2, 100)
    (tmp_path / "answer.json").write_text("mine")
    Analysis(tmp_path).save()
    assert (tmp_path / "answer.json").read_text() == "mine"
    assert json.loads((tmp_path / "answer.new.json").read_text())["answers"]


def test_a_baseline_that_is_not_shown_to_be_slower_has_an_interval_that_says_so(
    add, answers, tmp_path
):
    add("pytorch", 1, [100, 105, 95], **SPEED_RUN)
    add("horovod", 2, [106, 101, 111], **SPEED_RUN)
    add("ddp", 2, [106, 112, 118], **SPEED_RUN)
    assert "and 1.12 (1.01 to 1.24) times as fast as pytorch" in answers()[0]["text"]
    plan = tmp_path / "plan.json"
    records.write(plan, records.read(plan) | {"has_auto_repeats": True})
    (answer,) = answers()
    assert "not shown to be faster than horovod on 2 workers or pytorch" in answer["text"]
    lead = answer["ranking"][-1]["leaders_lead"]
    assert lead["low"] < 1
    assert f"and 1.12 ({lead['low']:.3f} to {lead['high']:.2f}) times as fast as" in answer["text"]
