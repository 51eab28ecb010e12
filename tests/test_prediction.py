"""The cost models, against sums done by hand and against schedules played out step by step."""

from dataclasses import replace
from typing import NamedTuple

import made_up
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddlbench.advisor import measurements
from ddlbench.advisor.launches import Forecast
from ddlbench.advisor.partition import LayerCost
from ddlbench.advisor.profile import LayerTable, Profile
from ddlbench.advisor.step import predict
from ddlbench.analysis.results import stored_runs
from ddlbench.core import records
from ddlbench.core.errors import Unsupported
from ddlbench.core.mesh import Mesh
from ddlbench.core.schedules import Op, one_f_one_b
from ddlbench.core.tasks import (
    CollectivesTask,
    MemoryTask,
    ProfileTask,
    TraceTask,
    VerifyTask,
    recast,
)
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

MIB = 2**20


def layer(forward=1.0, backward=2.0, update=0.0, weights=0, kept=0, output=0):
    """The figures are for the whole batch of 64 samples."""
    return LayerCost(forward, backward, update, weights, kept, output)


@pytest.fixture(scope="module")
def profile_of(tmp_path_factory):
    study = tmp_path_factory.mktemp("study")
    made_up.add(study, "pytorch", 1, [1.0])
    return lambda *arguments, **changes: Profile.load(made_up.profile(study, *arguments, **changes))


def step(profile, implementation, workers, cuts=(), replicas=None, **settings):
    """The prediction. Like a mesh that is rebuilt from a result, its mesh has no shards."""
    config = replace(made_up.BASE, implementation=implementation, workers=workers, **settings)
    if not cuts:
        return predict(profile, config, Mesh([workers]))
    mesh = Mesh(replicas or [1] * workers, list(cuts))
    return predict(profile, replace(config, layout=mesh.name), mesh)


# The profile.


def test_one_worker_takes_its_passes_its_update_and_its_reading(profile_of):
    profile = profile_of([layer(update=0.25)] * 2, input_seconds={"mnist": 0.01})
    assert step(profile, "pytorch", 1).seconds == pytest.approx(6 + 0.5 + 0.64)
    assert step(profile, "pytorch", 1, checkpoint="always").seconds == pytest.approx(9.14)
    assert step(profile, "pytorch", 1, device="cuda").seconds == pytest.approx(6.5)
    starved = step(profile_of([layer()], input_seconds={"mnist": 1}), "pytorch", 1, device="cuda")
    assert (starved.seconds, starved.limit) == (64, "reading the data (95% of a step)")


@pytest.mark.parametrize(
    ("reader", "implementation", "replicas", "per_node", "seconds"),
    [
        ("rank", "pipedream", [1, 1, 1, 1], 4, 6400),
        ("files", "ddp", [4], 2, 1600),
        ("files", "pipedream", [1, 1, 1, 1], 4, 1600),
        ("files", "pipedream", [1, 1, 1, 1], 2, 3200),
        ("files", "pipedream", [3, 1], 2, 6400 / 3),
        ("samples", "pipedream", [1, 1, 1, 1], 4, 3200),
        ("samples", "pipedream", [3, 1], 4, 6400),
        ("samples", "gpipe", [1, 1, 1, 1], 4, 1600),
        ("whole batches", "ddp", [4], 4, 6400),
        ("whole batches", "gpipe", [1, 1, 1, 1], 4, 3200),
    ],
)
def test_slow_data_is_read_on_the_cores_that_a_run_would_get(
    profile_of, reader, implementation, replicas, per_node, seconds
):
    """One worker needs 6,400 seconds for a batch."""
    reading = {"input_seconds": {"mnist": 100}, "input_paths": {"mnist": {"reader": reader}}}
    profile = profile_of([layer()] * 4, **reading)
    links = profile.measured.links
    links["within"] = links["between"]
    settings = {"device": "cuda", "workers_per_node": per_node}
    prediction = step(profile, implementation, 4, range(1, len(replicas)), replicas, **settings)
    assert prediction.seconds == pytest.approx(seconds)


def test_data_that_tuning_keeps_on_a_gpu_counts_in_its_memory(profile_of):
    profile = profile_of([layer()], input_paths={"mnist": {"resident_bytes": 48 * MIB}})
    assert step(profile, "pytorch", 1, device="cuda").held_bytes == 48 * MIB
    assert step(profile, "pytorch", 1, device="cuda", tuned=False).held_bytes == 0


