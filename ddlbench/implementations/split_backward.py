"""A stage whose backward pass is split in two, for the zero-bubble schedule.

torch first computes the gradient of the stage's input, and later those of its weights. That is
right only for a weight that joins the input's path at a single place. It miscounts one that feeds
several layers, as T5's position bias does, and loses one that never joins that path, as a second
embedding may not. Here those weights get their gradients in the first half, with the input.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed.pipelining import stage as library

from ddlbench.implementations.metered_stage import MeteredStage


class SplitStage(MeteredStage):
    #: They are found in the first pass. A model that can be cut always has the same graph.
    _early_weights: list[Tensor] | None = None

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        first_half = partial(self._first_half, library.stage_backward_input)
        with mock.patch.object(library, "stage_backward_input", first_half):
            return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self.timed("backward", bwd_chunk_id):
            return super().backward_weight_one_chunk(bwd_chunk_id, *args, **kwargs)

    def _first_half(
        self,
        library_function: Any,
        outputs: Sequence[Tensor],
        gradients: Any,
        inputs: list[Tensor],
        weights: Iterable[Tensor],
    ) -> Any:
        trained = [weight for weight in weights if weight.requires_grad]
        if self._early_weights is None:
            self._early_weights = _cannot_wait(outputs, inputs, trained)
        early = set(self._early_weights)
        input_gradients, groups = library_function(
            outputs,
            gradients,
            [*inputs, *self._early_weights],
            (weight for weight in trained if weight not in early),
        )
        return input_gradients[: len(inputs)], groups


def _cannot_wait(
    outputs: Sequence[Tensor], inputs: list[Tensor], weights: list[Tensor]
) -> list[Tensor]:
    #: For each node of the graph, those that use its result. The stage's outputs go to None.
    users: dict[Node, set[Node | None]] = defaultdict(set)
    waiting = [output.grad_fn for output in outputs if output.grad_fn]
    users.update({node: {None} for node in waiting})
    while waiting:
        node = waiting.pop()
        for earlier, _ in node.next_functions:
            if earlier is not None:
                if earlier not in users:
                    waiting.append(earlier)
                users[earlier].add(node)

    on_inputs_path: set[Node] = set()
    waiting = [get_gradient_edge(tensor).node for tensor in inputs if tensor.requires_grad]
    while waiting:
        node = waiting.pop()
        if node not in on_inputs_path:
            on_inputs_path.add(node)
            waiting += filter(None, users[node])

    def joins_once(node: Node | None) -> bool:
        while node is not None and node not in on_inputs_path and len(users[node]) == 1:
            (node,) = users[node]
        return node in on_inputs_path

    nodes = {weight: get_gradient_edge(weight).node for weight in weights}
    return [weight for weight, node in nodes.items() if users[node] and not joins_once(node)]
