"""The quickstart's wall time, in imports of torch, and how often it ends in a decided answer.

python benchmarks/quickstart.py [TIMES]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from ddlbench import load_results
from ddlbench.analysis.results import stored_runs
from ddlbench.analysis.verification import verdicts_of


def seconds(*arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def measure(out: Path) -> tuple[float, bool]:
    """Run it once. Return its time in imports of torch, and whether its answer is decided."""
    imports = [seconds("-c", "import torch") for _ in range(3)]
    wall = seconds("-m", "ddlbench", "run", "quickstart", "--out", str(out))
    imports += [seconds("-c", "import torch") for _ in range(3)]
    runs = load_results(out)
    verifying = sum(verdict["seconds"] for verdict in verdicts_of(stored_runs(out)))
    (answer,) = json.loads((out / "answer.json").read_text())["answers"]
    print(
        f"{wall:.0f} s, or {wall / median(imports):.1f} imports of torch; {len(runs)} runs with "
        f"{runs.accuracy.min():.1%} to {runs.accuracy.max():.1%} accuracy; verification adds "
        f"{verifying / (wall - verifying):.1%}\n  {answer['verdict']}: {answer['text'][0]}",
        flush=True,
    )
    return wall / median(imports), answer["verdict"] != "undecided"


if __name__ == "__main__":
    times = int(sys.argv[1]) if sys.argv[1:] else 5
    with tempfile.TemporaryDirectory() as scratch:
        measured = [measure(Path(scratch, str(number))) for number in range(times)]
    print(f"median {median(imports for imports, _ in measured):.1f} imports of torch; target 60")
    print(f"decided {sum(is_decided for _, is_decided in measured)} of {times}; target 4 of 5")
