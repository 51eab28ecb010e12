"""What each of torch's layers becomes in a `Program`. Most only call a function of calls.py."""

from typing import Any

from torch import nn
from torch.nn import functional

from ddlbench.implementations.tensorflow import program
from ddlbench.implementations.tensorflow.calls import CALLS, Builder, Value, require

#: The layers that only call a function, and their attributes that are its further arguments.
_PLAIN_LAYERS: dict[type[nn.Module], tuple[Any, str]] = {
    nn.Conv2d: (functional.conv2d, "weight bias stride padding dilation groups"),
    nn.Linear: (functional.linear, "weight bias"),
    nn.MaxPool2d: (
        functional.max_pool2d,
        "kernel_size stride padding dilation ceil_mode return_indices",
    ),
    nn.AvgPool2d: (
        functional.avg_pool2d,
        "kernel_size stride padding ceil_mode count_include_pad divisor_override",
    ),
    nn.AdaptiveAvgPool2d: (functional.adaptive_avg_pool2d, "output_size"),
    nn.Dropout: (functional.dropout, "p training inplace"),
    nn.Dropout2d: (functional.dropout2d, "p training inplace"),
    nn.Flatten: ("flatten", "start_dim end_dim"),
    nn.Identity: ("contiguous", ""),
    nn.ReLU: ("relu", "inplace"),
    nn.ReLU6: ("relu6", "inplace"),
    nn.LeakyReLU: (functional.leaky_relu, "negative_slope inplace"),
    nn.ELU: (functional.elu, "alpha inplace"),
    nn.Hardswish: (functional.hardswish, "inplace"),
    nn.SiLU: ("silu", "inplace"),
    nn.Tanh: ("tanh", ""),
    nn.Sigmoid: ("sigmoid", ""),
    nn.GELU: (functional.gelu, "approximate"),
    nn.Softmax: ("softmax", "dim"),
    nn.LogSoftmax: ("log_softmax", "dim"),
}


def call(module: Any, builder: Builder, input: Value) -> Value:
    """The class must match exactly, because a subclass may compute something else."""
    if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d):
        return _batch_norm(module, builder, input)
    require(type(module) in _PLAIN_LAYERS, "")
    padding_mode = getattr(module, "padding_mode", "zeros")
    require(padding_mode == "zeros", f'with padding_mode="{padding_mode}"')
    function, attributes = _PLAIN_LAYERS[type(module)]
    return CALLS[function](builder, input, *(getattr(module, it) for it in attributes.split()))


def _batch_norm(module: Any, builder: Builder, x: Value) -> Value:
    require(isinstance(x, Value) and len(x.shape) in (1, 3), "of sequences")
    has_statistics = module.running_mean is not None
    uses_batch = module.training or not has_statistics
    is_tracked = has_statistics and (module.track_running_stats or not uses_batch)
    require(module.momentum is not None or not is_tracked, "with momentum=None")
    operation = program.BatchNorm(
        weight=builder.name_if_any(module.weight),
        bias=builder.name_if_any(module.bias),
        mean=builder.name(module.running_mean) if is_tracked else None,
        variance=builder.name(module.running_var) if is_tracked else None,
        counter=builder.name_if_any(module.num_batches_tracked) if is_tracked else None,
        momentum=module.momentum or 0.0,
        epsilon=module.eps,
        uses_batch=uses_batch,
    )
    return builder.add(operation, [x])
