"""What a model's layers compute, hold and send, as counted on tensors that have no values.

workloads/sizing.py counts these, and advisor/ turns them into seconds. A figure of type T is a
number for one layer, or a sequence that has a number for each layer of a model.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Numerics(Enum):
    FP32 = "Everything is in fp32."
    AUTOCAST = "The weights are in fp32, and each product casts them to 16 bits."
    GATHERED = "The weights arrive in bf16, as FSDP gathers them. Autocast is on as well."


@dataclass(frozen=True, kw_only=True)
class Work(Generic[T]):
    """A forward pass or a backward pass."""

    matrix_flops: T
    convolution_flops: T
    attention_flops: T
    #: What the kernels read and write in the device's memory.
    moved_bytes: T
    kernels: T
    #: The all-reduces among a layer's tensor slices, and their size in all.
    reductions: T
    reduced_bytes: T


@dataclass(frozen=True, kw_only=True)
class LayerSize(Generic[T]):
    forward: Work[T]
    backward: Work[T]
    parameter_bytes: T
    trained_bytes: T
    #: What the forward pass keeps for the backward pass.
    activation_bytes: T
    #: What its passes need for a moment, besides that and the weights' gradients.
    working_bytes: T
    output_bytes: T


def combined(function: Callable[..., Any], *sizes: Any) -> Any:
    """Apply a function to each figure of these `LayerSize`s, and make another of the results."""
    first: Any = sizes[0]
    if not is_dataclass(type(first)):
        return function(*sizes)
    figures = {
        member.name: combined(function, *(getattr(size, member.name) for size in sizes))
        for member in fields(first)
    }
    return type(first)(**figures)


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    """The figures are linear in the batch size and in 1 / slices, so two of each are enough."""

    batch_sizes: list[int]
    #: The layers at each of those sizes.
    whole: list[LayerSize[list[float]]]
    #: The values that `tensor_parallel` may have besides 1, in rising order.
    slice_counts: list[int] = field(default_factory=list)
    #: The same as `whole`, for one of `slice_counts[0]` slices.
    sliced: list[LayerSize[list[float]]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class WeightSizes:
    """How a model's weights are divided."""

    trained_tensors: int
    #: For each layer, the bytes of the weights that get gradients.
    trained_bytes: list[int]
    #: The bytes of each unit that sharding gathers as a whole. The last unit is the root, which
    #: has every weight that is in no other unit.
    unit_bytes: list[int]
    #: Whether the model has blocks of layers, which recomputation needs.
    has_blocks: bool
    #: For each layer, the bytes of the tied weights that an earlier layer has too. It is empty if
    #: there are none.
    tied_bytes: list[int] = field(default_factory=list)
    #: The numbers of the layers that have weights but are in no block, such as a head.
    outside_blocks: list[int] = field(default_factory=list)
    #: For each weight that gets a gradient, the length of its first axis and the size of the rest.
    #: It is empty in an older profile.
    matrix_shapes: list[list[int]] = field(default_factory=list)