def test_a_released_profile_still_has_the_reading_time_of_synthetic_data(profile_of):
    stored = {"mnist (noise)": 0.25, "mnist (jpeg)": 0.5, "mnist (noise, length 35)": 1}
    profile = profile_of([layer()], input_seconds=stored)
    assert step(profile, "pytorch", 1, synthetic="noise").seconds == 3 + 16
    assert step(profile, "pytorch", 1, synthetic="jpeg").seconds == 3 + 32
    assert step(profile, "pytorch", 1, synthetic="noise", sequence_length=35).seconds == 3 + 64


def test_measurements_are_written_as_they_were_read_and_damage_is_noticed(tmp_path):
    made_up.add(tmp_path, "pytorch", 1, [1.0])
    task_folder = made_up.profile(tmp_path, [layer(weights=5), layer()])
    stored = records.read(task_folder / "costs.json")
    measurements.write_measurements(task_folder, measurements.read_measurements(task_folder))
    assert records.read(task_folder / "costs.json") == stored

    for damage in ({"links": {"between": {"exchange": {}}}}, {"alone": {"64": [1]}}):
        records.write(task_folder / "costs.json", stored | damage)
        assert Profile.load(task_folder) is None
    records.write(task_folder / "costs.json", stored)
    records.write(task_folder / "layers-32.json", {"layers": [{"name": "first"}]})
    assert Profile.load(task_folder) is None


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


def test_an_implementation_gains_only_from_the_tuning_that_it_can_use(profile_of):
    # Without tuning, the passes take 3 s longer and the update 0.5 s.
    profile = profile_of([layer(update=1)], untuned={"64": [2, 4, 1.5]})
    assert step(profile, "ddp", 1).seconds == 4
    assert step(profile, "fsdp", 1, optimizer="adamw").seconds == 4 + 3
    assert step(profile, "fsdp", 1, optimizer="sgd").seconds == 4 + 3 + 0.5


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("ddp", {"backend": "mpi"}, "not timed over mpi"),
        ("ddp", {"compile": True}, "without compile"),
        ("replicas", {"phase": "inference"}, "only training"),
        ("gpipe", {"cuts": [1], "microbatches": 2}, "take turns"),
        ("ddp", {"workers_per_node": 2}, "no link within a node"),
    ],
)
def test_what_the_profile_cannot_tell_is_not_predicted(profile_of, name, settings, reason):
    with pytest.raises(Unsupported, match=reason):
        step(profile_of([layer(weights=1), layer()]), name, 2, **settings)


def test_every_trainer_on_torch_is_predicted_and_sends_nothing_on_one_worker(profile_of):
    profile = profile_of([layer(update=1, weights=MIB)], links={})
    for name, description in IMPLEMENTATIONS.items():
        if description.trains and description.runs_on_torch:
            layout = "straight" if description.is_pipeline else None
            assert step(profile, name, 1, layout=layout).seconds == 4, name


def test_a_tied_weight_counts_once_and_costs_a_pipeline_an_all_reduce(profile_of):
    tied = profile_of([layer(weights=8 * MIB)] * 2, tied_bytes=[0, 8 * MIB])
    once = profile_of([layer(weights=8 * MIB), layer()])
    assert step(tied, "allreduce", 2) == step(once, "allreduce", 2)

    apart = profile_of([layer(weights=8 * MIB)] * 2)
    flush = [step(it, "pipedream-flush", 2, cuts=[1], microbatches=2) for it in (tied, apart)]
    all_reduce = tied.transfer("all_reduce", 8 * MIB, range(2), replace(made_up.BASE, workers=2))
    assert flush[0].seconds - flush[1].seconds == pytest.approx(all_reduce.seconds)
    with pytest.raises(Unsupported, match="tied weights"):
        step(tied, "pipedream", 2, cuts=[1])


# Data parallelism.


