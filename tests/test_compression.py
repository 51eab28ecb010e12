"""`compression` in plans, answers, advice and searches, on records that are made up here."""

import json
from dataclasses import replace

import made_up
import pytest
import torch

from ddlbench import InputError, Study
from ddlbench.advisor.partition import LayerCost
from ddlbench.advisor.profile import Profile
from ddlbench.advisor.search import Question
from ddlbench.advisor.step import predict
from ddlbench.advisor.tuner import Entrant, Tuner
from ddlbench.analysis import advice, hardware_advice
from ddlbench.analysis.compare.matching import matches
from ddlbench.analysis.estimates import SPEED_UP
from ddlbench.analysis.proposal.series import rows_by_size
from ddlbench.analysis.results import stored_runs
from ddlbench.analysis.sections import Analysis
from ddlbench.app import overview, workflow
from ddlbench.core.behaviour import Traits
from ddlbench.core.data import Model
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.launch.launchers import describe_site
from ddlbench.study import hardware_files
from ddlbench.study.appraisal import appraise
from ddlbench.study.search_space import make_search_plan
from ddlbench.worker.compression_rules import Gradient, PowerSGDRule, RoundingRule

ALL = ["none", "fp16", "bf16", "powersgd"]
LENET = {"models": "lenet", "datasets": "mnist-5k", "device": "cpu", "repeats": 1, "workers": 2}
SPEED_RUN = {"epochs": None, "evals_per_epoch": None, "target": None, "steps": 5}
MIB = 2**20


def lossy(method):
    return {"extra": {"compression": method}}


def planned(**keys):
    return workflow.plan_study(Study(**LENET | {"implementations": "ddp"} | keys))


# Planning.


def test_each_implementation_gets_the_values_that_it_has():
    names = ["pytorch", "ddp", "horovod", "pipedream"]
    plan = planned(implementations=names, compression=ALL, workers=[1, 2])
    configs = [run.config for run in plan.runs]
    compressed = [it for it in configs if "compression" in it.extra]
    assert {it.id for it in configs if it not in compressed} == {
        run.config.id for run in planned(implementations=names, workers=[1, 2]).runs
    }
    refused = "Horovod compresses only to fp16; for compression {}, use ddp".format
    assert [
        (it.implementation, it.workers, it.extra["compression"], plan.unsupported.get(it.id))
        for it in compressed
    ] == [
        ("ddp", 2, "fp16", None),
        ("ddp", 2, "bf16", None),
        ("ddp", 2, "powersgd", None),
        ("horovod", 2, "fp16", None),
        ("horovod", 2, "bf16", refused("bf16")),
        ("horovod", 2, "powersgd", refused("powersgd")),
    ]


def test_the_plan_tells_a_compressed_configuration_from_one_that_is_not():
    heading, *_, table = overview.runs(planned(compression=["none", "fp16"]))
    assert [row["compression"] for row in table.rows] == [None, "fp16"]
    assert "compression" not in repr(heading)


def test_the_plan_does_not_call_a_rank_shared_that_only_one_configuration_has():
    heading, *_, table = overview.runs(planned(compression="powersgd", powersgd_rank=[4, 8]))
    assert [row["powersgd_rank"] for row in table.rows] == [None, 8]
    assert "compression powersgd" in repr(heading) and "rank" not in repr(heading)


def test_the_rank_multiplies_only_powersgd_and_its_default_is_no_setting():
    plan = planned(compression=["fp16", "powersgd"], powersgd_rank=[4, 8])
    assert [run.config.extra for run in plan.runs] == [
        {"compression": "fp16"},
        {"compression": "powersgd"},
        {"compression": "powersgd", "powersgd_rank": 8},
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"implementations": "fsdp", "compression": "fp16"}, "only ddp and horovod use it"),
        ({"workers": 1, "compression": "fp16"}, "one worker sends no gradients"),
        ({"powersgd_rank": 8}, "ignored without compression: powersgd"),
    ],
)
def test_a_key_without_effect_gets_a_warning(keys, words):
    assert any(words in note for note in planned(**keys).notes)


@pytest.mark.parametrize("keys", [{"compression": "int8"}, {"powersgd_rank": 2}])
def test_bad_values(keys):
    with pytest.raises(InputError, match=next(iter(keys))):
        Study(**keys)


