"""Is the harness ever the bottleneck? Each figure is a ratio of things measured in turn.

python benchmarks/speed.py [PART ...]

The parts are bare, tutorial, stock, inputs, start, clock and memory. It needs only torch and
torchvision, and measures Horovod and torchgpipe where they are installed.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import mean, stdev
from typing import Any, TypedDict

import numpy as np
import timed_model
import torch
import tutorial
from direct import launch, pixels, task_of
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from ddlbench.core import records
from ddlbench.core.data import Data
from ddlbench.core.mesh import Share
from ddlbench.core.tasks import MemoryTask, Task
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.workloads.batches import Batches
from ddlbench.workloads.catalog import DATASETS

HERE = Path(__file__).parent
CPU = [torch.device("cpu")]
CORES = sorted(os.sched_getaffinity(0))[:2]
CORE_FIVE = {
    name: 1 if name == "pytorch" else 2
    for name in ("pytorch", "ddp", "horovod", "gpipe", "pipedream")
    if find_spec(IMPLEMENTATIONS[name].package or "torch")
}


class Figure(TypedDict):
    """One ratio, over all the rounds in which it was measured."""

    what: str
    #: The geometric mean of the rounds.
    ratio: float
    lowest: float
    highest: float
    #: As a share of the ratio. It is None after a single round.
    standard_error: float | None
    rounds: int
    target: str


def show(what: str, ratios: list[float], target: str) -> Figure:
    """Print a summary of the ratios, and return it."""
    logs = [math.log(ratio) for ratio in ratios]
    figure = Figure(
        what=what,
        ratio=math.exp(mean(logs)),
        lowest=min(ratios),
        highest=max(ratios),
        standard_error=stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else None,
        rounds=len(ratios),
        target=target,
    )
    spread = f"{figure['lowest']:.3f} to {figure['highest']:.3f}"
    if figure["standard_error"] is not None:
        spread += f", standard error {figure['standard_error']:.1%}"
    print(f"{what}: {figure['ratio']:.3f} ({spread}, n={len(logs)}); target {target}", flush=True)
    return figure


def in_turn(ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> list[float]:
    """The ratio of two measurements in each round. They take turns at going first."""
    ratios = []
    for turn in range(rounds):
        order = (ours, theirs) if turn % 2 else (theirs, ours)
        measured = {measure: measure() for measure in order}
        ratios.append(measured[ours] / measured[theirs])
    return ratios


def against_bare(task: Task, study: Path, turns: int) -> list[float]:
    task.save(study)
    command = [sys.executable, str(HERE / "bare.py"), str(study / task.path), str(turns)]
    places = [{"DDLBENCH_RANK": str(rank)} for rank in range(task.processes)]
    ranks = [subprocess.Popen(command, env=os.environ | place) for place in places]
    if sum(rank.wait() != 0 for rank in ranks):
        raise RuntimeError(f"{task.id} failed")
    return (records.read(study / task.path / "ratios.json") or {})["ratios"]


def against_tutorial(study: Path, model: str, steps: int, rounds: int, **keys: Any) -> list[float]:
    data = pixels(study, count=50_000)
    task = task_of("pytorch", model, data, threads=len(CORES), steps=steps, **keys)
    arguments = [model, study / str(data.location), steps, task.config.warmup_steps]
    command = [sys.executable, str(HERE / "tutorial.py"), *map(str, arguments)]
    return in_turn(
        lambda: launch(task, study)["samples_per_second"],
        lambda: float(subprocess.check_output(command)),
        rounds,
    )


def bare(study: Path) -> None:
    targets_for_one_worker = {"resnet18": 0.98, "lenet": 0.95}
    targets_for_two_workers = {"resnet18": 0.98, "lenet": 0.9}
    for model, batch, steps, turns in (("resnet18", 8, 2, 72), ("lenet", 64, 15, 160)):
        for name, workers in CORE_FIVE.items():
            if IMPLEMENTATIONS[name].is_pipeline:
                continue
            keys: Any = {"batch_size": batch * workers, "steps": steps, "warmup_steps": 1}
            ratios = against_bare(
                task_of(name, model, pixels(study), workers, **keys), study, turns
            )
            targets = targets_for_one_worker if workers == 1 else targets_for_two_workers
            show(f"{name} on {model}, against a bare loop", ratios, f"{targets[model]} or more")


def tutorials(study: Path) -> None:
    for model, steps, target in (("lenet", 200, 2), ("mobilenetv2", 4, 2), ("resnet18", 4, 1.1)):
        ratios = against_tutorial(study, model, steps, 3)
        show(f"{model}, against the tutorial script", ratios, f"{target} or more")


def stock(study: Path, rounds: int = 5) -> None:
    """A large model on synthetic data. Its inputs cost nothing, so only the tuning can gain."""
    noise = replace(DATASETS["imagenet"], kind="noise", augment="none")
    batch, steps, warmup = 8, 4, 3
    keys: Any = {"batch_size": batch, "steps": steps, "warmup_steps": warmup}
    task = task_of("pytorch", "resnet50", noise, threads=len(CORES), **keys)
    arguments = ["resnet50", batch, len(CORES), steps, warmup]
    command = [sys.executable, str(HERE / "stock.py"), *map(str, arguments)]
    ratios = in_turn(
        lambda: launch(task, study)["samples_per_second"],
        lambda: float(subprocess.check_output(command)),
        rounds,
    )
    show("resnet50 at ImageNet's shape, against a stock loop", ratios, "1.15 or more")


def inputs(study: Path) -> None:
    def rate(batches: Callable[[], Iterable], count: int) -> Callable[[], float]:
        def measure() -> float:
            stream: Iterator = iter(batches())
            next(stream)
            began = time.perf_counter()
            return sum(1 for _ in islice(stream, count)) / (time.perf_counter() - began)

        return measure

    def ours(data: Data, size: int, loaders: int) -> Callable[[], Iterable]:
        batches = Batches(data, study, True, size, Share(), 0)
        return lambda: batches.stream(10**6, CPU, loaders, torch.float32, True, True)

    torch.set_num_threads(1)
    os.sched_setaffinity(0, CORES[:1])
    data = pixels(study, count=50_000)
    loader = DataLoader(tutorial.Cifar(study / str(data.location)), 64, shuffle=True)
    ratios = in_turn(rate(ours(data, 64, 0), 600), rate(lambda: loader, 30), 7)
    show("CIFAR inputs on one core, against per-sample transforms", ratios, "20 or more")
    os.sched_setaffinity(0, CORES)
    data = photographs(study)
    folder = ImageFolder(data.source, tutorial.IMAGENET_TRANSFORM)
    loader = DataLoader(folder, 32, shuffle=True, num_workers=len(CORES))
    ratios = in_turn(rate(ours(data, 32, len(CORES)), 30), rate(lambda: loader, 30), 5)
    show("ImageNet-size JPEG inputs, against ImageFolder", ratios, "1.3 or more")


def photographs(study: Path, count: int = 1024) -> Data:
    """Textured files of ImageNet's usual size: 500 by 375 pixels, and about 110 kB."""
    from ddlbench.workloads.sources.imagefiles import ImageFiles, Split
    from ddlbench.workloads.sources.tree import Folder

    root, generator = study / "photographs", np.random.default_rng(0)
    names = [f"{index % 2}/{index}.jpg" for index in range(count)]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(generator.integers(256, size=(110, 147, 3), dtype="u1"))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(root / name, quality=88)
    data, tree = replace(DATASETS["imagenet"], train=count, location="."), Folder(root)
    split = Split(names, np.arange(count) % 2, np.array([tree.place(name) for name in names]))
    return replace(data, source=ImageFiles(tree, {"train": split}, data).save(study))


