"""A released import path. See released.py. Predictions are checked in predictions.py."""

from ddlbench.analysis.released import section

__all__ = ["section"]
