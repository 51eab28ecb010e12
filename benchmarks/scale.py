"""Large studies: planning 10,000 runs, their status, and the reports of 2,000 and of sweeps.

python benchmarks/scale.py

Each time is that of the whole command. Memory is that of all its processes together.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import made_up
import numpy as np
import psutil

from ddlbench import Study, notebook
from ddlbench.core import records

LARGE = {
    "implementations": "ddp,horovod",
    "datasets": "mnist",
    "synthetic": True,
    "device": "cpu",
    "workers": "1,2,4,8,16",
    "batch_size": "32,64,96,128,256",
    "lr": "[1,2,3,4,5,6,7,8,9,10]",
    "repeats": 20,
}


def measure(*arguments: object) -> tuple[float, float]:
    """The seconds that a ddlbench command takes, and its peak memory in bytes."""
    began = time.perf_counter()
    peak = 0
    command = psutil.Popen(
        [sys.executable, "-m", "ddlbench", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    while command.poll() is None:
        with suppress(psutil.Error):
            family = [command, *command.children(recursive=True)]
            peak = max(peak, sum(process.memory_info().rss for process in family))
        time.sleep(0.05)
    if command.returncode:
        raise RuntimeError(f"ddlbench {arguments[0]} failed")
    return time.perf_counter() - began, peak


def plan_and_status(scratch: Path) -> None:
    keys = [f"{key}={value}" for key, value in LARGE.items()]
    (scratch / "empty.yaml").write_text("site: local")
    seconds = median(measure("plan", scratch / "empty.yaml", "--set", *keys)[0] for _ in range(3))
    print(f"plan of 10,000 runs: {seconds:.2f} s; target 5 s")
    plan = notebook.prepare(Study.load(scratch / "empty.yaml", **LARGE), scratch / "large")
    for index, task in enumerate(plan.to_do(None)):
        records.end(scratch / "large" / task.path, "ok" if index % 10 else "failed", "made up")
    seconds = median(measure("status", scratch / "large")[0] for _ in range(3))
    print(f"status of 10,000 runs, a tenth of them failed: {seconds:.2f} s; target 2 s")


def reports(scratch: Path) -> None:
    implementations = ("ddp", "horovod", "pipedream", "gpipe-dist", "gpipe")
    generator = np.random.default_rng(0)
    for models in (2, 10, 20):
        study = scratch / f"models{models}"
        for model, name, workers in product(range(models), implementations, (1, 2, 4, 8, 16)):
            rates = (1000 * workers**0.8 * generator.lognormal(0, 0.05, 4)).tolist()
            made_up.add(study, name, workers, rates, model=f"model{model}", device="cuda")
        seconds, peak = measure("report", study)
        size = (study / "report.html").stat().st_size
        print(
            f"report of {100 * models:,} runs: {seconds:.1f} s, "
            f"{peak / 1e6:.0f} MB of memory, {size / 1e6:.1f} MB of HTML"
        )
    print("targets at 2,000 runs: 30 s, 1,000 MB and 10 MB")


def sweeps(scratch: Path) -> None:
    values_of: dict[str, list[Any]] = {
        "lr": [float(f"{1e-4 * 1.1**step:.3g}") for step in range(100)],
        "batch_size": [8 * step for step in range(1, 101)],
        "model": [f"model{number}" for number in range(100)],
    }
    generator = np.random.default_rng(0)
    for key, values in values_of.items():
        study = scratch / key
        for value, (name, workers) in product(values, [("pytorch", 1), ("ddp", 2), ("horovod", 2)]):
            rates = (1000 * workers**0.8 * generator.lognormal(0, 0.05, 2)).tolist()
            made_up.add(study, name, workers, rates, **{key: value})
        seconds, peak = measure("report", study)
        page = (study / "report.html").stat().st_size
        executed = (study / "notebooks" / "4_analysis.ipynb").stat().st_size
        print(
            f"report of 100 values of {key}: {seconds:.1f} s, {peak / 1e6:.0f} MB of memory, "
            f"{page / 1e6:.1f} MB of HTML, and a notebook of {executed / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        plan_and_status(Path(name))
        reports(Path(name))
        sweeps(Path(name))