@pytest.mark.parametrize(
    ("method", "settings", "traits", "words"),
    [
        ("powersgd", {"warmup_steps": 2}, {}, "use warmup_steps: 3 or more"),
        ("powersgd", {"precision": "fp16"}, {}, "use precision bf16"),
        ("powersgd", {}, {"scalars": ["gain"]}, "gain, which has no axes"),
        ("powersgd", {}, {"branches": True}, "a layer which a step does not call"),
        ("fp16", {}, {"sparse_gradients": ["table"]}, "sparse gradient of table"),
        ("bf16", {}, {"unusual_types": ["phase"]}, "phase has another type"),
    ],
)
def test_what_is_refused_only_with_compression(method, settings, traits, words):
    ddp, model = IMPLEMENTATIONS["ddp"], Model("net", traits=Traits(**traits))
    plain = replace(made_up.BASE, implementation="ddp", workers=2, backend="gloo", **settings)
    compressed = replace(plain, **lossy(method))
    assert not (ddp.refusal(plain) or ddp.model_refusal(plain, model))
    assert words in (ddp.refusal(compressed) or ddp.model_refusal(compressed, model))


# The rules of the check.


@pytest.mark.parametrize("true_rank", [2, 5, 30])
def test_the_papers_algorithm_keeps_the_rule_of_powersgd(true_rank):
    """Each of three workers keeps its own error, as in the paper's Algorithm 2."""
    torch.manual_seed(0)
    rule, errors, q = PowerSGDRule(rank=4), torch.zeros(3, 30, 40), torch.randn(40, 4)
    columns = torch.randn(30, true_rank)
    for step in range(2, 8):
        gradients = columns @ torch.randn(3, true_rank, 40)
        owed = gradients + errors
        p = torch.linalg.qr((owed @ q).mean(0)).Q
        q = (owed.mT @ p).mean(0)
        errors = owed - p @ p.T @ owed
        tensors = gradients.mean(0), gradients.abs().mean(0), p @ q.T
        rule.observe(Gradient("weight", step, *(it.double() for it in tensors)))
    # If nothing is lost, PowerSGD cannot be told from no compression.
    assert rule.finding()[0] is (True if true_rank > 4 else None)


def test_a_matrix_over_a_large_vocabulary_may_round_more():
    """Most of its rows are tiny, and fp32 loses them when it adds them to the few large ones."""
    torch.manual_seed(0)
    rule, error, q = PowerSGDRule(rank=4), 0, torch.randn(24, 4)
    for step in range(2, 5):
        gradient = torch.randn(24).expand(250_000, 24) * 1e-4
        gradient[:8] = torch.randn(8, 24)
        p = torch.linalg.qr((gradient + error) @ q).Q
        q = (gradient + error).T @ p
        error = gradient + error - p @ q.T
        tensors = gradient, gradient.abs(), p @ q.T
        rule.observe(Gradient("head", step, *(it.double() for it in tensors)))
    assert rule.finding()[0] is True


def test_rounding_among_many_workers_gives_no_verdict_if_it_could_hide_one():
    gradients = 1 + torch.rand(128, 50, 1, generator=torch.Generator().manual_seed(0))
    mean, received = gradients.double().mean(0), sum(gradients.bfloat16() / 128)
    rule = RoundingRule("bf16", workers=128)
    rule.observe(Gradient("weight", 0, mean, mean, received.double()))
    verified, reason = rule.finding()
    assert verified is None and "could hide the loss of one" in reason


# The answer.


@pytest.fixture
def add(tmp_path):
    def add(implementation, workers, rate, results=None, **settings):
        rates = [rate, rate * 1.01, rate * 0.99]
        every_repeat = dict.fromkeys(range(3), results or {})
        made_up.add(tmp_path, implementation, workers, rates, every_repeat, **settings)

    return add


def answer_in(folder):
    Analysis(folder).save()
    (answer,) = json.loads((folder / "answer.json").read_text())["answers"]
    return answer | {"text": "\n".join(answer["text"])}


def test_throughput_alone_never_recommends_it(add, tmp_path):
    add("pytorch", 1, 100, **SPEED_RUN)
    add("ddp", 2, 150, **SPEED_RUN)
    add("ddp", 2, 900, **SPEED_RUN, **lossy("fp16"))
    answer = answer_in(tmp_path)
    assert (answer["verdict"], answer["settings"]) == ("faster", {})
    assert [it["name"] for it in answer["ranking"]] == ["ddp on 2 workers", "pytorch on 1 worker"]
    assert [(it["compression"], it["lossy"]) for it in answer["left_out"]] == [("fp16", True)]
    assert "ddp (lossy compression fp16) on 2 workers, despite a higher" in answer["text"]
    assert "run the study with a target" in answer["text"]
    speed_ups = [row.value for row in Analysis(tmp_path).tables.rows(SPEED_UP)]
    assert speed_ups == pytest.approx([1, 1.5, 9])


