"""Cutting a model into layers: the stretches between points where a single tensor is live."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from ddlbench.core.data import Data
from ddlbench.workloads import models
from ddlbench.workloads.tracing import trace
from ddlbench.workloads.workload import Workload


@dataclass(frozen=True)
class Cut:
    position: int  # of the first node after it
    value: fx.Node  # what crosses it
    shape: tuple[int, ...]  # of one sample of that


class Stage(nn.Module):
    """Consecutive layers. It shares its weights with the model that it was cut from."""

    def __init__(self, model: nn.Module, graphs: dict[bool, fx.Graph]) -> None:
        super().__init__()
        # Both modes' code runs on one holder, so that moving it to a device moves both.
        every_part = fx.Graph()
        for node in (node for graph in graphs.values() for node in graph.nodes):
            if node.op in ("call_module", "get_attr"):
                every_part.get_attr(node.target)
        every_part.output(None)
        self.parts = fx.GraphModule(model, every_part)
        self.code: dict[bool, Callable[..., Tensor]] = {
            training: type(fx.GraphModule(model, graph)).forward
            for training, graph in graphs.items()
        }
        held = {id(tensor): name for name, tensor in self.parts.state_dict(keep_vars=True).items()}
        whole = model.state_dict(keep_vars=True)
        self._names = {name: held[id(t)] for name, t in whole.items() if id(t) in held}

    def forward(self, x: Tensor) -> Tensor:
        return self.code[self.training](self.parts, x)

    def state(self) -> dict[str, Tensor]:
        """Its entries of the uncut model's state dict."""
        own = self.parts.state_dict()
        return {name: own[held_as] for name, held_as in self._names.items()}


class Layers:
    """A model as a chain of layers, any run of which can be a pipeline stage."""

    def __init__(self, model: nn.Module, workload: Workload | Data) -> None:
        data = workload if isinstance(workload, Data) else workload.data
        self.model = model
        self.graphs = trace(model)
        self.cuts = _in_both_modes({m: _cuts(model, g, data, m) for m, g in self.graphs.items()})

    def __len__(self) -> int:
        return len(self.cuts[True]) - 1

    def boundary(self, index: int) -> Cut:
        """What enters layer `index`; at len(self), the logits."""
        return self.cuts[True][index]

    def name(self, index: int) -> str:
        """The innermost module that holds the whole layer, or else its first operation."""
        nodes = self._nodes(True, range(index, index + 1))
        paths = [str(node.target).split(".") for node in nodes if node.op == "call_module"]
        shared = [parts[0] for parts in zip(*paths, strict=False) if len(set(parts)) == 1]
        while paths and paths[0][: len(shared)] != shared:
            shared.pop()
        return ".".join(shared) or nodes[0].name

    def stage(self, layers: range) -> Stage:
        graphs = {}
        for mode, cuts in self.cuts.items():
            graph = graphs[mode] = fx.Graph()
            copies = {cuts[layers.start].value: graph.placeholder("x")}
            for node in self._nodes(mode, layers):
                copies[node] = graph.node_copy(node, copies.__getitem__)
            graph.output(copies[cuts[layers.stop].value])
        return Stage(self.model, graphs)

    def named(self) -> list[tuple[str, nn.Module]]:
        """Each layer as a stage of its own."""
        return [(self.name(i), self.stage(range(i, i + 1))) for i in range(len(self))]

    def _nodes(self, mode: bool, layers: range) -> list[fx.Node]:
        start, stop = self.cuts[mode][layers.start], self.cuts[mode][layers.stop]
        return list(self.graphs[mode].nodes)[start.position : stop.position]


def forward_keeping(module: nn.Module, x: Tensor) -> tuple[Tensor, int]:
    """A forward pass, and the bytes that it keeps for the backward pass, weights aside."""
    weights = {t.untyped_storage()._cdata for t in (*module.parameters(), *module.buffers())}
    kept = {}

    def keep(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage())._cdata not in weights:
            kept[storage._cdata] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = models.logits(module(x))
    return output, sum(storage.nbytes() for storage in kept.values())


