"""What an implementation's update rule should give, worked out serially on the uncut model.

It shares no code with the trainers: no tracing, no communication and no torch optimiser.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ddlbench.core.mesh import split
from ddlbench.implementations.base import Setup
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.models import logits


def train(setup: Setup, batches: Iterable[Batch], stage_of: dict[str, int]) -> list[float]:
    """Train `setup.model` on whole batches, given its tensors' stages. Gives each gradient norm."""
    config, model, replicas = setup.config, setup.model, setup.layout.replicas
    description = IMPLEMENTATIONS[config.implementation]
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    delays = {n: description.rule.delay(len(replicas) - stage_of.get(n, 0)) for n in weights}
    history = {name: [p.detach().clone()] for name, p in weights.items()}  # newest last
    velocity = {name: torch.zeros_like(p) for name, p in weights.items()}
    square, norms = {name: torch.zeros_like(p) for name, p in weights.items()}, []
    # With equal replicas the whole model sees each replica's rows alone. With unequal ones, only
    # BatchNorm can tell, so it alone is given its own stage's groups.
    together = replicas[0] if len(set(replicas)) == 1 else 1
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and together != max(replicas):
            stage = stage_of[f"{name}.{next(iter(module.state_dict()))}"]
            vars(module)["forward"] = partial(_in_groups, module, replicas[stage])

    for count, batch in enumerate(batches, 1):
        assert batch.inputs is not None and batch.labels is not None
        used = {name: versions[0].detach().requires_grad_() for name, versions in history.items()}
        for microbatch in description.pieces(range(batch.size), config.pieces):
            for replica, rows in enumerate(split(microbatch, together)):
                state = used | (_scratch_buffers(model) if replica else {})
                x, labels = (t[rows.start : rows.stop] for t in (batch.inputs, batch.labels))
                output = logits(torch.func.functional_call(model, state, x))
                (setup.criterion(output, labels).mean() * len(rows) / batch.size).backward()
        norms.append(
            math.hypot(*(float(w.grad.norm()) for w in used.values() if w.grad is not None))
        )
        shrink = min(1, (config.clip or math.inf) / (norms[-1] + 1e-6))
        for name, versions in history.items():
            weight, gradient = versions[-1], used[name].grad
            beta, decay = config.momentum, config.weight_decay
            if gradient is not None and config.optimizer == "adamw":
                velocity[name] = beta * velocity[name] + (1 - beta) * shrink * gradient
                square[name] = 0.999 * square[name] + 0.001 * (shrink * gradient) ** 2
                spread = (square[name] / (1 - 0.999**count)).sqrt() + setup.epsilon
                move = velocity[name] / (1 - beta**count) / spread
                weight = weight - batch.lr * (move + decay * weight)
            elif gradient is not None:
                velocity[name] = beta * velocity[name] + shrink * gradient + decay * weight
                weight = weight - batch.lr * velocity[name]
            kept = 1 if batch.until_drain == 1 else delays[name] + 1
            history[name] = [*versions, weight][-kept:]
    for name, parameter in weights.items():
        parameter.data = history[name][-1]
    return norms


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
