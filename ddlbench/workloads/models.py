"""Building a model by name or from a user's factory. The built-in ones are in vision and language.

Code outside this package asks a `Workload` instead.
"""

import torch
from torch import nn

from ddlbench.core.data import Data, Model
from ddlbench.core.errors import InputError, Unsupported
from ddlbench.core.records import digest
from ddlbench.workloads import catalog, language, usercode, vision
from ddlbench.workloads.outputs import logits
from ddlbench.workloads.userdata import seed_everything

# Plug-ins import `logits` from here.
__all__ = ["architecture", "build", "device_of", "logits", "torchvision_names"]


def build(model: Model, data: Data, seed: int) -> nn.Module:
    """The model as its factory makes it. Its weights depend on the seed alone."""
    # The user's file is imported before seeding, because only its first import runs its code.
    factory = usercode.load(model.code) if model.code else None
    seed_everything(seed)
    module = factory(tuple(data.shape), data.classes) if factory else _built_in(model.name, data)
    if not isinstance(module, nn.Module):
        raise InputError(f"{model.name} returned {type(module).__name__}, not a torch.nn.Module")
    return module


def architecture(module: nn.Module) -> str:
    """A digest of what was built: its modules' classes, and its weights' names and shapes."""
    classes = [[name, type(part).__name__] for name, part in module.named_modules()]
    shapes = [[name, list(weight.shape)] for name, weight in module.named_parameters()]
    return digest([classes, shapes])


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def torchvision_names() -> list[str]:
    import torchvision  # It takes a second to import.

    return torchvision.models.list_models(torchvision.models)


def _built_in(name: str, data: Data) -> nn.Module:
    if name not in catalog.LANGUAGE_MODELS:
        return vision.build(name, tuple(data.shape), data.classes)
    if data.kind == "texts":
        raise Unsupported(f"{name} predicts words, not labels; set objective: causal-lm")
    if data.kind != "tokens":
        raise Unsupported(f"{name} takes text")
    return language.build(name, length=data.shape[0], vocabulary=data.classes)
