"""How near `ddlbench tune` comes to the best of a grid, on a quarter of the grid's device time.

    python benchmarks/tune.py DIR [CASE ...]      as root; runs what DIR lacks, and then judges

Each case is one model on two lab nodes with a shaped link. The grid is launched once, and is
counted as launched twice, which is the least that gives a verdict. The search is not held to the
grid's values. Its choice and the grid's best are then launched afresh, side by side.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import yaml
from links import ROOT

from ddlbench.analysis import results
from ddlbench.analysis.results import StoredRun
from ddlbench.core import folder as folders
from ddlbench.core import records, search_record
from ddlbench.core.config import Config
from ddlbench.implementations.own_keys import changes

Keys = dict[str, Any]

LINKS = ("1gbit", "200mbit")
MODELS: dict[str, Keys] = {
    "lenet-wide": {"datasets": "mnist", "batch_size": 256, "steps": 8},
    "resnet20": {"datasets": "cifar10", "batch_size": 64, "steps": 12},
    "llama": {"datasets": "tokens", "sequence_length": 64, "batch_size": 16, "steps": 8},
}
LLAMA = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
SHARED: Keys = {
    "synthetic": True,
    "workers": 2,
    "workers_per_node": 1,
    "warmup_steps": 3,
    "lr": 0.001,
    "verify": False,
}
GRID: Keys = {
    "implementations": [
        *("ddp", "horovod", "allreduce", "lightning", "fsdp", "deepspeed"),
        *("gpipe-dist", "pipedream-flush"),
    ],
    "accumulation": [1, 2],
    "sharding": ["all", "none"],
    "zero_stage": [1, 2, 3],
    "microbatches": [2, 4, 8],
    "repeats": 1,
    "pack": True,
}
LAUNCHES_OF_A_GRID = 2
#: One launch is too noisy to name the grid's best, so those this close to it are launched afresh.
CLOSE = 1.1
MOST_CHECKED = 3
FRESH_LAUNCHES = 3


def run(case: Path, model: str, link: str) -> None:
    with tempfile.TemporaryDirectory(prefix="lab-") as lab:
        command = [sys.executable, str(ROOT / "slurm" / "lab.py"), "run", lab, "--namespaces"]
        command += ["--nodes=2", "--cores=1", f"--rate={link}", "--"]
        subprocess.run(
            [*command, sys.executable, __file__, "--in-lab", lab, case, model], check=True
        )


def run_in_lab(lab: Path, case: Path, model: str) -> None:
    workload = {"models": model, **MODELS[model], **SHARED, "site": str(lab / "site.yaml")}
    if model == "llama":
        workload["models"] = str(case / "llama")
        records.write_text(case / "llama" / "config.json", json.dumps(LLAMA))
    if not (case / "grid" / "results.csv").exists():
        _ddlbench("run", case / "grid", workload | GRID)
    if not (case / "tune" / "answer.json").exists():
        _ddlbench("tune", case / "tune", workload | {"budget": _grid_seconds(case) / 4})
    contenders = _contenders(case)
    # The configurations take turns, so that a drift in the machine's speed favours none.
    for seed in range(FRESH_LAUNCHES if len(contenders) > 1 else 0):
        for number, config in enumerate(contenders):
            keys = {"implementations": config.implementation, **changes(config), "seed": seed}
            _benchmark(case / f"check-{number}-{seed}", workload | keys)


def _ddlbench(command: str, out: Path, keys: Keys) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    study = out.with_suffix(".yaml")
    study.write_text(yaml.safe_dump(keys))
    subprocess.run([sys.executable, "-m", "ddlbench", command, study, "--out", out], check=False)


def _benchmark(out: Path, keys: Keys) -> None:
    """One launch, without the notebooks and the report."""
    from ddlbench import Study
    from ddlbench.app import workflow

    if not folders.is_study(out):
        workflow.benchmark(workflow.prepare(Study(**keys, repeats=1, breakdown=False), out), out)


def _grid_seconds(case: Path) -> float:
    """Its profile is left out."""
    runs = [run for run in results.stored_runs(case / "grid") if "started_at" in run.outcome]
    once = sum(
        it.config.workers * (it.outcome["ended_at"] - it.outcome["started_at"]) for it in runs
    )
    return LAUNCHES_OF_A_GRID * once


def _as_run(run: StoredRun) -> Config:
    """With the cuts that the partitioner chose, and without what only follows from them."""
    settings = run.config.settings() | {"cuts": run.outcome["cuts"] or None}
    return Config.from_settings(settings)


def _contenders(case: Path) -> list[Config]:
    """The search's choice, and then the grid's best and those close behind it."""
    (answer,) = json.loads((case / "tune" / "answer.json").read_text())["answers"]
    tuned = results.stored_runs(case / "tune")
    choice = _as_run(next(run for run in tuned if run.config.id == answer["config_id"]))
    finished = [run for run in results.stored_runs(case / "grid") if run.status == "ok"]
    finished.sort(key=lambda run: -run.outcome["samples_per_second"])
    least = finished[0].outcome["samples_per_second"] / CLOSE
    best = [
        _as_run(it) for it in finished[:MOST_CHECKED] if it.outcome["samples_per_second"] >= least
    ]
    return list({_name(config): config for config in [choice, *best]}.values())


def _name(config: Config) -> str:
    settings = [f"{key}={value}" for key, value in changes(config).items() if key != "cutter"]
    return " ".join([config.implementation, *settings])


def judge(case: Path) -> bool:
    contenders = _contenders(case)
    rates = [1.0]
    if len(contenders) > 1:
        launches = [
            results.stored_runs(*case.glob(f"check-{number}-*"))
            for number in range(len(contenders))
        ]
        rates = [geometric_mean(it.outcome["samples_per_second"] for it in its) for its in launches]
    best = max(range(len(rates)), key=rates.__getitem__)
    record = search_record.read(case / "tune")
    (workload,) = record["workloads"]
    space = len(workload["tried"]) + sum(group["count"] for group in workload["not_tried"])
    share = search_record.spent_seconds(record) / _grid_seconds(case)
    (answer,) = json.loads((case / "tune" / "answer.json").read_text())["answers"]
    print(
        f"{case.name}: {_name(contenders[0])} ({answer['verdict']}) has "
        f"{rates[0] / rates[best]:.3f} of the rate of {_name(contenders[best])}. The search "
        f"launched {len(workload['tried'])} of {space} configurations, for {share:.1%} of the "
        f"grid's {_grid_seconds(case):,.0f} s."
    )
    return rates[0] >= rates[best] / 1.05 and share <= 0.25


def main(out: Path, wanted: list[str]) -> None:
    cases = {out / f"{model}-{link}": (model, link) for model in MODELS for link in LINKS}
    cases = {case: it for case, it in cases.items() if not wanted or case.name in wanted}
    for case, (model, link) in cases.items():
        run(case, model, link)
    print(f"{sum(map(judge, cases))} of {len(cases)} cases are met; the target is five of six")


if __name__ == "__main__":
    if sys.argv[1] == "--in-lab":
        run_in_lab(Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
    else:
        main(Path(sys.argv[1]).resolve(), sys.argv[2:])
