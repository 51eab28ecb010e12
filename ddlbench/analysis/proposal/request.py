"""What a proposal is asked for."""

import re
from dataclasses import dataclass
from typing import Any

from ddlbench.analysis import advice
from ddlbench.core import spelling
from ddlbench.core.errors import InputError

DEFAULT_THRESHOLD = 0.75
_MOST_OF_ANYTHING = 1e18
_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


@dataclass(frozen=True, kw_only=True)
class Request:
    #: The length of the whole training. Exactly one of these three is set.
    epochs: float | None
    tokens: float | None
    steps: float | None
    #: The efficiency that a size has to keep.
    threshold: float
    #: The start of the id of the configuration whose sizes are wanted.
    config: str | None
    #: Further sizes to predict.
    workers: tuple[int, ...]
    #: The bytes per second between nodes that those assume. By default it is the measured link.
    bandwidth: float | None

    @property
    def length(self) -> str:
        """As in "90 epochs"."""
        lengths = {"epoch": self.epochs, "token": self.tokens, "step": self.steps}
        noun, count = next((noun, count) for noun, count in lengths.items() if count)
        number = f"{count:,.0f}" if count == round(count) else f"{count:,g}"
        return f"{number} {noun}" if count == 1 else f"{number} {noun}s"


def request(
    *,
    epochs: Any = None,
    tokens: Any = None,
    steps: Any = None,
    threshold: Any = None,
    config: Any = None,
    workers: Any = None,
    bandwidth: Any = None,
) -> Request:
    """From values as people type them. Raises `InputError`."""
    lengths = {
        "epochs": advice.parsed("epochs", epochs, _count),
        "tokens": advice.parsed("tokens", tokens, _count),
        "steps": advice.parsed("steps", steps, _count),
    }
    if sum(count is not None for count in lengths.values()) != 1:
        raise InputError("give the length of the whole training as one of epochs, tokens or steps")
    question = advice.question(workers, bandwidth)
    return Request(
        **lengths,
        threshold=advice.parsed("threshold", threshold, _share) or DEFAULT_THRESHOLD,
        config=advice.parsed("config", config, spelling.text),
        workers=question.workers,
        bandwidth=question.bandwidth,
    )


def _count(typed: Any) -> float:
    """As in 90, 2.5, 3e11 or 300B."""
    if re.fullmatch(r"[1-9]\d{0,2}\.\d00", spelling.text(typed)):
        raise ValueError(f'"{typed}" is ambiguous; write thousands without a point')
    count = spelling.number(typed, _MULTIPLES)
    if not 0 < count <= _MOST_OF_ANYTHING:
        raise ValueError(f"{typed} must be above 0, and at most {_MOST_OF_ANYTHING:g}")
    return count


def _share(typed: Any) -> float:
    share = spelling.decimal(typed)
    if not 0 < share <= 1:
        raise ValueError(f"{typed} is not a share; write 75% or 0.75")
    return share
