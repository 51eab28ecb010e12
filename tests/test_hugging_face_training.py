"""Tiny Hugging Face models under every implementation.

Each run is verified by the oracle. Its saved weights are also compared with a loop that uses only
transformers and torch.
"""

from functools import cache
from pathlib import Path

import peft
import planned_runs
import pytest
import tiny_models
import torch
import transformers
from helpers import share_of_update

from ddlbench.core.tasks import load_task
from ddlbench.workloads.workload import Workload

pytestmark = pytest.mark.slow

STEPS = 3
COMMON = {"batch_size": 8, "optimizer": "sgd", "lr": 0.05, "warmup_steps": 0, "steps": STEPS}
#: T5's cut lies within its decoder, where three tensors cross.
CUTS = {"llama": [2], "gpt2": [3], "bert": [2], "t5": [4], "vit": [2]}
TIED = ("llama", "gpt2", "t5")
MESH = {"implementations": "mesh", "clip": 0.5}
CUBE = MESH | {"workers": 8, "pipeline_parallel": 2, "tensor_parallel": 2}
PIPELINE = MESH | {"pipeline_parallel": 2, "microbatches": 4}

#: By name: the model, and the keys of its study.
STUDIES = {
    **{name: (name, {"cuts": cuts, "pipeline_parallel": 2}) for name, cuts in CUTS.items()},
    "llama-cube": ("llama", CUBE | {"cuts": [2], "checkpoint": "always"}),
    "gpt2-cube-lora": ("gpt2", CUBE | {"cuts": [3], "lora": 2, "pipeline_schedule": "gpipe"}),
    "llama-cube-interleaved": (
        "llama",
        CUBE | {"cuts": [1, 2, 3], "pipeline_schedule": "interleaved"},
    ),
    "llama-cube-zero-bubble": ("llama", CUBE | {"cuts": [2], "pipeline_schedule": "zero-bubble"}),
    "llama-slices": ("llama", MESH | {"tensor_parallel": 2}),
    "llama-slices-lora": ("llama", MESH | {"tensor_parallel": 2, "lora": 2, "accumulation": 2}),
    "llama-slices-shards": ("llama", MESH | {"workers": 4, "tensor_parallel": 2}),
    "gemma2-slices": ("gemma2", MESH | {"tensor_parallel": 2}),
    "gpt2-slices": ("gpt2", MESH | {"tensor_parallel": 2}),
    "qwen3-slices": ("qwen3", MESH | {"workers": 4, "tensor_parallel": 2, "sharding": "none"}),
    "t5-interleaved": (
        "t5",
        PIPELINE | {"workers": 4, "cuts": [1, 3, 5], "pipeline_schedule": "interleaved"},
    ),
    "t5-zero-bubble": ("t5", PIPELINE | {"cuts": [1], "pipeline_schedule": "zero-bubble"}),
    "t5-3-1": (
        "t5",
        {"implementations": "pipedream-2bw", "workers": 4, "layout": "3-1", "cuts": [1]},
    ),
    "t5-four": (
        "t5",
        {"implementations": "pipedream-flush", "workers": 4, "cuts": [1, 4, 5], "clip": 0.5},
    ),
    "llama-lora": (
        "llama",
        {"implementations": ["ddp", "fsdp", "pipedream"], "lora": 2, "cuts": [2]},
    ),
    "bert-lora": ("bert", {"implementations": ["deepspeed"], "lora": 2, "zero_stage": 3}),
    "llama-zero-3": ("llama", {"implementations": "deepspeed", "zero_stage": 3}),
    "llama-offload": ("llama", {"implementations": "deepspeed", "offload": True}),
}
NEW = {"pretrained": False, "steps": 1, "lr": 1e-10}
#: These show the initial weights, as their one update is too small to change any.
LAYOUTS = {
    "new": ("gpt2", NEW | {"implementations": ["pytorch", "fsdp", "pipedream-flush"], "cuts": [3]}),
    "new-cube": ("gpt2", NEW | CUBE | {"cuts": [3]}),
}


