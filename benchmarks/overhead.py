"""What `ddlbench run` costs beyond the training, in multiples of the time to import torch.

python benchmarks/overhead.py [ROUNDS]

Each round times an import of torch, a three-step study in a new folder, the same study again with
nothing left to do, and another import. The machine's speed drifts, so a round has its own unit.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

STUDY = "models: lenet\ndatasets: mnist-5k\nsteps: 3\nrepeats: 1\n"
FIRST_RUN_TARGET = 5
SECOND_RUN_TARGET = 2


def seconds(folder: str, *arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def one_round() -> tuple[float, float, float]:
    """The seconds of an import, and the first and the second run as multiples of that."""
    run = ["-m", "ddlbench", "run", "study.yaml", "--out", "out"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "study.yaml").write_text(STUDY)
        before = seconds(folder, "-c", "import torch")
        first = seconds(folder, *run)
        second = seconds(folder, *run)
        after = seconds(folder, "-c", "import torch")
    unit = mean([before, after])
    return unit, first / unit, second / unit


def summary(values: tuple[float, ...]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 5
    units, first_runs, second_runs = zip(*(one_round() for _ in range(rounds)), strict=True)
    print(f"import torch: {summary(units)} s")
    print(f"a three-step lenet study: {summary(first_runs)} imports; target {FIRST_RUN_TARGET}")
    print(f"the same, with nothing to do: {summary(second_runs)}; target {SECOND_RUN_TARGET}")
