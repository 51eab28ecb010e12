"""Compressed gradients on real ranks: what is sent, and that the check passes and can fail."""

from importlib.util import find_spec

import compression_ranks
import planned_runs
import pytest
import ranks
from helpers import ROOT

pytestmark = pytest.mark.slow

CASES = {}
METHODS = ("fp16", "bf16", "powersgd")
HOROVOD = [("horovod", "fp16")] if find_spec("horovod") else []
EVERY_WAY = [("ddp", method) for method in METHODS] + HOROVOD


def case(function, implementation, size=2, **arguments):
    name = " ".join(map(str, [function.__name__, implementation, size, *arguments.values()]))
    CASES[name] = ranks.case(function, size, {"implementation": implementation, **arguments})
    return name


def verification(implementation, method, size=3, **arguments):
    return case(compression_ranks.verify, implementation, size, compression=method, **arguments)


CORRECT = [
    verification(*way, **settings)
    for way in EVERY_WAY
    for settings in (
        {},
        {"model": "gpt-tiny", "optimizer": "adamw"},
        {"model": "dynamic", "accumulation": 2, "clip": 1, "checkpoint": "always", "tuned": False},
    )
]
CORRECT.append(verification("ddp", "powersgd", rank=3))
#: Each has the words that its reason must have.
FAULTY = {
    verification("ddp", method, fault=fault): "rounding allows" if method != "powersgd" else "mean"
    for method in METHODS
    for fault in ("a sum", "a dropped rank")
} | {
    verification("ddp", "fp16", fault="no hook"): "was not sent in fp16",
    verification("ddp", "bf16", fault="no hook"): "was not sent in bf16",
    verification("ddp", "fp16", fault="bf16 for fp16"): "rounding allows",
    verification("ddp", "bf16", fault="a wrong loss"): "is off by",
    verification("ddp", "powersgd", fault="no hook"): "exceeds rank 4",
    verification("ddp", "powersgd", fault="a late start"): "exceeds rank 4",
    verification("ddp", "powersgd", fault="a lower rank"): "rank below 4",
    verification("ddp", "powersgd", fault="no error feedback"): "error",
    verification("ddp", "powersgd", fault="no warm start"): "last step's factors",
}
for way in HOROVOD:
    FAULTY[verification(*way, fault="horovod's sum")] = "rounding allows"
    FAULTY[verification(*way, fault="horovod's dropped rank")] = "rounding allows"
    FAULTY[verification(*way, fault="horovod's none")] = "was not sent in fp16"
OVERFLOWING = verification("ddp", "fp16", gain=1e8)
UNDERFLOWING = [verification(*way, gain=1e-5) for way in EVERY_WAY]
TOO_SMALL = verification("ddp", "powersgd", rank=32)
BYTES = {
    (name, method): case(compression_ranks.bytes_per_step, name, compression=method)
    for name, method in [*EVERY_WAY, ("ddp", None), ("horovod", None)]
}
CHANNELS_LAST = case(compression_ranks.ranks_of_updates, "ddp")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return ranks.run(CASES, tmp_path_factory.mktemp("ranks"), compression_ranks.__file__)


@pytest.mark.parametrize("name", CORRECT + UNDERFLOWING)
def test_a_pass_says_that_the_weights_are_not_the_serial_ones(results, name):
    assert results[name]["verified"], results[name]["reason"]
    assert results[name]["reason"].startswith("lossy, so its weights are not the serial program's")
    assert "no weight is large enough" not in results[name]["reason"]


@pytest.mark.parametrize(("name", "words"), FAULTY.items())
def test_a_fault_is_caught(results, name, words):
    assert results[name]["verified"] is False, results[name]["reason"]
    assert words in results[name]["reason"]


def test_an_overflow_is_named_and_is_no_fault(results):
    assert results[OVERFLOWING]["verified"] is None
    assert "overflows fp16; use compression bf16" in results[OVERFLOWING]["reason"]


def test_the_verdict_says_if_powersgd_finds_nothing_to_compress(results):
    assert "no weight is large enough" in results[TOO_SMALL]["reason"]


@pytest.mark.parametrize(("implementation", "method"), BYTES)
def test_the_bytes_that_are_really_sent(results, implementation, method):
    """Between two workers, an all-reduce has each send as much as the tensor holds."""
    small_tensors = 3 * 16 + 10_000 + 3 * 10_000 + 3
    whole = 16 * 36 + 10_000 * 144 + small_tensors
    factorised = 4 * (16 + 36) + 4 * (10_000 + 144) + small_tensors
    expected = {None: 4 * whole, "powersgd": 4 * factorised}.get(method, 2 * whole)
    # Horovod's ranks also keep asking each other what is ready.
    most = 1.3 if implementation == "horovod" else 1.02
    assert expected <= results[BYTES[implementation, method]] <= most * expected


def test_powersgd_gives_a_channels_last_convolution_a_row_for_each_output_channel(results):
    expected = {"0.weight": 4, "4.weight": 4, "6.weight": 2}
    assert results[CHANNELS_LAST] == {"ranks": expected, "is_contiguous": False}


OWN = f"{ROOT}/tests/export_workloads.py"
STUDIES = {
    "lenet": {"models": "lenet", "datasets": "mnist-5k", "precision": "bf16"},
    "resnet20": {"models": "resnet20", "datasets": "cifar10", "synthetic": True, "batch_size": 2},
    "padded": {"models": f"{OWN}:Tied", "datasets": f"{OWN}:padded", "optimizer": "adamw"},
}
PLANNED = [
    ("lenet", "ddp", "powersgd"),
    ("resnet20", "ddp", "powersgd"),
    ("padded", "ddp", "bf16"),
    *[(study, *way) for way in HOROVOD for study in ("lenet", "padded")],
]


def test_planned_runs_of_real_models_are_verified(tmp_path):
    studies = {
        f"{study}-{name}": {"batch_size": 12, "steps": 1, "warmup_steps": 3}
        | STUDIES[study]
        | {"implementations": name, "compression": method}
        for study, name, method in PLANNED
    }
    outcomes = planned_runs.outcomes(studies, tmp_path)
    assert len(outcomes) == len(PLANNED)
    for name, outcome in outcomes.items():
        assert (outcome["status"], outcome["verified"]) == ("ok", True), (name, outcome["reason"])
