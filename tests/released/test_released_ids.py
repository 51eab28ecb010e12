"""Ids are how `run` finds finished work, and how `compare` matches an old study with a new one."""

import numpy as np
import pytest
from released_files import HERE, expected, write_own_workload

from ddlbench import Study, load_results, notebook

LIGHT = ["collectives", "ddlbench", "frameworks", "inference", "language"]
ONE_MACHINE = ["pipelines", "sharding", *(f"{name}-light" for name in LIGHT)]
# These three trace large models.
LARGE = ["ddlbench-light", "sharding", "pipelines"]

# Between them, the two studies give every key that describes a run.
EVERY_KEY = {
    "phase": ["training", "inference"],
    "implementations": ["pytorch", "ddp", "gpipe", "pipedream-2bw", "fsdp", "deepspeed"],
    "synthetic": False,
    "workers": 4,
    "workers_per_node": 2,
    "device": ["cpu", "cuda"],
    "threads": 2,
    "precision": "bf16",
    "tuned": False,
    "tf32": True,
    "backend": "mpi",
    "compile": False,
    "batch_size": 4,
    "scaling": "weak",
    "warmup_steps": 1,
    "epochs": 3,
    "target": "80%",
    "evals_per_epoch": 2,
    "stop_at_target": True,
    "optimizer": "adamw",
    "clip": 2,
    "lr": "3e-3",
    "momentum": 0.8,
    "weight_decay": 0,
    "schedule": "cosine",
    "accumulation": 2,
    "sharding": "node",
    "zero_stage": 3,
    "layout": "3-1",
    "cuts": [2],
    "microbatches": 4,
    "memory_limit": "1GiB",
    "checkpoint": "except_last",
    "deferred_batch_norm": True,
    "stage_data": True,
    "repeats": 1,
    "seed": 7,
}
OTHER_KEYS = {
    "implementations": ["ddp", "pipedream"],
    "models": "gpt-tiny",
    "datasets": "tokens",
    "synthetic": True,
    "sequence_length": 16,
    "workers": 2,
    "device": "cpu",
    "compile": [False, True],
    "layout": "auto",
    "steps": 7,
    "repeats": 1,
}


def planned(study, tmp_path):
    notebook.prepare(study, tmp_path / "out")
    runs = load_results(tmp_path / "out")
    return [f"{run.config_id} {run.run_id} {run.status}" for run in runs.itertuples()]


def write_site(tmp_path, cores, gpus):
    """A site that gives both cores and GPUs is planned without asking Slurm."""
    site = tmp_path / "site.yaml"
    site.write_text(f"nodes: 2\ncores_per_node: {cores}\ngpus_per_node: {gpus}\nscratch: $TMPDIR\n")
    return site


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] if n in LARGE else []) for n in ONE_MACHINE]
)
def test_a_shipped_study_keeps_its_ids(name, tmp_path):
    assert planned(Study.load(name, device="cpu"), tmp_path) == expected("ids")[name]


def test_the_released_quickstart_keeps_its_ids(tmp_path):
    """Today's quickstart is another study. Folders of the released one hold this study.yaml."""
    assert planned(Study.load(HERE / "quickstart.yaml"), tmp_path) == expected("ids")["quickstart"]


def test_the_reference_study_keeps_its_ids(tmp_path):
    study = Study.load("reference", site=write_site(tmp_path, cores=1, gpus=0))
    assert planned(study, tmp_path) == expected("ids")["reference"]


def test_the_reference_accuracy_study_keeps_its_ids(tmp_path):
    """A small file stands in for Fashion-MNIST, which would have to be downloaded."""
    x = (np.arange(700 * 28 * 28).reshape(700, 28, 28) % 251).astype(np.uint8)
    y = np.arange(700) % 10
    arrays = {"x_train": x[:640], "y_train": y[:640], "x_test": x[640:], "y_test": y[640:]}
    np.savez(tmp_path / "fashion-mnist.npz", **arrays)
    site = write_site(tmp_path, cores=1, gpus=0)
    study = Study.load("reference-accuracy", site=site, data_dir=tmp_path)
    assert planned(study, tmp_path) == expected("ids")["reference-accuracy"]


def test_a_study_of_a_users_own_model_and_data_keeps_its_ids(tmp_path):
    keys = write_own_workload(tmp_path)
    study = Study(**keys, implementations="all", workers=[1, 2], device="cpu", repeats=1)
    assert planned(study, tmp_path) == expected("ids")["own"]


def test_a_study_that_sets_every_key_keeps_its_ids(tmp_path):
    site = write_site(tmp_path, cores=8, gpus=2)
    study = Study(**write_own_workload(tmp_path), **EVERY_KEY, site=site)
    assert planned(study, tmp_path) == expected("ids")["every-key"]


def test_a_speed_run_on_text_keeps_its_ids(tmp_path):
    assert planned(Study(**OTHER_KEYS), tmp_path) == expected("ids")["other-keys"]
