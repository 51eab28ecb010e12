"""The exported Python files. Each is a template, which holds only what this configuration needs."""

import re
from dataclasses import asdict
from functools import cache
from numbers import Number
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from torch import Tensor, nn

from ddlbench.core import compression
from ddlbench.core.data import Code, Data, LibraryModel
from ddlbench.core.errors import InputError, Unavailable, Unsupported
from ddlbench.core.options import PIPELINE_SCHEDULE
from ddlbench.export import cutting, inputs, standalone
from ddlbench.export.literals import constant, literal
from ddlbench.export.subject import Subject
from ddlbench.workloads import (
    blocks,
    catalog,
    language,
    linear,
    models,
    samples,
    skeletons,
    tensor_plans,
    usercode,
    userdata,
    vision,
)
from ddlbench.workloads.workload import Workload

#: In the order in which they may import each other. The prefix keeps them from hiding a user's own
#: model.py or data.py.
_MODULES = ("sources", "workers", "data", "loss", "model", "cutting", "stages", "helpers")
_SCHEDULES = {
    "gpipe-dist": "ScheduleGPipe",
    "pipedream-flush": "Schedule1F1B",
    "gpipe": "ScheduleGPipe",
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "zero-bubble": "ScheduleInterleavedZeroBubble",
}


def python_files(subject: Subject) -> dict[str, str]:
    """The text of train.py and of the modules beside it, by their names."""
    try:
        facts = _about_run(subject) | _about_data(subject) | _about_model(subject)
    except (Unsupported, Unavailable) as error:
        raise InputError(f"{subject.config.model} cannot be exported: {error}") from None
    is_left_out = {"sources": not inputs.users_code(subject), "stages": not subject.is_pipeline}
    sources = {
        f"study_{name}": render(f"{name}.py", facts)
        for name in _MODULES
        if not is_left_out.get(name)
    }
    loop = "pipeline" if subject.is_pipeline else "loop"
    if subject.config.implementation == "lightning":
        loop = "lightning"
    sources["train"] = render(f"train_{loop}.py", facts)
    helpers = {"train": "study_helpers", "study_stages": "study_cutting"}
    modules = standalone.detached(sources, helpers)
    return {f"{name}.py": text for name, text in modules.items()}


def render(template: str, facts: dict[str, Any]) -> str:
    return _templates().get_template(f"{template}.j2").render(facts)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["literal"] = literal
    templates.globals.update(constant=constant, copied_definitions=standalone.PLACE)
    return templates


def _about_run(subject: Subject) -> dict[str, Any]:
    config, mesh, model = subject.config, subject.mesh, subject.task.model
    half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(config.precision)
    is_split = config.implementation != "pytorch" or config.passes > 1
    return {
        "subject": subject,
        "config": config,
        "engine": config.implementation,
        "mesh": mesh,
        "model": model,
        "data": subject.task.data,
        "on_gpu": config.device == "cuda",
        "channels_last": subject.has_tuning("channels-last"),
        "schedule": _SCHEDULES.get(config.value_of(PIPELINE_SCHEDULE) or config.implementation),
        "autocast": f"torch.autocast(device.type, {half}, cache_enabled=False)" if half else None,
        "compression": compression.method_of(config),
        "powersgd_rank": compression.rank_of(config),
        "warmup_epochs": catalog.WARMUP_EPOCHS,
        "drop_epochs": catalog.DROP_EPOCHS,
        "is_weighted": model.scoring.is_weighted and is_split,
        "model_factory": _factory(model.code, subject),
        "data_factory": _factory(subject.task.data.code, subject),
    }


def _factory(code: Code | None, subject: Subject) -> dict[str, Any] | None:
    if code is None:
        return None
    origin, _, function = code.reference.rpartition(":")
    is_file = origin.endswith(".py")
    return {
        "file": origin if is_file else None,
        "folder": code.root,
        "module": _module_names(subject)[origin] if is_file else origin,
        "function": function,
    }


def _module_names(subject: Subject) -> dict[str, str]:
    """The name under which the script imports each factory's file, by its path."""
    names: dict[str, str] = {}
    for code in inputs.users_code(subject):
        origin = code.reference.rpartition(":")[0]
        name = "users_" + re.sub(r"\W", "_", Path(origin).stem, flags=re.ASCII)
        names.setdefault(origin, f"{name}_2" if name in names.values() else name)
    return names


def _about_data(subject: Subject) -> dict[str, Any]:
    data = subject.task.data
    workload = Workload(subject.task.model, data)
    folder = subject.study / (data.location or "")
    facts: dict[str, Any] = {
        "data_folder": str(folder),
        "source_folder": str(folder / (data.source or "")),
        "form": data.image_input or data,
        "pool_bytes": samples.SYNTHETIC_POOL_BYTES,
        "own": None,
    }
    if data.code:
        own = facts["own"] = userdata.own_data(data.code)
        facts["has_loss_module"] = isinstance(own.loss, nn.Module) and bool(own.loss.state_dict())
        sample = userdata.sample(own.train, 0, seed=0)
        is_pair = type(sample) is tuple and len(sample) == 2 and own.collate is None
        # torch's own way to collate would give other tensors for any other kind of sample.
        facts["has_plain_samples"] = is_pair and all(
            isinstance(it, Tensor | np.ndarray | Number) for it in sample
        )
        example = own.batch([sample])[0]
    else:
        facts["has_plain_samples"] = not data.has_named_inputs
        example = workload.example(1, "cpu")
    facts["call"] = _call(workload, example)
    return facts


