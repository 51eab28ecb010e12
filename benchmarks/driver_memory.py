"""The memory of `ddlbench run`, with all of its processes, while it follows Slurm jobs.

python benchmarks/driver_memory.py    starts a lab cluster
"""

import math
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
TARGET_BYTES = 400e6
#: Jobs that are held in the queue are watched for this long, and the others until they end.
HELD_SECONDS = 20
#: Changes to the quickstart. Its jobs are held, unless they name another site.
STUDIES = {
    "three short runs, until they end": [
        "site=slurm",
        "implementations=pytorch",
        "steps=5",
        "repeats=3",
    ],
    "the quickstart": [],
    "the same with 9,000 runs": ["repeats=1800", "pack=true"],
    "the same with resnet50 and vit_b_16 on synthetic ImageNet": [
        "models=resnet50,vit_b_16",
        "datasets=imagenet",
        "synthetic=true",
    ],
}


def resident_bytes(pid: int) -> int:
    """Of a process and its descendants. A page that they share is counted for each of them."""
    driver = psutil.Process(pid)
    total = 0
    for process in [driver, *driver.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def measure(folder: Path, changes: list[str]) -> tuple[int, int]:
    """The peak until the first job is submitted, and the peak from then on."""
    site = folder / "held.yaml"
    site.write_text("sbatch_options: --hold\n")
    out = folder / "out"
    command = [sys.executable, "-m", "ddlbench", "run", "quickstart", "--out", str(out)]
    is_held = "site=slurm" not in changes
    command += ["--set", "workers_per_node=1", *changes]
    if is_held:
        command.append(f"site={site}")
    planning = following = 0

    def has_jobs() -> bool:
        return any(out.glob("jobs/open/*.json"))

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while not has_jobs():
            if driver.poll() is not None:
                sys.exit("ddlbench ended without submitting a job")
            planning = max(planning, resident_bytes(driver.pid))
            time.sleep(0.05)
        deadline = time.monotonic() + (HELD_SECONDS if is_held else math.inf)
        while has_jobs() and time.monotonic() < deadline:
            following = max(following, resident_bytes(driver.pid))
            time.sleep(0.05)
        driver.send_signal(signal.SIGTERM)
    subprocess.run([sys.executable, "-m", "ddlbench", "cancel", str(out)], check=True)
    return planning, following


def main() -> None:
    if sys.argv[1:] != ["--in-lab"]:
        with tempfile.TemporaryDirectory(prefix="lab-") as lab:
            cluster = [sys.executable, str(ROOT / "slurm" / "lab.py"), "run", lab, "--"]
            subprocess.run([*cluster, sys.executable, __file__, "--in-lab"], check=True)
        return
    for name, changes in STUDIES.items():
        with tempfile.TemporaryDirectory() as folder:
            planning, following = measure(Path(folder), changes)
        print(
            f"{name}: {following / 1e6:.0f} MB while following jobs; "
            f"target {TARGET_BYTES / 1e6:.0f} MB. Before that, up to {planning / 1e6:,.0f} MB"
        )


if __name__ == "__main__":
    main()
