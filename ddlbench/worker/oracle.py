"""What an implementation's update rule should give, worked out serially on the uncut model.

It must not share a trainer's mistakes. So it traces nothing, sends nothing and uses no torch
optimiser, and it splits each batch and weights each loss by itself.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from ddlbench.implementations.base import Setup
from ddlbench.workloads.batches import Batch

#: These two are as in torch: AdamW's second beta, and what clipping adds to the norm.
_SECOND_BETA = 0.999
_NORM_EPSILON = 1e-6


def train(setup: Setup, batches: Iterable[Batch], stage_of: dict[str, int]) -> list[float]:
    """Train `setup.model` on whole batches, and return the norm of each step's gradient.

    `stage_of` gives the stage of each entry of the model's state dict. The default is the first.
    """
    model, mesh = setup.model, setup.mesh
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    weights = {}
    for name, parameter in trained.items():
        depth = mesh.stages - stage_of.get(name, 0)
        weights[name] = _Weight(parameter, delay=setup.description.rule.delay(depth))

    # If all stages have the same replicas, the whole model sees each replica's samples separately.
    # Otherwise only BatchNorm can tell the difference, so only BatchNorm gets its stage's groups.
    if len(set(mesh.replicas)) == 1:
        replicas = mesh.replicas[0]
    else:
        replicas = 1
        _group_batch_norms(model, mesh.replicas, stage_of)

    norms = []
    for step, batch in enumerate(batches, start=1):
        stale = {name: weight.oldest.detach().requires_grad_() for name, weight in weights.items()}
        _accumulate_gradients(setup, stale, batch, replicas)
        gradients = {name: leaf.grad for name, leaf in stale.items() if leaf.grad is not None}
        norm = math.hypot(*(float(gradient.norm()) for gradient in gradients.values()))
        norms.append(norm)
        clip_factor = min(1, (setup.config.clip or math.inf) / (norm + _NORM_EPSILON))
        for name, weight in weights.items():
            if name in gradients:
                value = weight.stepped(setup, clip_factor * gradients[name], batch.lr, step)
            else:
                value = weight.newest
            weight.add_version(value, is_drained=batch.until_drain == 1)

    for name, parameter in trained.items():
        parameter.data = weights[name].newest
    return norms


class _Weight:
    """One parameter: its recent versions, and the optimiser's state."""

    def __init__(self, parameter: Tensor, delay: int) -> None:
        self.delay = delay
        self.versions = [parameter.detach().clone()]
        self.first_moment = torch.zeros_like(parameter)
        self.second_moment = torch.zeros_like(parameter)

    @property
    def oldest(self) -> Tensor:
        """The version at which the next gradient is taken."""
        return self.versions[0]

    @property
    def newest(self) -> Tensor:
        return self.versions[-1]

    def add_version(self, value: Tensor, is_drained: bool) -> None:
        """After a drain, nothing is stale."""
        kept = 1 if is_drained else self.delay + 1
        self.versions = [*self.versions, value][-kept:]

    def stepped(self, setup: Setup, gradient: Tensor, lr: float, step: int) -> Tensor:
        """The newest version after one step of SGD or AdamW, as their papers define them."""
        beta, decay = setup.config.momentum, setup.config.weight_decay
        if setup.config.optimizer == "sgd":
            self.first_moment = beta * self.first_moment + gradient + decay * self.newest
            return self.newest - lr * self.first_moment
        self.first_moment = beta * self.first_moment + (1 - beta) * gradient
        self.second_moment = _SECOND_BETA * self.second_moment + (1 - _SECOND_BETA) * gradient**2
        mean = self.first_moment / (1 - beta**step)
        spread = (self.second_moment / (1 - _SECOND_BETA**step)).sqrt()
        return self.newest - lr * (mean / (spread + setup.epsilon) + decay * self.newest)


def _accumulate_gradients(
    setup: Setup, weights: dict[str, Tensor], batch: Batch, replicas: int
) -> None:
    """Leave the gradient of the batch's mean loss in `weights`."""
    assert batch.inputs is not None and batch.labels is not None
    model, workload = setup.model, setup.workload
    # The description states the micro-batches' sizes. `split` fails unless they cover the batch.
    sizes = [len(part) for part in setup.description.pieces(range(batch.size), setup.config.passes)]
    for microbatch in torch.arange(batch.size).split(sizes):
        for replica, samples in enumerate(microbatch.tensor_split(replicas)):
            state = dict(weights)
            if replica > 0:  # Only the first replica's running statistics are kept.
                state |= {name: buffer.clone() for name, buffer in model.named_buffers()}
            output = workload.forward(partial(_call_with, model, state), batch.inputs[samples])
            mean_loss = workload.objective.criterion(output, batch.labels[samples]).mean()
            (mean_loss * len(samples) / batch.size).backward()


def _call_with(model: nn.Module, state: dict[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
    return torch.func.functional_call(model, state, args, kwargs)


def _group_batch_norms(model: nn.Module, replicas: list[int], stage_of: dict[str, int]) -> None:
    """Make each BatchNorm normalise the samples of each of its stage's replicas separately."""
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            any_entry = next(iter(module.state_dict()))
            groups = replicas[stage_of[f"{name}.{any_entry}"]]
            vars(module)["forward"] = partial(_normalise_in_groups, module, groups)


def _normalise_in_groups(norm: Any, groups: int, x: Tensor) -> Tensor:
    """Only the first group changes the running statistics."""
    first, *others = x.tensor_split(groups)
    normalised = [type(norm).forward(norm, first)]
    for group in others:
        normalised.append(
            batch_norm(group, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)
        )
    return torch.cat(normalised)
