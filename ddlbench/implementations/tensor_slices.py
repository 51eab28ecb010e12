"""Splitting a model's layers among ranks, with torch's tensor parallelism.

workloads/tensor_plans.py says which layers. An attention or an MLP costs one all-reduce in the
forward pass, for its output, and one in the backward pass, for the gradient of its input.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ddlbench.implementations.base import State
from ddlbench.workloads import tensor_plans as plans

_STYLES: dict[str, Callable[[], Any]] = {
    plans.COLUMNS: ColwiseParallel,
    plans.COLUMNS_GATHERED: partial(ColwiseParallel, output_layouts=Replicate()),
    plans.ROWS: RowwiseParallel,
    plans.ROWS_OF_WHOLE: partial(RowwiseParallel, input_layouts=Replicate()),
}


class TensorSlices:
    def __init__(self, model: nn.Module, plan: plans.TensorPlan, mesh: DeviceMesh) -> None:
        self.model = model
        self.mesh = mesh
        self.plan = plan
        self._waiting = {self.model.get_submodule(name): name for name in self.plan.styles}
        self._counts = {self.model.get_submodule(it): name for it, name in self.plan.counts.items()}
        #: By a weight's name, what turns its whole value back into the model's own form.
        self._restorers: dict[str, list[Callable[[Tensor], Tensor]]] = {}
        #: The last input of a column-wise layer, and the DTensor that it was made into.
        self._last_input: tuple[Tensor, DTensor] | None = None

    def split(self, unit: nn.Module) -> None:
        """Split those of its layers that the plan names. Their weights must have their values."""
        for module in [it for it in unit.modules() if it in self._counts]:
            vars(module)[self._counts.pop(module)] //= self.mesh.size()
        slices_of_tied: dict[nn.Parameter, nn.Parameter] = {}
        for layer in [it for it in unit.modules() if it in self._waiting]:
            name = self._waiting.pop(layer)
            style = self.plan.styles[name]
            if style == plans.ON_OWN_HEADS:
                continue
            whole = plans.base_layer(layer).weight
            if style == plans.VOCABULARY:
                sliced = _split_vocabulary(layer, self.mesh)
            else:
                sliced = self._split_layer(name, style)
            # torch gives each layer a new weight, which would untie a head from its embedding.
            sliced.weight = slices_of_tied.setdefault(whole, sliced.weight)

    def on_own_heads(self) -> list[nn.Module]:
        """The layers whose gradients the caller has to sum over the slices."""
        names = (name for name, style in self.plan.styles.items() if style == plans.ON_OWN_HEADS)
        return list(map(self.model.get_submodule, names))

    def restored(self, state: State) -> State:
        """Whole tensors, by the model's names, as the model that is not split has them."""
        for name in state.keys() & self._restorers.keys():
            for restore in reversed(self._restorers[name]):
                state[name] = restore(state[name])
        return state

    def _split_layer(self, name: str, style: str) -> Any:
        has_adapter = hasattr(self.model.get_submodule(name), "base_layer")
        base_name = f"{name}.base_layer" if has_adapter else name
        self._make_linear(base_name)
        is_by_columns = style in (plans.COLUMNS, plans.COLUMNS_GATHERED)
        parts = [base_name]
        if has_adapter:
            parts.append(f"{name}.lora_B.default" if is_by_columns else f"{name}.lora_A.default")
        if has_adapter and is_by_columns:
            # This half of the adapter is the same on every rank, and takes the shared input.
            distribute_module(self.model.get_submodule(f"{name}.lora_A.default"), self.mesh)
        for part in parts:
            if name in self.plan.fused:
                self._group_by_rank(part)
            module = self.model.get_submodule(part)
            is_trained = [weight.requires_grad for weight in module.parameters()]
            parallelize_module(module, self.mesh, _STYLES[style](), src_data_rank=None)
            for weight, was_trained in zip(module.parameters(), is_trained, strict=True):
                weight.requires_grad_(was_trained)  # torch 2.9 unfreezes what it splits.
        hook = self._share_input if is_by_columns else self._forget_input
        self.model.get_submodule(name).register_forward_pre_hook(hook, prepend=True)
        return self.model.get_submodule(base_name)

    def _share_input(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """The queries, keys and values come from one DTensor, so that their input's gradient is
        all-reduced once, and not once for each of them."""
        x, *others = inputs
        if self._last_input is None or self._last_input[0] is not x:
            self._last_input = x, DTensor.from_local(x, self.mesh, [Replicate()], run_check=False)
        return self._last_input[1], *others

    def _forget_input(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._last_input = None

    def _make_linear(self, name: str) -> None:
        """torch cannot split GPT-2's Conv1D, which is a linear layer with a transposed weight."""
        layer: Any = self.model.get_submodule(name)
        if isinstance(layer, nn.Linear | nn.Embedding):
            return
        linear = nn.Linear(layer.nx, layer.nf, device="meta")
        linear.weight = nn.Parameter(layer.weight.data.t().contiguous(), layer.weight.requires_grad)
        linear.bias = layer.bias
        parent, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(parent), attribute, linear)
        self._restorers.setdefault(f"{name}.weight", []).append(Tensor.t)

    def _group_by_rank(self, name: str) -> None:
        """Its rows are all queries, all keys and all values. A slice needs some of each."""

        def regrouped(rows: Tensor, groups: tuple[int, int]) -> Tensor:
            return rows.unflatten(0, (*groups, -1)).transpose(0, 1).flatten(0, 2)

        slices = self.mesh.size()
        for attribute, weight in self.model.get_submodule(name).named_parameters():
            weight.data = regrouped(weight.data, (3, slices))
            restore = partial(regrouped, groups=(slices, 3))
            self._restorers.setdefault(f"{name}.{attribute}", []).append(restore)


def _split_vocabulary(embedding: Any, mesh: DeviceMesh) -> Any:
    """Each slice looks up the tokens that it has, and the results are added up.

    torch's own style gives every slice a gradient for the whole table, and waits for the device.
    """
    table = distribute_tensor(embedding.weight.data, mesh, [Shard(0)], src_data_rank=None)
    embedding.weight = nn.Parameter(table, embedding.weight.requires_grad)
    size = embedding.num_embeddings // mesh.size()
    first = size * mesh.get_local_rank()
    has_padding = embedding.padding_idx in range(first, first + size)
    embedding.padding_idx = embedding.padding_idx - first if has_padding else None
    own_forward = embedding.forward  # Gemma's also scales what it has looked up.

    def forward(ids: Tensor) -> Tensor:
        is_elsewhere = (ids < first) | (ids >= first + size)
        with mock.patch.dict(embedding._parameters, weight=embedding.weight.to_local()):
            found = own_forward((ids - first).masked_fill(is_elsewhere, 0))
        return _SumOverSlices.apply(found.masked_fill(is_elsewhere[..., None], 0), mesh)

    vars(embedding)["forward"] = forward
    return embedding


class _SumOverSlices(torch.autograd.Function):
    """All slices go on with the same sum, so each already has the whole gradient of its part."""

    @staticmethod
    def forward(context: Any, part: Tensor, mesh: DeviceMesh) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=mesh.get_group())
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
