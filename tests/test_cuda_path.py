"""The code for `device: cuda`, on the stand-in for CUDA. Nothing here says anything about speed.

To cover something new, add a study to `STUDIES`. Each of its runs is then verified and watched.
"""

import shutil
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import cuda_cases
import cuda_stand_in
import numpy as np
import pytest
import torch
from cuda_cases import Case
from helpers import ddlbench, write_study

from ddlbench.advisor import measurements
from ddlbench.analysis.results import rows
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

pytestmark = [pytest.mark.slow, pytest.mark.needs("cuda_stand_in")]

#: Horovod calls NCCL from C++, and TensorFlow calls CUDA, where the stand-in cannot take its place.
TRAINERS = [
    name
    for name, it in IMPLEMENTATIONS.items()
    if it.trains and it.runs_on_torch and name != "horovod" and find_spec(it.package or "torch")
]
PARALLEL = [name for name in TRAINERS if name != "pytorch"]
PRECISIONS = ["fp32", "bf16", "fp16"]
DEVICE_NAME = "CUDA stand-in (not a GPU)"

IMAGES = {
    "models": "cuda_models.py:convolutional",
    "datasets": "images.npz",
    "batch_size": 16,
    "lr": 0.01,
    "workers": 2,
    "cuts": [3],
    "save_weights": True,
}
#: Three steps make an epoch, so the warm-up goes on after the first evaluation.
LEARNING = IMAGES | {"epochs": 3}
FOUR = IMAGES | {"workers": 4, "cuts": [3, 5, 8], "steps": 2}
PADDED = {
    "models": "cuda_models.py:tagger",
    "datasets": "cuda_models.py:padded_sentences",
    "batch_size": 12,
    "lr": 0.1,
    "workers": 2,
    "cuts": [2],
    "epochs": 2,
}
RECURRENT = PADDED | {"models": "cuda_models.py:recurrent", "cuts": [1], "precision": ["bf16"]}
POWERSGD = LEARNING | {"models": "cuda_models.py:wide", "compression": "powersgd"}
SOME_OPTIONS = {"optimizer": "adamw", "accumulation": 2, "zero_stage": 3, "checkpoint": "always"}

#: Each is a study's keys, and the implementations that it is run with.
STUDIES = {
    "two": (LEARNING | {"precision": PRECISIONS}, TRAINERS),
    "four": (FOUR | SOME_OPTIONS | {"precision": PRECISIONS}, PARALLEL),
    "padded": (PADDED | {"clip": 0.5}, TRAINERS),
    "3-1": (PADDED | {"workers": 4, "layout": "3-1"}, ["pipedream"]),
    "1-3": (PADDED | {"workers": 4, "layout": "1-3"}, ["pipedream-2bw"]),
    "2-2": (PADDED | {"workers": 4, "layout": "2-2"}, ["pipedream-flush"]),
    "recurrent": (RECURRENT, ["pytorch", "fsdp", "gpipe", "pipedream"]),
    "sent in fp16": (LEARNING | {"compression": "fp16", "precision": ["fp32", "fp16"]}, ["ddp"]),
    "sent in bf16": (PADDED | {"compression": "bf16"}, ["ddp"]),
    "powersgd": (POWERSGD | {"precision": ["fp32", "bf16"]}, ["ddp"]),
}
#: DeepSpeed and Lightning wait for the device in every step, as they do for their own users.
#: These are the innermost functions in which they do, and ddlbench's part in DeepSpeed's clipping.
FRAMEWORKS_OWN_WAITS = {
    "lightning": ("training_epoch_loop.py:_broadcast_sigterm_tensor",),
    "deepspeed": (
        "cuda_accelerator.py:synchronize < partition_parameters.py",
        "deepspeed.py:update",
        "stage3.py:get_grad_norm_direct",
        "stage3.py:independent_gradient_partition_epilogue",
        "utils.py:is_invalid_grad_norm",
        "utils.py:mask_nan_or_inf_with_val_inplace",
    ),
}


def runs_of(*studies):
    """Each combination of a study, an implementation and a precision that can be run."""
    for study in studies:
        keys, implementations = STUDIES[study]
        for name in implementations:
            description = IMPLEMENTATIONS[name]
            for precision in keys.get("precision", ["fp32"]):
                cannot_scale = precision == "fp16" and not description.fp16
                cannot_clip = "clip" in keys and description.rule.is_asynchronous
                if not cannot_scale and not cannot_clip:
                    yield study, name, precision


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The working folder, with the studies' models and data."""
    folder = tmp_path_factory.mktemp("cuda-path")
    shutil.copy(Path(__file__).with_name("cuda_models.py"), folder)
    pixels = np.random.default_rng(0).integers(256, size=(63, 32, 32, 3), dtype="u1")
    labels = np.arange(63) % 5
    arrays = {"x_train": pixels[:50], "y_train": labels[:50]}
    np.savez(folder / "images.npz", **arrays, x_test=pixels[50:], y_test=labels[50:])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder


