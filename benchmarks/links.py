"""Running ddlbench on the lab cluster's two one-core nodes, with a link of a given rate."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LINKS = ("unshaped", "1gbit", "200mbit")


def run_on(link: str, study: str, out: Path, *changes: str) -> None:
    with tempfile.TemporaryDirectory(prefix="lab-") as lab:
        cluster = [sys.executable, str(ROOT / "slurm" / "lab.py"), "run", lab, "--namespaces"]
        cluster += ["--cores=1", *[f"--rate={link}"] * (link != "unshaped"), "--"]
        run = [sys.executable, "-m", "ddlbench", "run", study, "--out", str(out)]
        subprocess.run([*cluster, *run, "--set", f"site={lab}/site.yaml", *changes], check=True)
