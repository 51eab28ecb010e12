"""From a combination of keys to a `Config`: the defaults that depend on the site and the data."""

from dataclasses import replace

from ddlbench.core import options
from ddlbench.core.config import Config, Value, usual_backend
from ddlbench.core.data import BLEU, Data, Model
from ddlbench.core.errors import InputError
from ddlbench.core.mesh import even_share
from ddlbench.study import warmup
from ddlbench.study.expansion import Combination
from ddlbench.study.parameters import Study
from ddlbench.study.sites import Site
from ddlbench.workloads.catalog import ONLY_SYNTHETIC, Recipe, recipe_for

#: Inference has enough steps for a 99th percentile of the latency. steps.py gives training on a GPU
#: more.
DEFAULT_STEPS = {options.TRAINING: 20, options.INFERENCE: 200}
DEFAULT_WARMUP_STEPS = 5
MAX_THREADS_PER_GPU = 8


def configure_machine(keys: Combination, site: Site) -> Config:
    """The keys as they are given, with the defaults of only the devices, cores and nodes."""
    return _with_machine(_as_given(keys), keys, site)


def configure_collectives(keys: Combination, site: Site, study: Study) -> Config:
    config = configure_machine(keys, site)
    return replace(config, collectives=" ".join(study.collectives), max_message=study.max_message)


def configure(keys: Combination, site: Site, dataset: str, data: Data, model: Model) -> Config:
    """`dataset` is the name that the results show."""
    recipe = _recipe(keys, data, model)
    config = configure_machine(keys, site)
    config = _with_workload(config, keys, dataset, data, model)
    config = _with_optimiser(config, keys, recipe)
    config = _with_pipeline(config, keys)
    config = _with_length(config, keys, recipe, data)
    warms_up = config.schedule == options.INVERSE_SQRT
    lr_warmup = keys.get(options.LR_WARMUP, recipe.lr_warmup) if warms_up else None
    return config.with_value(options.LR_WARMUP, lr_warmup)


def synthetic_kind(keys: Combination) -> str | None:
    """The value of `Config.synthetic`."""
    if keys[options.SYNTHETIC] == "jpeg":
        return "jpeg"
    is_synthetic = keys[options.SYNTHETIC] or keys[options.DATASETS] in ONLY_SYNTHETIC
    return "noise" if is_synthetic else None


def node_capacity(site: Site, device: str, threads: int) -> int:
    """How many workers one of the site's nodes can hold."""
    if device == "cuda":
        return site.gpus_per_node or 0
    return (site.cores_per_node or 1) // threads


def _as_given(keys: Combination) -> Config:
    """Every key becomes the setting of the same name. The functions below fill in the rest."""
    settings: dict[str, Value] = {"workers_per_node": keys[options.WORKERS], **keys.values}
    settings["implementation"] = settings.pop("implementations")
    settings.pop("datasets", None)
    settings.pop("models", None)
    return Config.from_settings(settings)


def _with_machine(config: Config, keys: Combination, site: Site) -> Config:
    description = keys.description
    device = keys[options.DEVICE]
    if device == "auto":
        device = "cuda" if site.gpus_per_node else "cpu"
    threads = keys.get(options.THREADS, default_threads(site, device))
    if site.is_one_machine or description.one_process:
        per_node = config.workers
    else:
        per_node = even_share(config.workers, node_capacity(site, device, threads))
    backend = keys.get(options.BACKEND, usual_backend(device))
    return replace(
        config,
        device=device,
        threads=threads,
        workers_per_node=min(keys.get(options.WORKERS_PER_NODE, per_node), config.workers),
        backend=backend if "backend" in description.option_names else None,
    )


def default_threads(site: Site, device: str) -> int:
    if device != "cuda" or not site.gpus_per_node:
        return 1
    cores_per_gpu = (site.cores_per_node or 1) // site.gpus_per_node
    return site.cores_per_gpu or max(1, min(cores_per_gpu, MAX_THREADS_PER_GPU))


def _with_workload(
    config: Config, keys: Combination, dataset: str, data: Data, model: Model
) -> Config:
    synthetic = synthetic_kind(keys)
    has_files_to_stage = data.kind != "factory" and synthetic != "noise"
    tf32 = config.tf32
    if config.device != "cuda":
        tf32 = None
    elif tf32 is None and config.tuned:
        tf32 = True
    config = config.with_value(options.PRETRAINED, model.is_pretrained if model.library else None)
    config = config.with_value(options.WEIGHTS, model.weights.digest if model.weights else None)
    return replace(
        config.with_value(options.LORA, model.lora),
        dataset=dataset,
        data_fingerprint=data.fingerprint,
        synthetic=synthetic,
        sequence_length=data.shape[0] if data.is_text else None,
        stage_data=True if config.stage_data and has_files_to_stage else None,
        model=model.name,
        model_fingerprint=model.fingerprint,
        tf32=tf32,
    )


