"""The viewer imports this until it calls `sections.live_figures`."""

from ddlbench.analysis.charts.curves import figures as learning

__all__ = ["learning"]
