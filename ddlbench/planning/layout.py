"""The released path of `ddlbench.core.mesh`."""

from ddlbench.core.mesh import Mesh as Layout
from ddlbench.core.mesh import Share, chunk, split

__all__ = ["Layout", "Share", "chunk", "split"]
