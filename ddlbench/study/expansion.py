"""From a study's lists to every combination of their values. This needs no data and no models."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, TypeVar

from ddlbench.core import options, script
from ddlbench.core.errors import InputError
from ddlbench.core.options import Option
from ddlbench.implementations.descriptions import IMPLEMENTATIONS, Description
from ddlbench.study.parameters import KEYS, MAX_RUNS, Exclusion, Study

T = TypeVar("T")
#: `exclude` is tried on at most this many combinations, so that a vast study is refused quickly.
MAX_COMBINATIONS = 20 * MAX_RUNS


@dataclass(frozen=True)
class Combination:
    """One value of each key that describes a run. A key that is unset or unused is absent."""

    values: dict[str, Any]

    def __getitem__(self, option: Option[T]) -> T:
        return self.values[option.name]

    def __contains__(self, option: Option[Any]) -> bool:
        return option.name in self.values

    def get(self, option: Option[T], default: T) -> T:
        return self.values.get(option.name, default)

    @property
    def description(self) -> Description:
        return IMPLEMENTATIONS[self[options.IMPLEMENTATIONS]]

    def matches(self, exclusion: Exclusion) -> bool:
        return all(self.values.get(key) in values for key, values in exclusion.items())


def combinations(study: Study) -> list[Combination]:
    """Every combination that is not excluded. Raises `InputError` if there are too many."""
    grids = [
        _grid(study, IMPLEMENTATIONS[name], phase)
        for phase in study.phase
        for name in study.implementations
    ]
    total = sum(math.prod(map(len, grid.values())) for grid in grids)
    allowed = MAX_RUNS // study.first_repeats
    too_large = InputError(
        f"this study multiplies to {total * study.first_repeats:,} runs; the limit is {MAX_RUNS:,}"
    )
    if total > (MAX_COMBINATIONS if study.exclude else allowed):
        raise too_large
    wanted = list(islice(_not_excluded(grids, study.exclude), allowed + 1))
    if len(wanted) > allowed:
        raise too_large
    if not wanted:
        raise InputError("exclude leaves no run")
    return wanted


def _grid(study: Study, description: Description, phase: str) -> dict[str, list[Any]]:
    """The values of each key that the study sets and that this implementation and phase use."""
    grid = {
        name: getattr(study, name)
        for name, option in KEYS.items()
        if option.multiplies and getattr(study, name) and _is_used(option, description, phase)
    }
    grid["implementations"] = [description.name]
    grid["phase"] = [phase]
    if description.one_worker:
        grid["workers"] = [1]
    return grid


def _is_used(option: Option[Any], description: Description, phase: str) -> bool:
    if option is options.WORKERS_PER_NODE and (description.one_worker or description.one_process):
        return False
    if description.is_script and option.name not in script.KEYS:
        return False
    return phase in option.phases and (option.is_general or option.name in description.option_names)


def _not_excluded(
    grids: list[dict[str, list[Any]]], exclusions: list[Exclusion]
) -> Iterator[Combination]:
    for grid in grids:
        for values in product(*grid.values()):
            combination = Combination(dict(zip(grid, values, strict=True)))
            if not any(map(combination.matches, exclusions)):
                yield combination
