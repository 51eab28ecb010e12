"""The arithmetic, against sums done by hand and against schedules played out step by step."""

from dataclasses import replace

import made_up
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddlbench.advisor.partition import LayerCost
from ddlbench.advisor.profile import LayerTable, Profile
from ddlbench.advisor.step import predict
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.schedules import Op, one_f_one_b

MIB = 2**20
FREE = dict.fromkeys(["seconds", "seconds_per_byte", "cpu_seconds", "cpu_seconds_per_byte"], 0)


def layer(forward=1.0, backward=2.0, update=0.0, weights=0, kept=0, output=0):
    return LayerCost(forward, backward, update, weights, kept, output)


@pytest.fixture(scope="module")
def profile_of(tmp_path_factory):
    study = tmp_path_factory.mktemp("study")
    made_up.add(study, "pytorch", 1, [1.0])
    return lambda *given, **changes: Profile.load(made_up.profile(study, *given, **changes))


def step(profile, implementation, workers, cuts=(), replicas=None, **settings):
    config = replace(made_up.BASE, implementation=implementation, workers=workers, **settings)
    if cuts:
        config = replace(config, layout="straight")
    layout = Mesh(replicas or ([1] * workers if cuts else [workers]), list(cuts))
    return predict(profile, config, layout)


def test_one_worker_takes_its_passes_its_update_and_its_reading(profile_of):
    profile = profile_of([layer(update=0.25)] * 2, input_seconds={"mnist": 0.01})
    assert step(profile, "pytorch", 1).seconds == pytest.approx(6 + 0.5 + 0.64)
    assert step(profile, "pytorch", 1, checkpoint="always").seconds == pytest.approx(9.14)
    assert step(profile, "pytorch", 1, device="cuda").seconds == pytest.approx(6.5)
    starved = step(profile_of([layer()], input_seconds={"mnist": 1}), "pytorch", 1, device="cuda")
    assert (starved.seconds, starved.limit) == (64, "reading the data (95% of a step)")


def test_layers_are_scaled_to_whole_steps_and_interpolated_between_sizes(profile_of):
    steps = {
        "alone": {"8": [8, 2, 2], "16": [10, 4, 2]},
        "together": {"8": [12, 2, 2], "16": [15, 4, 2]},
        "untuned": {"8": [16, 2, 2]},
    }
    at_8 = [layer(1, 1, 1, kept=8), layer(3, 1, 1, kept=8)]
    at_16 = [layer(1, 2, 1, kept=16), layer(4, 2, 1, kept=16)]
    timed = {8: LayerTable.from_costs(at_8, [0, 0]), 16: LayerTable.from_costs(at_16, [0, 0])}
    profile = Profile(profile_of(at_8, **steps).measured, timed)

    forward = {size: profile.layers(size).forward_seconds.tolist() for size in (2, 8, 12, 16, 64)}
    assert forward == {2: [2, 6], 8: [2, 6], 12: [2, 7], 16: [2, 8], 64: [8, 32]}
    assert [profile.layers(size).activation_bytes[0] for size in (2, 12, 64)] == [2, 12, 64]
    assert profile.layers(64).update_seconds.sum() == 2
    assert profile.layers(8, together=True).forward_seconds.sum() == 12
    assert profile.layers(16, tuned=False).forward_seconds.sum() == 20
    crowded = Profile(replace(profile.measured, oversubscribed=True), timed)
    assert crowded.layers(8, together=True).forward_seconds.sum() == 8


def test_gradients_hide_behind_the_backward_pass_only_if_they_come_early(profile_of):
    heavy = layer(weights=32 * MIB)  # a second on the link; each layer goes back in a second
    late, early = (profile_of(order, 32 * MIB) for order in ([heavy, layer()], [layer(), heavy]))
    for name in ("ddp", "horovod"):
        assert step(early, name, 2, device="cuda").seconds == pytest.approx(3, abs=0.001)
        assert step(late, name, 2, device="cuda").seconds == pytest.approx(4, abs=0.001)
    assert step(early, "horovod", 2).seconds == pytest.approx(3 * 1.15), "its rounds take the CPU"
    assert step(early, "allreduce", 2).seconds == pytest.approx(4)
    assert step(early, "ddp", 2).limit == "compute"
    assert step(late, "ddp", 2).limit == "gradient traffic (25% of a step)"