class _Probe(nn.Module):
    """Runs a graph and keeps each value, with the count of in-place changes that it had then."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> dict[fx.Node, tuple[Any, int]]:
        interpreter = fx.Interpreter(self.module, garbage_collect_values=False)
        interpreter.args_iter, seen = iter([x]), {}
        for node in self.module.graph.nodes:
            value = interpreter.env[node] = interpreter.run_node(node)
            seen[node] = value, getattr(value, "_version", 0)
        return seen


def _probe(module: fx.GraphModule, data: Data, rows: int) -> dict[fx.Node, tuple[Any, int]]:
    """On meta tensors where the model allows. Its buffers and the random state do not change."""
    probe = _Probe(module)

    def run(state: dict[str, Tensor], device: str) -> dict[fx.Node, tuple[Any, int]]:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return torch.func.functional_call(probe, state, models.example(data, rows, device))

    buffers = dict(probe.named_buffers())
    try:
        state = dict(probe.named_parameters()) | buffers
        return run({name: torch.empty_like(t, device="meta") for name, t in state.items()}, "meta")
    except Exception:
        return run({name: buffer.clone() for name, buffer in buffers.items()}, "cpu")


def _cuts(model: nn.Module, graph: fx.Graph, data: Data, training: bool) -> list[Cut]:
    """Where one graph can be cut, its two ends included."""
    rows = 7  # unlike any usual width, so that a batch moved to another axis is noticed
    module = fx.GraphModule(model, graph).train(training)
    seen = _probe(module, data, rows)
    model.train()
    nodes = list(graph.nodes)
    position = {node: index for index, node in enumerate(nodes)}
    last_use = {id(t): position[node] for node in nodes for t in _state(module, node)}

    def cut(index: int, value: fx.Node) -> Cut:
        return Cut(index, value, tuple(seen[value][0].shape[1:]))

    cuts, live, shared_until = [cut(1, nodes[0])], {nodes[0]}, 0
    for index, node in enumerate(nodes[1:-2], start=1):
        live = {n for n in live | {node} if any(position[user] > index for user in n.users)}
        shared_until = max([shared_until, *(last_use[id(t)] for t in _state(module, node))])
        if live != {node} or shared_until > index:  # weights used on both sides tie them together
            continue
        value, version = seen[node]
        is_batch = isinstance(value, Tensor) and value.shape[:1] == (rows,)
        # A stage's input is a leaf for autograd, so it must not be changed in place.
        if is_batch and value.is_floating_point() and value._version == version:
            cuts.append(cut(index + 1, node))
    return [*cuts, cut(len(nodes) - 1, nodes[-1].all_input_nodes[0])]


def _state(module: fx.GraphModule, node: fx.Node) -> list[Tensor]:
    """The parameters and buffers that a node uses."""
    if node.op not in ("call_module", "get_attr"):
        return []
    owner, _, name = str(node.target).rpartition(".")
    part = getattr(module.get_submodule(owner), name)
    return [*part.parameters(), *part.buffers()] if isinstance(part, nn.Module) else [part]


def _in_both_modes(cuts: dict[bool, list[Cut]]) -> dict[bool, list[Cut]]:
    """Keep the cuts that training and evaluation agree on."""
    keys = [[(c.value.target, c.shape) for c in cuts[mode][1:-1]] for mode in (True, False)]
    blocks = difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_matching_blocks()
    kept = {
        True: [cuts[True][1 + block.a + i] for block in blocks for i in range(block.size)],
        False: [cuts[False][1 + block.b + i] for block in blocks for i in range(block.size)],
    }
    return {mode: [cuts[mode][0], *kept[mode], cuts[mode][-1]] for mode in cuts}