def test_its_lost_repeats_do_not_keep_a_speed_study_undecided(add, tmp_path):
    add("pytorch", 1, 100, **SPEED_RUN)
    add("ddp", 2, 150, **SPEED_RUN)
    failed = {"status": "failed", "reason": "why", "samples_per_second": None}
    made_up.add(tmp_path, "ddp", 2, [900, 900], {1: failed}, **SPEED_RUN, **lossy("fp16"))
    add("ddp", 2, 900, {"status": "cancelled"}, **SPEED_RUN, **lossy("bf16"))
    assert answer_in(tmp_path)["verdict"] == "faster"


@pytest.mark.parametrize(("seconds", "winner"), [(50, "powersgd"), (500, None)])
def test_the_time_to_the_target_decides(add, tmp_path, seconds, winner):
    add("pytorch", 1, 100)
    add("ddp", 2, 150)
    add("ddp", 2, 900, {"seconds_to_target": seconds}, **lossy("powersgd"))
    answer = answer_in(tmp_path)
    assert (answer["implementation"], answer.get("compression")) == ("ddp", winner)
    assert len(answer["ranking"]) == 3
    assert ("not those of serial training" in answer["text"]) == bool(winner)


def test_of_two_equivalents_the_exact_one_is_recommended(add, tmp_path):
    add("ddp", 2, 150)
    add("ddp", 2, 152, **lossy("fp16"))
    answer = answer_in(tmp_path)
    assert (answer["verdict"], answer["settings"]) == ("equivalent", {})
    assert "so do without compression" in answer["text"]


def test_one_that_ends_far_worse_is_left_out(add, tmp_path):
    add("pytorch", 1, 100)
    add("ddp", 2, 900, {"score": 0.6}, **lossy("powersgd"))
    assert answer_in(tmp_path)["left_out"][0]["reason"].startswith("it learns worse than pytorch")


def test_if_nothing_reaches_the_target_it_is_left_out(add, tmp_path):
    add("ddp", 2, 150, {"seconds_to_target": None})
    add("ddp", 2, 900, {"seconds_to_target": None}, **lossy("bf16"))
    assert "lower the target" in answer_in(tmp_path)["left_out"][0]["reason"]


def test_it_is_never_the_baseline(add, tmp_path):
    add("ddp", 2, 900, **lossy("fp16"))
    add("ddp", 4, 1500, **lossy("fp16"))
    analysis = Analysis(tmp_path)
    assert analysis.tables.rows(SPEED_UP) == []
    assert answer_in(tmp_path)["ranking"][0]["name"] == "ddp (lossy compression fp16) on 4 workers"
    add("ddp", 4, 300)
    assert Analysis(tmp_path).tables.workloads[0].baseline_name == "ddp on 4 workers"


def test_without_pytorch_it_is_judged_against_exact_gradients(add, tmp_path):
    add("ddp", 2, 150, {"score": 0.950})
    add("ddp", 2, 900, {"score": 0.953}, **lossy("powersgd"))
    learning = answer_in(tmp_path)["learning"]
    assert (learning["verdict"], learning["reference"].get("lossy")) == ("as well", None)
    assert learning["difference"]["value"] == pytest.approx(0.003)


def test_its_better_score_does_not_put_exact_gradients_out_of_the_ranking(add, tmp_path):
    add("ddp", 2, 150, {"score": 0.80, "seconds_to_target": None})
    add("ddp", 2, 900, {"score": 0.85, "seconds_to_target": None}, **lossy("powersgd"))
    answer = answer_in(tmp_path)
    assert [it["name"] for it in answer["ranking"]] == ["ddp on 2 workers"]
    assert "no ranked configuration without compression does better" in answer["text"]


def test_a_proposal_does_not_follow_it_for_its_throughput(add, tmp_path):
    add("pytorch", 1, 1000)
    add("ddp", 2, 150)
    add("ddp", 2, 900, {"seconds_to_target": 500}, **lossy("powersgd"))
    (answer,) = Analysis(tmp_path).answers
    rows, _ = rows_by_size(answer, answer.workload, chosen=None)
    assert [row.label.name for row in rows] == ["pytorch on 1 worker", "ddp on 2 workers"]


def test_compare_names_it_even_if_nothing_else_differs(add, tmp_path):
    add("ddp", 2, 900, **lossy("fp16"))
    runs = stored_runs(tmp_path)
    ((match,), _) = matches(runs, runs)
    assert "lossy compression fp16" in match.name


# Predictions and advice.

