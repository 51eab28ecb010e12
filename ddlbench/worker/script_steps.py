"""Counting a script's steps, through the hook that torch calls after every optimiser's step.

An iteration may call several optimisers, as a GAN's does. So a call begins a new step only if its
optimiser has been called since the last step began:

    calls   D G D G D G      D D G D D G
    steps   1 . 2 . 3 .      1 2 . 3 4 .

The time from one counted call to another is thus a whole number of iterations.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

#: torch wraps each class's `step` in a function with this code, which calls the hooks.
_HOOKED_STEP = Optimizer.profile_hook_step(lambda: None).__code__


class StepCounter:
    def __init__(self, on_step: Callable[[int], None]) -> None:
        """`on_step` is called at the end of each step, with the number of steps so far."""
        self.steps = 0
        #: The elements of the largest parameter that the first step's optimiser has.
        self.largest_parameter = 0
        self._on_step = on_step
        self._calls = 0
        #: The optimisers that were called in this step. See `_identity` for the keys and values.
        self._called: dict[tuple[int, int], Tensor | None] = {}
        self._process = os.getpid()

    def install(self) -> None:
        # A script may compile its optimiser's step, and must not compile the clock with it.
        after_call = torch.compiler.disable(self._after_call)
        register_optimizer_step_post_hook(lambda optimizer, *_: after_call(optimizer))
        scaled_step = torch.amp.GradScaler.step

        @functools.wraps(scaled_step)
        def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            """An update that is skipped for an overflow counts, as it does in the trainers."""
            calls = self._calls
            result = scaled_step(scaler, optimizer, *args, **kwargs)
            if self._calls == calls and scaler.is_enabled():
                after_call(optimizer)
            return result

        torch.amp.GradScaler.step = step  # type: ignore[method-assign, assignment]

    def _after_call(self, optimizer: Optimizer) -> None:
        self._calls += 1
        if os.getpid() != self._process or _is_within_another_step():
            return
        key, first_parameter = _identity(optimizer)
        is_new_step = not self._called or key in self._called
        if is_new_step:
            self._called.clear()
        self._called[key] = first_parameter
        if not is_new_step:
            return
        if self.steps == 0:
            sizes = (it.numel() for group in optimizer.param_groups for it in group["params"])
            self.largest_parameter = max(sizes, default=0)
        self.steps += 1
        self._on_step(self.steps)


def _identity(optimizer: Optimizer) -> tuple[tuple[int, int], Tensor | None]:
    """An optimiser is known by its parameters, so that one which is made anew is still the same.

    Its first parameter is returned too. While that is kept, no other tensor can get its id.
    """
    groups = [group["params"] for group in optimizer.param_groups if group["params"]]
    first = groups[0][0] if groups else None
    return (id(first), sum(map(len, groups))), first


def _is_within_another_step() -> bool:
    """ZeroRedundancyOptimizer calls an inner optimiser, and a subclass may call its base's step."""
    hooked_steps = 0
    frame = inspect.currentframe()
    while frame:
        hooked_steps += frame.f_code is _HOOKED_STEP
        frame = frame.f_back
    return hooked_steps > 1
