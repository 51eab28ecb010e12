"""The mark that stands beside the name of a run which does not compute what its rivals do."""

from ddlbench.core import compression
from ddlbench.core.config import Config
from ddlbench.core.options import INFERENCE


def has_lossy_outputs(config: Config) -> bool:
    """Whether it is inference in a lower precision than fp32."""
    return config.phase == INFERENCE and config.precision != "fp32"


def mark(config: Config) -> str | None:
    """As in "lossy compression fp16" and "lossy precision int8"."""
    if method := compression.method_of(config):
        return f"lossy compression {method}"
    return f"lossy precision {config.precision}" if has_lossy_outputs(config) else None
