"""The rate of each exported script, against that of the benchmarked run that it came from.

python benchmarks/export_rate.py [--rounds N] [--steps N] [IMPLEMENTATION ...]

Each round measures both for every implementation, one straight after the other, and the next round
swaps their order. The machine's speed drifts, so only the ratio within a round is used. Where
a ratio is within two standard errors of a limit, give it more rounds.
"""

import argparse
import contextlib
import io
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median, stdev

from ddlbench import Study, notebook
from ddlbench.analysis.results import stored_runs
from ddlbench.export import writing

TARGET = 0.05
#: The keys of each implementation, besides those of `STUDY`.
IMPLEMENTATIONS: dict[str, dict[str, object]] = {
    "ddp": {},
    "fsdp": {},
    "deepspeed": {},
    "horovod": {},
    "lightning": {},
    "gpipe-dist": {"cuts": [3], "microbatches": 4},
    "pipedream-flush": {"cuts": [3], "microbatches": 4},
    "mesh": {"cuts": [1], "microbatches": 4, "pipeline_parallel": 2},
    "pytorch": {},
    "allreduce": {},
}
STUDY = {
    "models": "lenet-wide",
    "datasets": "mnist-5k",
    "device": "cpu",
    "workers": 2,
    "batch_size": 128,
    "warmup_steps": 10,
    "repeats": 1,
    "verify": False,
    "breakdown": False,
}


def benchmarked_rate(name: str, steps: int, out: Path) -> float:
    keys: dict = STUDY | IMPLEMENTATIONS[name] | {"implementations": name, "steps": steps}
    with contextlib.redirect_stdout(io.StringIO()):
        notebook.benchmark(Study(**keys), str(out))
    (run,) = stored_runs(out)
    if run.status != "ok":
        sys.exit(f"{name}: {run.status}: {run.reason}")
    return run.outcome["samples_per_second"]


def exported_rate(folder: Path, workers: int) -> float:
    """The workers are started as torchrun would start them, but without its own slow imports."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(workers)}
    ranks = [
        subprocess.Popen(
            [sys.executable, folder / "train.py"],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # The study starts its ranks so too. Linux shares busy cores out by session.
            start_new_session=True,
        )
        for rank in map(str, range(workers))
    ]
    printed = "".join(rank.communicate()[0] for rank in ranks)
    if any(rank.returncode for rank in ranks):
        sys.exit(printed)
    return float(re.findall(r"(\S+) samples/s", printed)[-1])


def one_round(name: str, steps: int, number: int, home: Path) -> tuple[float, float]:
    study, folder = home / f"{name}-{number}", home / name
    workers = 1 if name == "pytorch" else 2
    if number % 2:
        exported = exported_rate(folder, workers)
        return benchmarked_rate(name, steps, study), exported
    benchmarked = benchmarked_rate(name, steps, study)
    if number == 0:
        writing.export(study, folder, name)
    return benchmarked, exported_rate(folder, workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="IMPLEMENTATION", default=[*IMPLEMENTATIONS])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in arguments.names}
    with tempfile.TemporaryDirectory() as home:
        for number in range(arguments.rounds):
            for name, pairs in rates.items():
                pairs.append(one_round(name, arguments.steps, number, Path(home)))

    print(f"{'samples/s':16}{'benchmarked':>12}{'exported':>10}{'ratio':>7}  range of the rounds")
    for name, pairs in rates.items():
        benchmarked, exported = (median(side) for side in zip(*pairs, strict=True))
        ratios = [ours / theirs for theirs, ours in pairs]
        logs = [math.log(ratio) for ratio in ratios]
        error = stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else math.nan
        verdict = "within" if abs(median(ratios) - 1) <= TARGET else "NOT within"
        print(
            f"{name:16}{benchmarked:12,.0f}{exported:10,.0f}{median(ratios):7.2f}  "
            f"{min(ratios):.2f} to {max(ratios):.2f}, standard error {error:.1%}; "
            f"{verdict} {TARGET:.0%}"
        )


if __name__ == "__main__":
    main()
