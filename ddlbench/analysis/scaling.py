"""A released import path. See released.py. The scaling charts are in charts/scaling.py."""

from ddlbench.analysis.charts.scaling import throughput
from ddlbench.analysis.released import point

__all__ = ["point", "throughput"]
