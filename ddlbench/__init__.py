"""A reproducible benchmark of the ways to parallelise deep learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddlbench.core.version import __version__

__all__ = [
    "InputError",
    "Study",
    "__version__",
    "load_collectives",
    "load_curves",
    "load_results",
    "run",
]

if TYPE_CHECKING:
    from ddlbench.analysis.results import load_collectives, load_curves, load_results
    from ddlbench.app.driver import run
    from ddlbench.core.errors import InputError
    from ddlbench.study.parameters import Study

# Loaded on first use: the worker imports this package where pandas and papermill are absent.
_HOMES = {
    "InputError": "core.errors",
    "Study": "study.parameters",
    "load_collectives": "analysis.results",
    "load_curves": "analysis.results",
    "load_results": "analysis.results",
    "run": "app.driver",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ddlbench' has no attribute {name!r}")
    return getattr(import_module(f"ddlbench.{_HOMES[name]}"), name)
