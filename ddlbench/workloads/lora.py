"""LoRA: small trained adapters beside frozen weights. peft provides the layers."""

from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from ddlbench.core.errors import Unsupported


def add_adapters(module: Any, model_name: str, rank: int, predicts_tokens: bool) -> None:
    """Every linear layer but the head gets one. A classifier's head is new, so it is trained."""
    head = _head(module)
    in_head = {part for layer in head for part in layer.modules()}
    targets = [
        name for name, part in module.named_modules() if is_linear(part) and part not in in_head
    ]
    if not targets:
        raise Unsupported(f"{model_name} has no linear layers for LoRA to adapt, besides its head")
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=targets,
        fan_in_fan_out=type(module.get_submodule(targets[0])) is not nn.Linear,
    )
    device = torch.get_default_device()
    peft.inject_adapter_in_model(config, module)
    # peft has put the adapters of deferred weights on meta. They are small, so they are made now.
    for layer in module.modules():
        if isinstance(layer, LoraLayer):
            layer.lora_A.to_empty(device=device)
            layer.lora_B.to_empty(device=device)
            layer.reset_lora_parameters("default", init_lora_weights=True)
    writes_text = predicts_tokens or _writes_text(module)
    if not writes_text:
        for layer in head:
            layer.requires_grad_()


def is_linear(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer whose weight is transposed."""
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def _head(module: Any) -> list[nn.Module]:
    """The layers that turn features into logits. transformers and timm each say which those are."""
    if _writes_text(module):
        return [module.get_output_embeddings()]
    if getattr(module, "base_model", module) is not module:
        return [child for child in module.children() if child is not module.base_model]
    if hasattr(module, "get_classifier") and isinstance(module.get_classifier(), nn.Module):
        return [module.get_classifier()]
    return [part for part in module.modules() if is_linear(part)][-1:]


def _writes_text(module: Any) -> bool:
    return hasattr(module, "get_output_embeddings") and module.get_output_embeddings() is not None
