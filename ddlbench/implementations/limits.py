"""What each implementation cannot do with a model, by the traits that its rehearsal has shown.

Each function returns the reason, or None. Without these, such a run would hang, fail deep inside a
framework, or end with the wrong weights.
"""

from ddlbench.core import compression
from ddlbench.core.config import Config
from ddlbench.core.data import Model
from ddlbench.core.options import POWERSGD


def of_any(config: Config, model: Model) -> str | None:
    """The limits of torch itself."""
    if not (sparse := model.traits.sparse_gradients):
        return None
    obstacles = {
        "optimizer: adamw": config.optimizer == "adamw",
        "weight_decay": config.weight_decay > 0,
        "clip": config.clip is not None,
    }
    for setting, is_set in obstacles.items():
        if is_set:
            return f"{sparse[0]} has a sparse gradient, which torch cannot use with {setting}"
    return None


def none(config: Config, model: Model) -> str | None:
    return None


def of_ddp(config: Config, model: Model) -> str | None:
    if model.traits.is_reentrant and model.traits.branches:
        return (
            f"{config.implementation} cannot look for unused weights in a model that has a "
            "re-entrant checkpoint; pass use_reentrant=False"
        )
    return (
        _accumulated_twice(config, model)
        or of_allreduce(config, model)
        or _compressed(config, model)
    )


def of_allreduce(config: Config, model: Model) -> str | None:
    return _sparse(config, model) if config.backend != "gloo" or model.traits.branches else None


def of_horovod(config: Config, model: Model) -> str | None:
    if model.traits.branches and model.traits.sparse_gradients:
        return _sparse(config, model)
    return (
        _unusual_types(config, model)
        or _accumulated_twice(config, model)
        or _compressed(config, model)
    )


def of_fsdp(config: Config, model: Model) -> str | None:
    traits = model.traits
    if traits.scalars:
        cause = f"{config.implementation} cannot shard {traits.scalars[0]}, which has no axes"
        return f"{cause}; give it the shape (1,)"
    hooked = traits.gradient_hooks + traits.accumulation_hooks
    return (
        _sparse(config, model)
        or _unusual_types(config, model)
        or _hooks(config, hooked)
        or _branches(config, model)
    )


def of_deepspeed(config: Config, model: Model) -> str | None:
    if config.zero_stage == 3 and model.calling.needs_gradients:
        return "zero_stage 3 frees weights that a gradient within the forward pass needs; use 2"
    return (
        _sparse(config, model)
        or _unusual_types(config, model)
        or _hooks(config, model.traits.accumulation_hooks)
        or _branches(config, model)
        or _accumulated_twice(config, model)
    )


def of_stages(config: Config, model: Model) -> str | None:
    has_replicas = config.replicas is None or max(config.replicas) > 1
    return _sparse(config, model) if has_replicas else None


def of_pipedream(config: Config, model: Model) -> str | None:
    return of_stages(config, model) or _hooks(config, model.traits.accumulation_hooks)


def _compressed(config: Config, model: Model) -> str | None:
    method, traits = compression.method_of(config), model.traits
    if method and (names := traits.sparse_gradients):
        cause = f"compression {method} cannot send the sparse gradient of {names[0]}"
        return f"{cause}; build it with sparse=False"
    if method and (names := traits.unusual_types):
        return f"compression {method} needs weights in fp32, but {names[0]} has another type"
    if method == POWERSGD and traits.scalars:
        return (
            f"powersgd cannot send {traits.scalars[0]}, which has no axes; give it the shape (1,)"
        )
    if method == POWERSGD and traits.branches:
        return (
            "powersgd loses the error that it owes to a layer which a step does not call, and in "
            "this model the data or chance decides which are called"
        )
    return None


def _sparse(config: Config, model: Model) -> str | None:
    if names := model.traits.sparse_gradients:
        cause = f"{config.implementation} cannot send the sparse gradient of {names[0]}"
        return f"{cause}; build it with sparse=False"
    return None


def _unusual_types(config: Config, model: Model) -> str | None:
    if names := model.traits.unusual_types:
        return f"{config.implementation} needs weights in fp32, but {names[0]} has another type"
    return None


def _hooks(config: Config, names: list[str]) -> str | None:
    if names:
        return f"{config.implementation} would drop the hook on the gradient of {names[0]}"
    return None


def _branches(config: Config, model: Model) -> str | None:
    if model.traits.branches and config.workers > 1:
        return (
            f"{config.implementation} needs every worker to call the same layers, but in this "
            "model the data or chance decides which are called"
        )
    return None


def _accumulated_twice(config: Config, model: Model) -> str | None:
    if names := model.traits.accumulated_twice:
        return (
            f"{config.implementation} sends each gradient once, but a re-entrant checkpoint adds "
            f"to that of {names[0]} twice; pass use_reentrant=False"
        )
    return None
