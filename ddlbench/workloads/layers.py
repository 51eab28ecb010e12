"""A model as a chain of layers, which pipelines put together into stages.

A layer is everything between two neighbouring cuts. A model is traced once for training and once
for evaluation, so graphs and cuts are kept by the value of `model.training`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, fx, nn

from ddlbench.workloads import models
from ddlbench.workloads.cuts import Cut, find_cuts
from ddlbench.workloads.tracing import trace
from ddlbench.workloads.workload import Workload


class Stage(nn.Module):
    """Consecutive layers. It shares its weights with the model that it was cut from."""

    def __init__(self, model: nn.Module, graphs: dict[bool, fx.Graph]) -> None:
        super().__init__()
        # The code of both modes runs on this one module, so that moving it to a device moves both.
        self.parts = _holder_of_parts(model, list(graphs.values()))
        self.code: dict[bool, Callable[..., Tensor]] = {
            training: type(fx.GraphModule(model, graph)).forward
            for training, graph in graphs.items()
        }
        held = {id(tensor): name for name, tensor in self.parts.state_dict(keep_vars=True).items()}
        #: The name in `parts` of each of the model's entries that this stage holds.
        self._local_names = {
            name: held[id(tensor)]
            for name, tensor in model.state_dict(keep_vars=True).items()
            if id(tensor) in held
        }

    def forward(self, x: Tensor) -> Tensor:
        return self.code[self.training](self.parts, x)

    def state(self) -> dict[str, Tensor]:
        """This stage's entries of the uncut model's state dict."""
        local_state = self.parts.state_dict()
        return {name: local_state[local_name] for name, local_name in self._local_names.items()}


class Layers:
    def __init__(self, model: nn.Module, workload: Workload, on_meta: bool = True) -> None:
        """Raises `Unsupported` if the model cannot be traced.

        The model is run once to find its shapes: on meta tensors if `on_meta` and the model allow
        it, and otherwise on the CPU.
        """
        self.model = model
        self.graphs = trace(model)
        self.cuts = find_cuts(model, self.graphs, workload, on_meta)

    def __len__(self) -> int:
        return len(self.cuts[True]) - 1

    def boundary(self, index: int) -> Cut:
        """The cut before layer `index`. The one at `len(self)` is the model's output."""
        return self.cuts[True][index]

    def name(self, index: int) -> str:
        """The innermost module that holds the whole layer, or else the layer's first operation."""
        nodes = self._nodes(True, range(index, index + 1))
        paths = [str(node.target).split(".") for node in nodes if node.op == "call_module"]
        common_path = []
        for names in zip(*paths, strict=False):
            if len(set(names)) > 1:
                break
            common_path.append(names[0])
        return ".".join(common_path) or nodes[0].name

    def stage(self, layers: range) -> Stage:
        graphs = {training: self._subgraph(training, layers) for training in self.cuts}
        return Stage(self.model, graphs)

    def named(self) -> list[tuple[str, nn.Module]]:
        """Each layer as a stage of its own, with its name."""
        return [(self.name(i), self.stage(range(i, i + 1))) for i in range(len(self))]

    def _nodes(self, training: bool, layers: range) -> list[fx.Node]:
        cuts = self.cuts[training]
        nodes = list(self.graphs[training].nodes)
        return nodes[cuts[layers.start].position : cuts[layers.stop].position]

    def _subgraph(self, training: bool, layers: range) -> fx.Graph:
        cuts = self.cuts[training]
        graph = fx.Graph()
        copies = {cuts[layers.start].value: graph.placeholder("x")}
        for node in self._nodes(training, layers):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(copies[cuts[layers.stop].value])
        return graph


def forward_keeping(module: nn.Module, x: Tensor) -> tuple[Tensor, int]:
    """Run a model or a stage. Returns its output, and the bytes that it keeps for the backward
    pass, not counting its weights."""
    # Storages are told apart by `_cdata`, because those of meta tensors have no address.
    weights = {t.untyped_storage()._cdata for t in (*module.parameters(), *module.buffers())}
    kept = {}

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in weights:
            kept[storage._cdata] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = models.logits(module(x))
    return output, sum(storage.nbytes() for storage in kept.values())


def _holder_of_parts(model: nn.Module, graphs: list[fx.Graph]) -> fx.GraphModule:
    """A module that holds just those submodules and tensors of the model that the graphs use."""
    references = fx.Graph()
    for graph in graphs:
        for node in graph.nodes:
            if node.op in ("call_module", "get_attr"):
                references.get_attr(node.target)
    references.output(None)
    return fx.GraphModule(model, references)
