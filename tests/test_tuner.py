"""The choices of a search, from predictions and measurements that are made up here."""

from dataclasses import replace

import made_up

from ddlbench.advisor.tuner import REFUSED, Entrant, Tuner

GIB = 2**30


def entrant(name, predicted=None, measured=None, *, workers=2, gib=None, **settings):
    facts = {key: settings.pop(key) for key in ("problem", "may_fit") if key in settings}
    settings = {"target": None, "epochs": None, "steps": 20} | settings
    config = replace(made_up.BASE, implementation=name, workers=workers, **settings)
    return Entrant(
        config=config,
        predicted_rate=predicted,
        predicted_bytes=gib and gib * GIB,
        measured_rate=measured,
        **facts,
    )


def pipeline(name, predicted=None, measured=None, **settings):
    return entrant(name, predicted, measured, layout="straight", **{"microbatches": 4} | settings)


def tuner(*entrants):
    return Tuner(entrants, margin=0.05)


def test_the_first_trials_are_the_best_of_each_cost_model_and_the_plainest_of_equals():
    plain, accumulating = entrant("ddp", 100), entrant("ddp", 101, accumulation=2)
    wrapped, sharded = entrant("lightning", 100), entrant("fsdp", 80)
    cut, slow = pipeline("gpipe-dist", 120), entrant("horovod", 70)
    chosen = tuner(plain, accumulating, wrapped, sharded, cut, slow).next_trials()
    assert chosen == [cut, plain, sharded]


def test_what_cannot_beat_the_best_measurement_is_not_tried():
    best = entrant("ddp", 100, 100)
    near, far = entrant("horovod", 90), entrant("fsdp", 80)
    twin, accumulating = entrant("lightning", 100), entrant("ddp", 99, accumulation=2)
    search = tuner(best, near, far, twin, accumulating)
    assert search.promising == [near]
    assert search.why_not_tried(far) == "it is predicted to be too slow to win"
    assert search.why_not_tried(twin).startswith("one like it fits")


def test_a_prediction_that_proves_far_too_high_takes_its_relatives_with_it():
    tried, sibling = pipeline("gpipe-dist", 300, 90), pipeline("gpipe-dist", 280, microbatches=8)
    sound, untried = entrant("ddp", 100, 100), entrant("horovod", 95)
    assert tuner(tried, sibling, sound, untried).promising == [untried]


def test_fewer_workers_only_have_to_be_equal():
    large = entrant("ddp", 100, 100, workers=8)
    assert tuner(large, entrant("fsdp", 80, workers=4)).promising
    assert not tuner(large, entrant("fsdp", 80, workers=8)).promising


def test_running_out_of_memory_rules_out_what_needs_as_much_and_then_tries_the_leanest():
    exhausted = entrant("ddp", 100, gib=30, problem="out_of_memory")
    as_large, huge = (
        entrant("horovod", 100, gib=31),
        entrant("allreduce", 99, gib=40, accumulation=4),
    )
    lean, leaner = (entrant("ddp", 99 - it, gib=30 - it, accumulation=it) for it in (2, 4))
    search = tuner(exhausted, as_large, huge, lean, leaner)
    assert search.next_trials() == [leaner]
    for ruled_out in (as_large, huge):
        assert "as much memory" in search.why_not_tried(ruled_out)

    leaner.problem = "out_of_memory"
    sharded = entrant("fsdp", 70, gib=12)
    assert tuner(exhausted, as_large, huge, lean, leaner, sharded).promising == [sharded]


def test_if_nothing_is_predicted_to_fit_only_the_leanest_is_tried():
    large, lean = (
        entrant("ddp", 100, gib=90, may_fit=False),
        entrant("fsdp", 70, gib=50, may_fit=False),
    )
    assert tuner(large, lean).next_trials() == [lean]
    lean.problem = "out_of_memory"
    assert tuner(large, lean).next_trials() == tuner(large, lean).finalists() == []


def test_without_predictions_each_way_of_splitting_gets_one_trial():
    plain, accumulating, sharded = entrant("ddp"), entrant("ddp", accumulation=2), entrant("fsdp")
    assert tuner(plain, accumulating, sharded).next_trials() == [plain, sharded]
    plain.measured_rate = sharded.measured_rate = 100
    assert tuner(plain, accumulating, sharded).next_trials() == []


def test_a_model_that_fails_everywhere_is_given_up():
    failed = [
        entrant(name, 100, problem="failed") for name in ("ddp", "fsdp", "horovod", "allreduce")
    ]
    untried = entrant("deepspeed", 100)
    assert tuner(*failed[:3], untried).promising == [untried]
    assert tuner(*failed, untried).why_not_tried(untried) == "the first 4 configurations all failed"


def test_the_finalists_are_those_close_to_the_best_and_at_least_two():
    best, close = entrant("ddp", 90, 100), entrant("horovod", 100, 92)
    far, incorrect = (
        entrant("fsdp", 99, 60),
        entrant("allreduce", 99, 200, problem="failed verification"),
    )
    assert tuner(far, close, best, incorrect).finalists() == [best, close]
    assert tuner(far, best, incorrect).finalists() == [best, far]


def test_a_fast_stale_schedule_puts_no_synchronous_one_out_of_a_race_to_a_target():
    race = {"target": 0.9, "epochs": 3, "steps": None}
    stale, slow_stale = (
        pipeline("pipedream", 300, 300, **race),
        pipeline("pipedream-2bw", 60, **race),
    )
    measured, untried = entrant("ddp", 100, 100, **race), entrant("horovod", 100, **race)
    search = tuner(stale, slow_stale, measured, untried)
    assert search.promising == [untried]
    assert search.finalists() == [stale, measured]


def test_a_refused_job_rules_out_its_size_and_says_nothing_of_its_implementation():
    refused = [
        entrant("ddp", 200, workers=4, accumulation=it, problem=REFUSED) for it in (1, 2, 4, 8)
    ]
    same_size, smaller = entrant("fsdp", 190, workers=4), entrant("ddp", 100)
    search = tuner(*refused, same_size, smaller)
    assert "would not run a job of its size" in search.why_not_tried(same_size)
    assert search.next_trials() == [smaller]
    measured = entrant("horovod", 180, 180, workers=4)
    search = tuner(*refused, measured, measured_smaller := entrant("ddp", 100, 100))
    assert search.finalists() == search.best_of_each_size() == [measured_smaller]
