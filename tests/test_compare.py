"""`ddlbench compare`, on records that are made up here."""

import shutil
from dataclasses import replace

import made_up
import numpy as np
import pytest
from helpers import ddlbench
from scipy import stats

from ddlbench.analysis.compare import compare, speed, text
from ddlbench.analysis.compare.judgement import worst
from ddlbench.analysis.statistics import mean_score, welch_difference
from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.options import OPERATIONS
from ddlbench.core.tasks import CollectivesTask, load_task

LOST = {"status": "failed", "reason": "it broke", "samples_per_second": None, "score": None}
DIVERGED = LOST | {"status": "diverged", "reason": "the loss is not finite by step 7"}
MISSED = {"seconds_to_target": None}
#: As in the shipped study collectives-light: 4 bytes to 16 MiB.
SIZES = [4 * 4**power for power in range(12)]


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old"


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new"


def add(folder, results, seed=0, data=None, **settings):
    """A repeat for each result. Its rate is steady, and no launch is in two folders."""
    rates = [100 + repeat / 10 + (folder.name == "new") / 100 for repeat in range(len(results))]
    made_up.add(folder, "ddp", 2, rates, dict(enumerate(results)), **settings)
    for path in folders.plan(folder)["tasks"]:
        task = load_task(folder / path)
        changed = replace(task, seed=seed, data=replace(task.data, **data or {}))
        changed.save(folder)
        (folder / path / "result.json").rename(folder / changed.path / "result.json")
        tasks = [changed.path if it == path else it for it in folders.plan(folder)["tasks"]]
        records.write(folder / "plan.json", {"tasks": tasks})


def scores(*values):
    return [{"score": value} for value in values]


def failures(old, new, threshold=0.05):
    """The verdict and the reason of each measure that does not pass, of the one configuration."""
    (judgements,) = compare(old, new, threshold).judgements.values()
    failed = [it for it in judgements if it.verdict != "pass"]
    return [(it.measure.partition(",")[0], it.verdict, it.why) for it in failed]


def verdicts(old, new, threshold=0.05):
    return {measure: verdict for measure, verdict, _ in failures(old, new, threshold)}


# Throughput, and the state of the runs.


@pytest.mark.parametrize(
    ("rates", "changes", "verdict", "why"),
    [
        ([98, 99, 100], {}, "pass", "[]"),
        ([79, 80, 81], {}, "regression", "20.0% slower"),
        ([94, 97, 100], {}, "inconclusive", "about 11 repeats of each would settle it"),
        ([200], {}, "inconclusive", "one repeat"),
        ([70], {}, "inconclusive", "one repeat"),
        ([10], {}, "regression", "90.0% slower"),
        ([100, 101, 102], {2: LOST}, "regression", "1 of 3 failed: it broke"),
        ([100], {0: LOST | {"status": "unavailable"}}, "regression", "unavailable"),
        ([100, 101, 1], {2: LOST | {"status": "running"}}, "inconclusive", "not finished"),
        ([100, 101, 70], {2: {"environment_id": "f"}}, "inconclusive", "different software"),
        ([79, 80, 81], {1: {"disturbed": "paused"}}, "inconclusive", "disturbed: paused"),
        ([], {}, "regression", "does not have this configuration"),
    ],
)
def test_the_verdicts_on_throughput(old, new, rates, changes, verdict, why):
    made_up.add(old, "ddp", 2, [99, 100, 101])
    made_up.add(new, "ddp", 2, rates, changes)
    assert compare(old, new, 0.05).verdicts == [verdict]
    assert why in str(failures(old, new))


def test_the_command_lists_changes_and_exits_0_only_if_all_pass(old, new):
    upgraded = {"environment": made_up.ENVIRONMENT | {"torch": "3.0"}, "environment_id": "f"}
    made_up.add(old, "ddp", 2, [99, 100, 101])
    made_up.add(new, "ddp", 2, [89, 90, 91], dict.fromkeys(range(3), upgraded))
    done = ddlbench("compare", old, new, "--threshold", "15%")
    assert done.returncode == 0 and "torch 2.9 to 3.0" in done.stdout and "0.900 (" in done.stdout
    assert ddlbench("compare", old, new).returncode == 1
    assert ddlbench("compare", old, new, "--threshold", "5").returncode == 2
    records.write(new / "verdicts/ddp.json", {"implementation": "ddp", "verified": False})
    assert verdicts(old, new, 0.15) == {"verification": "regression"}


