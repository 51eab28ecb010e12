"""Study folders of invented records, for trying the analysis on what would take days to run."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ddlbench.advisor.partition import LayerCost
from ddlbench.core import folder as folders
from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.data import Model
from ddlbench.core.records import Record
from ddlbench.core.tasks import RunTask, load_task
from ddlbench.workloads.catalog import DATASETS

BASE = Config(
    implementation="pytorch",
    dataset="mnist",
    model="lenet",
    workers=1,
    workers_per_node=1,
    batch_size=64,
    warmup_steps=5,
    lr=0.1,
    momentum=0.9,
    weight_decay=0.0,
    epochs=10,
    evals_per_epoch=1,
    target=0.9,
)
ENVIRONMENT = {"site": "local", "cpu": "A made-up CPU", "torch": "2.9"}


def add(
    study: Path,
    implementation: str,
    workers: int,
    rates: list[float],
    results: dict[int, Record] | None = None,
    node: str | None = None,
    **settings: Any,
) -> None:
    """A run for each rate. `results` changes the records of some repeats."""
    config = replace(BASE, implementation=implementation, workers=workers, **settings)
    plan = records.read(study / "plan.json") or folders.plan(folders.claim(study))
    for repeat, rate in enumerate(rates):
        spec = RunTask(
            config=config,
            data=DATASETS["mnist"],
            model=Model(config.model),
            site="local",
            processes=workers,
            repeat=repeat,
            node=node,
        )
        spec = replace(spec, verdict=f"verdicts/{implementation}.json")
        spec.save(study)
        task, generator = study / spec.path, np.random.default_rng(int(spec.id[-8:], 16))
        curve = [
            {
                "step": 100 * epoch,
                "epoch": epoch,
                "samples": 6400 * epoch,
                "seconds": 6400 * epoch / rate,
            }
            | {
                "train_loss": 2 / epoch,
                "score": 0.96 - 0.3 * math.exp(-epoch / 2) + generator.normal(0, 0.003),
            }
            for epoch in range(1, (config.epochs or 0) + 1)
        ]
        (task / "metrics.jsonl").write_text("".join(map(records.dumps, curve)))
        step = config.global_batch / rate
        records.write(
            task / "steps.json",
            {"steps": [[5 * n, step * generator.lognormal(0, 0.1)] for n in range(2, 201)]},
        )
        result: Record = {
            "status": "ok",
            "reason": None,
            "samples_per_second": rate,
            "step_seconds": step,
        }
        result |= {"timed_seconds": 995 * step, "data_wait_seconds": 50 * step, "samples": 63680}
        result |= {
            "seconds_to_target": config.target and 25600 / rate,
            "score": curve[-1]["score"] if curve else None,
        }
        result |= {
            "peak_memory_bytes": 2**30 + 2**30 // workers,
            "layout": config.layout or str(workers),
        }
        result |= {"cuts": []}
        result |= {"environment": ENVIRONMENT, "environment_id": "e", "platform_id": "p"}
        result |= {"hosts": [node or "host7"], "ended_at": 1.8e9 + rate}
        records.write(task / "result.json", result | (results or {}).get(repeat, {}))
        plan["tasks"].append(spec.path)
    records.write(study / "plan.json", plan)


def profile(
    study: Path, layers: list[LayerCost], bytes_per_second: float = 1e9, **changes: Any
) -> Path:
    """For the study's first run. The layers are for 64 rows, and take half as long for 32. Whole
    steps take just what their layers add up to; messages have no latency and need no CPU."""
    task = study / load_task(study / folders.plan(study)["tasks"][0]).profile_path
    steps = {}
    for rows in (1, 32, 64):
        keys = ("forward_seconds", "backward_seconds", "activation_bytes", "output_bytes")
        sized = [vars(cost) | {k: vars(cost)[k] * rows / 64 for k in keys} for cost in layers]
        records.write(task / f"layers-{rows}.json", {"rows": rows, "layers": sized})
        parts = ("forward_seconds", "backward_seconds", "update_seconds")
        steps[rows] = [sum(layer[key] for layer in sized) for key in parts]
    cost = dict.fromkeys(["seconds", "cpu_seconds", "cpu_seconds_per_byte"], 0.0)
    cost["seconds_per_byte"] = 1 / bytes_per_second
    link = dict.fromkeys(["exchange", "all_reduce", "all_gather", "reduce_scatter"], cost)
    costs: Record = {"rows": [*steps], "alone": steps, "together": {}, "untuned": {}, "room": 1}
    costs |= {"links": {"between": link}, "input_seconds": {"mnist": 0}, "start_seconds": 10}
    sizes = [cost.parameter_bytes for cost in layers]
    costs |= {"trained_bytes": sizes, "unit_bytes": [*sizes, 0], "trained_tensors": len(layers)}
    costs |= {"copy_seconds_per_byte": 0, "has_blocks": True}
    costs |= {"base_bytes": 0, "memory_bytes": 2**36, "shares_memory": False}
    records.write(task / "costs.json", costs | {"oversubscribed": False} | changes)
    return task
