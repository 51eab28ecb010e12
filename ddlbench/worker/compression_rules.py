"""What each way of compressing promises about the gradient that the workers receive."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ddlbench.core import compression
from ddlbench.core.config import Config
from ddlbench.core.options import POWERSGD

#: Values below this may have been flushed to zero, or have vanished when they were squared.
_NEGLIGIBLE = 1e-18
#: A few roundings in fp32 move a value by less than this share of itself.
_FP32_ROUNDING = 1e-6


class Gradient(NamedTuple):
    """One weight's gradient in one step. The tensors are matrices in fp64."""

    name: str
    step: int
    #: The mean of the workers' own gradients, and the mean of their absolute values.
    mean: Tensor
    magnitude: Tensor
    #: What this worker has received. It is None if the optimiser skips the weight.
    received: Tensor | None


class Rule(ABC):
    def __init__(self, limit: float) -> None:
        #: The worst departure from the rule so far, the most that would pass, and it in words.
        self.error = 0.0
        self.limit = limit
        self._fault = ""
        #: Why the gradients cannot be judged, if that is so.
        self._doubt: str | None = None

    def observe(self, gradient: Gradient) -> None:
        if not gradient.magnitude.isfinite().all():
            self._doubt = self._doubt or f"the gradient of {gradient.name} is not finite"
        if not self._doubt:
            self._judge(gradient)

    def finding(self) -> tuple[bool | None, str]:
        """Whether the rule was kept, and in words what was found."""
        if self.error > self.limit:
            return False, self._fault
        if self._doubt:
            return None, f"nothing could be checked, because {self._doubt}"
        return self._conclusion()

    def _note(self, error: Tensor | float, limit: float, fault: str) -> None:
        error = math.inf if math.isnan(error) else float(error)
        if error / limit > self.error / self.limit:
            self.error = error
            self.limit = limit
            self._fault = f"{fault}, by {error:.2g} of its size"

    @abstractmethod
    def _judge(self, gradient: Gradient) -> None: ...

    @abstractmethod
    def _conclusion(self) -> tuple[bool | None, str]:
        """The finding, given that no gradient has departed from the rule."""


def rule_of(config: Config) -> Rule:
    method = compression.method_of(config)
    assert method
    if method == POWERSGD:
        return PowerSGDRule(compression.rank_of(config))
    return RoundingRule(method, config.workers)


class RoundingRule(Rule):
    """Every value is a 16-bit number, and is as near to the mean as rounding has to leave it."""

    def __init__(self, method: str, workers: int) -> None:
        self.method = method
        self.workers = workers
        self.dtype = torch.float16 if method == "fp16" else torch.bfloat16
        self.format = torch.finfo(self.dtype)
        # A value is rounded when it is cast, when it is divided, and in each addition. One more
        # rounding allows for the check's own sums. This bound holds in any order of adding.
        super().__init__(limit=(1 + self.format.eps / 2) ** (workers + 2) - 1)
        self._unrounded: str | None = None

    def _judge(self, gradient: Gradient) -> None:
        name, _, mean, magnitude, received = gradient
        if received is None:
            return
        may_overflow = self.workers * magnitude.max() * (1 + self.limit) > self.format.max
        if may_overflow and not received.isfinite().all():
            self._doubt = f"the gradient of {name} overflows {self.method}; use compression bf16"
            return
        # Below the smallest normal number, the error of rounding no longer shrinks with the value.
        sizes = magnitude + max(self.format.smallest_normal, _NEGLIGIBLE)
        fault = f"the gradient of {name} is further from the workers' mean than rounding allows"
        self._note(((received - mean).abs() / sizes).max(), self.limit, fault)
        rounded = received.to(self.dtype).double()
        if not torch.allclose(rounded, received, rtol=_FP32_ROUNDING, atol=_NEGLIGIBLE):
            self._unrounded = name

    def _conclusion(self) -> tuple[bool | None, str]:
        if self._unrounded:
            return False, f"the gradient of {self._unrounded} was not sent in {self.method}"
        found = (
            f"each gradient was the workers' mean in {self.method}, to {self.error:.1e} of its "
            f"size, where rounding allows {self.limit:.1e}"
        )
        if self.error > 1 / (2 * self.workers):
            return None, f"{found}; among so many workers, that could hide the loss of one"
        return True, found


