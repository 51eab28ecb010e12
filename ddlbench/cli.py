"""The path that installed `ddlbench` commands import."""

from ddlbench.app.cli import main

__all__ = ["main"]
