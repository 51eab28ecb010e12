"""The copy of the worker that a study's jobs run.

Because jobs run a copy, they need no installed ddlbench, and an upgrade cannot change them.
"""

import shutil
import tempfile
from functools import cache
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.resources import PACKAGE

#: What the worker and plug-ins import. Subpackages are copied only if they are listed.
_PACKAGES = ("core", "workloads", "implementations", "advisor", "worker", "planning")
_SUBPACKAGES = ("implementations/tensorflow", "workloads/translation")
_MODULES = ("__init__.py", "errors.py", "spec.py")
_MAIN = "from ddlbench.worker.entry import main\n\nmain()\n"


def sources() -> list[Path]:
    packages = (*_PACKAGES, *_SUBPACKAGES)
    files = [file for package in packages for file in (PACKAGE / package).glob("*.py")]
    return sorted([*files, *(PACKAGE / name for name in _MODULES)])


@cache
def path() -> str:
    """Where the copy is within a study folder. Its name is a digest of the code."""
    return f"code/{records.digest([records.file_digest(file) for file in sources()])}"


def write(study: Path) -> None:
    target = study / path()
    if target.exists():
        return
    target.parent.mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".", dir=target.parent)) / "worker"
    for file in sources():
        copy = draft / "ddlbench" / file.relative_to(PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    (draft / "__main__.py").write_text(_MAIN)
    draft.rename(target)
    draft.parent.rmdir()
