"""The sizes of a model's layers, from passes on meta tensors. See core/sizes.py."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddlbench.core.errors import Unsupported, one_line
from ddlbench.core.sizes import LayerSize, ModelSizes, Numerics, WeightSizes, Work, combined
from ddlbench.workloads import blocks, counting, layers, skeletons, tensor_plans
from ddlbench.workloads.block_layers import BlockStage
from ddlbench.workloads.counting import Counted, Tally
from ddlbench.workloads.models import device_of
from ddlbench.workloads.one_slice import OneSlice
from ddlbench.workloads.userdata import keeping_random_state
from ddlbench.workloads.workload import Workload

#: On meta tensors a batch costs nothing, so these are large enough for its activations to outweigh
#: the gradients of the weights. A model that needs values gets the smallest sizes that can train.
_META_BATCH_SIZES = [32, 64]
_REAL_BATCH_SIZES = [2, 4]


class Sizer:
    def __init__(
        self, workload: Workload, model: nn.Module, parts: Sequence[nn.Module], most_slices: int = 1
    ) -> None:
        """`parts` are the model's layers, or else the model itself. None of them is changed."""
        self.most_slices = most_slices
        self.workload = workload
        self.model = model
        self.parts = parts
        self.device = device_of(model)

    def weights(self) -> WeightSizes:
        trained = [[it for it in part.parameters() if it.requires_grad] for part in self.parts]
        units = blocks.shards(self.model, self.workload.model.traits.open_blocks)
        unit_bytes = [_bytes_of(unit.parameters()) for unit in units]
        model_blocks = blocks.blocks(self.model)
        in_blocks = {weight for block in model_blocks for weight in block.parameters()}
        seen: set[nn.Parameter] = set()
        tied_bytes = []
        outside_blocks = []
        for index, part in enumerate(self.parts):
            held = set(part.parameters())
            tied_bytes.append(_bytes_of(seen & held))
            seen |= held
            if held and model_blocks and not held & in_blocks:
                outside_blocks.append(index)
        return WeightSizes(
            trained_tensors=sum(map(len, trained)),
            trained_bytes=list(map(_bytes_of, trained)),
            unit_bytes=[*unit_bytes, _bytes_of(self.model.parameters()) - sum(unit_bytes)],
            has_blocks=bool(model_blocks),
            tied_bytes=tied_bytes if any(tied_bytes) else [],
            outside_blocks=outside_blocks,
            matrix_shapes=[
                [weight.shape[:1].numel(), weight.shape[1:].numel()]
                for weight in self.model.parameters()
                if weight.requires_grad
            ],
        )

    @cached_property
    def slice_counts(self) -> list[int]:
        counts = []
        with suppress(Unsupported):
            self._plan(1)  # Most models have no plan at all.
            for slices in range(2, self.most_slices + 1):
                with suppress(Unsupported):
                    self._plan(slices)
                    counts.append(slices)
        return counts

    def sizes(self, numerics: Numerics, with_slices: bool = False) -> ModelSizes:
        """Raises `Unsupported` if the model cannot be run in this way."""
        batch_sizes = _META_BATCH_SIZES if self.device.type == "meta" else _REAL_BATCH_SIZES
        slice_counts = self.slice_counts if with_slices else []
        try:
            with keeping_random_state(), skeletons.Guessing(), _without_causal_masks():
                whole = [self._table(size, numerics, None) for size in batch_sizes]
                sliced = []
                for slices in slice_counts[:1]:
                    one_slice = OneSlice(self.model, self._plan(slices), slices)
                    sliced += [self._table(size, numerics, one_slice) for size in batch_sizes]
        except Exception as error:
            raise Unsupported(f"its layers cannot be sized: {one_line(error)}") from None
        return ModelSizes(
            batch_sizes=batch_sizes, whole=whole, slice_counts=slice_counts, sliced=sliced
        )

    def _plan(self, slices: int) -> tensor_plans.TensorPlan:
        return tensor_plans.plan_of(self.model, self.workload.model.name, slices)

    def _table(
        self, batch_size: int, numerics: Numerics, one_slice: OneSlice | None
    ) -> LayerSize[list[float]]:
        x = inputs = self.workload.example(batch_size, self.device)
        by_likeness: dict[Any, Counted] = {}
        is_input_kept = False
        sizes = []
        for part in self.parts:
            is_last = part is self.parts[-1]
            likeness = None if is_last else _likeness(part, x)
            if likeness is None or likeness not in by_likeness:
                by_likeness[likeness] = self._count(part, x, inputs, numerics, one_slice)
            counted = by_likeness[likeness]
            weights = list(part.parameters())
            size = LayerSize[float](
                forward=counted.forward,
                backward=counted.backward,
                parameter_bytes=_bytes_of(weights, one_slice),
                trained_bytes=_bytes_of([it for it in weights if it.requires_grad], one_slice),
                activation_bytes=counted.kept_bytes,
                working_bytes=max(counted.peak_bytes - counted.kept_bytes, 0),
                output_bytes=_wire_bytes(counted.result, numerics),
            )
            if is_input_kept and counted.keeps_input:
                size = replace(size, activation_bytes=size.activation_bytes - x.nbytes)
            sizes.append(size)
            x = counted.result
            is_input_kept = counted.keeps_result
        if any(isinstance(it, BlockStage) and len(it.end.crossing[True]) > 1 for it in self.parts):
            sizes = _scaled_to(self._count(self.model, inputs, inputs, numerics, one_slice), sizes)
        return combined(lambda *figures: list(figures), *sizes)

    def _count(
        self, part: nn.Module, x: Any, inputs: Any, numerics: Numerics, one_slice: OneSlice | None
    ) -> Counted:
        if isinstance(x, Tensor):
            x = x.clone()  # The layer may change it in place, which autograd denies to a leaf.
        part.train()
        with ExitStack() as changes:
            weights = changes.enter_context(_with_other_weights(part, numerics, one_slice))

            def forward(tally: Tally) -> list[Tensor]:
                if one_slice:
                    changes.enter_context(one_slice.communicating(part, tally))
                if isinstance(part, BlockStage):
                    changes.enter_context(_from_first_unit(part, tally))
                if numerics is Numerics.GATHERED:
                    changes.enter_context(_with_inputs_in_bf16(part, self._units))
                results = layers.call(self.workload, part, x, inputs)
                return _as_loss(results) if part in (self.model, self.parts[-1]) else results

            return counting.count(forward, weights, x, autocasts=numerics is not Numerics.FP32)

    @cached_property
    def _units(self) -> set[nn.Module]:
        return set(blocks.shards(self.model, self.workload.model.traits.open_blocks))


