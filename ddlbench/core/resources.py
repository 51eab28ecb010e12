"""Where the notebooks, studies and Slurm files that come with ddlbench are, and its commit."""

import json
import subprocess
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
#: A wheel has the shipped files inside the package, and a checkout has them beside it.
SHIPPED = PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent


def shipped_yaml(folder: str) -> dict[str, Path]:
    """The YAML files in one of the shipped folders, by name."""
    return {path.stem: path for path in sorted((SHIPPED / folder).glob("*.yaml"))}


@cache
def commit() -> str | None:
    """The commit of this checkout, or the one that pip installed from git.

    It ends in "-dirty" if the checkout has been edited.
    """
    if (SHIPPED / ".git").exists():
        describe = ["describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            git = subprocess.run(["git", "-C", SHIPPED, *describe], capture_output=True)
        except FileNotFoundError:
            return None
        return git.stdout.decode().strip() or None
    for origin in PACKAGE.parent.glob("ddlbench-*.dist-info/direct_url.json"):
        return json.loads(origin.read_bytes()).get("vcs_info", {}).get("commit_id")
    return None
