"""The process of one part: python -m gpu_check.part MODULE:FUNCTION FOLDER

The check leaves the part's settings in the folder, and the part leaves its findings there.
"""

import faulthandler
import json
import os
import signal
import sys
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from pkgutil import resolve_name

from ddlbench.core import records
from ddlbench.core.errors import one_line
from ddlbench.core.records import Record


@dataclass(frozen=True, kw_only=True)
class Settings:
    is_small: bool
    #: The expression that selects the device tests. If it is empty, all of them run.
    tests: str
    #: The first part finds out these three. They keep their defaults if it fails.
    gpus: int = 1
    has_bf16: bool = False
    is_real_gpu: bool = False


class Workspace:
    """A part's scratch folder. Its function is called with this."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.study = folder / "study"
        self._settings_file = folder / "settings.json"
        self._findings_file = folder / "findings.json"

    def create(self, settings: Settings) -> None:
        self.study.mkdir(parents=True)
        self._settings_file.write_text(json.dumps(asdict(settings)))
        self._findings_file.write_text("{}")

    @property
    def settings(self) -> Settings:
        return Settings(**json.loads(self._settings_file.read_text()))

    @property
    def findings(self) -> Record:
        return json.loads(self._findings_file.read_text())

    def note(self, **findings: object) -> None:
        """Store these at once, so that they are kept however the part ends.

        Two names have a meaning to the check. `failure` says why the part has failed, and
        `obstacle` says why no part can run on this machine.
        """
        records.write_text(self._findings_file, json.dumps(self.findings | findings))


def main(function: str, workspace: Workspace) -> None:
    # The check sends this signal to a part that has run out of time. The stack goes to a copy of
    # the file descriptor, because pytest captures the original.
    faulthandler.register(signal.SIGUSR1, file=os.dup(sys.stderr.fileno()))
    try:
        resolve_name(function)(workspace)
    except Exception as error:
        traceback.print_exc()
        workspace.note(failure=one_line(error))


if __name__ == "__main__":
    main(sys.argv[1], Workspace(Path(sys.argv[2])))
