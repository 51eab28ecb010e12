"""What an implementation's update rule should give, worked out serially on the uncut model.

It shares no code with the trainers: no tracing, no communication and no torch optimiser.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ddlbench.implementations.base import Setup
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.planning.layout import split
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.models import logits


def train(setup: Setup, batches: Iterable[Batch], stage_of: dict[str, int]) -> dict[str, Tensor]:
    """The final state dict of `setup.model`, given whole batches and the stage of each entry."""
    config, model, replicas = setup.config, setup.model, setup.layout.replicas
    description = IMPLEMENTATIONS[config.implementation]
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    delays = {n: description.rule.delay(len(replicas) - stage_of.get(n, 0)) for n in weights}
    history = {name: [p.detach().clone()] for name, p in weights.items()}  # newest last
    velocity = {name: torch.zeros_like(p) for name, p in weights.items()}
    # With equal replicas the whole model sees each replica's rows alone. With unequal ones, only
    # BatchNorm can tell, so it alone is given its own stage's groups.
    together = replicas[0] if len(set(replicas)) == 1 else 1
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and together != max(replicas):
            stage = stage_of[f"{name}.{next(iter(module.state_dict()))}"]
            vars(module)["forward"] = partial(_in_groups, module, replicas[stage])

    for batch in batches:
        assert batch.inputs is not None and batch.labels is not None
        used = {name: versions[0].detach().requires_grad_() for name, versions in history.items()}
        for microbatch in description.pieces(range(batch.size), config.microbatches or 1):
            for replica, rows in enumerate(split(microbatch, together)):
                state = used | (_scratch_buffers(model) if replica else {})
                x, labels = (t[rows.start : rows.stop] for t in (batch.inputs, batch.labels))
                output = logits(torch.func.functional_call(model, state, x))
                (setup.criterion(output, labels).mean() * len(rows) / batch.size).backward()
        for name, versions in history.items():
            weight, gradient = versions[-1], used[name].grad
            if gradient is not None:
                velocity[name] = (
                    config.momentum * velocity[name] + gradient + config.weight_decay * weight
                )
                weight = weight - batch.lr * velocity[name]
            kept = 1 if batch.until_drain == 1 else delays[name] + 1
            history[name] = [*versions, weight][-kept:]
    for name, parameter in weights.items():
        parameter.data = history[name][-1]
    return model.state_dict()


def _scratch_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Only the first replica's running statistics are kept."""
    return {name: buffer.clone() for name, buffer in module.named_buffers()}


def _in_groups(norm: Any, groups: int, x: Tensor) -> Tensor:
    first, *others = (x[rows.start : rows.stop] for rows in split(range(len(x)), groups))
    by_batch = partial(torch.nn.functional.batch_norm, running_mean=None, running_var=None)
    rest = [
        by_batch(rows, weight=norm.weight, bias=norm.bias, training=True, eps=norm.eps)
        for rows in others
    ]
    return torch.cat([type(norm).forward(norm, first), *rest])
