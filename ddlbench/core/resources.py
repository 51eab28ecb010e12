"""The notebooks, studies and Slurm files that come with ddlbench."""

import json
import subprocess
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries them inside the package; a checkout has them beside it.
SHIPPED = PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent


def shipped_yaml(folder: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((SHIPPED / folder).glob("*.yaml"))}


@cache
def commit() -> str | None:
    """Of the checkout, with "-dirty" if it has been edited, or of what pip installed from git."""
    if (SHIPPED / ".git").exists():
        describe = ["git", "-C", str(SHIPPED), "describe", "--always", "--dirty", "--abbrev=40"]
        try:
            found = subprocess.run([*describe, "--exclude=*"], capture_output=True, check=False)
        except FileNotFoundError:
            return None
        return found.stdout.decode().strip() or None
    for origin in PACKAGE.parent.glob("ddlbench-*.dist-info/direct_url.json"):
        return json.loads(origin.read_bytes()).get("vcs_info", {}).get("commit_id")
    return None
