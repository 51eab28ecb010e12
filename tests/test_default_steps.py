"""The number of steps that planning gives to a speed run on GPUs."""

from unittest import mock

import pytest
from helpers import write_study

from ddlbench import Study
from ddlbench.app.workflow import plan_study
from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.study import steps

#: Samples/s that others have measured on one GPU, by model, precision and batch size. Those of the
#: V100 and the A100 are from CSC's ml-benchmarks, and those of the T4 from Pollux (OSDI 2021).
MEASURED = {
    ("resnet50", "fp32", 32): {"V100": 322, "A100": 783},
    ("resnet50", "fp16", 32): {"V100": 658, "A100": 1085, "MI250X": 931},
    ("resnet50", "fp32", 200): {"T4": 217},
    ("resnet18", "fp32", 32): {"T4": 748},
    ("resnet18", "fp32", 1024): {"T4": 1458},
}


@pytest.fixture
def plan(tmp_path):
    site = write_study(tmp_path / "site.yaml", nodes=4, cores_per_node=32, gpus_per_node=4)

    def plan(folder=None, **keys):
        study = Study(**{"site": site, "repeats": 1, "synthetic": True} | keys)
        planned = plan_study(study, folder and folders.claim(folder))
        if folder:
            planned.save(folder)
        return planned

    return plan


def steps_in(plan):
    return {run.config.steps for run in plan.runs}


def as_released():
    """Version 0.1.0 gave a GPU the steps of a CPU."""
    return mock.patch.object(steps, "steps_to_fill_the_window", return_value=1)


def test_the_window_is_seconds_on_a_recent_gpu_and_a_few_minutes_at_most_on_an_old_one(plan):
    keys = {"precision": "fp32, fp16", "batch_size": [32, 200, 1024]}
    runs = plan(models="resnet50", datasets="imagenet", **keys).runs
    runs += plan(models="resnet18", datasets="cifar10", **keys).runs
    chosen = {(it.config.model, it.config.precision, it.config.batch_size): it for it in runs}
    for key, rates in MEASURED.items():
        samples = chosen[key].config.steps * chosen[key].config.batch_size
        for gpu, rate in rates.items():
            assert 5 < samples / rate < (200 if gpu == "T4" else 40), (key, gpu)
    # CSC's eight A100s made 7,765 samples/s on a global batch of 256.
    (run,) = plan(models="resnet50", datasets="imagenet", precision="fp16", batch_size=256).runs
    assert 2 < run.config.steps * 256 / 7765 < 20


def test_the_smallest_model_gets_enough_steps_for_a_host_that_is_very_quick(plan):
    (count,) = steps_in(plan())
    assert 2 < count * 5e-4 < 10


def test_a_small_model_on_large_image_files_gets_fewer_steps(plan):
    runs = plan(datasets="cifar10", synthetic=[True, "jpeg"], batch_size=1024, threads=1).runs
    on_noise, on_files = (run.config.steps for run in runs)
    assert on_files < on_noise / 10


def test_all_that_is_compared_has_the_same_steps_however_the_study_is_extended(plan):
    keys = {"models": "resnet20", "datasets": "cifar10", "batch_size": 2048}
    variants = {"accumulation": [1, 4], "checkpoint": "never, always", "layout": "straight, auto"}
    for scaling in ("strong", "weak"):
        alone = steps_in(plan(**keys, scaling=scaling))
        extended = plan(**keys, **variants, scaling=scaling, implementations="all", workers=[2, 16])
        assert steps_in(extended) == alone != {20}


def test_cpus_inference_given_steps_and_convergence_runs_are_left_alone(plan):
    assert steps_in(plan(device="cpu", phase="training, inference")) == {20, 200}
    assert steps_in(plan(phase="inference")) == {200}
    assert steps_in(plan(steps=7)) == {7}
    assert steps_in(plan(epochs=1)) == {None}


def test_a_model_that_cannot_be_measured_gets_a_cautious_number(plan, workload, tmp_path):
    (tmp_path / "odd.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def forward(self, x):\n"
        "        x.detach().numpy()\n"
        "        return super().forward(x)\n"
        "def make(shape, classes):\n"
        "    return Net(shape[0], classes)\n"
    )
    keys = workload | {"device": "cuda"}
    assert min(steps_in(plan(**keys))) > 1000
    assert steps_in(plan(**keys | {"models": f"{tmp_path}/odd.py:make"})) == {100}


def test_a_folder_of_the_release_keeps_its_runs_and_is_extended_with_equal_steps(plan, tmp_path):
    out = tmp_path / "out"
    with as_released():
        (released,) = plan(out).runs
    (out / "planned-study.json").unlink()
    records.write(out / released.path / "result.json", {"status": "ok"})

    again = plan(out)
    assert [run.id for run in again.runs] == [released.id] and not again.to_do(out)
    (fresh,) = steps_in(plan())
    (note,) = again.notes
    assert "keeps the 20 steps" in note and f"steps: {fresh}." in note

    extended = plan(out, implementations="pytorch, ddp", workers=2, batch_size=[64, 32])
    by_batch = {(run.config.batch_size, run.config.steps) for run in extended.runs}
    assert by_batch == {(64, 20), (32, fresh)}


def test_steps_that_a_study_gave_earlier_are_not_taken_for_the_default(plan, tmp_path):
    plan(tmp_path / "out", steps=20)
    assert steps_in(plan(tmp_path / "out")) == steps_in(plan())


@pytest.mark.parametrize("name", ["ddlbench", "frameworks"])
def test_a_shipped_speed_study_for_gpus_takes_the_default(name):
    assert not Study.load(name).steps