def runs_of(studies):
    for study, (_, keys) in studies.items():
        names = keys.get("implementations", planned_runs.NAMES)
        for name in [names] if isinstance(names, str) else names:
            if name in planned_runs.NAMES:
                yield f"{study} {name}"


REFUSED = {
    **{f"{name} gpipe": "gpipe needs a trace" for name in CUTS},
    **{f"{name} pipedream": "use weights of different ages" for name in TIED},
}
TRAINED = [run for run in runs_of(STUDIES) if run not in REFUSED]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    home = tmp_path_factory.mktemp("hugging-face")
    subjects = tiny_models.write_all(home)
    for folder in (Path(keys["models"]) for keys in subjects.values()):
        config = transformers.AutoConfig.from_pretrained(folder)
        rates = [name for name in config.to_dict() if "drop" in name]
        config.update(dict.fromkeys(rates, 0.0))
        config.save_pretrained(folder)
    studies = {
        name: COMMON | subjects[model] | keys for name, (model, keys) in (STUDIES | LAYOUTS).items()
    }
    return planned_runs.outcomes(studies, home)


@pytest.mark.parametrize("run", REFUSED)
def test_what_cannot_work_is_refused_at_planning(outcomes, run):
    assert REFUSED[run] in outcomes[run]["reason"]


@pytest.mark.parametrize("run", TRAINED)
def test_a_run_is_verified(outcomes, run):
    assert (outcomes[run]["status"], outcomes[run].get("verified")) == ("ok", True), outcomes[run]


@pytest.mark.parametrize("run", [it for it in TRAINED if not it.endswith(("pipedream", "2bw"))])
def test_its_weights_are_those_of_a_loop_of_transformers_own(outcomes, run):
    weights = Path(outcomes[run]["weights"])
    initial, expected = plain_training(weights.parent)
    saved = torch.load(weights)
    assert list(saved) == list(expected)
    assert share_of_update(saved, initial, expected) < 1e-3


@cache
def plain_training(task_folder):
    """Only the batches, and the first values of a new head and of adapters, are ddlbench's."""
    task = load_task(task_folder)
    config, data, folder = task.config, task.data, task.model.library.folder
    workload = Workload(task.model, data)
    if data.metric == "accuracy":
        kind = "Sequence" if data.is_text else "Image"
        model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(
            folder, num_labels=3, ignore_mismatched_sizes=True
        )
    else:
        kind = "Seq2SeqLM" if data.has_target_texts else "CausalLM"
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)
    if task.model.lora:
        adapters = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
        if data.metric == "accuracy":
            adapters.target_modules = r"bert\..*(query|key|value|dense)"
        peft.inject_adapter_in_model(adapters, model)
        getattr(model, "classifier", torch.nn.Identity()).requires_grad_()
    built = workload.build(task.seed).state_dict()
    new = {it: built[it] for it in built if any(s in it for s in ("lora_", "classifier", "pooler"))}
    model.load_state_dict(new, strict=False)
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=config.lr, momentum=0.9)
    batches = workload.batches(task_folder.parents[1], config.batch_size, seed=task.seed)
    for batch in batches.stream(STEPS, [torch.device("cpu")], 0, torch.float32):
        if data.kind == "tokens":
            ids = torch.cat([batch.inputs, batch.labels[:, -1:]], dim=1)
            output = model(ids, labels=ids)
        elif data.is_text:
            output = model(**batch.inputs | {"labels": batch.labels})
        else:
            output = model(batch.inputs, labels=batch.labels)
        optimizer.zero_grad()
        output.loss.backward()
        if config.clip:
            torch.nn.utils.clip_grad_norm_(trained, config.clip)
        optimizer.step()
    return initial, model.state_dict()


def test_new_weights_are_the_same_in_every_layout(outcomes):
    first, *others = (torch.load(outcomes[run]["weights"]) for run in runs_of(LAYOUTS))
    assert len(others) == 3
    for weights in others:
        torch.testing.assert_close(weights, first, rtol=0, atol=1e-8)
