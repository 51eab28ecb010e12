"""Every layout against the oracle, on real ranks; and proof that the check can fail."""

from importlib.util import find_spec

import pytest
import ranks
import torch
import torch.distributed as dist
from helpers import ddlbench, write_study

from ddlbench.implementations.world import World

pytestmark = pytest.mark.slow

#: Everything that ranks.py is to run, by name.
CASES = {}


def case(function, implementation, layout, size=4, **settings):
    """Have `size` ranks run this function of ranks.py. Returns the name of its result."""
    words = [function.__name__, implementation, layout]
    name = " ".join(words + [f"{key}={value}" for key, value in settings.items()])
    arguments = {"implementation": implementation, "layout": layout, **settings}
    CASES[name] = ranks.case(function, size, arguments)
    return name


def verification(implementation, layout, **settings):
    return case(ranks.verify, implementation, layout, **settings)


def draining(implementation, layout, **settings):
    return case(ranks.drain_often, implementation, layout, **settings)


CORRECT = []
FAULTY = []
DRAINING = []

# Pipelines.
for layout in ("1-1-1-1", "1-3", "3-1", "2-2", "2-1-1", "1-2-1", "4"):
    CORRECT.append(verification("pipedream", layout))
    CORRECT.append(verification("pipedream-2bw", layout, microbatches=4))
for layout in ("1-1-1-1", "1-3", "2-1-1"):
    CORRECT.append(verification("pipedream", layout, patch="nccl_order"))
    DRAINING += [draining("pipedream", layout, steps=steps) for steps in (1, 2, 5)]
    DRAINING.append(draining("pipedream-2bw", layout, microbatches=5, steps=1))
for name in ("gpipe-dist", "pipedream-flush"):
    CORRECT += [verification(name, layout, microbatches=4) for layout in ("1-1-1-1", "2-2", "4")]
    DRAINING.append(draining(name, "2-2", microbatches=2, steps=2))
for name in ("gpipe-dist", "pipedream-flush", "pipedream-2bw"):
    CORRECT.append(verification(name, "1-1-1-1", microbatches=4, model="bare stages"))
    CORRECT.append(verification(name, "2-2", microbatches=2, model="gpt-tiny", optimizer="adamw"))
    FAULTY.append(verification(name, "2-2", microbatches=4, patch="dropped_microbatch"))
CORRECT += [
    verification("pipedream", "3-1", optimizer="adamw"),
    verification("pipedream", "1-1-1-1", model="gpt-tiny"),
    verification("pipedream-flush", "2-2", microbatches=2, clip=1),
]
FAULTY += [
    verification("pipedream", "2-2", patch="summed"),
    verification("pipedream", "1-1-1-1", patch="no_stashing"),
    verification("pipedream", "3-1", patch="no_stashing"),
    verification("pipedream-flush", "2-2", microbatches=2, clip=1, patch="local_norm"),
]

# Data parallelism and sharding.
EVERYTHING = {"optimizer": "adamw", "clip": 1, "accumulation": 3, "checkpoint": "always"}
FRAMEWORKS = [name for name in ("lightning", "deepspeed", "horovod") if find_spec(name)]
for name in ("ddp", "allreduce", "fsdp", *FRAMEWORKS):
    required = {"zero_stage": 3} if name == "deepspeed" else {}
    CORRECT.append(verification(name, "4", **required))
    CORRECT.append(verification(name, "4", **required, **EVERYTHING))
    CORRECT.append(verification(name, "4", **required, model="gpt-tiny"))
    DRAINING.append(draining(name, "4", **required, steps=2))
    FAULTY.append(verification(name, "4", **required, patch="summed", optimizer="adamw"))
if "deepspeed" in FRAMEWORKS:
    for stage in (0, 1, 2):
        CORRECT.append(verification("deepspeed", "4", zero_stage=stage))
        CORRECT.append(verification("deepspeed", "4", zero_stage=stage, **EVERYTHING))
