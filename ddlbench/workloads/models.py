"""Building a model: a built-in one, a library's, or one from a user's factory.

The built-in ones are in vision.py, language.py and linear.py. Code outside this package asks a
`Workload`.
"""

from importlib import import_module
from pathlib import Path

import torch
from torch import nn

from ddlbench.core.data import Data, LibraryModel, Model
from ddlbench.core.errors import InputError, Unavailable, Unsupported, one_line
from ddlbench.core.records import digest
from ddlbench.workloads import catalog, language, linear, usercode, vision
from ddlbench.workloads.observation import digest_of_files
from ddlbench.workloads.outputs import logits
from ddlbench.workloads.translation import translators
from ddlbench.workloads.userdata import seed_everything

# Plug-ins import `logits` from here.
__all__ = ["architecture", "build", "device_of", "logits", "torchvision_names"]
_EXTRAS = ("transformers", "timm", "peft")


def build(model: Model, data: Data, seed: int) -> nn.Module:
    """The model as its factory makes it. Its weights depend on the seed alone.

    Those of a Hugging Face model are still deferred: see deferred.py.
    """
    # The code is imported before seeding, because only its first import runs it.
    load(model)
    seed_everything(seed)
    if model.code:
        module = usercode.load(model.code)(tuple(data.shape), data.classes)
    elif model.library:
        module = _from_library(model.library, data, seed)
    else:
        module = _built_in(model.name, data)
    if not isinstance(module, nn.Module):
        raise InputError(f"{model.name} returned {type(module).__name__}, not a torch.nn.Module")
    if model.lora:
        from ddlbench.workloads import lora

        lora.add_adapters(module, model.name, model.lora, data.predicts_tokens)
    return module


def load(model: Model) -> None:
    """Import the code that builds it."""
    if model.code:
        usercode.load(model.code)
    for package in model.packages:
        if package in _EXTRAS:
            try:
                import_module(package)
            except ImportError as error:
                raise Unavailable(f"{package} is not installed there ({one_line(error)})") from None


def check_files(model: Model) -> None:
    """A job may start long after it was planned, and on a node that sees other files."""
    source = model.library
    if source is None or source.folder is None:
        return
    if missing := [name for name in source.files if not Path(source.folder, name).is_file()]:
        raise InputError(
            f"{source.folder} has no {missing[0]} here; keep models, and HF_HOME, on a file system "
            "that the compute nodes share"
        )
    if not source.revision and digest_of_files(source.folder, source.files) != source.fingerprint:
        raise InputError(f"{source.folder} has changed since planning; run the study again")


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


def _from_library(source: LibraryModel, data: Data, seed: int) -> nn.Module:
    is_skeleton = torch.get_default_device().type == "meta"
    if source.library == "timm":
        return _from_timm(source, data, is_skeleton)

    from ddlbench.workloads import huggingface

    # Only the checkpoint shows for certain which weights are tied.
    if is_skeleton and (source.runs_own_code or not source.has_weight_files):
        return huggingface.outline(source, data)
    with torch.device("cpu"):
        module = huggingface.build(source, data, seed)
    return module.to("meta") if is_skeleton else module


def _from_timm(source: LibraryModel, data: Data, is_skeleton: bool) -> nn.Module:
    import timm

    options = {"num_classes": data.classes, "in_chans": data.input_shape[0]}
    if is_skeleton or not source.has_weight_files:
        return timm.create_model(source.name, **options)
    weights = {"file": f"{source.folder}/{source.files[-1]}"}
    return timm.create_model(source.name, True, pretrained_cfg_overlay=weights, **options)


def _built_in(name: str, data: Data) -> nn.Module:
    if name in catalog.ROW_MODELS:
        return linear.builder(name, data)()
    if name in catalog.TRANSLATORS:
        return translators.build(name, data)
    if name not in catalog.LANGUAGE_MODELS:
        return vision.build(name, tuple(data.shape), data.classes)
    if data.has_target_texts:
        raise Unsupported(f"{name} takes plain text, not pairs of sentences")
    if data.kind == "texts":
        raise Unsupported(f"{name} predicts words, not labels; set objective: causal-lm")
    if data.kind != "tokens":
        raise Unsupported(f"{name} takes text")
    return language.build(name, length=data.shape[0], vocabulary=data.classes)
