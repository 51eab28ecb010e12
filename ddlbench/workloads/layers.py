"""A traced model as a chain of layers, which pipelines put together into stages.

A layer is everything between two neighbouring cuts. A model is traced once for training and once
for evaluation, so graphs and cuts are kept by the value of `model.training`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ddlbench.workloads import deferred, nested, outputs
from ddlbench.workloads.block_layers import BlockLayers, scored_tensors
from ddlbench.workloads.cuts import Cut, find_cuts
from ddlbench.workloads.stage import Stage
from ddlbench.workloads.tracing import trace
from ddlbench.workloads.workload import Workload


class TracedStage(Stage):
    def __init__(
        self, model: nn.Module, graphs: dict[bool, fx.Graph], output_templates: dict[bool, Any]
    ) -> None:
        # The code of both modes runs on this one module, so that moving it to a device moves both.
        super().__init__(model, _holder_of_parts(model, list(graphs.values())))
        self.output_templates = output_templates
        self.code: dict[bool, Callable[..., Tensor]] = {
            training: type(fx.GraphModule(model, graph)).forward
            for training, graph in graphs.items()
        }

    def forward(self, x: Any, inputs: Any = None) -> Any:
        output = self.code[self.training](self.parts, x)
        template = self.output_templates.get(self.training)
        return output if template is None else nested.with_tensors(template, list(output))


class Layers:
    def __init__(self, model: nn.Module, workload: Workload, on_meta: bool = True) -> None:
        """Raises `Unsupported` if the model cannot be traced.

        The model is run once to find its shapes: on meta tensors if `on_meta` and the model allow
        it, and otherwise on the CPU.
        """
        self.model = model
        self.traces = trace(model, workload)
        self.graphs = {training: traced.graph for training, traced in self.traces.items()}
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
        graphs = {training: self.subgraph(training, layers) for training in self.cuts}
        templates = {training: it.output_template for training, it in self.traces.items()}
        return TracedStage(self.model, graphs, templates if layers.stop == len(self) else {})

    def named(self) -> list[tuple[str, nn.Module]]:
        """Each layer as a stage of its own, with its name."""
        return [(self.name(i), self.stage(range(i, i + 1))) for i in range(len(self))]

    def keep_only(self, stages: Sequence[nn.Module], device: torch.device) -> None:
        """Free the weights of all other stages."""
        held = {weight for stage in stages for weight in stage.parameters()}
        for weight in set(self.stage(range(len(self))).parameters()) - held:
            weight.data = torch.empty(0)

    def _nodes(self, training: bool, layers: range) -> list[fx.Node]:
        cuts = self.cuts[training]
        nodes = list(self.graphs[training].nodes)
        return nodes[cuts[layers.start].position : cuts[layers.stop].position]

    def subgraph(self, training: bool, layers: range) -> fx.Graph:
        cuts = self.cuts[training]
        graph = fx.Graph()
        copies = {cuts[layers.start].value: graph.placeholder("x")}
        for node in self._nodes(training, layers):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        last = cuts[layers.stop].value
        graph.output(fx.map_arg(last.args[0] if last.op == "output" else last, copies.__getitem__))
        return graph


def layers_of(model: nn.Module, workload: Workload) -> Layers | BlockLayers:
    """By the cutter that planning has chosen."""
    if workload.model.is_cut_by_blocks:
        return BlockLayers(model, workload)
    deferred.materialise(model.parameters())
    return Layers(model, workload)


def call(workload: Workload, part: nn.Module, x: Any, inputs: Any = None) -> list[Tensor]:
    """Run a model or a stage, and give the tensors of its output."""
    output = part(x, inputs) if isinstance(part, Stage) else workload.forward(part, x)
    if workload.model.library:
        return scored_tensors(workload, output)  # Its loss does not reach its other outputs.
    return outputs.tensors_of(output)


def forward_keeping(
    workload: Workload, module: nn.Module, x: Any, inputs: Any = None
) -> tuple[list[Tensor], int]:
    """The same as `call`, with the bytes that are kept for the backward pass, not counting the
    weights."""
    # Storages are told apart by `_cdata`, because those of meta tensors have no address.
    held = [it for it in (*module.parameters(), *module.buffers()) if it.layout == torch.strided]
    weights = {tensor.untyped_storage()._cdata for tensor in held}
    kept = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor.detach()
        storage = tensor.untyped_storage()
        if storage._cdata not in weights:
            kept[storage._cdata] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = call(workload, module, x, inputs)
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
