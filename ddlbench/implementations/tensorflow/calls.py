"""What each of torch's functions and tensor methods becomes in a `Program`.

Every handler names the arguments that it understands, as torch does. A call that has any other is
refused, so that no setting can be dropped silently.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ddlbench.core.errors import Unsupported
from ddlbench.implementations.tensorflow import program
from ddlbench.implementations.tensorflow.program import Operation, Pair, Program, Shape, Step

#: It stands for the number of samples, wherever the model asks for a size.
BATCH = "the batch size"


@dataclass(eq=False)
class Value:
    """One tensor of the forward pass. An operation in place gives it a new `number`."""

    number: int
    shape: Shape
    #: The other tensors that share its memory in torch.
    views: list["Value"] = field(default_factory=list)
    #: Whether one of those has been changed in place.
    is_stale: bool = False


@dataclass
class Builder:
    #: The name of each of the model's weights and buffers. A tied weight has its first name.
    names: dict[torch.Tensor, str]
    program: Program = field(default_factory=Program)

    def add(self, operation: Operation, inputs: list[Any], shape: Shape | None = None) -> Value:
        require(all(isinstance(it, Value) for it in inputs), "of a weight or a constant")
        self.program.steps.append(Step(operation, tuple(it.number for it in inputs)))
        return Value(len(self.program.steps), inputs[0].shape if shape is None else shape)

    def name(self, tensor: Any) -> str:
        is_stored = isinstance(tensor, torch.Tensor) and tensor in self.names
        require(is_stored, "with weights that are computed")
        return self.names[tensor]

    def name_if_any(self, tensor: Any) -> str | None:
        return None if tensor is None else self.name(tensor)


def require(condition: object, obstacle: str) -> None:
    """`obstacle` follows the name of the operation in the message."""
    if not condition:
        raise Unsupported(obstacle)


def _pair(value: Any) -> Pair:
    numbers = [value] if isinstance(value, int) else list(value)
    return numbers[0], numbers[-1]


def _image(x: Any) -> Shape:
    require(isinstance(x, Value) and len(x.shape) == 3, "of anything but images")
    return x.shape


def _stored(x: Value, result: Value, inplace: bool) -> Value:
    if not inplace:
        return result
    x.number = result.number
    for view in x.views:
        view.is_stale = True
    return x


def _conv2d(
    builder: Builder,
    input: Value,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    channels, *sides = _image(input)
    name = builder.name(weight)
    filters, _, *kernel = weight.shape
    require(_pair(dilation) == (1, 1), "with dilation")
    if padding == "same":
        require(all(size % 2 for size in kernel), 'with padding="same" and an even kernel')
        padding = [size // 2 for size in kernel]
    stride, padding = _pair(stride), _pair(0 if padding == "valid" else padding)
    # TensorFlow's depthwise convolution has one stride for both axes.
    is_depthwise = 1 < groups == channels and stride[0] == stride[1]
    operation = program.Convolution(
        name, builder.name_if_any(bias), stride, padding, groups, is_depthwise
    )
    axes = zip(sides, kernel, stride, padding, strict=True)
    sides = [(side + 2 * pad - size) // step + 1 for side, size, step, pad in axes]
    return builder.add(operation, [input], (filters, *sides))


def _linear(builder: Builder, input: Value, weight: Any, bias: Any = None) -> Value:
    require(isinstance(input, Value) and len(input.shape) == 1, "of inputs that are not flat")
    operation = program.Linear(builder.name(weight), builder.name_if_any(bias))
    require(weight.dim() == 2, "with a weight that is no matrix")
    return builder.add(operation, [input], (len(weight),))


def _pool(
    builder: Builder, x: Value, is_max: bool, kernel: Any, stride: Any, padding: Any, ceil: bool
) -> Value:
    channels, *sides = _image(x)
    kernel, stride = _pair(kernel), _pair(stride or kernel)
    counts, pads = [], []
    for side, size, step, pad in zip(sides, kernel, stride, _pair(padding), strict=True):
        count = (math.ceil if ceil else math.floor)((side + 2 * pad - size) / step) + 1
        if (count - 1) * step >= side + pad:
            count -= 1  # No window starts in the padding after the image.
        counts.append(count)
        pads.append((pad, max((count - 1) * step + size - side - pad, 0)))
    operation = program.Pool(is_max, kernel, stride, (pads[0], pads[1]))
    return builder.add(operation, [x], (channels, *counts))


def _max_pool2d(
    builder: Builder,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    require(_pair(dilation) == (1, 1), "with dilation")
    require(not return_indices, "with return_indices")
    return _pool(builder, input, True, kernel_size, stride, padding, ceil_mode)


def _avg_pool2d(
    builder: Builder,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    require(not ceil_mode, "with ceil_mode")
    require(count_include_pad or not any(_pair(padding)), "with count_include_pad=False")
    require(divisor_override is None, "with divisor_override")
    return _pool(builder, input, False, kernel_size, stride, padding, ceil=False)


def _adaptive_avg_pool2d(builder: Builder, input: Value, output_size: Any) -> Value:
    channels, height, width = _image(input)
    rows, columns = _pair(output_size)
    size = (rows or height, columns or width)
    return builder.add(program.AdaptiveAverage(size), [input], (channels, *size))


def _mean(builder: Builder, input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    _image(input)
    axes = sorted(axis % 4 for axis in dim) if isinstance(dim, list | tuple) else None
    require(axes == [2, 3], "over other axes than an image's height and width together")
    averaged = _adaptive_avg_pool2d(builder, input, 1)
    return averaged if keepdim else _flatten(builder, averaged, 1)


def _flatten(builder: Builder, input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    require(isinstance(input, Value), "of a weight or a constant")
    axes = len(input.shape) + 1
    require((start_dim % axes, end_dim % axes) == (1, axes - 1), "of other axes than a sample's")
    if axes == 2:
        return input
    size = math.prod(input.shape)
    is_reordered = axes == 4 and 1 < input.shape[0] < size
    return _view_of(
        input, builder.add(program.Flatten(input.shape, is_reordered), [input], (size,))
    )


def _view_of(x: Value, result: Value) -> Value:
    result.views = [x, *x.views]
    for view in result.views:
        view.views.append(result)
    return result


def _reshape(builder: Builder, input: Value, *shape: Any) -> Value:
    require(isinstance(input, Value), "of a weight or a constant")
    wanted = tuple(shape[0]) if len(shape) == 1 and not isinstance(shape[0], int) else shape
    size = math.prod(input.shape)
    keeps_samples = wanted[:2] in [(BATCH, -1), (BATCH, size), (-1, size)]
    require(keeps_samples and wanted[2:] in [(), (1, 1)], "other than to flatten each sample")
    flat = _flatten(builder, input, 1)
    if len(wanted) == 2:
        return flat
    return _view_of(flat, builder.add(program.Unflatten(), [flat], (size, 1, 1)))


def _expand_as(builder: Builder, input: Value, other: Value) -> Value:
    _image(input)
    require(input.shape == (_image(other)[0], 1, 1), "of anything but a value for each channel")
    return _view_of(
        input, builder.add(program.Repeat(_pair(other.shape[1:])), [input], other.shape)
    )


def _dropout(
    drops_channels: bool,
    builder: Builder,
    input: Value,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Value:
    if drops_channels:
        _image(input)
    if not (training and p):
        return input
    require(p < 1, "with p=1")
    return _stored(input, builder.add(program.Dropout(p, drops_channels), [input]), inplace)


def _activation(name: str, builder: Builder, input: Value, inplace: bool = False) -> Value:
    return _stored(input, builder.add(program.Activation(name), [input]), inplace)


def _leaky_relu(
    builder: Builder, input: Value, negative_slope: float = 0.01, inplace: bool = False
) -> Value:
    operation = program.Activation("leaky_relu", (float(negative_slope),))
    return _stored(input, builder.add(operation, [input]), inplace)


def _elu(builder: Builder, input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    require(alpha == 1, f"with alpha={alpha}")
    return _activation("elu", builder, input, inplace)


def _gelu(builder: Builder, input: Value, approximate: str = "none") -> Value:
    require(approximate == "none", f'with approximate="{approximate}"')
    return _activation("gelu", builder, input)


def _softmax(
    is_log: bool,
    builder: Builder,
    input: Value,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: Any = None,
) -> Value:
    is_flat = isinstance(input, Value) and len(input.shape) == 1
    require(is_flat and dim in (None, 1, -1), "over anything but the features of flat inputs")
    require(dtype is None, "with dtype")
    return builder.add(program.Softmax(is_log), [input])


def _arithmetic(name: str, inplace: bool, builder: Builder, input: Any, other: Any) -> Any:
    operands = (input, other)
    is_known = all(isinstance(it, Value | int | float) for it in operands)
    require(is_known, "of a weight, a constant tensor or the batch size")
    values = [it for it in operands if isinstance(it, Value)]
    if not values:
        return getattr(operator, name)(input, other)
    require(len({len(it.shape) for it in values}) == 1, "of tensors with unequal numbers of axes")
    left, right = (None if isinstance(it, Value) else it for it in operands)
    shape = tuple(torch.broadcast_shapes(*(it.shape for it in values)))
    result = builder.add(program.Arithmetic(name, (left, right)), values, shape)
    return _stored(input, result, inplace and left is None)


def _cat(builder: Builder, tensors: Any, dim: int = 0) -> Value:
    require(all(isinstance(it, Value) for it in tensors), "of a weight or a constant")
    _, *sides = tensors[0].shape
    require(len(sides) in (0, 2), "of anything but images and flat inputs")
    require(dim % (len(sides) + 2) == 1, "along another axis than the channels")
    channels = sum(it.shape[0] for it in tensors)
    return builder.add(program.Concatenate(), list(tensors), (channels, *sides))


def _size(builder: Builder, input: Value, dim: int | None = None) -> Any:
    sizes = (BATCH, *input.shape) if isinstance(input, Value) else tuple(input.shape)
    return sizes if dim is None else sizes[dim]


def _attribute(builder: Builder, input: Value, name: str) -> Any:
    require(name == "shape", f"of .{name}")
    return _size(builder, input)


def _item(builder: Builder, sizes: Any, index: Any) -> Any:
    require(isinstance(sizes, tuple | list), "of a tensor, such as a slice")
    return sizes[index]


def _same(builder: Builder, input: Value) -> Value:
    return input


def _clone(builder: Builder, input: Value) -> Value:
    require(isinstance(input, Value), "of a weight or a constant")
    return Value(input.number, input.shape)


Handler = Callable[..., Any]
#: By the function, or by the name of the tensor's method.
CALLS: dict[Any, Handler] = {
    functional.conv2d: _conv2d,
    functional.linear: _linear,
    functional.max_pool2d: _max_pool2d,
    functional.avg_pool2d: _avg_pool2d,
    functional.adaptive_avg_pool2d: _adaptive_avg_pool2d,
    functional.dropout: partial(_dropout, False),
    functional.dropout2d: partial(_dropout, True),
    functional.gelu: _gelu,
    functional.leaky_relu: _leaky_relu,
    functional.elu: _elu,
    functional.hardswish: partial(_activation, "hardswish"),
    operator.getitem: _item,
    getattr: _attribute,
    "size": _size,
    "view": _reshape,
    "expand_as": _expand_as,
    "div_": partial(_arithmetic, "truediv", True),
    "contiguous": _same,
    "relu_": partial(_activation, "relu", inplace=True),
    torch.relu_: partial(_activation, "relu", inplace=True),
}
_BY_NAME: dict[str, Handler] = {
    "flatten": _flatten,
    "reshape": _reshape,
    "mean": _mean,
    "cat": _cat,
    "concat": _cat,
    "clone": _clone,
    "div": partial(_arithmetic, "truediv", False),
    "softmax": partial(_softmax, False),
    "log_softmax": partial(_softmax, True),
    **{name: partial(_activation, name) for name in ("relu", "relu6", "tanh", "sigmoid", "silu")},
}
for _name in ("add", "sub", "mul", "truediv"):
    _BY_NAME[_name] = CALLS[getattr(operator, _name)] = partial(_arithmetic, _name, False)
    CALLS[getattr(operator, f"i{_name}")] = CALLS[f"{_name}_"] = partial(_arithmetic, _name, True)
for _name, _handler in _BY_NAME.items():
    CALLS[_name] = _handler
    CALLS |= {getattr(it, _name): _handler for it in (torch, functional) if hasattr(it, _name)}
