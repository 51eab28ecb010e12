"""Running a `Program` on TensorFlow's operations. Each has torch's rule, and not Keras's."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, assert_never

import numpy as np

from ddlbench.implementations.tensorflow import program as operations
from ddlbench.implementations.tensorflow.library import tf
from ddlbench.implementations.tensorflow.program import Operation, Pair, Program

#: One of TensorFlow's tensors, which has no type that mypy could check.
Tensor = Any


def _leaky_relu(x: Tensor, slope: float) -> Tensor:
    """TensorFlow's kernel rounds the slope to fp32, and oneDNN's takes none above 1."""
    if x.dtype != tf.float64 and 0 <= slope <= 1:
        return tf.nn.leaky_relu(x, slope)
    return tf.where(x > 0, x, slope * x)


_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "leaky_relu": _leaky_relu,
    "elu": tf.nn.elu,
    "hardswish": lambda x: x * tf.nn.relu6(x + 3) / 6,
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "tanh": tf.tanh,
    "sigmoid": tf.sigmoid,
    "silu": tf.nn.silu,
    # TensorFlow's own GELU rounds its constant to fp32.
    "gelu": lambda x: 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5))),
}


class Network:
    def __init__(
        self, variables: Mapping[str, Any], dtype: Any, is_on_gpu: bool, is_compiled: bool = False
    ) -> None:
        """`dtype` is that of the activations. The variables may have a wider one."""
        self.variables = variables
        self.dtype = dtype
        self.is_on_gpu = is_on_gpu
        self.is_compiled = is_compiled

    def run(self, program: Program, x: Tensor, seed: Tensor | None) -> Tensor:
        """Without a `seed`, nothing is dropped out."""
        values = [tf.cast(x, self.dtype)]
        for step in program.steps:
            inputs = [values[number] for number in step.inputs]
            step_seed = None if seed is None else (seed, len(values))
            values.append(self._apply(step.operation, inputs, step_seed))
        return tf.cast(values[program.output], x.dtype)

    def _apply(self, operation: Operation, inputs: list[Tensor], seed: Any) -> Tensor:
        x = inputs[0]
        match operation:
            case operations.Convolution():
                return self._with_bias(self._convolution(operation, x), operation.bias)
            case operations.Linear():
                return self._with_bias(x @ self._weight(operation.weight), operation.bias)
            case operations.BatchNorm():
                return self._batch_norm(operation, x)
            case operations.Pool():
                return _pool(operation, x)
            case operations.AdaptiveAverage(size):
                return _adaptive_average(x, size)
            case operations.Flatten(image, transposes):
                ordered = tf.transpose(x, [0, 3, 1, 2]) if transposes else x
                return tf.reshape(ordered, [-1, math.prod(image)])
            case operations.Unflatten():
                return tf.reshape(x, [-1, 1, 1, x.shape[-1]])
            case operations.Repeat(size):
                return x * tf.ones([*size, 1], x.dtype)
            case operations.Dropout():
                return x if seed is None else _dropout(operation, x, seed)
            case operations.Activation(name, settings):
                return _ACTIVATIONS[name](x, *settings)
            case operations.Softmax(is_log):
                return tf.nn.log_softmax(x) if is_log else tf.nn.softmax(x)
            case operations.Arithmetic(name, numbers):
                tensors = iter(inputs)
                left, right = (next(tensors) if it is None else float(it) for it in numbers)
                return getattr(operator, name)(left, right)
            case operations.Concatenate():
                return tf.concat(inputs, axis=-1)
        assert_never(operation)

    def _weight(self, name: str) -> Tensor:
        return tf.cast(self.variables[name], self.dtype)

    def _with_bias(self, x: Tensor, bias: str | None) -> Tensor:
        return x if bias is None else tf.nn.bias_add(x, self._weight(bias))

    def _convolution(self, operation: operations.Convolution, x: Tensor) -> Tensor:
        weight = self._weight(operation.weight)
        strides = [1, *operation.stride, 1]
        padding = _padding_of(operation, x.shape[1:3], weight.shape[:2])
        if operation.is_depthwise:
            weight = tf.reshape(weight, [*weight.shape[:2], operation.groups, -1])
            return tf.nn.depthwise_conv2d(x, weight, strides, padding)
        if operation.groups == 1 or self.is_on_gpu:
            return tf.nn.conv2d(x, weight, strides, padding)
        # On the CPU, TensorFlow has no gradient for a grouped convolution.
        inputs, weights = (tf.split(it, operation.groups, axis=-1) for it in (x, weight))
        groups = zip(inputs, weights, strict=True)
        return tf.concat([tf.nn.conv2d(*group, strides, padding) for group in groups], axis=-1)

    def _batch_norm(self, norm: operations.BatchNorm, x: Tensor) -> Tensor:
        is_exact = x.dtype == tf.float64
        dtype = tf.float64 if is_exact else tf.float32
        scale = self.variables[norm.weight] if norm.weight else tf.ones(x.shape[-1], dtype)
        offset = self.variables[norm.bias] if norm.bias else tf.zeros(x.shape[-1], dtype)
        running = [self.variables[name] for name in (norm.mean, norm.variance) if name]
        normalise = _normalise_in_steps if is_exact or self.is_compiled else _normalise_fused
        given = None if norm.uses_batch else running
        y, *statistics = normalise(x, scale, offset, given, norm.epsilon)
        if norm.uses_batch and running:
            for variable, of_batch in zip(running, statistics, strict=True):
                variable.assign_add(norm.momentum * (of_batch - variable), read_value=False)
        return y


def _normalise_fused(
    x: Tensor, scale: Tensor, offset: Tensor, statistics: list[Tensor] | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the batch's mean and unbiased variance.

    It calls the kernel itself, because TensorFlow's wrapper raises epsilon above torch's default.
    """
    is_flat = x.shape.rank == 2
    mean, variance = statistics or ([], [])
    y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=x[:, None, None, :] if is_flat else x,
        scale=scale,
        offset=offset,
        mean=mean,
        variance=variance,
        epsilon=epsilon,
        is_training=statistics is None,
    )
    return tf.squeeze(y, [1, 2]) if is_flat else y, mean, variance


