"""The released path of the types that a plug-in's trainer is given."""

from ddlbench.core.config import Config
from ddlbench.core.data import Data, Model

__all__ = ["Config", "Data", "Model"]
