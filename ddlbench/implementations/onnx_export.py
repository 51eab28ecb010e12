"""A torch model as an ONNX file, whose inputs and outputs are flat lists of tensors."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxscript  # noqa: F401  # torch's exporter needs it, and a run should learn that at once.
import torch
from torch import Tensor, nn

from ddlbench.core.errors import Unsupported, one_line
from ddlbench.workloads import nested, outputs
from ddlbench.workloads.batches import Inputs
from ddlbench.workloads.workload import Output, Workload

#: Later versions have one operator for the whole of attention, which cannot be quantised.
_OPSET = 20


@dataclass(frozen=True)
class Graph:
    file: Path
    #: What the model returns, with an empty tensor in place of each of its tensors.
    form: Output
    input_names: list[str]
    output_names: list[str]

    def feed(self, inputs: Inputs) -> dict[str, Tensor]:
        tensors = nested.tensors(inputs)
        if len(tensors) != len(self.input_names):
            raise Unsupported("its batches differ in their number of tensors, which ONNX fixes")
        return dict(zip(self.input_names, tensors, strict=True))

    def output(self, tensors: list[Tensor]) -> Output:
        """The graph's outputs in the form that the model returns."""
        return nested.with_tensors(self.form, tensors)


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: nn.Module, workload: Workload, example: Inputs) -> None:
        super().__init__()
        self.model = model
        self.workload = workload
        # torch would take tensors that are kept in an attribute for the model's own.
        self.rebuilt = lambda tensors: nested.with_tensors(example, list(tensors))
        self.takes_logits = False

    def structured(self, tensors: Sequence[Tensor]) -> Output:
        output = self.workload.forward(self.model, self.rebuilt(tensors))
        return outputs.logits(output) if self.takes_logits else output

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(nested.tensors(self.structured(tensors)))


def export(model: nn.Module, workload: Workload, example: Inputs, file: Path) -> Graph:
    """Export the model in evaluation mode, for as many samples as the example has.

    Its shapes are fixed, unless the data's may differ from batch to batch.
    """
    flat = _Flat(model, workload, example).eval()
    # Copies, because one tensor that is given twice would become a single input.
    tensors = tuple(tensor.clone() for tensor in nested.tensors(example))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        form = _form_of_output(flat, tensors)
        graph = Graph(
            file=file,
            form=form,
            input_names=[f"input_{place}" for place in range(len(tensors))],
            output_names=[f"output_{place}" for place in range(len(nested.tensors(form)))],
        )
        axes = tuple(dict.fromkeys(range(it.dim()), torch.export.Dim.AUTO) for it in tensors)
        shapes = (axes,) if workload.data.is_ragged else None
        try:
            # Left to itself, torch.onnx may record one side of a branch on the data, and go on.
            program = torch.export.export(flat, tensors, dynamic_shapes=shapes, strict=False)
            exported = torch.onnx.export(
                program,
                dynamo=True,
                opset_version=_OPSET,
                input_names=graph.input_names,
                output_names=graph.output_names,
                verbose=False,
            )
        except (MemoryError, OSError):
            raise
        except Exception as error:
            cause = _cause(error)
            raise Unsupported(f"{workload.model.name} does not export to ONNX: {cause}") from None
    assert exported is not None
    # The weights get a file of their own, because an ONNX file cannot hold more than 2 GB.
    exported.save(file, external_data=True)
    return graph


def _form_of_output(flat: _Flat, tensors: Sequence[Tensor]) -> Output:
    """Tensors within an object of an unknown class cannot be replaced by the graph's."""

    def is_plain(output: Any) -> bool:
        visible = {id(tensor) for tensor in nested.tensors(output)}
        return bool(visible) and all(id(it) in visible for it in outputs.tensors_of(output))

    output = flat.structured([tensor.clone() for tensor in tensors])
    if not is_plain(output) and flat.workload.objective.needs_only_logits:
        flat.takes_logits = True
        output = outputs.logits(output)
    if not is_plain(output):
        raise Unsupported(
            f"{flat.workload.model.name} does not export to ONNX: have it return tensors, or "
            "tuples, dicts or dataclasses of them"
        )
    return nested.map_tensors(lambda _: torch.empty(0), output)


def _cause(error: Exception) -> str:
    cause = re.sub(r"\x1b\[[\d;]*m", "", one_line(error))
    if "data-dependent" in cause.lower():
        return f"what it computes depends on the values of its data ({cause})"
    return cause
