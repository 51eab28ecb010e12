"""A reproducible benchmark of the ways to parallelise deep learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["InputError", "Study", "load_collectives", "load_curves", "load_results", "run"]

if TYPE_CHECKING:
    from ddlbench.analysis.results import load_collectives, load_curves, load_results
    from ddlbench.driver import run
    from ddlbench.errors import InputError
    from ddlbench.study.parameters import Study

# Loaded on first use: the worker imports this package where pandas and papermill are absent.
_HOMES = {
    "InputError": "errors",
    "Study": "study.parameters",
    "load_collectives": "analysis.results",
    "load_curves": "analysis.results",
    "load_results": "analysis.results",
    "run": "driver",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ddlbench' has no attribute {name!r}")
    return getattr(import_module(f"ddlbench.{_HOMES[name]}"), name)
