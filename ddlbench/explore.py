"""The public path of the JupyterLab front end."""

from ddlbench.app.explore import explore

__all__ = ["explore"]