@pytest.fixture(scope="module")
def run(stand_in):
    with cuda_cases.runner(stand_in) as run_case:
        yield run_case


@pytest.fixture(scope="module")
def finished(home, run):
    """Gives one run of `STUDIES`. Each is made once, when a test first asks for it."""

    @cache
    def tasks_of(study):
        keys, implementations = STUDIES[study]
        tasks = cuda_cases.plan(home / study, **keys, implementations=implementations)
        return {(task.config.implementation, task.config.precision): task for task in tasks}

    @cache
    def finished_run(study, implementation, precision):
        return run(Case(home / study, tasks_of(study)[implementation, precision]))

    return finished_run


@pytest.fixture
def case_of(home, tmp_path):
    """Plans a study that has one run, without its verification."""

    def planned(implementation, keys, patch=None):
        folder = tmp_path / "study"
        (task,) = cuda_cases.plan(folder, **keys, implementations=implementation, verify=False)
        return Case(folder, task, patch)

    return planned


def faults_of(case):
    own_waits = FRAMEWORKS_OWN_WAITS.get(case.task.config.implementation, ())
    if case.task.config.extra.get("compression") == "powersgd":
        own_waits = ("ddp_hooks.py:_powersgd_in_order",)  # torch's hook does that in each step.
    return [it for it in case.faults if not it.removeprefix("waited in ").startswith(own_waits)]


def largest_difference(case, other):
    ours, theirs = case.weights, other.weights
    return max(float((ours[name] - theirs[name]).abs().max()) for name in theirs)


each_run = partial(pytest.mark.parametrize, ("study", "implementation", "precision"))


@each_run(list(runs_of(*STUDIES)))
def test_a_run_is_verified_and_keeps_the_clocks_rules(finished, study, implementation, precision):
    case = finished(study, implementation, precision)
    assert case.verdict["verified"], case.verdict["reason"]
    assert faults_of(case) == []
    uses_nccl = case.task.processes > 1
    assert all(bool(rank["connections"]) == uses_nccl for rank in case.findings)
    result = case.result
    assert result["environment"]["gpu"] == DEVICE_NAME
    assert result["memory_kind"] == "allocated"
    assert 0 < result["peak_memory_bytes"] <= result["peak_reserved_bytes"]
    assert result["loss_scale"] == (2**16 if precision == "fp16" else None)
    assert result["eval_samples"] == (13 if case.task.config.epochs else None)


@each_run([it for it in runs_of("two", "four") if "fp32" not in it])
def test_16_bits_change_the_weights_only_by_rounding(finished, study, implementation, precision):
    rounded = finished(study, implementation, precision)
    exact = finished(study, implementation, "fp32")
    assert rounded.result["train_loss"] == pytest.approx(exact.result["train_loss"], rel=1e-3)
    difference = largest_difference(rounded, exact)
    assert difference > 0
    # Adam takes a whole step along a gradient that is nothing but rounding.
    if exact.task.config.optimizer == "sgd":
        assert difference < 0.003


@each_run([it for it in runs_of("padded") if "pytorch" not in it])
def test_padding_is_weighted_as_on_one_device(finished, study, implementation, precision):
    result = finished(study, implementation, precision).result
    expected = finished(study, "pytorch", precision).result
    for figure in ("train_loss", "eval_loss", "accuracy"):
        assert result[figure] == pytest.approx(expected[figure], rel=1e-5)


@pytest.mark.parametrize(
    ("implementation", "precision"),
    [(name, "fp16" if IMPLEMENTATIONS[name].fp16 else "bf16") for name in TRAINERS],
)
def test_a_killed_run_resumes_to_the_same_weights(
    finished, case_of, run, implementation, precision
):
    case = case_of(implementation, LEARNING | {"precision": precision, "save_every": 1e-6})
    run(replace(case, patch="killed_after_a_checkpoint"))
    run(case)
    assert (case.result["restarts"], case.result["restart_note"]) == (1, None)
    plain = finished("two", implementation, precision)
    torch.testing.assert_close(case.weights, plain.weights, rtol=0, atol=0)
    assert faults_of(case) == []


def test_powersgd_leaves_the_devices_generator_alone(case_of, run, finished):
    """At a rank that factorises nothing, torch's hook would still reseed the dropout masks."""
    case = run(case_of("ddp", LEARNING | {"compression": "powersgd", "powersgd_rank": 64}))
    assert largest_difference(case, finished("two", "ddp", "fp32")) < 1e-5


