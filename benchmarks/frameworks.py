"""What sharding saves, whether collectives see a shaped link's rate, and whether a GPT learns.

python benchmarks/frameworks.py sharding
python slurm/lab.py run /tmp/lab --namespaces --rate 200mbit -- python benchmarks/frameworks.py link
python benchmarks/frameworks.py text FILE
"""

import math
import sys
import tempfile
from pathlib import Path

import numpy as np

from ddlbench import Study, load_collectives, load_results, notebook


def sharding(out: str) -> None:
    notebook.benchmark(Study.load("sharding", device="cpu"), out)
    peaks = load_results(out).set_index("implementation").memory_run_bytes
    for name, peak in peaks.items():
        print(f"{name}: {peak / 2**20:,.0f} MiB, {peak / peaks['ddp']:.2f} of ddp's; target 0.85")


def link(out: str) -> None:
    keys = {"site": "slurm", "workers_per_node": 1, "repeats": 1}
    notebook.benchmark(Study.load("collectives-light", **keys, pack=True), out)
    for row in load_collectives(out).query("bytes == bytes.max()").itertuples():
        share = row.bus_bytes_per_second * 8 / 200e6
        print(
            f"{row.implementation} {row.collective}: {share:.2f} of 200 Mbit/s; target 0.85 to 1.15"
        )


def text(out: str, file: str) -> None:
    study = Study(models=["gpt-tiny"], datasets=[file], epochs=[2], repeats=1)
    notebook.benchmark(study, out)
    (run,) = load_results(out).itertuples()
    train, test = (
        np.load(next(Path(out).glob(f"data/*/x_{key}.npy"))) for key in ("train", "test")
    )
    labels = test[1 : 1 + run.eval_samples * run.sequence_length]  # the same tokens
    unigram = math.exp(-np.log(np.bincount(train)[labels] / len(train)).mean())
    print(f"held-out perplexity: gpt-tiny {run.perplexity:.0f}, unigram {unigram:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        globals()[sys.argv[1]](scratch, *sys.argv[2:])
