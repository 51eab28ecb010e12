"""The quickstart's wall time against the work that its runs could not have avoided.

python benchmarks/quickstart.py [DIR]
"""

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
    subprocess.run([sys.executable, *arguments], check=True)
    return time.perf_counter() - began


with tempfile.TemporaryDirectory() as scratch:
    out = sys.argv[1] if sys.argv[1:] else scratch
    if Path(out, "plan.json").exists():
        sys.exit(f"{out} holds a study already, whose runs would be reused")
    imports = [seconds("-c", "import torch") for _ in range(3)]
    wall = seconds("-m", "ddlbench", "run", "quickstart", "--out", out)
    imports += [seconds("-c", "import torch") for _ in range(3)]
    runs = load_results(out)
    verifying = sum(verdict["seconds"] for verdict in verdicts_of(stored_runs(out)))
own = runs.training_seconds.sum() + runs.eval_seconds.sum() + len(runs) * median(imports)
print(f"wall time {wall:.0f} s; target 300 s")
print(f"over training, evaluation and torch imports ({own:.0f} s): {wall / own:.2f}; target 1.5")
print(f"verification ({verifying:.1f} s) adds {verifying / (wall - verifying):.1%}; target 15%")
print(f"accuracy from {runs.accuracy.min():.1%} to {runs.accuracy.max():.1%}; target 93%")