CORRECT.append(verification("fsdp", "4", sharding="node", workers_per_node=2))
CORRECT.append(verification("ddp", "4", optimizer="adamw", momentum=0.0))
FAULTY.append(verification("ddp", "4", patch="summed"))
# This fault has to be caught even though clipping hides the scale of a gradient.
FAULTY.append(verification("ddp", "4", patch="summed", clip=1))

# Tensor parallelism: one or two replicas, each of two slices.
SLICED = []
for name, replicas in (("sliced", 1), ("sliced", 2), ("sliced-fsdp", 2)):
    size = 2 * replicas
    CORRECT.append(verification(name, str(replicas), size=size))
    SLICED.append(case(ranks.train_beside_one_device, name, str(replicas), size=size))
FAULTY.append(verification("sliced", "2", patch="summed"))
SLICED_INFERENCE = case(ranks.infer, "sliced", "2", steps=9)

# A model that is too large for serial training on one worker.
TOO_LARGE = verification("fsdp", "4", weight_bytes=2**50)
TOO_LARGE_AND_FAULTY = verification("fsdp", "4", weight_bytes=2**50, patch="summed")

KEEPING = [
    case(ranks.keep_outputs, name, "1-1", size=2, batch_size=8, microbatches=2)
    for name in ("gpipe-dist", "pipedream-flush")
]

CONNECTING = [
    case(ranks.sums_before_training, name, "4") for name in FRAMEWORKS if name == "horovod"
]