def test_gradients_hide_behind_the_backward_pass_only_if_they_come_early(profile_of):
    # The heavy layer takes a second on the link, and each layer's backward pass takes a second.
    heavy = layer(weights=32 * MIB)
    late = profile_of([heavy, layer()], 32 * MIB)
    early = profile_of([layer(), heavy], 32 * MIB)
    for name in ("ddp", "horovod"):
        assert step(early, name, 2, device="cuda").seconds == pytest.approx(3, abs=0.001)
        assert step(late, name, 2, device="cuda").seconds == pytest.approx(4, abs=0.001)
    assert step(early, "horovod", 2).seconds == pytest.approx(3 * 1.15), "its cycles take the CPU"
    assert step(early, "allreduce", 2).seconds == pytest.approx(4)
    assert step(early, "ddp", 2).limit == "compute"
    assert step(late, "ddp", 2).limit == "gradient traffic (25% of a step)"


def test_a_bucket_waits_until_it_is_full_and_horovod_does_not(profile_of):
    small = layer(weights=8 * MIB)
    profile = profile_of([layer(weights=1), small, small, layer(weights=MIB)], 16 * MIB)
    assert step(profile, "ddp", 2).seconds == pytest.approx(6 + 1, abs=0.001)
    assert step(profile, "horovod", 2, device="cuda").seconds == pytest.approx(6, abs=0.001)


def test_traffic_that_needs_the_workers_own_core_is_not_hidden(profile_of):
    links = {"between": made_up.link(32 * MIB, cpu_share=1)}
    profile = profile_of([layer(), layer(weights=32 * MIB)], links=links)
    assert step(profile, "ddp", 2).seconds == pytest.approx(4)


def ring_all_reduce_seconds(workers, size, bytes_per_second, latency):
    """Pass chunks around a ring until every worker has every worker's share of every chunk."""
    summed = [[{worker} for _ in range(workers)] for worker in range(workers)]
    rounds = 0
    while any(len(chunk) < workers for chunks in summed for chunk in chunks):
        messages = [set(summed[sender][(sender - rounds) % workers]) for sender in range(workers)]
        for sender, message in enumerate(messages):
            summed[(sender + 1) % workers][(sender - rounds) % workers] |= message
        rounds += 1
    return rounds * (latency + size / workers / bytes_per_second)


@pytest.mark.parametrize("workers", [3, 8, 20])
def test_an_all_reduce_timed_on_two_workers_predicts_a_larger_ring(profile_of, workers):
    latency_of_two = ring_all_reduce_seconds(2, 0, MIB, latency=0.01)
    links = {"between": made_up.link(MIB, latency=latency_of_two)}
    profile = profile_of([layer(weights=MIB)], links=links)
    sending = ring_all_reduce_seconds(workers, MIB, MIB, latency=0.01)
    assert step(profile, "allreduce", workers, scaling="weak").seconds == pytest.approx(3 + sending)

    # A supposed link keeps the measured latency, and 95% of its rate is data.
    faster = step(profile.with_bandwidth(10 * MIB), "allreduce", workers, scaling="weak")
    sending = ring_all_reduce_seconds(workers, MIB, 9.5 * MIB, latency=0.01)
    assert faster.seconds == pytest.approx(3 + sending)


def test_a_supposed_link_is_no_faster_than_the_cpu_can_feed_it(profile_of):
    links = {"between": made_up.link(MIB, cpu_share=0.25)}
    profile = profile_of([layer(weights=MIB)], links=links).with_bandwidth(1000 * MIB)
    assert step(profile, "allreduce", 2).seconds == pytest.approx(1.5 + 0.25)


def test_frozen_weights_send_nothing_and_have_no_optimiser_state(profile_of):
    profile = profile_of([layer(weights=99 * MIB), layer(weights=MIB)], MIB, trained_bytes=[0, MIB])
    assert step(profile, "allreduce", 2).seconds == pytest.approx(3 + 1)
    assert step(profile, "pytorch", 1).memory_bytes == (100 + 2 + 99) * MIB


def test_only_the_links_that_a_run_crosses_count(profile_of):
    links = {"within": made_up.link(MIB), "between": made_up.link(MIB / 10)}
    profile = profile_of([layer(weights=MIB)], links=links)
    assert step(profile, "allreduce", 2, workers_per_node=2).seconds == pytest.approx(2.5)
    assert step(profile, "allreduce", 2, workers_per_node=1).seconds == pytest.approx(11.5)


# Steps in which nothing is free, worked out by hand.


