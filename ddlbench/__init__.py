"""A reproducible benchmark of the ways to parallelise deep learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddlbench.core.errors import InputError
from ddlbench.core.version import __version__

if TYPE_CHECKING:
    from ddlbench.analysis.results import load_collectives, load_curves, load_results
    from ddlbench.app.workflow import run
    from ddlbench.study.parameters import Study

__all__ = [
    "InputError",
    "Study",
    "__version__",
    "load_collectives",
    "load_curves",
    "load_results",
    "run",
]

# These are imported when they are first used, because the worker imports this package in
# environments that have no pandas and no papermill.
_MODULE_OF = {
    "Study": "ddlbench.study.parameters",
    "load_collectives": "ddlbench.analysis.results",
    "load_curves": "ddlbench.analysis.results",
    "load_results": "ddlbench.analysis.results",
    "run": "ddlbench.app.workflow",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ddlbench' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