def test_cancelled_runs_do_not_excuse_new_failures(old, new):
    stopped = dict.fromkeys(range(3, 10), LOST | {"status": "cancelled"})
    made_up.add(old, "ddp", 2, [99, 100, 101] + [1] * 7, stopped)
    made_up.add(new, "ddp", 2, [100, 101, 102, 1], {3: LOST})
    assert compare(old, new, 0.05).verdicts == ["regression"]


@pytest.mark.parametrize("redone", [0, 1, 4])
def test_launches_that_both_folders_hold_do_not_pass(old, new, redone):
    add(old, [{}] * 5)
    assert compare(old, old, 0.05).verdicts == ["inconclusive"]
    shutil.copytree(old, new)
    for file in sorted(new.glob("runs/*/result.json"))[:redone]:
        records.write(file, records.read(file) | {"ended_at": 1.9e9})
    assert compare(old, new, 0.05).verdicts == ["inconclusive"]
    assert "the very same launches" in str(failures(old, new))


def test_shared_launches_do_not_hide_that_the_others_are_slower(old, new):
    add(old, [{}] * 9)
    shutil.copytree(old, new)
    for rate, file in zip((80, 80.1), sorted(new.glob("runs/*/result.json")), strict=False):
        records.write(file, records.read(file) | {"ended_at": 1.9e9, "samples_per_second": rate})
    assert verdicts(old, new)["throughput"] == "regression"


# Quality.


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        # The seeds differ far more than the threshold, but each does as it did before.
        ([0.6, 0.75, 0.9], [0.6, 0.75, 0.9], None),
        ([0.6, 0.75, 0.9], [0.602, 0.749, 0.899], None),
        ([0.6, 0.75, 0.9], [0.55, 0.701, 0.849], "regression"),
        ([0.75, 0.75, 0.75], [0.79, 0.74, 0.71], "inconclusive"),
        ([0.75, 0.75, 0.75], [0.75, 0.75, 0.1], "regression"),
        ([0.75, 0.76], [0.1, 0.3], "regression"),
        ([0.75], [0.1], "regression"),
        ([0.75], [0.73], "inconclusive"),
        ([0.1, 0.11], [0.75, 0.76], None),
        ([0.75, 0.76], [0.75, None], "regression"),
        # `repeats: auto` gave one of the studies more repeats.
        ([0.9, 0.8], [0.9, 0.8, 0.6, 0.7], None),
        ([0.6, 0.7, 0.9, 0.9], [0.6, 0.7], None),
        ([0.75, 0.76], [0.75, 0.76, 0.75, 0.1], "inconclusive"),
    ],
)
def test_the_verdicts_on_accuracy(old, new, before, after, verdict):
    add(old, scores(*before))
    add(new, scores(*after))
    assert verdicts(old, new).get("accuracy") == verdict


@pytest.mark.parametrize(
    ("metric", "higher_is_better", "good", "bad"),
    [
        ("perplexity", False, 100, 110),
        ("rmse", False, 0.002, 0.02),
        ("f1", True, 0.8, 0.7),
        ("log_likelihood", True, -2.0, -2.2),
        ("errors", False, 0, 3),
    ],
)
def test_each_metric_is_judged_in_its_own_direction(old, new, metric, higher_is_better, good, bad):
    data = {"metric": metric, "higher_is_better": higher_is_better}
    add(old, scores(good, good * 1.01, good * 0.99), data=data)
    add(new, scores(bad, bad * 1.01, bad * 0.99), data=data)
    assert verdicts(old, new) == {metric: "regression"}
    assert verdicts(new, old) == {}


@pytest.mark.parametrize(
    ("after", "verdict"),
    [([0.901, 0.899, 0.9], None), ([0.85, 0.851], "regression"), ([0.95, 0.85], "inconclusive")],
)
def test_scores_of_other_seeds_are_compared_as_two_samples(old, new, after, verdict):
    add(old, scores(0.9, 0.902, 0.898))
    add(new, scores(*after), seed=1)
    assert verdicts(old, new).get("accuracy") == verdict


def test_the_interval_of_a_difference_is_scipys():
    first, second = [1.0, 4.0, 2.5], [0.3, 0.1, 0.2, 0.6, 0.4]
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval(0.999)
    assert welch_difference(first, second, 0.999)[1:] == pytest.approx(expected)


