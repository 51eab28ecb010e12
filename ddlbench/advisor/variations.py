"""Other ways to run a configuration's workload: the values that its keys could have instead."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from ddlbench.advisor import layouts
from ddlbench.core import options
from ddlbench.core.config import Config, Value, usual_backend
from ddlbench.implementations.descriptions import IMPLEMENTATIONS, Description

#: The keys that are varied. None of them changes what is learnt from a batch, but for BatchNorm.
VARIED_KEYS = (
    "tensor_parallel",
    "pipeline_parallel",
    "layout",
    "microbatches",
    "accumulation",
    "checkpoint",
    "sharding",
    "zero_stage",
    "offload",
)
#: No more numbers of passes than this are tried. They are those that leave the fewest samples.
MOST_PASS_COUNTS = 8


def as_implementation(config: Config, name: str) -> Config:
    """The same workload and size, with another implementation at its defaults."""
    description = IMPLEMENTATIONS[name]
    settings: dict[str, Value] = config.settings()
    for key in IMPLEMENTATIONS[config.implementation].option_names:
        settings[key] = None
    for key in description.option_names:
        settings[key] = options.OPTIONS[key].default
    settings |= {"implementation": name, "backend": usual_backend(config.device), "layout": None}
    return description.settled(Config.from_settings(settings))


@dataclass(frozen=True, kw_only=True)
class Variations:
    config: Config
    #: The keys that have to keep their values.
    fixed: Collection[str]
    #: The values besides 1 that the model allows for `tensor_parallel`.
    slice_counts: Sequence[int]
    layer_count: int
    may_offload: bool = False
    #: None tries them all.
    most_pass_counts: int | None = MOST_PASS_COUNTS

    @property
    def description(self) -> Description:
        return IMPLEMENTATIONS[self.config.implementation]

    def __iter__(self) -> Iterator[Config]:
        """Only those that the implementation accepts. The model may still refuse some."""
        for arranged in self._arrangements():
            for config in self._with_passes(arranged):
                if not self.description.refusal(config):
                    yield config

    def _values(self, key: str, values: Sequence[Any]) -> Sequence[Any]:
        is_varied = key in self.description.option_names and key not in self.fixed
        return values if is_varied else [self.config.settings().get(key)]

    def _arrangements(self) -> Iterator[Config]:
        config = self.config
        workers, per_node = config.workers, config.workers_per_node
        divisors = [it for it in range(1, min(workers, self.layer_count) + 1) if workers % it == 0]
        grid: dict[str, Sequence[Any]] = {
            # Slices send so much that they are kept within a node.
            "tensor_parallel": [it for it in (1, *self.slice_counts) if per_node % it == 0],
            "pipeline_parallel": divisors,
            "layout": layouts.worth_trying(config, self.layer_count, is_deep=True),
            "checkpoint": ["never", "always"],
            "sharding": ["all", "node"] if 1 < per_node < workers else ["all"],
            "zero_stage": [2, 1, 3],
            "offload": [None, True] if self.may_offload else [None],
        }
        grid = {key: list(self._values(key, values)) for key, values in grid.items()}
        seen = set()
        for values in product(*grid.values()):
            settings = config.settings() | dict(zip(grid, values, strict=True))
            if "cuts" not in self.fixed:
                settings["cuts"] = None
            arranged = self.description.settled(Config.from_settings(settings))
            # Sharding within a node may come to the same as sharding over all replicas.
            identity = repr(self.description.mesh(arranged)), replace(arranged, sharding=None).id
            if identity not in seen:
                seen.add(identity)
                yield arranged

    def _with_passes(self, config: Config) -> list[Config]:
        """The counts leave each replica a power of two of samples in a pass, or else all."""
        key = "microbatches" if config.layout else "accumulation"
        if key not in self.description.option_names:
            return [config]
        if key in self.fixed and self.config.settings()[key]:
            return [config.with_value(options.OPTIONS[key], self.config.settings()[key])]
        replicas = max(self.description.mesh(config).replicas) if config.replicas else 1
        samples = max(config.global_batch // replicas, 1)
        counts = [math.ceil(samples / 2**power) for power in range(samples.bit_length())]
        option = options.OPTIONS[key]
        counts = sorted({1, *counts[: self.most_pass_counts]})
        return [config.with_value(option, count) for count in counts]
