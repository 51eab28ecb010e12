"""ddlbench's step time for the example scripts, against their own timing, and against torchrun.

python benchmarks/scripts.py [ROUNDS [STEPS]]

Each script prints when each of its steps ends. "own" is that record from the very run that ddlbench
timed, so it tests the clock. "torchrun" is the script alone, so it also tests what the hooks cost,
but it has the noise of another launch.
"""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import geometric_mean

from ddlbench import Study, notebook
from ddlbench.analysis.results import StoredRun, stored_runs
from ddlbench.core import script
from ddlbench.core.tasks import ScriptTask

EXAMPLES = Path(__file__).parents[1] / "examples" / "scripts"
NAMES = ("ddp", "lightning", "transformers")
WORKERS = 2
_STEP_END = re.compile(r"step (\d+) at ([\d.]+) s")
#: torchrun's store would listen on every interface, unless its process already serves that port.
_TORCHRUN = """
import sys, torch.distributed.run
from ddlbench.worker.script_process import serve_store
store = serve_store("127.0.0.1")
sys.argv[1:1] = ["--master-addr=127.0.0.1", f"--master-port={store.port}"]
torch.distributed.run.main()
"""


def step_seconds(output: str, run: StoredRun) -> float:
    """ddlbench stops a script before it can print its last step, so that one is left out."""
    ends = {int(step): float(seconds) for step, seconds in _STEP_END.findall(output)}
    first, last = run.config.warmup_steps, script.total_steps(run.config) - 1
    return (ends[last] - ends[first]) / (last - first)


def under_ddlbench(name: str, steps: int, out: Path) -> StoredRun:
    keys = {"workers": WORKERS, "steps": steps, "repeats": 1, "device": "cpu"}
    with redirect_stdout(sys.stderr):
        notebook.benchmark(Study.load(EXAMPLES / f"{name}.yaml", **keys), out)
    (run,) = stored_runs(out)
    if run.status != "ok":
        sys.exit(f"{name}: {run.reason}")
    return run


def output_under_torchrun(run: StoredRun) -> str:
    """What the same command prints until it has made the same steps."""
    assert isinstance(run.task, ScriptTask)
    torchrun = [sys.executable, "-c", _TORCHRUN, f"--nproc-per-node={WORKERS}"]
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    lines = []
    with subprocess.Popen(
        [*torchrun, str(run.task.file), *script.arguments(run.config)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        assert process.stdout
        for line in process.stdout:
            lines.append(line)
            if f"step {script.total_steps(run.config)} at" in line:
                process.terminate()  # torchrun then ends its ranks.
                process.communicate()
                return "".join(lines)
    sys.exit("".join(lines))


def main(rounds: int = 3, steps: int = 150) -> None:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    for name in NAMES:
        times: dict[str, list[float]] = {"ddlbench": [], "own": [], "torchrun": []}
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as out:
                run = under_ddlbench(name, steps, Path(out))
                (log,) = run.task_folder.glob("logs/*/rank0.log")
                times["ddlbench"].append(run.outcome["step_seconds"])
                times["own"].append(step_seconds(log.read_text(), run))
                times["torchrun"].append(step_seconds(output_under_torchrun(run), run))
        print(f"{name} on {WORKERS} workers: {1000 * geometric_mean(times['ddlbench']):.2f} ms")
        for other, target in (("own", "; target 0.98 to 1.02"), ("torchrun", "")):
            ratios = [a / b for a, b in zip(times["ddlbench"], times[other], strict=True)]
            print(
                f"  over {other}: {geometric_mean(ratios):.3f} "
                f"({min(ratios):.3f} to {max(ratios):.3f}){target}",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