# Stages whose work takes a known time.
TIMED = {"size": 2, "batch_size": 4, "steps": 5}
SLEEPING = [
    case(ranks.sleep_in_stages, "pipedream", "1-1", **TIMED),
    case(ranks.sleep_in_stages, "pipedream-flush", "1-1", microbatches=2, **TIMED),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return ranks.run(CASES, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_implementation_is_verified(results, name):
    assert results[name]["verified"], results[name]["reason"]
    stages = len(CASES[name]["arguments"]["layout"].split("-"))
    assert results[name]["steps"] > 2 * stages


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_caught(results, name):
    assert not results[name]["verified"]
    assert results[name]["error"] > 1e-5


def test_a_generated_model_can_show_a_fault_but_verifies_nothing(results):
    assert results[TOO_LARGE]["verified"] is None
    assert "does not fit" in results[TOO_LARGE]["reason"]
    assert results[TOO_LARGE_AND_FAULTY]["verified"] is False


@pytest.mark.parametrize("name", KEEPING)
def test_a_pipeline_keeps_one_loss_for_each_microbatch_and_no_logits(results, name):
    assert results[name] == [0, 2]


@pytest.mark.parametrize("name", CONNECTING)
def test_horovod_connects_before_the_clock_starts(results, name):
    """test_cuda_path.py checks this for the others."""
    assert results[name] == [1, 1, 1, 1]


@pytest.mark.parametrize("name", DRAINING)
def test_short_stretches_between_evaluations_do_not_deadlock(results, name):
    steps = CASES[name]["arguments"]["steps"]
    assert results[name]["updates"] == 3 * steps
    assert results[name]["eval_samples"] == steps % 2 + 1


@pytest.mark.parametrize("name", SLICED)
def test_tensor_slices_report_what_one_device_does(results, name):
    figures, one_device = results[name]["figures"], results[name]["one_device"]
    assert figures["eval_samples"] == ranks.VECTORS.held_out
    assert figures["samples"] == one_device["samples"]
    for figure in ("train_loss", "eval_loss", "accuracy"):
        assert figures[figure] == pytest.approx(one_device[figure], rel=1e-5)
    assert results[name]["weight_error"] < 1e-5


@pytest.mark.parametrize("name", SLICED)
def test_tensor_slices_share_their_dropout_masks_and_replicas_do_not(results, name):
    seeds = results[name]["dropout_seeds"]
    assert seeds[::2] == seeds[1::2]
    assert len(set(seeds)) == len(seeds) // 2


def test_each_replicas_latencies_count_once(results):
    """Two replicas ran 18 batches, and the 95th percentile needs 20. Four ranks would have 36."""
    assert "latency_p50_seconds" in results[SLICED_INFERENCE]
    assert "latency_p95_seconds" not in results[SLICED_INFERENCE]


@pytest.mark.parametrize("name", SLEEPING)
def test_a_stage_is_busy_while_it_works_and_idle_while_it_waits(results, name):
    quick, slow = results[name]
    quick_step, slow_step = (TIMED["batch_size"] * seconds for seconds in ranks.SLEEP_SECONDS)
    steps = TIMED["steps"]
    # A sleep is never too short. A loaded machine can make it longer, so the limits are loose.
    assert steps * slow_step <= slow["busy_seconds"] < 1.35 * steps * slow_step
    # PipeDream's first stage is one forward pass ahead when warm-up ends.
    assert (steps - 1) * quick_step <= quick["busy_seconds"] < steps * slow_step / 2
    assert quick["idle_seconds"] > steps * slow_step / 2
    assert slow["idle_seconds"] < quick["idle_seconds"]


def one_process(devices):
    return World(0, 1, 0, "127.0.0.1", "lo", [torch.device("cpu")] * devices, dist.HashStore())


@pytest.mark.parametrize("checkpoint", ["never", "except_last", "always"])
@pytest.mark.parametrize("deferred", [False, True])
def test_torchgpipe_in_every_mode(checkpoint, deferred):
    settings = {"microbatches": 4, "checkpoint": checkpoint, "deferred_batch_norm": deferred}
    verdict = ranks.verify(one_process(3), "gpipe", "1-1-1", **settings)
    assert verdict["verified"], verdict["reason"]


@pytest.mark.parametrize(
    ("name", "layout", "settings"),
    [
        ("gpipe", "1-1-1", {"microbatches": 2, "deferred_batch_norm": False}),
        ("pytorch", "1", {"accumulation": 2}),
    ],
)
def test_a_decoder_under_adamw_with_clipping_in_one_process(name, layout, settings):
    world = one_process(len(layout.split("-")))
    common = {"model": "gpt-tiny", "optimizer": "adamw", "clip": 1, "checkpoint": "except_last"}
    verdict = ranks.verify(world, name, layout, **common, **settings)
    assert verdict["verified"], verdict["reason"]


OWN_MODELS = """
import os, torch
from torch import nn

def honest(shape, classes):
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, classes))

class ByRank(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 + int(os.environ.get("RANK", 0)))

def by_rank(shape, classes):
    return ByRank(6, classes)

class SlightlyByRank(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 + 1e-7 * int(os.environ.get("RANK", 0)))

def slightly_by_rank(shape, classes):
    return SlightlyByRank(6, classes)
"""


@pytest.mark.parametrize(
    ("factory", "name", "status"),
    [("honest", "pipedream", 0), ("by_rank", "ddp", 1), ("slightly_by_rank", "ddp", 1)],
)
def test_the_verify_command_uses_the_studys_own_model(tmp_path, workload, factory, name, status):
    (tmp_path / "own.py").write_text(OWN_MODELS)
    keys = workload | {"models": f"own.py:{factory}", "implementations": name, "workers": 3}
    study = write_study(tmp_path / "study.yaml", **keys, layout="2-1", cuts=3, lr=1e-12)
    done = ddlbench("verify", study, cwd=tmp_path)
    assert done.returncode == status, done.stdout + done.stderr
    assert ["verified", "failed"][status] in done.stdout.split("verdict")[1]
    assert len(list(tmp_path.glob("ddlbench-verify-*"))) == status  # It is kept as evidence.


def test_a_model_that_magnifies_rounding_beyond_the_usual_limit_is_verified(tmp_path):
    """Its last BatchNorms see one value of each of a few samples. Errors then reach 6e-9."""
    keys = {"models": "vgg11_bn", "datasets": "mnist-5k", "implementations": "ddp", "workers": 2}
    study = write_study(tmp_path / "study.yaml", **keys, batch_size=32, device="cpu")
    done = ddlbench("verify", study, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " verified " in done.stdout.split("verdict")[1]
