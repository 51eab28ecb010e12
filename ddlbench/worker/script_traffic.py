"""Whether a script's ranks train together, judged by what their process groups carry.

A process group numbers its collectives. Those that Python asks for are also seen here, with their
tensors. The rest come from torch's own C++, which means DDP's gradients or DTensor's shards.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

#: A message with fewer values is taken for a loss or a metric, unless the model is as small.
_FEWEST_VALUES = 16
_COLLECTIVES = ("allreduce", "allgather", "alltoall", "reduce", "broadcast", "gather", "scatter")
_OPERATIONS = (*_COLLECTIVES, "all_reduce", "all_gather", "all_to_all", "barrier", "send", "recv")


class Traffic:
    def __init__(self) -> None:
        self._calls_from_python = 0
        #: The most floating-point values that one of those calls has had in a tensor.
        self._largest_message = 0
        self._collectives_at_start: int | None = None

    def install(self) -> None:
        for name, method in list(vars(dist.ProcessGroup).items()):
            if name.removeprefix("_").startswith(_OPERATIONS):
                setattr(dist.ProcessGroup, name, self._watched(method))

    def restart(self) -> None:
        self._calls_from_python = 0
        self._largest_message = 0
        self._collectives_at_start = _collectives()

    def has_shared_work(self, largest_parameter: int) -> bool:
        """Whether more than barriers, losses and metrics have been sent since the restart."""
        before, now = self._collectives_at_start, _collectives()
        if before is None or now is None:
            return True  # There is no evidence against it.
        if now - before > self._calls_from_python:
            return True
        return self._largest_message >= max(min(_FEWEST_VALUES, largest_parameter), 1)

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def watched(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._calls_from_python += 1
                size = _most_values([*args, *kwargs.values()])
                self._largest_message = max(self._largest_message, size)
            return method(group, *args, **kwargs)

        return watched


def _most_values(value: object) -> int:
    if isinstance(value, Tensor):
        return value.numel() if value.is_floating_point() or value.is_complex() else 0
    return max(map(_most_values, value), default=0) if isinstance(value, list | tuple) else 0


def _collectives() -> int | None:
    """The number so far, over all groups. It is None if a backend, such as MPI, keeps no count."""
    groups: Any = dist.distributed_c10d._world.pg_map
    try:
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (RuntimeError, AttributeError):
        return None


def why_alone(workers: int) -> str | None:
    """How the script has failed to join the other ranks, in words that follow its name."""
    if not dist.is_initialized():
        return (
            "ignores the other ranks: it never joins a process group, so each rank trains alone; "
            "call init_process_group, and wrap the model in DistributedDataParallel"
        )
    if dist.get_world_size() != workers:
        return (
            f"ignores the other ranks: its process group has the size {dist.get_world_size()}, "
            f"not {workers}; let init_process_group read RANK and WORLD_SIZE"
        )
    return None