def _recipe(keys: Combination, data: Data, model: Model) -> Recipe:
    recipe = recipe_for(data, model, keys.values.get(options.OPTIMIZER.name))
    if keys[options.PHASE] == options.INFERENCE:
        return replace(recipe, optimizer="sgd", lr=0, momentum=0, weight_decay=0, lr_batch=None)
    return recipe


def _with_optimiser(config: Config, keys: Combination, recipe: Recipe) -> Config:
    return replace(
        config,
        batch_size=keys.get(options.BATCH_SIZE, recipe.batch_size),
        optimizer=recipe.optimizer,
        lr=keys.get(options.LR, recipe.lr),
        lr_batch=None if options.LR in keys else recipe.lr_batch,
        momentum=keys.get(options.MOMENTUM, recipe.momentum),
        weight_decay=keys.get(options.WEIGHT_DECAY, recipe.weight_decay),
    )


def _with_pipeline(config: Config, keys: Combination) -> Config:
    description = keys.description
    layout = keys.get(options.LAYOUT, "straight") if description.is_pipeline else None
    config = description.settled(replace(config, layout=layout))
    # `mesh` may turn out to have no pipeline.
    has_microbatches = "microbatches" in description.option_names and (config.layout or not layout)
    if has_microbatches and config.microbatches is None:
        count = description.default_microbatches(config.global_batch, warmup.most_stages(config))
        config = replace(config, microbatches=count)
    if config.workers == 1:
        config = replace(config, cuts=None, memory_limit=None)
    return config


def _with_length(config: Config, keys: Combination, recipe: Recipe, data: Data) -> Config:
    if any(key in keys.values for key in options.CONVERGENCE_KEYS):
        config = _as_convergence_run(config, keys, recipe, data)
    else:
        # Batches that the loaders read during warm-up cost no timed seconds, so they must be few
        # compared with the timed steps.
        steps = max(DEFAULT_STEPS[config.phase], 10 * data.read_ahead(config.threads))
        config = replace(config, steps=keys.get(options.STEPS, steps))
    warmup_steps = keys.get(options.WARMUP_STEPS, default_warmup_steps(config, data))
    return replace(config, warmup_steps=warmup_steps)


def default_warmup_steps(config: Config, data: Data) -> int:
    stages = warmup.most_stages(config)
    usual = max(DEFAULT_WARMUP_STEPS, stages, 2 * data.read_ahead(config.threads))
    needed = warmup.fewest_steps(config, data, stages)
    if config.epochs is None:
        return max(usual, needed)
    # A very short run gives at most half of its steps, or else what it needs if any are then left.
    total_steps = config.epochs * (data.train // config.global_batch)
    usual = min(usual, total_steps // 2)
    return max(usual, needed) if needed < total_steps else usual


def _as_convergence_run(config: Config, keys: Combination, recipe: Recipe, data: Data) -> Config:
    if options.TARGET in keys:
        _check_target(keys[options.TARGET], data.metric)
    schedule = "constant" if options.LR in keys else recipe.schedule
    config = replace(
        config,
        epochs=keys.get(options.EPOCHS, recipe.epochs),
        schedule=keys.get(options.SCHEDULE, schedule),
    )
    if config.synthetic:
        # There is nothing to learn from synthetic data, so it is never evaluated.
        return replace(config, target=None, evals_per_epoch=None, stop_at_target=None)
    # A user's own data borrows the recipe of a dataset that resembles it, but not its target.
    is_the_recipes_dataset = keys[options.DATASETS] == data.recipe
    target = config.target
    if target is None and is_the_recipes_dataset:
        target = recipe.target
    return replace(
        config,
        target=target,
        evals_per_epoch=keys.get(options.EVALS_PER_EPOCH, 1),
        stop_at_target=keys.get(options.STOP_AT_TARGET, False),
    )


def _check_target(target: float, metric: str) -> None:
    if metric == "accuracy" and not 0 < target <= 1:
        raise InputError(f"target: {target:g} is not an accuracy; write it as 0.93 or 93%")
    if metric == "perplexity" and target <= 1:
        raise InputError(f"target: {target:g} is not a perplexity, which is above 1")
    if metric == BLEU and not 1 <= target <= 100:
        raise InputError(f"target: {target:g} is not a BLEU from 1 to 100; write 25 BLEU as 25")
