"""Finding the logits, or a loss of its own, in whatever a model returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ddlbench.workloads import nested
from ddlbench.workloads.torchlosses import LossCall


@dataclass(frozen=True)
class Watched:
    """The output of a model that computes its own loss, and the torch losses that it called."""

    output: Any
    calls: list[LossCall]


class Exposed(NamedTuple):
    """A model's output, and beside it the tensors that are inside it."""

    output: Any
    tensors: list[Tensor]


def expose_tensors(model: nn.Module) -> None:
    """DDP and FSDP follow the backward pass from the tensors that they find in the output."""
    model.register_forward_hook(lambda _, inputs, output: Exposed(output, tensors_of(output)))


def visible_tensors(output: Any) -> list[Tensor]:
    """Those that every framework finds: the ones in plain tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def logits(output: Any) -> Any:
    """The `logits` of an object or a dict. Anything else is returned as it is."""
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return getattr(output, "logits", output)


def tensors_of(output: Any) -> list[Tensor]:
    """All that can be reached, also through the attributes of an object of any class."""
    reached = []
    visited = set()

    def visit(value: Any) -> None:
        if isinstance(value, Tensor):
            reached.append(value)
        elif id(value) not in visited and not callable(value):
            visited.add(id(value))
            if isinstance(value, Mapping):
                value = value.values()
            elif not isinstance(value, tuple | list):
                value = getattr(value, "__dict__", {}).values()
            for item in value:
                visit(item)

    output = output.output if isinstance(output, Watched) else output
    visit(output)
    return reached or nested.tensors(output) or nested.tensors([logits(output), own_loss(output)])


def predictions(output: Any) -> Tensor | None:
    """What the default metric scores: the logits, or else the first tensor that is not a loss."""
    output = logits(output)
    if isinstance(output, Mapping):
        output = list(output.values())
    candidates = output if isinstance(output, tuple | list) else [output]
    return next((it for it in candidates if isinstance(it, Tensor) and it.dim() > 0), None)


def is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_sum_and_weight(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(is_scalar, value))


def is_pair_of_means(whole: Any, parts: list[Any]) -> bool:
    """Whether a pair is not a sum and a weight, since the batch's parts have more than its whole.

    A weight may be kept from falling below 1, and a sum may depend on how the batch is split. So
    for a weight that is a count, both have to be too large.
    """
    is_too_large = [
        sum(abs(float(part[place])) for part in parts) > 1.25 * abs(float(whole[place]))
        for place in (0, 1)
    ]
    return is_too_large[1] and (is_too_large[0] or not float(whole[1]).is_integer())


def own_loss(output: Any) -> Any:
    """The loss that is in a model's output, or None.

    A tuple may begin or end with it. Whether such a value is the whole loss, and not a term that
    should be added to another, is for the caller to judge.
    """
    if isinstance(output, Mapping):
        return output.get("loss")
    if hasattr(output, "loss"):
        return output.loss
    if is_scalar(output) or is_sum_and_weight(output):
        return output
    if isinstance(output, tuple | list) and output:
        return next((it for it in (output[0], output[-1]) if is_scalar(it)), None)
    return None