def _call(workload: Workload, example: Any) -> dict[str, Any]:
    """How the model takes a batch's inputs: its arguments, and what becomes of their labels."""
    calling = workload.model.calling
    label_key = None
    if calling.columns:
        arguments = "*inputs.unbind(1)"
    elif type(example) is tuple:
        arguments = "*inputs"
    elif not isinstance(example, dict):
        arguments = "inputs"
    else:
        label_key = next((key for key in userdata.LABEL_KEYS if key in example), None)
        positional, _ = workload.arguments(example)
        if not positional:
            arguments = "**inputs"
        else:
            count = len(example) - bool(label_key and not calling.labels_as)
            arguments = "*inputs.values()" if count == 1 else "inputs"
    return {"arguments": arguments, "label_key": label_key}


def _about_model(subject: Subject) -> dict[str, Any]:
    task, config, mesh = subject.task, subject.config, subject.mesh
    workload = Workload(task.model, task.data)
    # A trace keeps the values of the tensors that the model's code makes, so it needs real ones.
    module = workload.build_deferred(task.seed) if subject.is_pipeline else workload.skeleton()
    if task.model.architecture not in (None, models.architecture(module)):
        raise InputError(f"{config.model} builds another model now than it did in the study")
    names = {part: name for name, part in module.named_modules()}
    recomputed = blocks.blocks(module) if config.recomputes else []
    if config.checkpoint == "except_last":
        recomputed = recomputed[:-1]
    facts: dict[str, Any] = {
        "shape": tuple(task.data.shape),
        "built_in": _built_in(task.model.name, task.data) if task.model.is_built_in else None,
        "recomputed": [names[block] for block in recomputed],
        "sharded": [names[it] for it in blocks.shards(module, task.model.traits.open_blocks)],
        "has_buffers": bool(list(module.buffers())),
        "is_recurrent": any(isinstance(part, nn.RNNBase) for part in names),
        "has_vocabulary": hasattr(module, "get_output_embeddings"),
        "is_lazy": bool(task.model.code) and _is_lazy(workload),
        "tensor_plan": None,
        "cut": None,
    }
    if task.model.library and task.model.library.library == "transformers":
        facts["hub"] = _about_hugging_face(task.model.library, task.data)
    if mesh.tensor > 1:
        plan = tensor_plans.plan_of(module, config.model, mesh.tensor)
        facts["tensor_plan"] = asdict(plan) | {"fused": sorted(plan.fused)}
    if subject.is_pipeline:
        renamed = {
            usercode.module_name(Path(file)): name for file, name in _module_names(subject).items()
        }
        if config.implementation == "mesh":
            workload = workload.with_model(is_cut_by_blocks=True)
        facts["cut"] = cutting.cut(module, workload, mesh, config.device, renamed)
    return facts


def _built_in(name: str, data: Data) -> str:
    """The call that builds it."""
    if name == "lstm":
        return f"_LSTM(vocabulary={data.classes})"
    if name in catalog.LANGUAGE_MODELS:
        size = language.DECODERS[name]
        return f"decoder(\n        {size}, {data.shape[0]}, {data.classes}\n    )"
    if name in catalog.ROW_MODELS:
        builder = linear.builder(name, data)
    else:
        builder = vision.builder(name, tuple(data.shape), data.classes)
    arguments = ", ".join(f"{key}={literal(it)}" for key, it in builder.keywords.items())
    return f"{builder.func.__name__}({arguments})"


def _about_hugging_face(source: LibraryModel, data: Data) -> dict[str, Any]:
    """The class that builds it, and the settings that the study changed."""
    import transformers

    from ddlbench.workloads import huggingface

    published = transformers.AutoConfig.from_pretrained(
        source.folder, local_files_only=True, trust_remote_code=source.runs_own_code
    )
    used = huggingface.config_of(source, data)
    settings = ["num_labels", "problem_type", "pad_token_id", "decoder_start_token_id"]
    changed = {
        name: getattr(used, name, None)
        for name in [*settings, "_attn_implementation"]
        if getattr(used, name, None) != getattr(published, name, None)
    }
    return {
        "auto_class": huggingface.auto_class(source, data, used).__name__,
        "changed": changed,
        "is_published_in_fp32": published.dtype == torch.float32,
    }


def _is_lazy(workload: Workload) -> bool:
    module = skeletons.build(lambda: models.build(workload.model, workload.data, seed=0))
    return any(map(nn.parameter.is_lazy, module.parameters()))
