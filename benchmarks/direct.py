"""Launching the worker without a study, so that only torch and torchvision are needed."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddlbench.core import folder as folders
from ddlbench.core import records, snapshot
from ddlbench.core.config import Config
from ddlbench.core.data import Data, Model
from ddlbench.core.records import Record
from ddlbench.core.tasks import RunTask, Task, TrainerTask
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.workloads import usercode
from ddlbench.workloads.catalog import DATASETS

GPUS = torch.cuda.device_count()
DEVICE = "cuda" if GPUS else "cpu"


def pixels(study: Path, like: str = "cifar10", count: int = 4096) -> Data:
    """Random bytes in a dataset's shape, stored and augmented as the real ones would be."""
    data = replace(DATASETS[like], train=count, held_out=256, location=f"data/{like}-{count}")
    folder, generator = study / str(data.location), np.random.default_rng(0)
    if not folder.exists():
        folder.mkdir(parents=True)
        for split, rows in (("train", data.train), ("test", data.held_out)):
            np.save(
                folder / f"x_{split}",
                generator.integers(256, size=(rows, *data.stored_shape), dtype="u1"),
            )
            np.save(folder / f"y_{split}", generator.integers(data.classes, size=rows))
    return data


def spec_of(
    implementation: str,
    model: str,
    data: Data,
    workers: int = 1,
    kind: type[TrainerTask] = RunTask,
    **keys: Any,
) -> TrainerTask:
    description = IMPLEMENTATIONS[implementation]
    settings: Record = {"device": DEVICE, "threads": 1, "precision": "fp32", "compile": False}
    settings |= {"scaling": "strong", "batch_size": 64, "warmup_steps": 2, "schedule": "constant"}
    settings |= {"lr": 0.001, "momentum": 0.9, "weight_decay": 5e-4}
    if description.is_pipeline:
        settings |= {"layout": "straight", "cuts": [3] if workers > 1 else None}
    if "microbatches" in description.option_names:
        settings |= {"microbatches": 4, "checkpoint": "never", "deferred_batch_norm": False}
    settings |= {"zero_stage": 3} if "zero_stage" in description.option_names else {}
    config = Config(
        implementation=implementation,
        dataset=data.recipe,
        model=model,
        workers=workers,
        workers_per_node=workers,
        **settings | keys,
    )
    code = usercode.locate(model) if ":" in model else None
    return kind(
        config=config,
        data=data,
        model=Model(model, code),
        site="local",
        processes=description.processes(workers),
    )


def launch(spec: Task, study: Path) -> Record:
    """Its result, with the seconds from starting the launcher to its exit."""
    snapshot.write(study)
    records.reset(study / spec.path)
    spec.save(study)
    command = [
        sys.executable,
        "-E",
        "-S",
        snapshot.path(),
        "launch",
        spec.path,
        sys.executable,
    ]
    began = time.perf_counter()
    subprocess.run(command, cwd=study, env=os.environ | {"DDLBENCH_JOB": "direct"}, check=False)
    result = folders.outcome(study / spec.path) | {"wall_seconds": time.perf_counter() - began}
    if result["status"] != "ok":
        raise RuntimeError(f"{spec.id}: {result['status']}: {result.get('reason')}")
    return result
