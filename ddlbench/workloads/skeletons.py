"""Building and running a model on meta tensors, which have shapes but no values and no memory."""

import linecache
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from ddlbench.core.errors import InputError, Unsupported
from ddlbench.workloads import nested
from ddlbench.workloads.observation import is_users_module

#: Planning gives real weights only to a model that has at most this many bytes of them.
MOST_REAL_BYTES = 2**28
_NEEDS_VALUES = re.compile(r"\bmeta\b|data.dependent", re.IGNORECASE)
_MOST_GUESSES = 1000
#: The functions that stand between a question about a tensor and our answer to it.
_ON_THE_WAY = ("is_asked_by_assertion", "__torch_function__", "handle_torch_function")


class TooLarge(Exception):
    """A model can only be built with real weights, and they would take too much memory."""


def build(make: Callable[[], nn.Module]) -> nn.Module:
    """The model that `make` builds, with meta weights if it can do without real ones.

    The second attempt suits a factory that computes with other tensors, such as a schedule of
    drop rates. The last one raises whatever is wrong with the factory itself.
    """
    attempts: list[AbstractContextManager[Any]] = [torch.device("meta"), nullcontext()]
    for default_device in attempts:
        try:
            with _without_values(), default_device, _on_each_new_weight(_moved_to_meta), OnMeta():
                return make()
        except (InputError, Unsupported):
            raise
        except Exception as error:
            failure = error
    try:
        with _on_each_new_weight(_WithinLimit()):
            return make()
    except TooLarge:
        if needs_values(failure):
            raise
        raise failure from None


def weight_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def needs_values(error: BaseException) -> bool:
    """Whether this error comes from the lack of values, and so shows no fault in the model."""
    return isinstance(error, NotImplementedError) or bool(_NEEDS_VALUES.search(str(error)))


class OnMeta(TorchFunctionMode):
    """Keeps meta tensors where they are, and brings other tensors to them when the two meet."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = nested.tensors((args, kwargs))
        if not any(tensor.is_meta for tensor in given):
            return func(*args, **kwargs)
        if getattr(func, "__name__", "").endswith("grouped_mm") and args[0].dim() < args[1].dim():
            # Experts use this. On meta it refuses fp32, and one expert gives the same FLOPs.
            return args[0] @ args[1][0]
        if func in (Tensor.cpu, Tensor.cuda):
            return args[0]
        if func is Tensor.to and args[0].is_meta:
            targets = [*args[1:], *kwargs.values()]
            types_ = [getattr(target, "dtype", target) for target in targets]
            return args[0].to(next((it for it in types_ if isinstance(it, torch.dtype)), "meta"))
        if not all(tensor.is_meta for tensor in given):
            args, kwargs = nested.map_tensors(lambda it: it.to("meta"), (args, kwargs))
        return func(*args, **kwargs)


class Guessing(OnMeta):
    """Also answers when a meta tensor is asked whether it is true, so that a pass can go on.

    Most such questions only look for a shortcut or for bad input.
    """

    guesses = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The limit ends a loop that waits for a condition to come true.
        is_question = func in (Tensor.__bool__, Tensor.__contains__) or (
            func is Tensor.item and args[0].dtype == torch.bool
        )
        if is_question and args[0].is_meta and self.guesses < _MOST_GUESSES:
            self.guesses += 1
            return is_asked_by_assertion()
        return super().__torch_function__(func, types, args, kwargs)


def is_asked_by_assertion() -> bool:
    """Whether a tensor's truth is being asked for by an `assert` statement."""
    frames = traceback.walk_stack(sys._getframe())
    frame, line_number = next(it for it in frames if it[0].f_code.co_name not in _ON_THE_WAY)
    return linecache.getline(frame.f_code.co_filename, line_number).lstrip().startswith("assert ")


@contextmanager
def _without_values() -> Iterator[None]:
    """A checkpoint is opened but not read. Copying it into meta weights would only warn."""
    load = torch.load

    def load_shapes(file: Any, map_location: Any = None, *more: Any, **options: Any) -> Any:
        return load(file, "meta", *more, **options)

    modules_before = set(sys.modules)
    # transformers' `from_pretrained` would look for kernels for the meta device, and fail.
    kernels_before = os.environ.get("USE_HUB_KERNELS")
    os.environ["USE_HUB_KERNELS"] = "0"
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            mock.patch.object(torch, "load", load_shapes),
        ):
            yield
    finally:
        del os.environ["USE_HUB_KERNELS"]
        if kernels_before is not None:
            os.environ["USE_HUB_KERNELS"] = kernels_before
        # A file that was first imported in here has made meta tensors, which are of no later use.
        for name in filter(is_users_module, sys.modules.keys() - modules_before):
            del sys.modules[name]


@contextmanager
def _on_each_new_weight(replace: Callable[[nn.Parameter], nn.Parameter | None]) -> Iterator[None]:
    """A layer registers each weight before it initialises it, so before its memory is touched."""

    def hook(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        return None if parameter is None or nn.parameter.is_lazy(parameter) else replace(parameter)

    with register_module_parameter_registration_hook(hook):
        yield


def _moved_to_meta(parameter: nn.Parameter) -> nn.Parameter | None:
    if parameter.is_meta:
        return None
    return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)


class _WithinLimit:
    def __init__(self) -> None:
        self.total_bytes = 0

    def __call__(self, parameter: nn.Parameter) -> None:
        self.total_bytes += parameter.nbytes
        if self.total_bytes > MOST_REAL_BYTES:
            raise TooLarge
