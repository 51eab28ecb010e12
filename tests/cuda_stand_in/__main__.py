"""Run a command on some stand-in devices:

PYTHONPATH=tests python -m cuda_stand_in DEVICES COMMAND ...
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from cuda_stand_in import build, environment

if len(sys.argv) < 3 or not sys.argv[1].isdigit():
    sys.exit(__doc__)
with tempfile.TemporaryDirectory() as folder:
    build(Path(folder))
    sys.exit(subprocess.call(sys.argv[2:], env=environment(Path(folder), int(sys.argv[1]))))
