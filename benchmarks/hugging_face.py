"""Hugging Face models: their rate, their memory when sharded, and a pretrained model's perplexity.

python benchmarks/hugging_face.py rate
python benchmarks/hugging_face.py memory
python benchmarks/hugging_face.py perplexity TEXT

The last downloads distilgpt2. TEXT is a UTF-8 text file, which may be gzipped.
"""

import gzip
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from direct import launch
from speed import against_bare, in_turn, show

from ddlbench import Study, load_results, notebook
from ddlbench.core.tasks import MemoryTask, RunTask, Task

HERE = Path(__file__).parent
#: Llamas of 22 million weights, of 207 million, and of next to none.
SMALL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "vocab_size": 8192}
LARGE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 11}
EMPTY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 11, "vocab_size": 64}
#: The four-rank layouts whose memory is compared with that of the first.
LAYOUTS: dict[str, dict[str, Any]] = {
    "ddp": {"implementations": "ddp"},
    "fsdp": {"implementations": "fsdp"},
    "deepspeed, stage 3": {"implementations": "deepspeed", "zero_stage": 3},
    "pipedream-flush": {"implementations": "pipedream-flush", "cuts": [2, 6, 10]},
    "mesh, 2 slices x 2 shards": {"implementations": "mesh", "tensor_parallel": 2},
    "mesh, 2 stages x 2 slices": {
        "implementations": "mesh",
        "tensor_parallel": 2,
        "pipeline_parallel": 2,
        "cuts": [6],
    },
}


def llama(folder: Path, sizes: dict[str, int], pretrained: bool = False) -> str:
    config = transformers.LlamaConfig(num_attention_heads=8, **sizes)
    (transformers.LlamaForCausalLM(config) if pretrained else config).save_pretrained(folder)
    return str(folder)


def planned(study: Path, task_class: type[Task] = RunTask, **keys: Any) -> Task:
    common = {"datasets": "tokens", "device": "cpu", "repeats": 1, "breakdown": False}
    plan = notebook.prepare(Study(**common, verify=False, **keys), study)
    return next(task for task in plan.tasks if type(task) is task_class)


def rate(scratch: Path, turns: int = 40, rounds: int = 5) -> None:
    keys: Any = {"models": llama(scratch / "llama", SMALL), "workers": 2, "batch_size": 8}
    for name in ("fsdp", "mesh"):
        task = planned(scratch / name, **keys, implementations=name, steps=2, warmup_steps=1)
        ratios = against_bare(task, scratch / name, turns)
        show(f"{name}, against a hand-written FSDP2 loop", ratios, "0.98 or more")
    for name, workers in (("pytorch", 1), ("ddp", 2)):
        # Trainer clips by default.
        own_keys: Any = {"implementations": name, "threads": 2 // workers, "clip": 1, "steps": 10}
        task = planned(scratch / name, **keys, **own_keys, warmup_steps=3)
        ratios = against_trainer(task, scratch / name, str(keys["models"]), rounds)
        show(f"{name}, against transformers' Trainer", ratios, "1 or more")


def against_trainer(task: Task, study: Path, model: str, rounds: int) -> list[float]:
    config = task.config
    sizes = [config.batch_size, config.sequence_length, config.steps, config.warmup_steps]
    command = [sys.executable, str(HERE / "trainer.py"), model, *map(str, sizes)]
    if config.workers > 1:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={config.workers}"]
        command[1:1] = [*launcher, "--master-addr=127.0.0.1"]
    variables = {"OMP_NUM_THREADS": str(config.threads), "GLOO_SOCKET_IFNAME": "lo"}

    def theirs() -> float:
        output = subprocess.check_output(command, env=os.environ | variables, cwd=study)
        return float(output.split()[-1])

    return in_turn(lambda: launch(task, study)["samples_per_second"], theirs, rounds)


def memory(scratch: Path) -> None:
    """A model of next to no weights shows what the libraries take, in each layout."""
    models = {
        "libraries": llama(scratch / "empty", EMPTY),
        "new weights": llama(scratch / "new", LARGE),
        "pretrained": llama(scratch / "saved", LARGE, pretrained=True),
    }
    common = {"workers": 4, "batch_size": 4, "sequence_length": 32, "steps": 1, "warmup_steps": 2}
    of_ddp: dict[str, float] = {}
    for name, keys in LAYOUTS.items():
        peaks = {}
        for kind, model in models.items():
            study = Path(tempfile.mkdtemp(dir=scratch))
            task = planned(study, MemoryTask, **common, **keys, models=model, memory_run=True)
            peaks[kind] = launch(task, study)["peak_memory_bytes"] / 2**20
        libraries = peaks.pop("libraries")
        for kind, peak in peaks.items():
            of_ddp.setdefault(kind, peak - libraries)
            share = (peak - libraries) / of_ddp[kind]
            print(
                f"{name}, {kind}: {peak - libraries:,.0f} MiB beyond the libraries' "
                f"{libraries:,.0f}, or {share:.2f} of ddp's; target 0.4",
                flush=True,
            )


def perplexity(scratch: Path, file: str) -> None:
    """The text is cut to its first 400,000 characters, so that this takes minutes."""
    name, length = "distilbert/distilgpt2", 128
    content = Path(file).read_bytes()
    text = (gzip.decompress(content) if file.endswith(".gz") else content).decode()[:400_000]
    (scratch / "text.txt").write_text(text, encoding="utf-8")
    keys = {"implementations": ["pipedream-flush"], "workers": [2], "cuts": [[7]], "epochs": [1]}
    study = Study(
        models=f"hf://{name}", datasets=scratch / "text.txt", **keys, repeats=1, breakdown=False
    )
    notebook.benchmark(study, scratch / "study")
    (run,) = load_results(scratch / "study").itertuples()

    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    windows = ids[len(ids) * 9 // 10 :].unfold(0, length + 1, length)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    with torch.no_grad():
        losses = [model(window[None], labels=window[None]).loss.item() for window in windows]
    theirs = math.exp(sum(losses) / len(losses))
    print(f"before training: {run.initial_score:.4f}, and {theirs:.4f} by transformers alone")
    print(f"after one epoch: {run.perplexity:.2f}; verified: {run.verified}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        globals()[sys.argv[1]](Path(folder), *sys.argv[2:])
