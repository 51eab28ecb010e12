"""What the stages of both cutters have in common. See layers.py and block_layers.py."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Self

from torch import Tensor, nn


class Stage(nn.Module):
    """Consecutive layers. It shares its weights with the model that it was cut from.

    Call it as `stage(x, inputs)`. For the first stage, `x` is the model's inputs, and for a later
    one it is what the stage before has returned. The last stage returns the model's whole output.
    """

    #: Whether it needs the batch's `inputs` even if it is not the first stage.
    reads_inputs = False

    def __init__(self, model: nn.Module, parts: nn.Module) -> None:
        super().__init__()
        self.parts = parts
        #: A model's own `train` method may keep some of its layers in evaluation mode.
        self.own_train = model.train if overrides_train(model) else None
        held = {id(tensor): name for name, tensor in parts.state_dict(keep_vars=True).items()}
        #: The name in `parts` of each of the model's entries that this stage holds.
        self.local_names = {
            name: held[id(tensor)]
            for name, tensor in model.state_dict(keep_vars=True).items()
            if id(tensor) in held
        }

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.own_train:
            self.own_train(mode)
        return self

    def state(self) -> dict[str, Tensor]:
        """This stage's entries of the uncut model's state dict."""
        local_state = self.parts.state_dict()
        return {name: local_state[local_name] for name, local_name in self.local_names.items()}


def parted_weights(stages: Sequence[nn.Module]) -> dict[nn.Parameter, list[int]]:
    """The trained weights that several of these stages hold, with the numbers of those stages."""
    holders = defaultdict(list)
    for number, stage in enumerate(stages):
        for weight in stage.parameters():
            holders[weight].append(number)
    return {it: numbers for it, numbers in holders.items() if len(numbers) > 1 and it.requires_grad}


def overrides_train(model: nn.Module) -> bool:
    """transformers' own method only notes the mode."""
    methods = {getattr(module.train, "__func__", None) for module in model.modules()}
    return any(
        getattr(method, "__qualname__", "") != "PreTrainedModel.train"
        for method in methods - {nn.Module.train}
    )