def test_a_bucket_waits_until_it_is_full_and_horovod_does_not(profile_of):
    small = layer(weights=8 * MIB)
    profile = profile_of([layer(weights=1), small, small, layer(weights=MIB)], 16 * MIB)
    assert step(profile, "ddp", 2).seconds == pytest.approx(6 + 1, abs=0.001)
    assert step(profile, "horovod", 2, device="cuda").seconds == pytest.approx(6, abs=0.001)


def test_traffic_that_needs_the_workers_own_core_is_not_hidden(profile_of):
    cost = FREE | dict.fromkeys(["seconds_per_byte", "cpu_seconds_per_byte"], 1 / (32 * MIB))
    links = {"between": {"all_reduce": cost}}
    profile = profile_of([layer(), layer(weights=32 * MIB)], links=links)
    assert step(profile, "ddp", 2).seconds == pytest.approx(4)


@pytest.mark.parametrize("workers", [2, 3, 8, 256])
def test_a_ring_sends_twice_all_but_a_workers_own_part(profile_of, workers):
    profile = profile_of([layer(update=1, weights=MIB)], MIB)
    ring = 2 * (workers - 1) / workers
    assert step(profile, "allreduce", workers, scaling="weak").seconds == pytest.approx(4 + ring)
    sharded = step(profile, "fsdp", workers, scaling="weak")
    assert sharded.seconds == pytest.approx(3 + 1 / workers + 3 * ring)
    faster = step(profile.with_bandwidth(10 * MIB / 0.95), "allreduce", workers, scaling="weak")
    assert faster.seconds == pytest.approx(4 + ring / 10)


def test_frozen_weights_send_nothing_and_have_no_optimiser_state(profile_of):
    profile = profile_of([layer(weights=99 * MIB), layer(weights=MIB)], MIB, trained_bytes=[0, MIB])
    assert step(profile, "allreduce", 2).seconds == pytest.approx(3 + 1)
    assert step(profile, "pytorch", 1).memory_bytes == (100 + 2 + 99) * MIB


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("ddp", {"backend": "mpi"}, "not timed over mpi"),
        ("ddp", {"compile": True}, "without compile"),
        ("gpipe", {"cuts": [1], "microbatches": 2}, "take turns"),
        ("somebody-elses", {}, "not installed here"),
    ],
)
def test_what_the_profile_cannot_tell_is_not_predicted(profile_of, name, settings, reason):
    with pytest.raises(Unsupported, match=reason):
        step(profile_of([layer(), layer()]), name, 2, **settings)


def test_only_the_links_that_a_run_crosses_count(profile_of):
    speeds = {"within": 1 / MIB, "between": 10 / MIB}
    links = {name: {"all_reduce": FREE | {"seconds_per_byte": s}} for name, s in speeds.items()}
    profile = profile_of([layer(weights=MIB)], links=links)
    assert step(profile, "allreduce", 2, workers_per_node=2).seconds == pytest.approx(2.5)
    assert step(profile, "allreduce", 2, workers_per_node=1).seconds == pytest.approx(11.5)


def played(orders, seconds, wire):
    """When each pass ends, if stages keep their order and a cut carries one message each way."""
    ends, free, links = {}, [0.0] * len(orders), {}
    orders = [list(order) for order in orders]
    while any(orders):
        for stage, order in enumerate(orders):
            while order:
                op, index = order[0]
                source = stage - 1 if op is Op.FORWARD else stage + 1
                ready = 0.0
                if 0 <= source < len(orders):
                    if (source, op, index) not in ends:
                        break
                    ready = max(ends[source, op, index], links.get((source, op), 0))
                    ready = links[source, op] = ready + wire[min(source, stage)]
                free[stage] = max(free[stage], ready) + seconds[stage][op is Op.BACKWARD]
                ends[stage, *order.pop(0)] = free[stage]
    return ends


