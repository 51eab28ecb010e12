"""Run a command on some stand-in devices:

PYTHONPATH=tests python -m cuda_stand_in DEVICES COMMAND ...
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from cuda_stand_in import build, environment

NOTICE = (
    "These devices are a stand-in for CUDA, not GPUs. No time, rate or power from them is real."
)

if len(sys.argv) < 3 or not sys.argv[1].isdigit():
    sys.exit(__doc__)
with tempfile.TemporaryDirectory() as folder:
    build(Path(folder))
    print(NOTICE, file=sys.stderr)
    status = subprocess.call(sys.argv[2:], env=environment(Path(folder), int(sys.argv[1])))
print(NOTICE, file=sys.stderr)
sys.exit(status)