def start(study: Path) -> None:
    def import_torch() -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        return time.perf_counter() - began

    for name, workers in CORE_FIVE.items():
        task = task_of(name, "lenet", pixels(study, "mnist", 640), workers, epochs=1)

        def outside(task: Task = task) -> float:
            began = time.perf_counter()
            result = launch(task, study)
            wall_seconds = time.perf_counter() - began
            return wall_seconds - result["training_seconds"] - (result["eval_seconds"] or 0)

        ratios = in_turn(outside, import_torch, 3)
        show(f"{name}: time outside training, against importing torch", ratios, "2 or less")


def clock(study: Path) -> None:
    """Two workers halve the known step time, except under torchgpipe, which runs them in turn."""
    for name, workers in CORE_FIVE.items():
        task = task_of(
            name,
            f"{HERE}/timed_model.py:make",
            Data("noise", [4], 2, 10**4, 0, "", "plain"),
            workers,
            steps=8,
            batch_size=128,
        )
        known = 128 * timed_model.SECONDS * (2 if name in ("pytorch", "gpipe") else 1)
        show(
            f"{name}: reported over known step time",
            [launch(task, study)["step_seconds"] / known],
            "0.98 to 1.02",
        )


def memory(study: Path) -> None:
    for name, workers in CORE_FIVE.items():
        tasks = (
            task_of(name, "lenet", pixels(study), workers, MemoryTask, steps=n) for n in (20, 200)
        )
        short, long = (launch(task, study)["peak_memory_bytes"] for task in tasks)
        what = f"{name}: peak memory after ten times the steps ({(long - short) / 2**20:+.1f} MiB)"
        show(what, [long / short], "1.05 or less")


if __name__ == "__main__":
    parts: dict[str, Callable[[Path], None]] = {
        "bare": bare,
        "tutorial": tutorials,
        "stock": stock,
        "inputs": inputs,
        "start": start,
        "clock": clock,
        "memory": memory,
    }
    chosen = sys.argv[1:] or list(parts)
    # These are the CPU's figures, on the same two cores for all.
    if torch.cuda.is_available():
        os.execve(sys.executable, sys.orig_argv, os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    os.sched_setaffinity(0, CORES)
    with tempfile.TemporaryDirectory() as scratch:
        for part in chosen:
            parts[part](Path(scratch))
