"""The notebooks, studies and Slurm files that come with ddlbench."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries them inside the package; a checkout has them beside it.
SHIPPED = PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent


def shipped_yaml(folder: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((SHIPPED / folder).glob("*.yaml"))}