@pytest.fixture(scope="module")
def costly(profile_of):
    """Two layers, with 30 MiB and then 10 MiB of weights. The first has an output of 10 MiB.

    On 64 samples, each takes 1 s forward, 2 s backward and 0.5 s to update. Between nodes, a
    message takes 0.1 s plus 0.1 s per MiB, and half of that is CPU time. Within a node it takes a
    tenth as long. Copying takes 0.01 s per MiB, which is 0.4 s for the whole model.
    """
    layers = [
        layer(update=0.5, weights=30 * MIB, output=10 * MIB),
        layer(update=0.5, weights=10 * MIB),
    ]
    links = {
        "between": made_up.link(10 * MIB, latency=0.1, cpu_share=0.5),
        "within": made_up.link(100 * MIB, latency=0.01, cpu_share=0.5),
    }
    return profile_of(layers, links=links, copy_seconds_per_byte=0.01 / MIB)


@pytest.mark.parametrize(
    ("name", "workers", "settings", "seconds"),
    [
        # Compute takes 7 s. Two messages take 4.2 s, and dividing the gradients 0.4 s.
        ("allreduce", 2, {}, 11.6),
        # On a GPU, adding a second pass's gradients to the first's takes a copy and a half.
        ("allreduce", 2, {"device": "cuda", "accumulation": 2}, 11.6 + 0.6),
        # Four workers send 1.5 times the bytes, in 3 hops on the CPU and 2 with NCCL.
        ("allreduce", 4, {}, 7 + 6 + 0.6 + 0.4),
        ("allreduce", 4, {"device": "cuda"}, 7 + 6 + 0.4 + 0.4),
        # The last layer's gradient is in its bucket at 4.1 s. Sending it takes 0.55 s of the CPU,
        # so the first layer's is in its bucket at 6.95 s, and has arrived at 10.05 s.
        ("ddp", 2, {}, 10.05 + 1),
        ("lightning", 2, {}, 10.05 + 1),
        # Passes take 15% longer and copies twice as long, so those three times become 4.8 s,
        # 8.25 s and 11.35 s. Half a cycle passes before the last gradient is noticed.
        ("horovod", 2, {}, 11.35 + 0.0005 + 1),
        # 40 MiB are counted as 3.1 buckets, which take 4.31 s. Three copies take 1.2 s.
        ("deepspeed", 2, {"zero_stage": 0}, 7 + 4.31 + 1.2),
        # The update is halved. Five copies take 2 s, and the weights are gathered afterwards.
        ("deepspeed", 2, {"zero_stage": 1}, 6.5 + 6.31 + 4.31),
        ("deepspeed", 2, {"zero_stage": 1, "accumulation": 2}, 6.5 + 6.31 + 4.31),
        # Stage 2 reduces the gradients after each pass.
        ("deepspeed", 2, {"zero_stage": 2, "accumulation": 2}, 6.5 + 6.31 + 6.31 + 4.31),
        # Three units are gathered in 4.3 s, two of them again in 4.2 s, and all are scattered in
        # 4.3 s. Five copies take 2 s.
        ("fsdp", 2, {}, 6.5 + 12.8 + 2),
        ("deepspeed", 2, {"zero_stage": 3}, 6.5 + 12.8 + 2),
        ("fsdp", 2, {"accumulation": 2}, 6.5 + 2 * (12.8 + 2)),
        # On a GPU, the 6 s of passes hide as much of that traffic.
        ("fsdp", 2, {"device": "cuda"}, 6.5 + 6.8 + 2),
        # Within a node that traffic takes 1.28 s. Summing between the two nodes takes 4.3 s.
        ("fsdp", 4, {"workers_per_node": 2, "sharding": "node"}, 6.5 + 1.28 + 4.3 + 2),
    ],
)
def test_data_parallel_steps_worked_out_by_hand(costly, name, workers, settings, seconds):
    prediction = step(costly, name, workers, scaling="weak", **settings)
    assert prediction.seconds == pytest.approx(seconds, rel=4e-5)


