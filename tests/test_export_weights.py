"""Exported scripts, run without ddlbench, reach the weights of the runs that they came from."""

import numpy as np
import pytest
import tiny_models
from exports import check_every_run
from helpers import ROOT, benchmark
from PIL import Image

pytestmark = pytest.mark.slow
OWN = f"{ROOT}/tests/export_workloads.py"
FRAMEWORKS = [pytest.mark.needs(name) for name in ("horovod", "deepspeed", "lightning")]
USUAL = {
    "device": "cpu",
    "workers": 2,
    "repeats": 1,
    "steps": 4,
    "warmup_steps": 0,
    "batch_size": 12,
    "breakdown": False,
    "verify": False,
    "save_weights": True,
}
LENET = {"models": "lenet", "datasets": "mnist-5k"}
PADDED = {"models": f"{OWN}:Tied", "datasets": f"{OWN}:padded", "clip": 0.5, "lr": 0.1}


def check(folder, **keys):
    benchmark(folder / "study", **USUAL | keys)
    check_every_run(folder / "study", folder)


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param(
            LENET
            | {
                "implementations": "pytorch, ddp, allreduce, fsdp, gpipe-dist, pipedream-flush",
                "cuts": [3],
                "schedule": "cosine",
                "seed": 3,
            },
            id="built-in",
        ),
        pytest.param(
            PADDED
            | {
                "implementations": "ddp, fsdp, horovod, deepspeed, lightning",
                "accumulation": 2,
                "batch_size": 11,
                "zero_stage": 3,
                "checkpoint": "always",
                "schedule": "cosine",
            },
            id="class weights, padding and tied weights",
            marks=FRAMEWORKS,
        ),
        pytest.param(LENET | {"schedule": "inverse-sqrt", "lr_warmup": 2}, id="inverse-sqrt"),
        pytest.param(
            PADDED
            | {
                "implementations": "pipedream-flush, mesh",
                "workers": 4,
                "layout": "2-2",
                "pipeline_parallel": 2,
                "cutter": "blocks",
                "cuts": [2],
                "microbatches": 4,
            },
            id="the same, cut by blocks",
        ),
        pytest.param(
            {
                "models": f"{OWN}:Tied",
                "datasets": f"{OWN}:ragged",
                "implementations": "ddp",
                "optimizer": "adamw",
                "scaling": "weak",
                "batch_size": 5,
                "precision": "fp16",
                "schedule": "step",
                "steps": 7,
            },
            id="collate, a sum and a weight, fp16",
        ),
        pytest.param(
            {
                "models": f"{OWN}:TwoHeads",
                "datasets": f"{OWN}:augmented",
                "implementations": "gpipe-dist",
                "cutter": "trace",
                "cuts": [2],
            },
            id="a trace with several inputs and outputs",
        ),
        pytest.param(
            {
                "models": "resnet20",
                "datasets": "cifar10",
                "synthetic": True,
                "implementations": "fsdp, horovod",
                "sharding": "none",
                "checkpoint": "except_last",
                "steps": 2,
            },
            id="BatchNorm and random crops",
            marks=pytest.mark.needs("horovod"),
        ),
        pytest.param(
            {
                "models": "gpt-tiny",
                "datasets": "tokens",
                "sequence_length": 4,
                "batch_size": 2,
                "steps": 2,
                "implementations": "mesh",
                "tensor_parallel": 2,
                "clip": 0.5,
            },
            id="tensor parallelism",
        ),
        pytest.param(
            LENET
            | {"implementations": "ddp", "compression": "fp16, bf16, powersgd", "warmup_steps": 3},
            id="compression in ddp",
        ),
        pytest.param(
            LENET | {"implementations": "horovod", "compression": "fp16", "tuned": [True, False]},
            id="compression in horovod",
            marks=pytest.mark.needs("horovod"),
        ),
    ],
)
def test_the_weights_are_those_of_the_run(tmp_path, keys):
    check(tmp_path, **keys)


def test_image_files(tmp_path):
    generator = np.random.default_rng(0)
    for number in range(40):
        file = (
            tmp_path
            / "images"
            / ("train" if number < 30 else "val")
            / "ab"[number % 2]
            / f"{number}.png"
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(32, 32, 3), dtype="u1")).save(file)
    keys = {"implementations": "pipedream-flush", "cuts": [3], "precision": "bf16"}
    check(tmp_path, models="lenet", datasets=str(tmp_path / "images"), **keys)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return tiny_models.write_all(tmp_path_factory.mktemp("library"))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (
            "llama",
            {
                "implementations": "mesh",
                "workers": 4,
                "tensor_parallel": 2,
                "pipeline_parallel": 2,
                "pipeline_schedule": "interleaved",
                "cuts": [1, 2, 3],
                "microbatches": 2,
                "clip": 0.1,
                "pretrained": False,
            },
        ),
        ("bert", {"implementations": "fsdp", "lora": 2, "precision": "bf16"}),
        (
            "t5",
            {
                "implementations": "mesh",
                "pipeline_parallel": 2,
                "pipeline_schedule": "zero-bubble",
                "cuts": [2],
                "microbatches": 2,
            },
        ),
    ],
)
def test_hugging_face_models(tmp_path, library, name, keys):
    check(tmp_path, **library[name], **keys)
