"""From a study's lists to configurations, each with every default settled."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Any

from ddlbench.errors import InputError
from ddlbench.implementations.descriptions import IMPLEMENTATIONS, OPTIONS
from ddlbench.planning.layout import even_share
from ddlbench.spec import Config, Data, Model, usual_backend
from ddlbench.study.parameters import CONVERGENCE_KEYS, MAX_RUNS, RUN_KEYS, Study
from ddlbench.study.sites import Site
from ddlbench.workloads.catalog import ONLY_NOISE, RECIPES

#: One value, or None, for each of RUN_KEYS.
Choice = dict[str, Any]
#: Inference has enough for a 99th percentile.
DEFAULT_STEPS = {"training": 20, "inference": 200}
DEFAULT_WARMUP = 5
_MACHINE_KEYS = ("workers", "workers_per_node", "device", "threads", "backend")
_LEARNING_KEYS = ("optimizer", "clip", "lr", "momentum", "weight_decay", "schedule")
_IGNORED_IN = {
    "training": set[str](),
    "inference": {*CONVERGENCE_KEYS, *_LEARNING_KEYS, *OPTIONS},
    "collectives": set(RUN_KEYS) - set(_MACHINE_KEYS),
}


def choices(study: Study) -> list[Choice]:
    """Every combination that is not excluded. This needs no data and no models, so it is quick."""
    grids = [_grid(study, name, phase) for phase in study.phase for name in study.implementations]
    size = sum(math.prod(map(len, grid.values())) for grid in grids)
    every = (dict(zip(grid, row, strict=True)) for grid in grids for row in product(*grid.values()))
    most = MAX_RUNS // study.repeats
    is_hopeless = size > (20 * MAX_RUNS if study.exclude else most)
    found = [] if is_hopeless else list(islice(filter(_wanted(study), every), most + 1))
    if is_hopeless or len(found) > most:
        runs = size * study.repeats
        raise InputError(f"this study multiplies to {runs:,} runs; the limit is {MAX_RUNS:,}")
    if not found:
        raise InputError("exclude leaves no run")
    return found


def _grid(study: Study, name: str, phase: str) -> dict[str, list[Any]]:
    """A key that the implementation or the phase ignores has the single value None."""
    description = IMPLEMENTATIONS[name]
    ignored = set(OPTIONS) - set(description.options) | _IGNORED_IN[phase]
    if description.one_worker or description.one_process:
        ignored.add("workers_per_node")
    grid = {key: (key not in ignored and getattr(study, key)) or [None] for key in RUN_KEYS}
    return grid | {
        "implementations": [name],
        "phase": [phase],
        "workers": [1] if description.one_worker else study.workers,
    }


def _wanted(study: Study) -> Callable[[Choice], bool]:
    return lambda choice: (
        not any(
            all(choice[key] in values for key, values in rule.items()) for rule in study.exclude
        )
    )


def noise_kind(choice: Choice) -> str | None:
    if choice["synthetic"] == "jpeg":
        return "jpeg"
    return "noise" if choice["synthetic"] or choice["datasets"] in ONLY_NOISE else None


def _machine(choice: Choice, site: Site) -> dict[str, Any]:
    """What runs it, and on what."""
    description = IMPLEMENTATIONS[choice["implementations"]]
    workers, gpus, cores = choice["workers"], site.gpus_per_node or 0, site.cores_per_node or 1
    if (device := choice["device"]) == "auto":
        device = "cuda" if gpus else "cpu"
    share = site.cores_per_gpu or max(1, min(cores // max(gpus, 1), 8))
    threads = choice["threads"] or (share if device == "cuda" and gpus else 1)
    room = room_on_a_node(site, device, threads)
    per_node = workers if site.is_local or description.one_process else even_share(workers, room)
    backend = choice["backend"] or usual_backend(device)
    return {
        "implementation": description.name,
        "phase": choice["phase"],
        "workers": workers,
        "workers_per_node": min(choice["workers_per_node"] or per_node, workers),
        "device": device,
        "threads": threads,
        "backend": backend if "backend" in description.options else None,
    }


def configure_collectives(choice: Choice, site: Site, study: Study) -> Config:
    """They have no workload."""
    return Config(
        **_machine(choice, site), dataset="none", model="none", data_fingerprint="",
        model_fingerprint=None, precision="fp32", compile=False, scaling="strong", batch_size=0,
        warmup_steps=0, lr=0, momentum=0, weight_decay=0, schedule="constant",
        collectives=" ".join(study.collectives), max_message=study.max_message,
    )  # fmt: skip


def configure(choice: Choice, site: Site, dataset: str, data: Data, model: Model) -> Config:
    description, recipe = IMPLEMENTATIONS[choice["implementations"]], RECIPES[data.recipe]
    recipe = recipe.under(choice["optimizer"] or recipe.optimizer)
    if choice["phase"] == "inference":
        recipe = replace(recipe, optimizer="sgd", lr=0, momentum=0, weight_decay=0, lr_batch=None)

    def chosen(key: str, default: Any) -> Any:
        return default if choice[key] is None else choice[key]

    machine, workers = _machine(choice, site), choice["workers"]
    batch_size = chosen("batch_size", recipe.batch_size)
    batch = batch_size * (workers if choice["scaling"] == "weak" else 1)

    options = {key: choice[key] for key in description.options if key != "backend"}
    layout = (options.get("layout") or "straight") if description.is_pipeline else None
    stages = workers if layout in ("straight", "auto") else (layout or "").count("-") + 1
    if "microbatches" in options:
        options["microbatches"] = chosen(
            "microbatches", description.default_microbatches(batch, stages)
        )
    options["layout"] = layout
    if workers == 1:
        options.update(cuts=None, memory_limit=None)

    # What the loaders read ahead during warm-up comes free, so it must be a small part of the run.
    ahead = data.read_ahead(machine["threads"])
    length: dict[str, Any] = {
        "steps": chosen("steps", max(DEFAULT_STEPS[choice["phase"]], 10 * ahead))
    }
    warmup, schedule = max(DEFAULT_WARMUP, stages, 2 * ahead), "constant"
    if any(choice[key] is not None for key in CONVERGENCE_KEYS):
        length = {"epochs": chosen("epochs", recipe.epochs)}
        if not noise_kind(choice):
            length["target"] = chosen("target", recipe.target if _is_named(choice, data) else None)
            length["evals_per_epoch"] = chosen("evals_per_epoch", 1)
            length["stop_at_target"] = chosen("stop_at_target", False)
        warmup = min(warmup, length["epochs"] * (data.train // batch) // 2)
        schedule = recipe.schedule if choice["lr"] is None else schedule
    if data.metric == "accuracy" and not 0 < (target := chosen("target", 1)) <= 1:
        raise InputError(f"target: {target:g} is not an accuracy; write it as 0.93 or 93%")
    if data.metric == "perplexity" and (target := chosen("target", 2)) <= 1:
        raise InputError(f"target: {target:g} is not a perplexity, which is above 1")

    return Config(
        **machine,
        dataset=dataset,
        model=model.name,
        data_fingerprint=data.fingerprint,
        model_fingerprint=model.code.fingerprint if model.code else None,
        precision=choice["precision"],
        compile=choice["compile"],
        tuned=choice["tuned"],
        tf32=chosen("tf32", choice["tuned"] or None) if machine["device"] == "cuda" else None,
        scaling=choice["scaling"],
        batch_size=batch_size,
        warmup_steps=chosen("warmup_steps", warmup),
        optimizer=recipe.optimizer,
        clip=choice["clip"],
        sequence_length=data.shape[0] if data.kind == "tokens" else None,
        lr=chosen("lr", recipe.lr),
        lr_batch=recipe.lr_batch if choice["lr"] is None else None,
        momentum=chosen("momentum", recipe.momentum),
        weight_decay=chosen("weight_decay", recipe.weight_decay),
        schedule=chosen("schedule", schedule),
        synthetic=noise_kind(choice),
        stage_data=(choice["stage_data"] and _is_stored(choice, data)) or None,
        **length,
        **options,
    )


def _is_stored(choice: Choice, data: Data) -> bool:
    return data.kind != "factory" and noise_kind(choice) != "noise"


def _is_named(choice: Choice, data: Data) -> bool:
    """A user's own data borrows a recipe, but not its target."""
    return choice["datasets"] == data.recipe


