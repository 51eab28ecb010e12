"""The tiny Transformer's time to 15 BLEU on Multi30k, checked with sacrebleu's own command.

python benchmarks/translation.py DATA_FOLDER [OUT]

DATA_FOLDER holds train.en, train.de, val.en and val.de, which may be gzipped.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from ddlbench import load_results

TARGET = 15


def run_study(data: Path, study_file: Path, out: Path) -> None:
    study = {
        "models": "transformer-tiny",
        "datasets": str(data),
        "columns": {"input": "en", "label": "de"},
        "device": "cpu",
        "target": TARGET,
        "evals_per_epoch": 4,
        "stop_at_target": True,
        "repeats": 1,
    }
    study_file.write_text(yaml.safe_dump(study))
    subprocess.run([sys.executable, "-m", "ddlbench", "run", study_file, "--out", out], check=True)


def agrees_and_passes(data: Path, out: Path) -> bool:
    (run,) = load_results(out).itertuples()
    reference = min(data.glob("val.de*"))
    translations = out / "runs" / run.run_id / "translations.txt"
    command = ["sacrebleu", str(reference), "-i", str(translations), "-f", "text", "-w", "4"]
    line = subprocess.run(
        [sys.executable, "-m", *command], check=True, capture_output=True, text=True
    ).stdout
    ours = f"BLEU|{run.bleu_signature} = {run.bleu:.4f}"
    print(f"ddlbench:  {ours}, after {run.updates} updates and {run.training_seconds:.0f} s")
    print(f"sacrebleu: {line.strip()}")
    print(f"verified: {run.verified}; target {TARGET} BLEU")
    return line.startswith(f"{ours} ") and run.bleu >= TARGET


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    data = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(sys.argv[2] if sys.argv[2:] else Path(scratch, "results"))
        run_study(data, Path(scratch, "multi30k.yaml"), out)
        sys.exit(0 if agrees_and_passes(data, out) else 1)
