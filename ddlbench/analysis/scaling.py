"""A released import path. See released.py. The scaling charts are in charts/scaling.py."""

from ddlbench.analysis.released import point

__all__ = ["point"]
