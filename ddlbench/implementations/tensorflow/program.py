"""A model's forward pass as a list of operations, in terms that need no framework.

Images are channels-last (NHWC). Weights and statistics are named as in the model's state dict.
"""

from dataclasses import dataclass, field

Pair = tuple[int, int]
#: The shape of one sample in torch's order: (features,) or (channels, height, width).
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Convolution:
    weight: str
    bias: str | None
    stride: Pair
    padding: Pair
    groups: int
    is_depthwise: bool


@dataclass(frozen=True)
class Linear:
    weight: str
    bias: str | None


@dataclass(frozen=True)
class BatchNorm:
    weight: str | None
    bias: str | None
    #: These three are None if it keeps no running statistics.
    mean: str | None
    variance: str | None
    counter: str | None
    momentum: float
    epsilon: float
    #: Whether it normalises by the batch, and not by its running statistics.
    uses_batch: bool


@dataclass(frozen=True)
class Pool:
    is_max: bool
    kernel: Pair
    stride: Pair
    #: Before and after, for the height and for the width.
    padding: tuple[Pair, Pair]


@dataclass(frozen=True)
class AdaptiveAverage:
    size: Pair


@dataclass(frozen=True)
class Flatten:
    """torch flattens an image channel by channel, so NHWC has to be transposed first.

    That is spared if only linear layers read the result, as their weights can be reordered instead.
    """

    image: Shape
    transposes: bool


@dataclass(frozen=True)
class Unflatten:
    """The features become the channels of an image of one pixel."""


@dataclass(frozen=True)
class Repeat:
    """An image of one pixel is repeated to this height and width."""

    size: Pair


@dataclass(frozen=True)
class Dropout:
    rate: float
    drops_channels: bool


@dataclass(frozen=True)
class Activation:
    """A function of each value by itself."""

    name: str
    #: Its further arguments, such as a leaky ReLU's slope.
    settings: tuple[float, ...] = ()


@dataclass(frozen=True)
class Softmax:
    is_log: bool


@dataclass(frozen=True)
class Arithmetic:
    #: add, sub, mul or truediv.
    name: str
    #: The left and the right operand, if they are numbers. None stands for the step's next input.
    numbers: tuple[float | None, float | None]


@dataclass(frozen=True)
class Concatenate:
    """Along the channels or the features."""


Operation = (
    Convolution
    | Linear
    | BatchNorm
    | Pool
    | AdaptiveAverage
    | Flatten
    | Unflatten
    | Repeat
    | Dropout
    | Activation
    | Softmax
    | Arithmetic
    | Concatenate
)


@dataclass(frozen=True)
class Step:
    operation: Operation
    #: The numbers of the values that it reads. The input is value 0, and step i makes value i + 1.
    inputs: tuple[int, ...]


@dataclass
class Program:
    steps: list[Step] = field(default_factory=list)
    #: The number of the value that the model returns, and its shape.
    output: int = 0
    output_shape: Shape = ()

    def readers(self, value: int) -> list[tuple[int, Operation]]:
        """The operations that read this value, each after the number of its own result."""
        numbered = enumerate(self.steps, start=1)
        return [(result, step.operation) for result, step in numbered if value in step.inputs]


@dataclass(frozen=True)
class Layout:
    """How TensorFlow keeps one of torch's tensors: viewed as `shape`, with its axes in `order`."""

    shape: Shape
    order: tuple[int, ...]


@dataclass(frozen=True)
class Translation:
    training: Program
    evaluation: Program
    #: Every weight and statistic that the programs use.
    layouts: dict[str, Layout]
    #: Whether the input is an image that has to be given channels-last.
    takes_nhwc: bool
