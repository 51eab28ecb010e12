"""Finding where a traced model can be cut: wherever a single tensor is all that lives on."""

import difflib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ddlbench.workloads import nested
from ddlbench.workloads.skeletons import Guessing, OnMeta
from ddlbench.workloads.workload import Workload

#: The size of the batch that probes a graph. It is unlike any usual width, so that a batch that
#: has moved to another axis is noticed.
_PROBE_SAMPLES = 7


@dataclass(frozen=True)
class Cut:
    #: The index of the first node after the cut.
    position: int
    #: The node whose value crosses the cut. That of the last cut is the graph's output node.
    value: fx.Node
    #: The shape of one sample of that value, or of its first tensor.
    shape: tuple[int, ...]


def find_cuts(
    model: nn.Module, graphs: dict[bool, fx.Graph], workload: Workload, on_meta: bool
) -> dict[bool, list[Cut]]:
    """The cuts that training and evaluation have in common, in the graph of each.

    The model's input and output count as the first and the last cut.
    """
    cuts = {}
    for training, graph in graphs.items():
        module = fx.GraphModule(model, graph)
        model.train(training)
        values = _probe(module, workload, on_meta)
        model.train()
        cuts[training] = _cuts_of_graph(module, values)
    return _common_cuts(cuts[True], cuts[False])


class _Value(NamedTuple):
    """A node's result, and how often it had been changed in place when the node returned it."""

    result: Any
    version: int

    @property
    def can_cross_a_cut(self) -> bool:
        tensor = self.result
        if not isinstance(tensor, Tensor) or tensor.shape[:1] != (_PROBE_SAMPLES,):
            return False
        # A stage's input is a leaf for autograd, so nothing may change it in place later.
        return tensor.is_floating_point() and tensor._version == self.version


class _Recorder(nn.Module):
    """Runs a graph, and keeps the value of every node."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Any) -> dict[fx.Node, _Value]:
        interpreter = fx.Interpreter(self.module, garbage_collect_values=False)
        interpreter.args_iter = iter([x])
        values = {}
        for node in self.module.graph.nodes:
            result = interpreter.run_node(node)
            interpreter.env[node] = result
            values[node] = _Value(result, getattr(result, "_version", 0))
        return values


def _probe(module: fx.GraphModule, workload: Workload, on_meta: bool) -> dict[fx.Node, _Value]:
    """Run the graph once. The model's buffers and the random state stay as they were."""
    recorder = _Recorder(module)

    def run(state: dict[str, Tensor], device: str) -> dict[fx.Node, _Value]:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            inputs = workload.example(_PROBE_SAMPLES, device)
            return torch.func.functional_call(recorder, state, (inputs,))

    buffers = dict(recorder.named_buffers())
    if on_meta:
        state = dict(recorder.named_parameters()) | buffers
        try:
            shapes = {name: torch.empty_like(state[name], device="meta") for name in state}
            has_values = not any(tensor.is_meta for tensor in state.values())
            with OnMeta() if has_values else Guessing():
                return run(shapes, "meta")
        except Exception:
            pass  # The model needs real values.
    return run({name: buffer.clone() for name, buffer in buffers.items()}, "cpu")


def _cuts_of_graph(module: fx.GraphModule, values: dict[fx.Node, _Value]) -> list[Cut]:
    nodes = list(module.graph.nodes)
    position = {node: index for index, node in enumerate(nodes)}
    last_use = {id(weight): position[node] for node in nodes for weight in _weights(module, node)}

    def cut_at(index: int, value: fx.Node) -> Cut:
        return Cut(index, value, tuple(nested.tensors(values[value].result)[0].shape[1:]))

    # The first node is the input, and the last one only names the output.
    model_input, *operations, model_output = nodes
    cuts = [cut_at(1, model_input)]
    live = {model_input}
    # A weight that is used on both sides of a point ties the two sides together.
    tied_until = 0
    for node in operations[:-1]:
        index = position[node]
        live.add(node)
        live = {value for value in live if any(position[user] > index for user in value.users)}
        for weight in _weights(module, node):
            tied_until = max(tied_until, last_use[id(weight)])
        if live == {node} and tied_until <= index and values[node].can_cross_a_cut:
            cuts.append(cut_at(index + 1, node))
    cuts.append(cut_at(position[model_output], model_output))
    return cuts


def _weights(module: fx.GraphModule, node: fx.Node) -> list[Tensor]:
    """The parameters and buffers that a node uses."""
    if node.op not in ("call_module", "get_attr"):
        return []
    owner, _, name = str(node.target).rpartition(".")
    target = getattr(module.get_submodule(owner), name)
    if isinstance(target, nn.Module):
        return [*target.parameters(), *target.buffers()]
    return [target]


def _common_cuts(training: list[Cut], evaluation: list[Cut]) -> dict[bool, list[Cut]]:
    """Two cuts match if they follow the same operation and have the same shape."""
    inner_training, inner_evaluation = training[1:-1], evaluation[1:-1]
    matcher = difflib.SequenceMatcher(
        a=[(cut.value.target, cut.shape) for cut in inner_training],
        b=[(cut.value.target, cut.shape) for cut in inner_evaluation],
        autojunk=False,
    )
    common = {True: [training[0]], False: [evaluation[0]]}
    for match in matcher.get_matching_blocks():
        common[True] += inner_training[match.a : match.a + match.size]
        common[False] += inner_evaluation[match.b : match.b + match.size]
    common[True].append(training[-1])
    common[False].append(evaluation[-1])
    return common