def test_a_collapse_is_a_regression_whatever_else_is_in_doubt(old, new):
    doubts = {0: {"score": 0.1, "disturbed": "paused"}, 1: {"score": 0.1}}
    made_up.add(old, "ddp", 2, [50, 100, 150], dict(enumerate(scores(0.75, 0.7, 0.8))))
    made_up.add(new, "ddp", 2, [160, 60, 1], doubts | {2: LOST | {"status": "running"}})
    done = ddlbench("compare", old, new, "--threshold", "99%")
    assert done.returncode == 1
    assert done.stdout.endswith(
        "Regression in accuracy: ddp on 2 workers, lenet on mnist\n1 configuration: 1 regression.\n"
    )
    assert ddlbench("compare", old, new, "--quality-threshold", "2").returncode == 2


def test_the_quality_threshold_is_a_share_of_the_old_score(old, new):
    add(old, scores(0.5, 0.5))
    add(new, scores(0.48, 0.48))
    assert compare(old, new, 0.05, 0.03).verdicts == ["regression"]
    assert ddlbench("compare", old, new, "--quality-threshold", "5%").returncode == 0


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([{}, {}, {}], [{}, {}, MISSED], "regression"),
        ([{}, {}, {}], [{}, *[LOST | MISSED | {"status": "timeout"}] * 2], "regression"),
        ([{}, MISSED, {}], [{}, MISSED, {}], None),
        ([{}, MISSED, {}], [MISSED, {}, {}], None),
        ([{}, MISSED, {}, {}], [{}, MISSED], None),
        ([{}, {}], [{}, {}, MISSED], "inconclusive"),
        ([{}, {}], [{}, LOST | MISSED | {"status": "pending"}], "inconclusive"),
    ],
)
def test_planned_repeats_are_the_denominator_of_the_target(old, new, before, after, verdict):
    add(old, before)
    add(new, after)
    assert verdicts(old, new).get("reaching the target") == verdict
    (judgements,) = compare(old, new, 0.05).judgements.values()
    assert f"{after.count({})} of {len(after)}" in [it.new for it in judgements]


def test_reaching_the_target_much_later_is_a_regression(old, new):
    add(old, [{"seconds_to_target": seconds} for seconds in (10, 11, 12)])
    add(new, [{"seconds_to_target": seconds} for seconds in (30, 31, 35)])
    assert verdicts(old, new) == {"time to target": "regression"}


def test_reaching_the_target_later_in_every_repeat_cannot_pass(old, new):
    add(old, [{"seconds_to_target": 0.71}] * 3)
    add(new, [{"seconds_to_target": seconds} for seconds in (1.0, 1.3, 0.9)])
    assert verdicts(old, new) == {"time to target": "inconclusive"}


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([{}, {}, {}], [{}, {}, DIVERGED], "regression"),
        ([{}, {}, LOST], [{}, {}, DIVERGED], "regression"),
        ([{}, {}, DIVERGED, {}], [{}, {}, DIVERGED], None),
    ],
)
def test_only_new_divergence_is_a_regression(old, new, before, after, verdict):
    add(old, before)
    add(new, after)
    assert verdicts(old, new).get("divergence") == verdict


# Inference.


def latencies(p50, p99):
    return [
        {"latency_p50_seconds": p50 * noise, "latency_p99_seconds": p99 * noise}
        for noise in (0.99, 1, 1.01)
    ]


@pytest.mark.parametrize(
    ("p50", "p99", "expected"),
    [
        (0.005, 0.01, {}),
        (0.012, 0.02, {"median latency": "regression"}),
        (0.01, 0.03, {"p99 latency": "regression"}),
    ],
)
def test_latency_is_judged_although_throughput_holds(old, new, p50, p99, expected):
    settings = {"phase": "inference", "epochs": None, "target": None}
    add(old, latencies(0.01, 0.02), **settings)
    add(new, latencies(p50, p99), **settings)
    assert verdicts(old, new) == expected