def alternating(stages, count):
    orders = (one_f_one_b(stage, stages, count, 1, False) for stage in range(stages))
    return [[op for op in order if op[0] in (Op.FORWARD, Op.BACKWARD)] for order in orders]


amount = st.integers(1, 9)
pipelines = st.lists(st.tuples(amount, amount, st.integers(0, 9)), min_size=2, max_size=4)


def pipeline(profile_of, stages, name, count):
    """Each stage's figures are for one micro-batch."""
    profile = profile_of([layer(f * count, b * count, output=w * count) for f, b, w in stages], 1)
    cuts = range(1, len(stages))
    return step(profile, name, len(stages), cuts, microbatches=count if count > 1 else None).seconds


@given(pipelines, st.sampled_from([2, 4, 8]))
def test_gpipe_takes_as_long_as_its_schedule_played_out(profile_of, stages, count):
    order = [(op, index) for op in (Op.FORWARD, Op.BACKWARD) for index in range(count)]
    ends = played([order] * len(stages), stages, [wire for *_, wire in stages])
    assert pipeline(profile_of, stages, "gpipe-dist", count) == pytest.approx(max(ends.values()))


@given(pipelines)
def test_pipedream_keeps_the_pace_of_its_schedule_played_out(profile_of, stages):
    ends = played(alternating(len(stages), 400), stages, [wire for *_, wire in stages])
    pace = (ends[0, Op.BACKWARD, 340] - ends[0, Op.BACKWARD, 100]) / 240
    assert pipeline(profile_of, stages, "pipedream", 1) == pytest.approx(pace, rel=0.02)


@given(pipelines, st.sampled_from([4, 8]))
def test_a_flushed_pipeline_is_near_its_schedule_played_out(profile_of, stages, count):
    ends = played(alternating(len(stages), count), stages, [wire for *_, wire in stages])
    found = pipeline(profile_of, stages, "pipedream-flush", count)
    assert found == pytest.approx(max(ends.values()), rel=0.25)


def test_what_limits_a_pipeline_is_named(profile_of):
    even, uneven = [layer(), layer()], [layer(4, 8), layer()]
    assert step(profile_of(even), "pipedream", 2, [1]).limit == "compute"
    assert step(profile_of(uneven), "pipedream", 2, [1]).limit.startswith("uneven stages")
    drained = step(profile_of(even), "gpipe-dist", 2, [1], microbatches=2)
    assert drained.limit == "filling and draining (33% of a step)"
    wide = profile_of([layer(output=10), layer()], 1)
    assert step(wide, "pipedream", 2, [1]).limit.startswith("activation traffic")
    copied = step(profile_of([layer(2, 4, weights=5), layer()], 1), "pipedream", 3, [1], [2, 1])
    assert (copied.seconds, copied.limit) == (8, "gradient traffic (62% of a step)")


def test_memory_follows_weights_versions_shards_and_passes_in_flight(profile_of):
    def mebibytes(*given, **settings):
        return step(*given, **settings).memory_bytes / MIB

    heavy = profile_of([layer(weights=MIB)] * 100, base_bytes=500 * MIB)
    assert mebibytes(heavy, "pytorch", 1) == 500 + 300 + 1  # weights, gradients and momentum
    assert mebibytes(heavy, "pytorch", 1, optimizer="adamw", device="cuda") == 400 + 1
    assert mebibytes(heavy, "fsdp", 4, device="cuda") == 300 / 4 + 3
    assert mebibytes(heavy, "fsdp", 64) == 500 + 100  # the whole model is built first
    assert mebibytes(heavy, "pipedream", 4, [25, 50, 75], device="cuda") == 25 * (4 + 2) + 1
    wide = profile_of([layer(kept=64 * MIB)] * 4)
    assert mebibytes(wide, "gpipe-dist", 2, [2], microbatches=8) == 128
    assert mebibytes(wide, "pipedream-flush", 2, [2], microbatches=8) == 128 * 2 / 8
    assert mebibytes(wide, "pipedream", 2, [2]) == 128 * 2
    assert mebibytes(wide, "pytorch", 1, accumulation=4) == 256 / 4
    assert not step(profile_of([layer(kept=MIB)], memory_bytes=MIB), "pytorch", 1).fits