class PowerSGDRule(Rule):
    """Algorithms 1 and 2 of Vogels, Karimireddy and Jaggi (2019), by what they imply.

    Let M be the workers' mean gradient, plus all that earlier steps have left unsent. With Q from
    the last step, P is an orthonormal basis of MQ, the new Q is M'P, and G = PQ' is received. So:

        G has at most the stated rank;
        G'(M - G) = 0, because G is the projection of M onto P;
        (M - G)H' = 0 for the last step's H, because the rows of H lie in the last Q.

    These determine G. Unlike a second PowerSGD, they need neither the framework's first random Q,
    nor a basis of MQ, which rounding changes at will if M has a low rank.
    """

    least_limit = 1e-4

    def __init__(self, rank: int) -> None:
        super().__init__(self.least_limit)
        self.rank = rank
        self._random = torch.Generator().manual_seed(0)
        # These are by weight. The sum of its gradients' norms sets the scale of rounding.
        self._unsent: dict[str, Tensor] = {}
        self._last_rows: dict[str, Tensor] = {}
        self._scales: dict[str, float] = {}
        self._values_whole: dict[str, int] = {}
        self._values_sent: dict[str, int] = {}
        self._has_lost_anything = False
        self._has_used_its_rank = False

    def _judge(self, gradient: Gradient) -> None:
        name, step, mean, magnitude, received = gradient
        if received is None:
            if name in self._unsent:
                self._doubt = f"{name} gets a gradient only in some steps"
            return
        scale = self._scales[name] = self._scales.get(name, _NEGLIGIBLE) + float(magnitude.norm())
        rows, columns = mean.shape
        self._values_whole[name] = self._values_sent[name] = rows * columns
        is_factorised = compression.is_factorised(rows, columns, self.rank)
        is_whole = step < compression.UNCOMPRESSED_STEPS or not is_factorised
        if is_whole or not received.isfinite().all():
            fault = f"the gradient of {name} is not the workers' mean"
            self._note((received - mean).norm() / scale, self.least_limit, fault)
            return
        self._values_sent[name] = self.rank * (rows + columns)
        unsent = self._unsent[name] = mean + self._unsent.get(name, 0) - received
        self._has_lost_anything |= bool(unsent.norm() > self.least_limit * scale)
        # Each term of a product may add a rounding, which counts in a matrix over a vocabulary.
        limit = max(self.least_limit, max(rows, columns) * torch.finfo(torch.float32).eps / 2)

        # Random mixtures of its columns or rows stand for all of them.
        some_columns = received @ self._mixtures(columns)
        singular_values = torch.linalg.svdvals(some_columns) / scale
        self._has_used_its_rank |= bool(singular_values[self.rank - 1] > _FP32_ROUNDING)
        subject = f"the gradient of {name}"
        self._note(
            singular_values[self.rank], self.least_limit, f"{subject} exceeds rank {self.rank}"
        )
        fault = f"{subject} is not a projection of the workers' mean and the error fed back"
        self._note((_unit(some_columns).T @ unsent).norm() / scale, limit, fault)
        if name in self._last_rows:
            fault = f"{subject} does not follow from the last step's factors and error"
            self._note((unsent @ self._last_rows[name]).norm() / scale, limit, fault)
        self._last_rows[name] = _unit(received.T @ self._mixtures(rows))

    def _mixtures(self, length: int) -> Tensor:
        count = 2 * self.rank
        mixtures = torch.randn(length, count, generator=self._random, dtype=torch.float64)
        return mixtures / math.sqrt(count)

    def _conclusion(self) -> tuple[bool | None, str]:
        if not self._unsent:
            return True, (
                f"each gradient was the workers' mean, because no weight is large enough for "
                f"PowerSGD to compress at rank {self.rank}"
            )
        if not self._has_lost_anything:
            return None, f"nothing was lost, as no gradient of the check exceeds rank {self.rank}"
        if not self._has_used_its_rank:
            return False, f"every gradient was sent with a rank below {self.rank}"
        share = sum(self._values_sent.values()) / sum(self._values_whole.values())
        return True, (
            f"each gradient followed PowerSGD's rule at rank {self.rank}, with error feedback, to "
            f"{self.error:.0e} of its size; that sends {100 * share:.3g}% of the values"
        )


def _unit(matrix: Tensor) -> Tensor:
    return matrix / (matrix.norm() + _NEGLIGIBLE)