def _normalise_in_steps(
    x: Tensor, scale: Tensor, offset: Tensor, statistics: list[Tensor] | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The same for fp64, which has no fused kernel, and for XLA, which fuses this form better."""
    wide = tf.cast(x, scale.dtype)
    mean, variance = statistics or tf.nn.moments(wide, list(range(x.shape.rank - 1)))
    y = tf.nn.batch_normalization(wide, mean, variance, offset, scale, epsilon)
    count = tf.cast(tf.size(x, tf.int64) // x.shape[-1], scale.dtype)
    return tf.cast(y, x.dtype), mean, variance * (count / (count - 1))


def _padding_of(operation: operations.Convolution, sides: Pair, kernel: Pair) -> Any:
    """The fastest kernels need "SAME", but with a stride that may pad only the far side."""
    if not any(operation.padding):
        return "VALID"
    axes = zip(sides, kernel, operation.stride, operation.padding, strict=True)
    if all(
        (math.ceil(side / step) - 1) * step + size - side == 2 * pad
        for side, size, step, pad in axes
    ):
        return "SAME"
    return [[0, 0], *([pad, pad] for pad in operation.padding), [0, 0]]


def _pool(pool: operations.Pool, x: Tensor) -> Tensor:
    if any(map(any, pool.padding)):
        filler = -math.inf if pool.is_max else 0
        x = tf.pad(x, [(0, 0), *pool.padding, (0, 0)], constant_values=filler)
    function = tf.nn.max_pool2d if pool.is_max else tf.nn.avg_pool2d
    return function(x, pool.kernel, pool.stride, "VALID")


def _adaptive_average(x: Tensor, size: Pair) -> Tensor:
    sides = tuple(x.shape[1:3])
    if size == sides:
        return x
    if size == (1, 1):
        return tf.reduce_mean(x, axis=[1, 2], keepdims=True)
    rows, columns = (tf.constant(_windows(*it), x.dtype) for it in zip(sides, size, strict=True))
    return tf.einsum("niwc,jw->nijc", tf.einsum("nhwc,ih->niwc", x, rows), columns)


def _windows(side: int, count: int) -> np.ndarray:
    """Each row averages one of torch's windows. They may overlap, and differ in size."""
    windows = np.zeros((count, side))
    for index in range(count):
        start, end = index * side // count, math.ceil((index + 1) * side / count)
        windows[index, start:end] = 1 / (end - start)
    return windows


def _dropout(dropout: operations.Dropout, x: Tensor, seed: tuple[Tensor, int]) -> Tensor:
    shape = [tf.shape(x)[0], 1, 1, x.shape[-1]] if dropout.drops_channels else tf.shape(x)
    # The numbers are drawn in fp32, because bf16 would round the rate.
    is_kept = tf.random.stateless_uniform(shape, tf.stack(seed)) >= dropout.rate
    return tf.where(is_kept, x * (1 / (1 - dropout.rate)), tf.zeros((), x.dtype))
