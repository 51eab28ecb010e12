"""Which layers of a model are split under tensor parallelism, and how.

A model's own `tp_plan` says so, in transformers' terms. GPT-2 and the built-in GPTs have none, so
theirs are here.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ddlbench.core.errors import Unsupported
from ddlbench.workloads.language import DecoderBlock

#: A rank has some of the layer's outputs.
COLUMNS = "colwise"
#: A rank has some of its inputs, and the results are added up.
ROWS = "rowwise"
#: The same two, where the neighbouring layer is not split.
COLUMNS_GATHERED, ROWS_OF_WHOLE = "colwise_gather_output", "rowwise_split_input"
#: A rank has some of an embedding's tokens.
VOCABULARY = "embedding_rowwise"
#: It is not split, but sees only this rank's heads, so its gradients have to be added up.
ON_OWN_HEADS = "replicated_with_grad_allreduce"
_STYLES = (COLUMNS, ROWS, COLUMNS_GATHERED, ROWS_OF_WHOLE, VOCABULARY, ON_OWN_HEADS)
#: Earlier versions of transformers use these names.
_RENAMED = {"colwise_rep": COLUMNS_GATHERED, "rowwise_rep": ROWS_OF_WHOLE}


@dataclass
class TensorPlan:
    #: By the name of each layer that is concerned.
    styles: dict[str, str] = field(default_factory=dict)
    #: The layers that compute the queries, the keys and the values together.
    fused: set[str] = field(default_factory=set)
    #: The modules that count their own heads or width, with the name of that attribute.
    counts: dict[str, str] = field(default_factory=dict)


def plan_of(model: nn.Module, name: str, slices: int) -> TensorPlan:
    """Raises `Unsupported` if the model has no plan, or cannot be split in so many slices."""
    plan = _own_plan(model, name, slices) or _plan_of_gpt(model, name, slices)
    if not plan.styles:
        raise Unsupported(f"{name} has no tp_plan to say how its layers are split")
    for layer_name, style in plan.styles.items():
        if style != ON_OWN_HEADS and _split_size(model.get_submodule(layer_name), style) % slices:
            raise Unsupported(f"tensor_parallel {slices} does not divide the width of {layer_name}")
    return plan


@contextmanager
def as_one_slice(model: nn.Module, plan: TensorPlan, slices: int) -> Iterator[None]:
    """The code between the split layers then sees tensors of the shapes that a slice has."""

    def narrowed(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output[..., : output.shape[-1] // slices].contiguous()

    def widened(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([inputs[0]] * slices, dim=-1)

    with ExitStack() as changes:
        for name, style in plan.styles.items():
            if style == COLUMNS:
                changes.enter_context(model.get_submodule(name).register_forward_hook(narrowed))
            elif style == ROWS:
                changes.enter_context(model.get_submodule(name).register_forward_pre_hook(widened))
        for name, attribute in plan.counts.items():
            module = model.get_submodule(name)
            count = getattr(module, attribute) // slices
            changes.enter_context(mock.patch.object(module, attribute, count))
        yield


def base_layer(layer: nn.Module) -> Any:
    """The layer itself, or the one that its LoRA adapter is beside."""
    return getattr(layer, "base_layer", layer)


def _own_plan(model: Any, name: str, slices: int) -> TensorPlan | None:
    patterns = getattr(model, "tp_plan", None)
    if not patterns:
        return None
    styles: dict[str, str] = {}
    for pattern, style in patterns.items():
        style = _RENAMED.get(style, style)
        if style not in _STYLES:
            raise Unsupported(f"the tp_plan of {name} has {style} for {pattern}, which mesh lacks")
        matches = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+")).fullmatch
        styles |= {layer: style for layer, _ in model.named_modules() if matches(layer)}
    for layer, style in styles.items():
        is_plain = isinstance(base_layer(model.get_submodule(layer)), nn.Linear | nn.Embedding)
        if style != ON_OWN_HEADS and not is_plain:
            raise Unsupported(f"the tp_plan of {name} splits {layer}, which is no linear layer")
    if hasattr(model, "config"):
        config = model.config.get_text_config()
        for kind in ("attention", "key_value"):
            _check_heads(name, getattr(config, f"num_{kind}_heads", None), kind, slices)
    return TensorPlan(_without_awkward_vocabulary(model, styles, slices))


def _without_awkward_vocabulary(model: Any, styles: dict[str, str], slices: int) -> dict[str, str]:
    """An embedding and a head stay whole if they would split unevenly, or are tied to a layer that
    is not split. Their neighbours cannot tell."""
    ends = {
        name: base_layer(model.get_submodule(name)).weight
        for name, style in styles.items()
        if style in (VOCABULARY, COLUMNS_GATHERED)
    }
    users = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    split_users = Counter(ends.values())
    whole = {name for name, it in ends.items() if len(it) % slices or split_users[it] < users[it]}
    return {name: style for name, style in styles.items() if name not in whole}


def _plan_of_gpt(model: nn.Module, name: str, slices: int) -> TensorPlan:
    plan = TensorPlan()
    module: Any
    for path, module in model.named_modules():
        kind = type(module).__name__
        if isinstance(module, DecoderBlock):
            _check_heads(name, module.heads, "attention", slices)
            styles = {"projected": COLUMNS, "attended": ROWS, "widened": COLUMNS, "narrowed": ROWS}
            plan.fused.add(f"{path}.projected")
            plan.counts[path] = "heads"
        elif kind == "GPT2Attention" and not module.is_cross_attention:
            _check_heads(name, module.num_heads, "attention", slices)
            styles = {"c_attn": COLUMNS, "c_proj": ROWS}
            plan.fused.add(f"{path}.c_attn")
            plan.counts[path] = "split_size"
        elif kind == "GPT2MLP":
            styles = {"c_fc": COLUMNS, "c_proj": ROWS}
        else:
            continue
        plan.styles |= {f"{path}.{layer}": style for layer, style in styles.items()}
    return plan


def _check_heads(name: str, heads: int | None, kind: str, slices: int) -> None:
    if heads and heads % slices:
        kind = kind.replace("_", "-")
        raise Unsupported(
            f"tensor_parallel {slices} does not divide the {heads} {kind} heads of {name}"
        )


def _split_size(layer: nn.Module, style: str) -> int:
    layer = base_layer(layer)
    outputs, inputs = layer.weight.shape
    if not isinstance(layer, nn.Linear | nn.Embedding):
        outputs, inputs = inputs, outputs  # It is GPT-2's Conv1D.
    return inputs if style in (ROWS, ROWS_OF_WHOLE) else outputs
