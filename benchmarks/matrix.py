"""One real training step of DDLBench's 24 model-dataset pairs under each of five implementations.

python benchmarks/matrix.py [DIR]

Nothing is timed. It resumes, and exits 1 unless all 120 runs are ok.
"""

import sys
from collections import Counter

from ddlbench import Study, load_results, notebook

study = Study.load(
    "ddlbench",
    implementations=["pytorch", "ddp", "horovod", "gpipe", "pipedream"],
    workers=2,
    batch_size=2,
    steps=1,
    warmup_steps=0,
    repeats=1,
    breakdown=False,
)
out = sys.argv[1] if sys.argv[1:] else "results/matrix"
notebook.benchmark(study, out)
runs = load_results(out)
print(runs.pivot(index=["dataset", "model"], columns="implementation", values="status").to_string())
print(dict(Counter(runs.status)))
sys.exit(int(list(runs.status) != ["ok"] * 120))
