"""Tiny Hugging Face models and `mesh` on the stand-in for CUDA. See test_cuda_path.py."""

from dataclasses import replace
from functools import cache

import cuda_cases
import pytest
import tiny_models
import torch
from cuda_cases import Case
from test_cuda_path import TRAINERS, faults_of
from test_hugging_face_training import CUTS, REFUSED

pytestmark = [pytest.mark.slow, pytest.mark.needs("cuda_stand_in")]

COMMON = {"batch_size": 8, "workers": 2, "steps": 2, "warmup_steps": 3, "save_weights": True}
#: The patch that kills a run does so after its seventh step.
RESUMED = {"steps": 6}
CUBE = {"workers": 8, "pipeline_parallel": 2, "tensor_parallel": 2, "cuts": [2], "clip": 0.5}
INTERLEAVED = {"pipeline_parallel": 2, "pipeline_schedule": "interleaved", "cuts": [1, 3, 5]}
ZERO_BUBBLE = {"pipeline_parallel": 2, "pipeline_schedule": "zero-bubble", "cuts": [3]}

#: By name: the model, the keys of its study, and the implementations that it is run with.
STUDIES = {
    **{
        name: (name, {"cuts": cuts, "pipeline_parallel": 2}, TRAINERS)
        for name, cuts in CUTS.items()
    },
    "cube": ("llama", CUBE | RESUMED | {"precision": "bf16", "lora": 2}, ["mesh"]),
    "tied-cube": ("llama", CUBE, ["mesh"]),
    "interleaved": ("t5", INTERLEAVED | RESUMED | {"precision": "bf16"}, ["mesh"]),
    "zero-bubble": ("gpt2", ZERO_BUBBLE | {"workers": 4, "tensor_parallel": 2}, ["mesh"]),
    "offload": ("llama", RESUMED | {"offload": True, "zero_stage": 3}, ["deepspeed"]),
}
#: transformers looks at a batch's mask and its padding, as it does for its own users.
MODELS_OWN_WAITS = ("masking_utils.py:", "modeling_utils.py:warn_if_padding")
#: DeepSpeed's update on the host has to wait for the gradients.
OWN_WAITS = {"offload": ("stage3.py:",)}
RUNS = [
    (study, name)
    for study, (_, _, names) in STUDIES.items()
    for name in names
    if f"{study} {name}" not in REFUSED and name in TRAINERS
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("cuda-hugging-face")


@pytest.fixture(scope="module")
def keys_of(home):
    subjects = tiny_models.write_all(home)

    def keys(study):
        model, own_keys, names = STUDIES[study]
        return COMMON | subjects[model] | own_keys | {"implementations": names}

    return keys


@pytest.fixture(scope="module")
def run(stand_in):
    with cuda_cases.runner(stand_in) as run_case:
        yield run_case


@pytest.fixture(scope="module")
def finished(home, keys_of, run):
    @cache
    def tasks_of(study):
        tasks = cuda_cases.plan(home / f"study-{study}", **keys_of(study))
        return {task.config.implementation: task for task in tasks}

    return cache(lambda study, name: run(Case(home / f"study-{study}", tasks_of(study)[name])))


@pytest.mark.parametrize(("study", "implementation"), RUNS)
def test_a_run_is_verified_and_keeps_the_clocks_rules(finished, study, implementation):
    case = finished(study, implementation)
    assert case.verdict["verified"], case.verdict["reason"]
    own_waits = MODELS_OWN_WAITS + OWN_WAITS.get(study, ())
    assert [it for it in faults_of(case) if not any(wait in it for wait in own_waits)] == []


@pytest.mark.parametrize("study", ["cube", "interleaved", "offload"])
def test_a_killed_run_resumes_to_the_same_weights(finished, keys_of, run, tmp_path, study):
    (task,) = cuda_cases.plan(tmp_path / "study", **keys_of(study), save_every=1e-6, verify=False)
    case = Case(tmp_path / "study", task)
    run(replace(case, patch="killed_after_a_checkpoint"))
    run(case)
    assert (case.result["restarts"], case.result["restart_note"]) == (1, None)
    plain = finished(study, task.config.implementation)
    torch.testing.assert_close(case.weights, plain.weights, rtol=0, atol=0)
