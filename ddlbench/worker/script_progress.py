"""How far a script has come, for the supervisor to say if it fails. Standard library only.

A script that hangs, is killed or calls `os._exit` leaves no report, so rank 0 keeps its count of
steps in a file.
"""

import os
from dataclasses import replace
from pathlib import Path

from ddlbench.core import script
from ddlbench.core.config import Config
from ddlbench.worker.diagnosis import Failure

_FILE = "steps-made"
HOW_STEPS_ARE_COUNTED = (
    "a step is a call of a torch.optim optimiser's step() in the process that ddlbench starts"
)


class Writer:
    """It overwrites a few bytes of an open file, which does not wait for the disk."""

    def __init__(self, logs: Path) -> None:
        self._file = os.open(logs / _FILE, os.O_WRONLY | os.O_CREAT, 0o666)
        self.write(0)

    def write(self, steps: int) -> None:
        os.pwrite(self._file, b"%12d\n" % steps, 0)


def explained(failure: Failure, config: Config, logs: Path) -> Failure:
    """The failure with the script's progress, unless it never started or has explained itself."""
    try:
        steps = int((logs / _FILE).read_text())
    except (OSError, ValueError):
        return failure
    name = config.model
    if failure.reason.startswith(f"{name} "):
        return failure
    if steps == 0 and failure.status == "timeout":
        reason = f"{name} made no optimiser step: {failure.reason}; {HOW_STEPS_ARE_COUNTED}"
    else:
        reason = f"{name} stopped after {steps} of {script.total_steps(config)} steps: "
        reason += failure.reason
    return replace(failure, reason=reason)
