"""Building a model by name or from a user's factory. The built-in ones are in vision and language.

Code outside this package asks a `Workload` instead.
"""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddlbench.core.data import Data, Model
from ddlbench.core.errors import InputError, Unsupported
from ddlbench.workloads import catalog, language, usercode, vision


def build(model: Model, data: Data, seed: int) -> nn.Module:
    """The model with its initial weights, which depend on the seed alone."""
    # The user's file is imported before seeding, because only its first import runs its code.
    factory = usercode.load(model.code) if model.code else None
    seed_everything(seed)
    module = factory(tuple(data.shape), data.classes) if factory else _built_in(model.name, data)
    if not isinstance(module, nn.Module):
        raise InputError(f"{model.name} returned {type(module).__name__}, not a torch.nn.Module")
    if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
        # Lazy layers make their weights in their first forward pass.
        with torch.no_grad():
            module.eval()(example(data, 2, device_of(module)))
    for name, parameter in module.named_parameters():
        # Unused weights are frozen, so that every implementation leaves them alone, as the baseline
        # does. Otherwise Horovod would decay them, and DDP would stop with an error.
        if name in model.unused:
            parameter.requires_grad_(False)
    return module.train()


def example(data: Data, samples: int, device: torch.device | str) -> Tensor:
    """Random inputs, or zeros if the model takes integers."""
    dtype = getattr(torch, data.dtype)
    make = torch.randn if dtype.is_floating_point else torch.zeros
    return make(samples, *data.shape, dtype=dtype, device=device)


def logits(output: Any) -> Tensor:
    """A model may return its logits, or an object that has them as `.logits`."""
    return getattr(output, "logits", output)


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # This seeds only the CPU's generator, which is far quicker than torch.manual_seed.
    torch.default_generator.manual_seed(seed)


def torchvision_names() -> list[str]:
    import torchvision  # It takes a second to import.

    return torchvision.models.list_models(torchvision.models)


def _built_in(name: str, data: Data) -> nn.Module:
    if name not in catalog.LANGUAGE_MODELS:
        return vision.build(name, tuple(data.shape), data.classes)
    if data.kind != "tokens":
        raise Unsupported(f"{name} takes text")
    return language.build(name, length=data.shape[0], vocabulary=data.classes)