#: One layer of 1024 by 1024 weights, whose passes take 0.3 s on each of two workers.
LAYER = LayerCost(0.2, 0.4, 0, 4 * MIB, 0, 0)
SHAPES = {"matrix_shapes": [[1024, 1024]]}


def prediction(folder, implementation, method, **changes):
    made_up.add(folder, "pytorch", 1, [1.0])
    profile = Profile.load(made_up.profile(folder, [LAYER], MIB, **changes))
    settings = lossy(method) if method else {}
    config = replace(made_up.BASE, implementation=implementation, workers=2, **settings)
    return predict(profile, config, Mesh([2]))


@pytest.mark.parametrize(
    ("implementation", "method", "saved_seconds", "more_mib"),
    [
        ("ddp", "fp16", 2, 2),
        ("ddp", "bf16", 2, 2),
        ("ddp", "powersgd", 4 - 4 * 4 * 2048 / MIB, 12),
        ("horovod", "fp16", 2 - 3e-9 * 1024**2, 0),
    ],
)
def test_predictions_count_what_is_sent(tmp_path, implementation, method, saved_seconds, more_mib):
    plain, compressed = (
        prediction(tmp_path, implementation, it, **SHAPES) for it in (None, method)
    )
    assert plain.seconds - compressed.seconds == pytest.approx(saved_seconds)
    assert compressed.held_bytes - plain.held_bytes == more_mib * MIB


@pytest.mark.parametrize("method", ["fp16", "powersgd"])
def test_on_a_fast_link_compressing_is_predicted_to_cost_time(tmp_path, method):
    fast = {"links": {"between": made_up.link(1e12)}, "copy_seconds_per_byte": 1e-9, **SHAPES}
    plain, compressed = (prediction(tmp_path, "ddp", it, **fast) for it in (None, method))
    assert compressed.seconds > plain.seconds


def test_powersgd_has_no_prediction_without_the_weights_shapes(tmp_path):
    with pytest.raises(Unsupported, match="too old to have the shapes"):
        prediction(tmp_path, "ddp", "powersgd")


@pytest.mark.parametrize(
    ("samples", "first"), [(None, "ddp"), (7000, "ddp (lossy compression fp16)")]
)
def test_advice_puts_it_first_only_once_it_has_reached_the_target(add, tmp_path, samples, first):
    settings = {} if samples else SPEED_RUN
    add("ddp", 2, 15, {"samples_to_target": samples and 6400}, **settings)
    add("ddp", 2, 28, {"samples_to_target": samples}, **settings, **lossy("fp16"))
    made_up.profile(tmp_path, [LAYER], MIB)
    for asked in ({}, {"workers": 4}):
        (entry,) = advice.rankings(stored_runs(tmp_path), advice.question(**asked))
        assert advice.name_of(entry.ranking.choices[0].variant) == first
        assert [it["lossy"] for it in entry.records()] == [bool(samples), not samples]


def test_advice_for_hardware_neither_recommends_nor_suggests_it():
    study = Study(**LENET | {"implementations": "ddp", "workers": 16, "compression": ALL[1:]})
    (found,) = appraise(study, hardware_files.read("t4"), Question(bandwidth=1e7))
    best, *others = hardware_advice.records([found])
    assert (best["lossy"], best["as_studied"]) == (False, False)
    assert [it["compression"] for it in others] == ["powersgd", "fp16", "bf16"]
    assert all(it["samples_per_second"] > best["samples_per_second"] for it in others)


# The search.


@pytest.mark.parametrize(
    ("keys", "searched"),
    [
        ({"target": 0.9}, {None}),
        ({"compression": ["none", "fp16"]}, {None}),
        ({"compression": ["none", "fp16"], "target": 0.9}, {None, "fp16"}),
    ],
)
def test_it_is_searched_only_if_listed_and_with_a_target(keys, searched):
    study = Study(**LENET | keys, implementations="ddp", autotune=True, budget="1h")
    site = describe_site(study.site).replacing(cores_per_node=2)
    space = make_search_plan(study, site).space
    assert {task.config.extra.get("compression") for task in space} == searched


def test_a_lossy_finalist_cannot_crowd_out_an_exact_one():
    ddp = replace(made_up.BASE, implementation="ddp", workers=2)
    exact = Entrant(config=ddp, predicted_rate=100)
    fast = Entrant(config=replace(ddp, **lossy("powersgd")), predicted_rate=900, measured_rate=900)
    tuner = Tuner([exact, fast], margin=0.05)
    assert tuner.promising == [exact]
    assert tuner.finalists() == [fast, exact]
    assert tuner.best_of_each_size() == [exact]
