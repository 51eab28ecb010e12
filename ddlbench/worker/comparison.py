"""How far a trainer's weights are from the oracle's, as a share of what training changed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ddlbench.implementations.base import State

#: Each update rounds each weight. This many units in the last place, per step, are not an error.
_ROUNDINGS_PER_STEP = 2
#: A tensor's change counts as at least this share of the largest change of any weight. A bias
#: before BatchNorm, for example, changes only by rounding.
_LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class Result:
    """The end of one training, on the CPU."""

    state: State
    eval_losses: list[float]


@dataclass(frozen=True)
class Reference:
    """The oracle's result, and where it started from."""

    initial: State
    expected: Result
    #: The names of the parameters. The state's other entries are buffers.
    weights: set[str]
    steps: int

    def largest_error(self, actual: Result) -> tuple[float, str]:
        """The error, and in words what has it."""
        expected = self.expected.state
        changes = {name: _distance(self.initial[name], expected[name]) for name in expected}
        weight_changes = [change for name, change in changes.items() if name in self.weights]
        least_change = max(_LEAST_SHARE * max(weight_changes, default=0), 1e-30)
        errors = [(0.0, "")]
        for name in expected.keys() & actual.state.keys():
            distance = _distance(actual.state[name], expected[name]) - self._rounding(name)
            error = max(distance, 0) / max(changes[name], least_change)
            errors.append((math.inf if math.isnan(error) else error, f"the change in {name}"))
        for loss, wanted in zip(actual.eval_losses, self.expected.eval_losses, strict=False):
            if math.isfinite(wanted):
                error = abs(loss - wanted) / max(abs(wanted), _LEAST_SHARE)
                errors.append((math.inf if math.isnan(error) else error, "the held-out loss"))
        return max(errors)

    def _rounding(self, name: str) -> float:
        tensor = self.expected.state[name]
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return 0.0
        size = _distance(tensor, torch.zeros_like(tensor))
        rounding = _ROUNDINGS_PER_STEP * self.steps * torch.finfo(tensor.dtype).eps * size
        return rounding if math.isfinite(rounding) else 0.0


def on_cpu(state: State) -> State:
    """A copy. A module's extra state, which need not be a tensor, is left out."""
    return {
        name: tensor.detach().to_dense().to("cpu", copy=True)
        for name, tensor in state.items()
        if isinstance(tensor, Tensor)
    }


def _distance(first: Tensor, second: Tensor) -> float:
    if first.shape != second.shape:
        return math.inf
    dtype = torch.complex128 if first.is_complex() else torch.float64
    # A mask may hold infinities, which are equal to each other but have no difference.
    differences = torch.where(first == second, 0, first.to(dtype) - second.to(dtype))
    return float(differences.norm())
