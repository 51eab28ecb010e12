"""How close PipeDream comes to its slowest stage, and how far it beats draining after each batch.

python benchmarks/pipeline.py [ROUNDS]

VGG-11 at CIFAR's shape, batch 32, on two one-core workers. Each round launches both pipelines and
then times each of PipeDream's stages in a bare loop, tuned alike, with no transfers or stashing.
"""

import os
import sys
import tempfile
import time

import made_up
import torch

from ddlbench import Study, load_results, notebook
from ddlbench.analysis import statistics
from ddlbench.analysis.tables import with_interval
from ddlbench.core.data import Model
from ddlbench.core.mesh import Mesh
from ddlbench.implementations import tuning
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.copies import arranged
from ddlbench.workloads.layers import Layers
from ddlbench.workloads.workload import Workload

BATCH, WARMUP, STEPS = 32, 4, 16


def stage_alone(layers: Layers, span: range) -> float:
    """Samples/s on one core."""
    stage = layers.stage(span)
    tuning.arrange(stage, channels_last=True)
    optimizer = torch.optim.SGD(stage.parameters(), 1e-4, 0.9, weight_decay=5e-4, fused=True)
    x = arranged(torch.randn(BATCH, *layers.boundary(span.start).shape), channels_last=True)
    x.requires_grad_(span.start > 0)
    gradient = torch.randn(BATCH, *layers.boundary(span.stop).shape) / 1000
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    for step in range(WARMUP + STEPS):
        if step == WARMUP:
            start = time.perf_counter()
        stage(x).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        x.grad = None
    seconds = time.perf_counter() - start
    os.sched_setaffinity(0, cores)
    return BATCH * STEPS / seconds


def main(rounds: int) -> None:
    torch.set_num_threads(1)
    tuning.tune_process(made_up.BASE)
    workload = Workload(Model("vgg11"), DATASETS["cifar10"])
    layers = Layers(workload.build(seed=0), workload)
    alone = []
    with tempfile.TemporaryDirectory() as out:
        for done in range(1, rounds + 1):
            study = Study.load(
                "pipelines",
                implementations=["pipedream", "pipedream-flush"],
                device="cpu",
                warmup_steps=WARMUP,
                steps=STEPS,
                trace=False,
                memory_run=False,
                repeats=done,
            )
            notebook.benchmark(study, out)
            runs = load_results(out).set_index("implementation")
            mesh = Mesh([1, 1], [int(runs.cuts[["pipedream"]].iloc[0])])
            alone.append([stage_alone(layers, mesh.layers(s, len(layers))) for s in (0, 1)])
    rates = {name: list(runs.samples_per_second[[name]]) for name in set(runs.index)}
    rates["slowest stage alone"] = min(map(list, zip(*alone, strict=True)), key=sum)
    print(runs[["cuts", "stage_busy_seconds", "timed_seconds"]])
    for name, values in rates.items():
        print(f"{name}: {with_interval(statistics.geometric_mean(values))} samples/s")
    for other, target in (("slowest stage alone", 0.9), ("pipedream-flush", 1.2)):
        ratio = with_interval(statistics.ratio(rates["pipedream"], rates[other]))
        print(f"pipedream / {other}: {ratio}; target {target} or more")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
