"""The user's own serial program: their model as it was built, their loss on the whole global batch,
and a plain optimiser loop.

It must not share a trainer's mistakes. So it traces nothing, sends nothing, copies no model and
weights no loss. It departs from the plain loop only in the two stated ways: a pipeline's weights
may be stale, and BatchNorm sees the samples in groups.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ddlbench.implementations.base import Setup
from ddlbench.worker import heartbeat
from ddlbench.workloads import nested
from ddlbench.workloads.batches import Batch


@dataclass
class History:
    """What was seen on the way. The weights are in the model."""

    gradient_norms: list[float] = field(default_factory=list)
    eval_losses: list[float] = field(default_factory=list)


def train(
    setup: Setup, batches: Iterable[Batch], held_out: Batch | None, stage_of: dict[str, int]
) -> History:
    """Train `setup.model` on whole batches, and evaluate it on `held_out` at each drain.

    `stage_of` gives the stage of each entry of the model's state dict. The default is the first.
    """
    model, config = setup.model, setup.config
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = _plain_optimizer(setup, list(trained.values()))
    staleness = _Staleness(setup, trained, stage_of)
    groups = _BatchNormGroups(setup, stage_of)
    history = History()

    model.train()
    for batch in batches:
        heartbeat.beat()
        optimizer.zero_grad()
        with staleness.old_weights(), groups.of(batch.size):
            _loss(setup, batch).backward()
        gradients = [p.grad.to_dense() for p in trained.values() if p.grad is not None]
        history.gradient_norms.append(math.hypot(*(float(it.norm()) for it in gradients)))
        if config.clip:
            nn.utils.clip_grad_norm_(trained.values(), config.clip)
        optimizer.param_groups[0]["lr"] = batch.lr
        optimizer.step()

        if batch.until_drain == 1:
            staleness.drain()
            if held_out:
                model.eval()
                with torch.set_grad_enabled(setup.workload.model.calling.needs_gradients):
                    history.eval_losses.append(_held_out_loss(setup, held_out))
                model.train()
    optimizer.zero_grad()
    return history


def _plain_optimizer(setup: Setup, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    config = setup.config
    settings: dict[str, Any] = {"weight_decay": config.weight_decay, "foreach": False}
    if config.optimizer == "adamw":
        betas = (config.momentum, 0.999)
        return torch.optim.AdamW(parameters, betas=betas, eps=setup.epsilon, **settings)
    return torch.optim.SGD(parameters, momentum=config.momentum, **settings)


def _output(setup: Setup, batch: Batch) -> Any:
    # The held-out batch is used more than once, and a model may change its inputs.
    positional, named = nested.map_tensors(torch.clone, setup.workload.arguments(batch.inputs))
    return setup.model(*positional, **named)


def _loss(setup: Setup, batch: Batch) -> Tensor:
    workload = setup.workload
    labels = workload.plain_labels(batch.labels)
    return workload.objective.criterion(_output(setup, batch), labels).mean()


def _held_out_loss(setup: Setup, batch: Batch) -> float:
    if setup.workload.model.scoring.has_eval_loss:
        return float(_loss(setup, batch).detach())
    _output(setup, batch)
    return math.nan


class _Staleness:
    """The weights of the last few updates, for the stages that compute gradients with old ones."""

    def __init__(
        self, setup: Setup, trained: dict[str, nn.Parameter], stage_of: dict[str, int]
    ) -> None:
        self.versions: dict[nn.Parameter, deque[Tensor]] = {}
        for name, parameter in trained.items():
            depth = setup.mesh.stages - stage_of.get(name, 0)
            if delay := setup.description.rule.delay(depth):
                self.versions[parameter] = deque(maxlen=delay + 1)

    @contextmanager
    def old_weights(self) -> Iterator[None]:
        """The parameters stay the same objects, so their hooks still run."""
        for parameter, versions in self.versions.items():
            versions.append(parameter.detach().clone())
            parameter.data.copy_(versions[0])
        yield
        for parameter, versions in self.versions.items():
            parameter.data.copy_(versions[-1])

    def drain(self) -> None:
        for versions in self.versions.values():
            versions.clear()


class _BatchNormGroups:
    """Each BatchNorm normalises the samples of each micro-batch of each replica by themselves.

    Only the first replica's samples change its running statistics, one micro-batch after another.
    """

    def __init__(self, setup: Setup, stage_of: dict[str, int]) -> None:
        self.setup = setup
        self.replicas: dict[nn.Module, int] = {}
        for name, module in setup.model.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                entries = [f"{name}.{entry}" for entry in module.state_dict()]
                stage = stage_of.get(entries[0], 0) if entries else 0
                self.replicas[module] = setup.mesh.replicas[stage]

    @contextmanager
    def of(self, batch_size: int) -> Iterator[None]:
        # The description states the micro-batches' sizes. They must cover the batch.
        parts = self.setup.description.pieces(range(batch_size), self.setup.config.passes)
        sizes = [len(part) for part in parts]
        assert sum(sizes) == batch_size
        #: For each micro-batch, the calls that will update the running statistics.
        updates: list[list[Callable[[], Any]]] = [[] for _ in sizes]
        for norm in self.replicas:
            vars(norm)["forward"] = partial(self._normalise, norm, sizes, updates)
        try:
            yield
        finally:
            for norm in self.replicas:
                del vars(norm)["forward"]
        with torch.no_grad():
            for update in (update for calls in updates for update in calls):
                update()

    def _normalise(
        self, norm: Any, sizes: list[int], updates: list[list[Callable[[], Any]]], x: Tensor
    ) -> Tensor:
        forward = partial(type(norm).forward, norm)
        # A model may have folded its time steps into the samples, so that each has several rows.
        rows_per_sample, remainder = divmod(len(x), sum(sizes))
        if not norm.training or remainder or not rows_per_sample:
            return forward(x)
        tracks = norm.track_running_stats
        norm.track_running_stats = False
        normalised: list[Tensor] = []
        by_sample = x.unflatten(0, (-1, rows_per_sample))
        for microbatch, calls in zip(by_sample.split(sizes), updates, strict=True):
            groups = [part.flatten(0, 1) for part in microbatch.tensor_split(self.replicas[norm])]
            normalised += map(forward, groups)
            calls.append(partial(forward, groups[0].detach().clone()))
        norm.track_running_stats = tracks
        return torch.cat(normalised)