@pytest.mark.parametrize(
    ("tails", "expected"),
    [([0.03, 0.04, 0.2], {"p99 latency": "inconclusive"}), ([0.02, 0.02, 0.2], {})],
)
def test_a_noisy_tail_counts_only_if_every_repeat_is_much_slower(old, new, tails, expected):
    add(old, latencies(0.01, 0.02))
    add(new, [{"latency_p50_seconds": 0.009, "latency_p99_seconds": tail} for tail in tails])
    assert verdicts(old, new) == expected


# Collectives.


def launches(generator, count, noise, slowdown=lambda operation, size: 1):
    """Each launch has noise of its own for all of its timings, and as much again for each one."""
    return [
        {
            operation: {
                size: (1e-4 + size / 1e9)
                * slowdown(operation, size)
                * of_launch
                * generator.lognormal(0, noise)
                for size in SIZES
            }
            for operation in OPERATIONS
        }
        for of_launch in generator.lognormal(0, noise, count)
    ]


def add_collectives(folder, timed):
    config = replace(made_up.BASE, implementation="distributed", workers=2, phase="collectives")
    paths = []
    for repeat, launch in enumerate(timed):
        task = CollectivesTask(config=config, site="local", processes=2, repeat=repeat)
        task.save(folders.claim(folder))
        measurements = [
            {"collective": operation, "bytes": size, "seconds": seconds}
            for operation, by_size in launch.items()
            for size, seconds in by_size.items()
        ]
        result = {"status": "ok", "ended_at": 1.8e9, "measurements": measurements}
        records.write(folder / task.path / "result.json", result)
        paths.append(task.path)
    records.write(folder / "plan.json", {"tasks": paths})


@pytest.mark.parametrize(
    ("slower_sizes", "expected"),
    [
        ([], {}),
        (SIZES[:7], {"broadcast latency": "regression"}),
        (SIZES[-1:], {"broadcast bandwidth": "regression"}),
        ([2**16], {"broadcast of 64 KiB": "regression"}),
    ],
)
def test_each_collective_is_judged_by_latency_and_bandwidth(old, new, slower_sizes, expected):
    def slowdown(operation, size):
        return 1.5 if operation == "broadcast" and size in slower_sizes else 1

    generator = np.random.default_rng(0)
    add_collectives(old, launches(generator, 3, 0.005))
    add_collectives(new, launches(generator, 4, 0.005, slowdown))
    assert verdicts(old, new) == expected
    assert max(map(len, text.lines(compare(old, new, 0.05)))) <= 80


def test_a_collective_that_is_no_longer_timed_is_a_regression(old, new):
    generator = np.random.default_rng(0)
    add_collectives(old, launches(generator, 3, 0.005))
    add_collectives(new, [it | {"all-gather": {}} for it in launches(generator, 3, 0.005)])
    assert verdicts(old, new) == {"all-gather": "regression"}


def shares_of_verdicts(noise, repeats, slowdown=lambda operation, size: 1, trials=100):
    generator = np.random.default_rng(1)
    outcomes = []
    for _ in range(trials):
        before = launches(generator, repeats[0], noise)
        after = launches(generator, repeats[1], noise, slowdown)
        outcomes.append(worst(speed.of_collectives(before, after, 0.05, 1)))
    return {verdict: outcomes.count(verdict) / trials for verdict in set(outcomes)}


@pytest.mark.parametrize("repeats", [(3, 3), (2, 6)])
def test_sixty_noisy_timings_seldom_make_a_false_regression(repeats):
    assert shares_of_verdicts(0.15, repeats).get("regression", 0) <= 0.05


def test_steady_collectives_pass_and_a_slower_one_does_not():
    def slowdown(operation, size):
        return 1.3 if operation == "all-reduce" else 1

    assert shares_of_verdicts(0.01, (5, 5), trials=40)["pass"] >= 0.9
    assert shares_of_verdicts(0.01, (5, 5), slowdown, trials=40) == {"regression": 1}


def test_long_names_and_reasons_fit_a_terminal(old, new):
    model = f"/{'long/' * 30}net.py:factory"
    add(old, [{}, {}, {}], model=model)
    add(new, [{}, {}, LOST | {"reason": "a long story " * 30}], model=model)
    lines = list(text.lines(compare(old, new, 0.05)))
    assert max(map(len, lines)) <= 80 and "1 of 3 failed" in "".join(lines)


def test_the_interval_of_a_perplexity_does_not_go_below_one():
    assert mean_score([20, 30], "perplexity") == pytest.approx((25, 1, 88.531), abs=1e-3)
