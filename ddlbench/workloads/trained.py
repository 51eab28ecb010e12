"""Trained weights: loading a file of them, and telling whether a model has any."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ddlbench.core.data import Weights
from ddlbench.core.errors import InputError, one_line
from ddlbench.core.records import large_file_digest
from ddlbench.workloads import deferred, userdata
from ddlbench.workloads.workload import Workload

#: A checkpoint often keeps the model's state under one of these keys, beside the optimiser's.
_STATE_KEYS = ("state_dict", "model_state_dict", "model")
#: DistributedDataParallel and torch.compile put these in front of every name.
_PREFIXES = ("module.", "_orig_mod.")


def check(weights: Weights, module: nn.Module, name: str) -> None:
    """Raise `InputError` unless the file has exactly this model's tensors, which may be meta."""
    _state_for(module, weights.file, name)


def load(weights: Weights, module: nn.Module, name: str) -> None:
    file = Path(weights.file)
    if not file.is_file():
        raise InputError(f"{file} is not here; keep it where the compute nodes can read it")
    if large_file_digest(file) != weights.digest:
        raise InputError(f"{file} has changed since planning; run the study again")
    deferred.materialise(module.parameters())
    module.load_state_dict(_state_for(module, weights.file, name))


def _state_for(module: nn.Module, file: str, name: str) -> Mapping[str, Any]:
    state, expected = _read(file), module.state_dict()
    for prefix in _PREFIXES:
        if state.keys() != expected.keys() and all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    problem = f"weights: {file} does not fit {name}"
    surplus = [key for key in state if key not in expected]
    if missing := [key for key in expected if key not in state]:
        instead = f", and has {_some(surplus)} instead" if surplus else ""
        raise InputError(f"{problem}: it lacks {_some(missing)}{instead}")
    if surplus:
        raise InputError(f"{problem}: the model has no {_some(surplus)}")
    for key, tensor in expected.items():
        shape = tuple(getattr(state[key], "shape", ()))
        if isinstance(tensor, Tensor) and shape != tuple(tensor.shape):
            raise InputError(f"{problem}: its {key} is {shape}, not {tuple(tensor.shape)}")
    return state


def _read(file: str) -> Mapping[str, Any]:
    """Only tensors and plain values are read, so the file cannot run code."""
    advice = "save it with torch.save(model.state_dict(), FILE)"
    try:
        state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise InputError(f"weights: {file} is not a state dict of tensors; {advice}") from None
    except Exception as error:
        raise InputError(f"weights: {file} cannot be read ({one_line(error)}); {advice}") from None
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise InputError(f"weights: {file} holds no state dict; {advice}")
    return next((state[key] for key in _STATE_KEYS if isinstance(state.get(key), Mapping)), state)


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def why_untrained(workload: Workload, module: nn.Module, seed: int) -> str | None:
    """Why this module, which was built from this seed, cannot be expected to know the data."""
    model, data = workload.model, workload.data
    if model.weights:
        return None
    if model.code:
        return _why_not_loaded(workload, module, seed)
    if not (model.library and model.library.pretrained):
        return "the weights are random; set the key weights to trained ones"
    if data.has_word_ids:
        return "the pretrained weights do not know ddlbench's own word ids"
    if model.library.library == "timm":
        fits = getattr(module, "pretrained_cfg", {}).get("num_classes") == data.classes
    else:
        from ddlbench.workloads import huggingface

        fits = not huggingface.new_weights(model.library, data)
    return None if fits else "the pretrained model has a new, random head for this data"


def _why_not_loaded(workload: Workload, module: nn.Module, seed: int) -> str | None:
    """Weights that a factory loads are the same whatever the seed, even if it sets one itself."""
    with (
        userdata.keeping_random_state(),
        mock.patch("torch.manual_seed", return_value=torch.default_generator),
    ):
        other = dict(workload.build(seed + 1).named_parameters())
    drawn = [
        name
        for name, weight in module.named_parameters()
        if name not in workload.model.unused
        and ".lora_" not in name  # New adapters change nothing.
        and not torch.equal(weight.cpu(), other[name].cpu())
    ]
    if not drawn:
        return None
    return f"the factory leaves {_some(drawn)} random; load trained weights, or set the key weights"
