"""A model's weights and statistics as TensorFlow's variables, in TensorFlow's layouts."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ddlbench.implementations.tensorflow.library import tf
from ddlbench.implementations.tensorflow.program import Layout, Linear, Translation


class Variables:
    """Weights are mirrored. Each replica has running statistics of its own, as under DDP."""

    def __init__(self, strategy: Any, model: nn.Module, translation: Translation) -> None:
        self._strategy = strategy
        self._layouts = translation.layouts
        self._sources: dict[str, Tensor] = dict([*model.named_parameters(), *model.named_buffers()])
        steps = [*translation.training.steps, *translation.evaluation.steps]
        self._matrices = {it.operation.weight for it in steps if isinstance(it.operation, Linear)}
        weights = dict(model.named_parameters())
        self.trained = [it for it in self._layouts if it in weights and weights[it].requires_grad]
        self.statistics = [name for name in self._layouts if name not in weights]
        #: This rank's copy of each variable, by its name in the model's state dict.
        self.by_name = {
            name: local_variable(strategy, self._initial(name), is_mirrored=name in weights)
            for name in self._layouts
        }

    def reset(self) -> None:
        """Go back to the torch model's values."""
        for name, variable in self.by_name.items():
            variable.assign(self._initial(name))

    def in_torch_layout(self, name: str, value: Any) -> Tensor:
        """`value` is this variable, or its gradient."""
        layout = self._layouts[name]
        stored = torch.from_numpy(value.numpy()).reshape(_stored_shape(layout))
        inverse = [layout.order.index(axis) for axis in range(len(layout.order))]
        return stored.permute(inverse).reshape(self._sources[name].shape)

    def _initial(self, name: str) -> Any:
        layout = self._layouts[name]
        stored = self._sources[name].detach().reshape(layout.shape).permute(layout.order)
        if name in self._matrices:
            stored = stored.reshape(math.prod(layout.shape[1:]), layout.shape[0])
        # TensorFlow may keep using the array's memory, so it must not be the torch model's.
        return stored.clone(memory_format=torch.contiguous_format).numpy()


def local_variable(strategy: Any, value: Any, is_mirrored: bool) -> Any:
    """Make a variable of the strategy, and return the copy on this rank's one device."""
    when = tf.VariableSynchronization
    with strategy.scope():
        variable = tf.Variable(
            value,
            trainable=False,  # The tape is told what to watch.
            synchronization=when.ON_WRITE if is_mirrored else when.ON_READ,
        )
    (local,) = strategy.experimental_local_results(variable)
    return local


def _stored_shape(layout: Layout) -> list[int]:
    return [layout.shape[axis] for axis in layout.order]