def _scaled_to(uncut: Counted, sizes: list[LayerSize[float]]) -> list[LayerSize[float]]:
    """Where several tensors cross a cut, packing them adds work and copies that the model lacks."""
    total = combined(lambda *figures: sum(figures), *sizes)

    def scaled(work: Work[float], of_all: Work[float], wanted: Work[float]) -> Work[float]:
        return replace(
            work,
            moved_bytes=work.moved_bytes * wanted.moved_bytes / max(of_all.moved_bytes, 1),
            kernels=work.kernels * wanted.kernels / max(of_all.kernels, 1),
        )

    kept_share = uncut.kept_bytes / max(total.activation_bytes, 1)
    working_share = max(uncut.peak_bytes - uncut.kept_bytes, 0) / max(
        1, *(it.working_bytes for it in sizes)
    )
    return [
        replace(
            size,
            forward=scaled(size.forward, total.forward, uncut.forward),
            backward=scaled(size.backward, total.backward, uncut.backward),
            activation_bytes=size.activation_bytes * kept_share,
            working_bytes=size.working_bytes * min(working_share, 1),
        )
        for size in sizes
    ]


def _bytes_of(weights: Any, one_slice: OneSlice | None = None) -> int:
    return sum(one_slice.bytes_of(it) if one_slice else it.nbytes for it in weights)


def _wire_bytes(result: Tensor, numerics: Numerics) -> int:
    """With 16-bit arithmetic, pipelines send 16 bits, whatever the layer returns."""
    return result.nbytes if numerics is Numerics.FP32 else 2 * result.numel()


def _likeness(part: nn.Module, x: Any) -> Any:
    """It is equal for the repeated blocks of a model, which are then counted only once."""
    if not (isinstance(part, BlockStage) and isinstance(x, Tensor)):
        return None
    modules = tuple((type(module), module.extra_repr()) for module in part.modules())
    weights = tuple((weight.shape, weight.requires_grad) for weight in part.parameters())
    return modules, weights, x.shape, x.dtype, x.requires_grad, part.end.shape


def _as_loss(results: list[Tensor]) -> list[Tensor]:
    """Unless the model has computed its own loss, a cross-entropy stands for whichever it has."""
    if losses := [result for result in results if result.dim() == 0 and result.requires_grad]:
        return losses
    logits, *others = results
    if not logits.is_floating_point():
        return results
    rows = logits.reshape(-1, logits.shape[-1]).float()
    labels = torch.zeros(len(rows), dtype=torch.int64, device=rows.device)
    return [functional.cross_entropy(rows, labels), *others]


@contextmanager
def _with_other_weights(
    part: nn.Module, numerics: Numerics, one_slice: OneSlice | None
) -> Iterator[list[Tensor]]:
    """Meanwhile, the layer has its weights in the type and the shape that a rank would have."""
    replacements: dict[Tensor, Tensor] = {}
    with ExitStack() as changes:
        for module in part.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                other = one_slice.part_of(weight) if one_slice else weight.detach()
                has_statistics = isinstance(module, nn.modules.batchnorm._NormBase)
                if numerics is Numerics.GATHERED and not has_statistics:
                    other = counting.floats_in(torch.bfloat16, other)
                replacements.setdefault(weight, nn.Parameter(other, weight.requires_grad))
                changes.callback(_set_weight, module, name, weight)
                _set_weight(module, name, replacements[weight])
        yield [*replacements.values(), *part.buffers()]


def _set_weight(module: Any, name: str, weight: Tensor) -> None:
    module._parameters[name] = weight


@contextmanager
def _from_first_unit(stage: BlockStage, tally: Tally) -> Iterator[None]:
    """Such a stage goes through the model's code up to its own first unit. That is not its work."""
    with ExitStack() as hooks:

        def start(*_: Any) -> None:
            tally.restart()
            hooks.close()

        for unit in stage.parts.children() if stage.start.call else []:
            hooks.enter_context(unit.register_forward_pre_hook(start))
        yield


@contextmanager
def _with_inputs_in_bf16(part: nn.Module, units: set[nn.Module]) -> Iterator[None]:
    """FSDP casts the inputs of each unit that it gathers."""
    cast = partial(counting.floats_in, torch.bfloat16)
    with ExitStack() as hooks:
        for unit in units.intersection(part.modules()):
            hook = unit.register_forward_pre_hook(lambda _, *it: cast(it), with_kwargs=True)
            hooks.enter_context(hook)
        yield


@contextmanager
def _without_causal_masks() -> Iterator[None]:
    """transformers builds no mask for a batch without padding, but cannot tell that on meta."""
    masking = sys.modules.get("transformers.masking_utils")
    if masking is None:
        yield
        return
    functions = masking.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
    with mock.patch.dict(functions, sdpa=lambda *_, **__: None):
        yield