@pytest.mark.parametrize(
    ("name", "replicas", "microbatches", "seconds"),
    [
        # The cut takes 1.1 s each way, and 0.55 s of each stage's CPU. The first stage also takes
        # 0.3 s to stash its weights. The stages work for 4.35 s and 4.05 s, so a round trip takes
        # 10.6 s, and two batches are on their way at once.
        ("pipedream", [1, 1], None, 5.3),
        # The first stage has 1.5 s of passes, 0.5 s of update, 0.3 s of stashing and 0.3 s for
        # its half of the cut. Its all-reduce takes 3.1 s, and flattening and copying back 0.6 s.
        ("pipedream", [2, 1], None, 6.3),
        # A micro-batch takes 0.6 s to cross the cut. Both stages stash, and work for 2.2 s and
        # 2.1 s per micro-batch. The two micro-batches make their round trips side by side.
        ("pipedream-2bw", [1, 1], 2, 2.2 + 0.6 + 2.1 + 0.6),
        # With the cut's CPU time, a pass takes 0.65 s forward and 1.15 s backward. The last
        # forward pass ends at 2.55 s, and the last backward pass 4.05 s later.
        ("gpipe-dist", [1, 1], 2, 2.55 + 4.05 + 0.5),
    ],
)
def test_pipeline_steps_worked_out_by_hand(costly, name, replicas, microbatches, seconds):
    prediction = step(costly, name, sum(replicas), [1], replicas, microbatches=microbatches)
    assert prediction.seconds == pytest.approx(seconds)


def test_each_loss_is_put_down_to_its_cause(costly):
    losses = step(costly, "fsdp", 2, scaling="weak").losses
    assert {cause: seconds for cause, seconds in losses.items() if seconds} == pytest.approx(
        {
            "the optimiser's step": 0.5,
            "gathering weights": 4.3 + 4.2 + 1.2,
            "gradient traffic": 4.3 + 0.8,
        }
    )


# Pipelines, against their schedules played out.


class Stage(NamedTuple):
    """The seconds of one micro-batch. `wire` is its time across the cut after this stage."""

    forward: int
    backward: int
    wire: int


pass_seconds = st.integers(1, 9)
pipelines = st.lists(
    st.builds(Stage, pass_seconds, pass_seconds, st.integers(0, 9)), min_size=2, max_size=4
)


def play(stages, orders, waits_for_sends=False):
    """When each pass ends, by (stage, operation, micro-batch).

    Each stage keeps to its order, and a cut carries one message at a time in each direction.
    """
    ends = {}
    stage_free_at = [0.0] * len(stages)
    link_free_at = {}
    orders = [list(order) for order in orders]
    while any(orders):
        for index, (stage, order) in enumerate(zip(stages, orders, strict=True)):
            while order:
                op, microbatch = order[0]
                source = index - 1 if op is Op.FORWARD else index + 1
                arrival = 0.0
                if 0 <= source < len(stages):
                    if (source, op, microbatch) not in ends:
                        break
                    departure = max(ends[source, op, microbatch], link_free_at.get((source, op), 0))
                    arrival = departure + stages[min(source, index)].wire
                    link_free_at[source, op] = arrival
                seconds = stage.forward if op is Op.FORWARD else stage.backward
                stage_free_at[index] = max(stage_free_at[index], arrival) + seconds
                ends[index, op, microbatch] = stage_free_at[index]
                cut = index if op is Op.FORWARD else index - 1
                if waits_for_sends and 0 <= cut < len(stages) - 1:
                    stage_free_at[index] += stages[cut].wire
                order.pop(0)
    return ends


def play_one_f_one_b(stages, microbatches, waits_for_sends=False):
    orders = []
    for index in range(len(stages)):
        operations = one_f_one_b(index, len(stages), microbatches, 1, strict=False)
        orders.append([(op, n) for op, n in operations if op in (Op.FORWARD, Op.BACKWARD)])
    return play(stages, orders, waits_for_sends)


def predicted_seconds(profile_of, stages, name, microbatches):
    count = microbatches or 1
    layers = [layer(s.forward * count, s.backward * count, output=s.wire * count) for s in stages]
    # Within a node, each cut has a link of its own.
    profile = profile_of(layers, links={"within": made_up.link(1)})
    settings = {"microbatches": microbatches, "workers_per_node": len(stages)}
    return step(profile, name, len(stages), range(1, len(stages)), **settings).seconds


@given(pipelines, st.sampled_from([2, 4, 8]))
def test_gpipe_takes_as_long_as_its_schedule_played_out(profile_of, stages, microbatches):
    order = [(op, index) for op in (Op.FORWARD, Op.BACKWARD) for index in range(microbatches)]
    ends = play(stages, [order] * len(stages))
    seconds = predicted_seconds(profile_of, stages, "gpipe-dist", microbatches)
    assert seconds == pytest.approx(max(ends.values()))