def test_a_resumed_run_without_its_devices_generator_has_other_weights(finished, case_of, run):
    case = case_of("pytorch", LEARNING | {"save_every": 1e-6})
    run(replace(case, patch="killed_after_a_checkpoint"))
    run(replace(case, patch="generators_are_not_restored"))
    assert largest_difference(case, finished("two", "pytorch", "fp32")) > 0


@pytest.mark.parametrize("precision", PRECISIONS)
def test_inference_waits_only_to_measure_its_latency(case_of, run, precision):
    keys = IMAGES | {"phase": "inference", "steps": 3, "precision": precision}
    case = run(case_of("replicas", keys))
    assert case.faults == ["waited in meter.py:now < pytorch.py:_infer"]
    assert case.result["samples"] == 3 * 16 and case.result["latency_p50_seconds"] > 0


def test_collectives_give_the_right_values(case_of, run):
    """The worker itself checks each result."""
    case = run(case_of("distributed", {"phase": "collectives", "workers": 4, "max_message": 16}))
    assert len({timing["collective"] for timing in case.result["measurements"]}) == 5


def test_the_profile_and_the_runs_that_need_it(home, run, tmp_path):
    keys = IMAGES | {"cuts": None, "steps": 2, "trace": True, "profile": True}
    tasks = cuda_cases.plan(tmp_path / "study", **keys, implementations="pipedream")
    cases = {task.subfolder: run(Case(tmp_path / "study", task)) for task in tasks}

    assert cases["profiles"].result
    measured = measurements.read_measurements(cases["profiles"].folder)
    assert (measured.memory_bytes, measured.base_bytes) == (8 * 2**30, 0)
    assert [it.resident_bytes for it in measured.input_paths.values()] == [50 * 32 * 32 * 3]
    assert list(measured.links) == ["within"] and measured.steps.alone

    assert cases["runs"].verdict["verified"] and faults_of(cases["runs"]) == []
    assert all(stage["busy_seconds"] > 0 for stage in cases["runs"].result["stages"])
    timeline = cases["traces"].result["timeline"]
    assert {span["kind"] for span in timeline} == {"forward", "backward", "update"}
    assert "aten::conv2d" in (cases["profiler"].folder / "rank0.trace.json").read_text()


@pytest.mark.parametrize(
    ("patch", "implementation", "finding"),
    [
        ("loss_is_read", "lightning", "waited in cuda_patches.py"),
        ("blocking_upload", "pytorch", "waited in cuda_patches.py"),
        ("device_is_awaited", "pytorch", "waited in cuda_patches.py"),
        ("gradient_is_read", "pytorch", "waited in cuda_patches.py"),
        ("ddp_logs_its_times", "ddp", "waited in workload.py"),
        ("groups_are_not_connected", "fsdp", "connected the communicator of all ranks"),
        ("routes_are_not_connected", "pipedream", "connected the route to 1"),
        ("new_threads_for_each_batch", "gpipe", "searched for a convolution's algorithm"),
        ("forks_after_connecting", "ddp", "forked after NCCL had started"),
    ],
)
def test_the_watch_notices_a_planted_fault(case_of, run, patch, implementation, finding):
    faults = faults_of(run(case_of(implementation, IMAGES | {"steps": 2}, patch)))
    assert any(fault.startswith(finding) for fault in faults), faults


@pytest.mark.parametrize(
    ("patch", "implementation", "keys", "error"),
    [
        ("labels_on_the_first_device", "gpipe", LEARNING, "all tensors on the same device"),
        ("momentum_in_another_layout", "pytorch", LEARNING, "the same dtype and layout"),
        ("autocast_as_torch_has_it", "pytorch", RECURRENT, "the LSTM ran in torch.float16"),
    ],
)
def test_a_planted_fault_stops_its_run(case_of, run, patch, implementation, keys, error):
    assert error in run(case_of(implementation, keys, patch)).output


def test_a_study_from_the_command_to_its_report(home, stand_in):
    """Nothing is forked or patched here, and the study itself finds the devices."""
    keys = LEARNING | {"implementations": ["pytorch", "pipedream"], "precision": "bf16"}
    del keys["cuts"]
    study = write_study(home / "whole.yaml", **keys, repeats=1)
    out = home / "whole"
    done = ddlbench("run", study, "--out", out, env=cuda_stand_in.environment(stand_in, 2))
    assert done.returncode == 0, done.stdout + done.stderr
    runs = {(it["implementation"], it["device"], it["status"], it["verified"]) for it in rows(out)}
    assert runs == {("pytorch", "cuda", "ok", True), ("pipedream", "cuda", "ok", True)}
    assert DEVICE_NAME in (out / "report.html").read_text()