def room_on_a_node(site: Site, device: str, threads: int) -> int:
    return (site.gpus_per_node or 0) if device == "cuda" else (site.cores_per_node or 1) // threads


def too_few(dataset: str, data: Data, batch: int) -> str:
    return f"{dataset} has {data.train} training samples, fewer than a batch of {batch}"


def refusals(config: Config, site: Site, data: Data) -> Iterator[str]:
    """Why the implementation, the site or the data rules this configuration out."""
    description = IMPLEMENTATIONS[config.implementation]
    if reason := description.refusal(config):
        yield reason
    if data.train < config.global_batch:
        yield too_few(config.dataset, data, config.global_batch)
    if config.evals_per_epoch and not data.held_out:
        yield f"the held-out text of {config.dataset} is shorter than one sequence"
    if config.epochs and config.warmup_steps >= config.epochs * (data.train // config.global_batch):
        yield f"{config.warmup_steps} warm-up steps leave none to time"
    if config.backend == "mpi" and site.is_local:
        yield "MPI ranks are started by srun, so they need a Slurm site"
    if site.nodes and config.nodes > site.nodes:
        yield f"it needs {config.nodes} nodes, and {site.name} has {site.nodes}"
    count = config.workers_per_node
    why = "; torchgpipe cannot leave a node" * description.one_process
    gpus = count * config.nodes * (config.device == "cuda")
    if site.partition and not any(p.holds(config.nodes, gpus) for p in site.partition):
        yield f"no partition of {site.name} takes {config.nodes} nodes and {gpus} GPUs"
    if config.device == "cuda" and 0 < (site.gpus_per_node or 0) < count:
        yield f"it needs {count} GPUs on a node, and {site.name} has {site.gpus_per_node}{why}"
    if not site.is_local and (cores := count * config.threads) > (site.cores_per_node or 1):
        yield f"it needs {cores} cores on a node, and {site.name} has {site.cores_per_node}{why}"
