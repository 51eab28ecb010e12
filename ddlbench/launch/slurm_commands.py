"""Running Slurm's commands, and reading their answers."""

import os
import re
import subprocess
from collections.abc import Mapping

from ddlbench.core import spelling

# Slurm's commands are run without these variables. An enclosing job's would resize our steps, a
# user's defaults would filter our queries, and SBATCH_ variables outrank a script's own options.
_DROPPED_PREFIXES = ("SLURM_", "SRUN_", "SBATCH_", "SQUEUE_", "SINFO_", "SCANCEL_", "SACCT_")
_KEPT_VARIABLES = (
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_JWT",
    "SBATCH_RESERVATION",
    "SBATCH_CONSTRAINT",
)
#: The exit status with which a shell says that it did not find a command.
NOT_FOUND = 127


def chosen_clusters() -> str:
    """The clusters that the user's variables send jobs to. It is "" for the local one."""
    return os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS") or ""


def call(
    *command: str, clusters: str | None = None, exports: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's commands. The caller decides what a failure means.

    It goes to `clusters`, or else to those that the user has chosen.
    """
    variables = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT_VARIABLES or not name.startswith(_DROPPED_PREFIXES)
    }
    variables.update(exports or {})
    if clusters := chosen_clusters() if clusters is None else clusters:
        variables["SLURM_CLUSTERS"] = clusters
        if command[0] == "sacct":  # It is the one command that does not read the variable.
            command = (*command, f"--clusters={clusters}")
    try:
        return subprocess.run(
            command,
            capture_output=True,
            # Other jobs' names and paths need not be valid text.
            errors="replace",
            env=variables,
            check=False,
            # A kernel that is shut down terminates the rest of its process group. After Ctrl-C
            # under papermill, that would hit the very commands that cancel the jobs.
            start_new_session=True,
        )
    except FileNotFoundError:
        return subprocess.CompletedProcess(command, NOT_FOUND, "", f"{command[0]} is not on PATH")


def show(*what: str, clusters: str | None = None) -> list[dict[str, str]]:
    """The fields of each thing that `scontrol show` lists. It is empty if there is no answer."""
    answer = call("scontrol", "--all", "--oneliner", "show", *what, clusters=clusters)
    return [fields_of(line) for line in answer.stdout.splitlines() if "=" in line]


def fields_of(line: str) -> dict[str, str]:
    # Free text, such as a comment, may look like a field. The first of a name counts.
    return dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line)))


def parse_limit(text: str | None) -> int | None:
    """A count, or a time in seconds. It is None for UNLIMITED and NONE."""
    if not text or not text[0].isdigit():
        return None
    return round(spelling.seconds(text))