@given(pipelines)
def test_pipedream_keeps_the_pace_of_its_schedule_played_out(profile_of, stages):
    ends = play_one_f_one_b(stages, 400)
    pace = (ends[0, Op.BACKWARD, 340] - ends[0, Op.BACKWARD, 100]) / 240
    assert predicted_seconds(profile_of, stages, "pipedream", None) == pytest.approx(pace, rel=0.02)


@given(pipelines, st.sampled_from([4, 8]))
def test_a_flushed_pipeline_is_near_its_schedule_played_out(profile_of, stages, microbatches):
    ends = play_one_f_one_b(stages, microbatches, waits_for_sends=True)
    seconds = predicted_seconds(profile_of, stages, "pipedream-flush", microbatches)
    assert seconds == pytest.approx(max(ends.values()), rel=0.25)


def test_what_limits_a_pipeline_is_named(profile_of):
    even = profile_of([layer(), layer()])
    assert step(even, "pipedream", 2, [1]).limit == "compute"
    drained = step(even, "gpipe-dist", 2, [1], microbatches=2)
    assert drained.limit == "filling and draining (33% of a step)"
    uneven = profile_of([layer(4, 8), layer()])
    assert step(uneven, "pipedream", 2, [1]).limit.startswith("uneven stages")
    wide = profile_of([layer(output=10), layer()], 1)
    assert step(wide, "pipedream", 2, [1]).limit.startswith("activation traffic")
    heavy = profile_of([layer(2, 4, weights=5), layer()], 1)
    replicated = step(heavy, "pipedream", 3, [1], [2, 1])
    assert (replicated.seconds, replicated.limit) == (8, "gradient traffic (62% of a step)")
    starved = profile_of([layer(), layer()], input_seconds={"mnist": 3 / 64})
    assert step(starved, "pipedream", 2, [1]).limit == "reading the data (50% of a step)"


# Memory.


def mebibytes(*arguments, **settings):
    return step(*arguments, **settings).held_bytes / MIB


@pytest.mark.parametrize(
    ("name", "settings", "weights", "momentum", "gradients", "buffers"),
    [
        ("allreduce", {}, 100, 100, 100, 0),
        ("ddp", {"tuned": False}, 100, 100, 100, 100),
        ("ddp", {"accumulation": 2}, 100, 100, 100, 100),
        # With tuning, the gradients are views of the buckets.
        ("ddp", {}, 100, 100, 0, 100),
        ("horovod", {}, 100, 100, 100, 100),
        ("deepspeed", {"zero_stage": 0}, 100, 100, 100, 100),
        ("deepspeed", {"zero_stage": 1}, 100, 25, 100, 25),
        ("deepspeed", {"zero_stage": 2}, 100, 25, 25, 25),
        # Two units are gathered, and the gradients of two are whole.
        ("deepspeed", {"zero_stage": 3}, 25, 25, 25, 25 + 4),
        ("fsdp", {}, 25, 25, 25, 4),
        ("fsdp", {"sharding": "node", "workers_per_node": 2}, 50, 50, 50, 4),
    ],
)
def test_what_each_of_four_workers_holds_of_100_mib_of_weights(
    profile_of, name, settings, weights, momentum, gradients, buffers
):
    links = {"within": made_up.link(1e9), "between": made_up.link(1e9)}
    profile = profile_of([layer(weights=MIB)] * 100, links=links)
    layer_at_work = 1
    total = weights + momentum + gradients + buffers + layer_at_work
    assert mebibytes(profile, name, 4, device="cuda", **settings) == total


def test_memory_follows_the_optimiser_the_libraries_and_the_versions(profile_of):
    heavy = profile_of([layer(weights=MIB)] * 100, base_bytes=500 * MIB)
    assert mebibytes(heavy, "pytorch", 1) == 500 + 300 + 1
    assert mebibytes(heavy, "pytorch", 1, optimizer="adamw", device="cuda") == 400 + 1
    assert mebibytes(heavy, "fsdp", 64) == 500 + 100, "the whole model is built first"
    # The first stage has four versions of its weights, their gradients and their momentum.
    assert mebibytes(heavy, "pipedream", 4, [25, 50, 75], device="cuda") == 25 * (4 + 2) + 1


def test_memory_follows_the_passes_in_flight(profile_of):
    wide = profile_of([layer(kept=64 * MIB)] * 4)
    assert mebibytes(wide, "gpipe-dist", 2, [2], microbatches=8) == 128
    assert mebibytes(wide, "pipedream-flush", 2, [2], microbatches=8) == 128 * 2 / 8
    assert mebibytes(wide, "pipedream", 2, [2]) == 128 * 2
    assert mebibytes(wide, "pytorch", 1, accumulation=4) == 256 / 4
    assert mebibytes(wide, "pytorch", 1, checkpoint="always") == 64
    assert not step(profile_of([layer(kept=MIB)], memory_bytes=MIB), "pytorch", 1).fits


# Whole tasks.


def test_a_task_is_forecast_to_take_its_start_and_its_steps(tmp_path):
    made_up.add(tmp_path, "pytorch", 1, [1.0], epochs=2)
    made_up.add(tmp_path, "pytorch", 1, [1.0], epochs=None, steps=20)
    made_up.profile(tmp_path, [layer()])
    converging, timed = (run.task for run in stored_runs(tmp_path))
    forecast = Forecast([converging, timed], tmp_path)
    # A task starts in 10 s, warms up for 5 steps, and takes 3 s per step.
    assert forecast.seconds(timed) == 10 + 25 * 3
    assert forecast.seconds(recast(converging, MemoryTask)) == 10 + 15 * 3
    # A trace takes only a few steps, however many the study times.
    assert forecast.seconds(recast(timed, TraceTask)) == 10 + 15 * 3
    # An epoch of MNIST has 937.5 batches to train on, and 156.25 to evaluate at half the cost.
    assert forecast.seconds(converging) == pytest.approx(10 + 2 * (937.5 * 3 + 156.25 * 1.5))
    for other_kind in (VerifyTask, ProfileTask, CollectivesTask):
        assert forecast.seconds(recast(timed, other_kind)) is None
    assert Forecast([timed], None).seconds(timed) is None


def test_many_small_losses_are_not_called_compute(costly):
    prediction = step(costly, "pytorch", 1)
    losses = {"one": 0.14, "another": 0.13, "a third": 0.12, "a fourth": 0.12}
    assert (
        replace(prediction, seconds=1, losses=losses).limit
        == "one, with lesser causes (51% of a step)"
    )
    assert replace(prediction, seconds=1, losses={"one": 0.14}).limit == "compute"


def test_workers_that_slow_each_other_are_a_cause_of_their_own(profile_of):
    together = {size: [size / 32, size / 16, 0] for size in made_up.PROFILED_SIZES}
    prediction = step(profile_of([layer()], together=together), "ddp", 2)
    assert prediction.limit == "workers slowing each other (50% of a step)"


def test_a_gpu_also_holds_its_runtime_and_what_its_allocator_reserves(profile_of):
    profile = profile_of([layer(kept=60 * 1024 * MIB)])
    prediction, constants = step(profile, "pytorch", 1, device="cuda"), profile.constants
    expected = constants.runtime_share * 64 + 60 * (1 + constants.allocator_share)
    assert prediction.memory_bytes / 2**30 == pytest.approx(expected) and not prediction.fits


@pytest.mark.parametrize(
    ("schedule", "cuts", "seconds", "mebibytes_kept"),
    [
        # Each stage takes 1.5 s for each of four micro-batches, and keeps 32 MiB of it.
        ("gpipe", [2], 7.5, 128),
        ("1f1b", [2], 7.5, 64),
        ("interleaved", [1, 2, 3], 6.75, 80),
        ("zero-bubble", [2], 6.5, 64),
    ],
)
def test_the_schedules_of_mesh_worked_out_by_hand(
    profile_of, schedule, cuts, seconds, mebibytes_kept
):
    keys = {"pipeline_parallel": 2, "pipeline_schedule": schedule}
    config = replace(made_up.BASE, implementation="mesh", workers=2, microbatches=4, extra=keys)
    config = IMPLEMENTATIONS["mesh"].settled(config)
    prediction = predict(profile_of([layer(kept=64 * MIB)] * 4), config, Mesh([1, 1], cuts))
    assert (prediction.seconds, prediction.held_bytes / MIB) == pytest.approx(
        (seconds, mebibytes_kept)
    )
