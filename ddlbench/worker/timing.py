"""The compute of a profile: each layer alone, and whole steps of the baseline's own loop."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, astuple, replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn

from ddlbench.advisor.partition import LayerCost
from ddlbench.core.config import Config
from ddlbench.core.data import Data
from ddlbench.core.mesh import Mesh, Share
from ddlbench.core.records import Record
from ddlbench.core.tasks import Task
from ddlbench.implementations import base, tuning
from ddlbench.implementations.base import Setup, autocast
from ddlbench.implementations.meter import now
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import World
from ddlbench.worker import heartbeat
from ddlbench.workloads import models
from ddlbench.workloads.batches import Batches
from ddlbench.workloads.copies import arranged
from ddlbench.workloads.layers import forward_keeping
from ddlbench.workloads.samples import criterion

SWEEPS = 3


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    heartbeat.beat()
    start = now(device)
    work()
    return now(device) - start


def layers(
    parts: list[tuple[str, nn.Module]], spec: Task, rows: int, device: torch.device, turned: bool
) -> list[Record]:
    """A layer at a time, so that the whole model never has to fit. `turned` is channels-last.

    Each counts at its quickest in several sweeps, so a slow spell of the machine moves no cut.
    """
    sweeps = [[*_sweep(parts, spec, rows, device, turned)] for _ in range(SWEEPS)]
    return [
        {"name": name, **asdict(LayerCost(*map(min, zip(*map(astuple, costs), strict=True))))}
        for (name, _), *costs in zip(parts, *sweeps, strict=True)
    ]


def _sweep(
    parts: list[tuple[str, nn.Module]], spec: Task, rows: int, device: torch.device, turned: bool
) -> Iterator[LayerCost]:
    x = arranged(models.example(spec.data, rows, device), turned)
    for _, part in parts:
        layer = _materialised(part, device)
        tuning.arrange(layer, turned)
        cost, y = _layer(layer, x, spec.config)
        yield cost
        x = torch.randn_like(y).requires_grad_()
        layer.to_empty(device="meta")  # a stage refers to itself, so its weights would pile up


def _materialised(layer: nn.Module, device: torch.device) -> nn.Module:
    layer = copy.deepcopy(layer)
    if not any(tensor.is_meta for tensor in layer.state_dict().values()):
        return layer.to(device)
    for tensor in layer.to_empty(device=device).state_dict().values():
        tensor.uniform_(0.01, 0.1) if tensor.is_floating_point() else tensor.zero_()
    return layer


def _layer(layer: nn.Module, x: Tensor, config: Config) -> tuple[LayerCost, Tensor]:
    weights = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    optimizer = base.optimizer(replace(config, lr=0), weights, config.tuned)
    with autocast(config):
        y, kept = forward_keeping(layer, x)
    gradient, outputs = torch.randn_like(y), []

    def forward() -> None:
        with autocast(config):
            outputs.append(models.logits(layer(x)))

    def backward() -> None:
        if (output := outputs.pop()).requires_grad:
            output.backward(gradient)

    trials: list[list[float]] = []
    # The first trial warms up. Quick layers get more, as their timings are the noisier.
    while len(trials) < 2 or (len(trials) < 4 and sum(map(sum, trials[1:])) < 0.02):
        trials.append([_seconds(x.device, work) for work in (forward, backward, optimizer.step)])
        optimizer.zero_grad()
        x.grad = None
    forth, back, update = map(min, zip(*trials[1:], strict=True))
    held = sum(parameter.nbytes for parameter in layer.parameters())
    return LayerCost(forth, back, update if weights else 0.0, held, kept, y.nbytes), y.detach()


class _Steps:
    """The whole model on this rank's device, with one batch of the data. It sends nothing."""

    def __init__(self, spec: Task, world: World, study: Path, rows: int, tuned: bool) -> None:
        config = replace(spec.config, tuned=tuned, checkpoint=None, clip=None)
        model = models.build(spec.model, spec.data, seed=0)
        turned = tuning.tune_model(config, model, spec.data)
        setup = Setup(
            config, spec.data, model, Mesh([1], []), world, criterion(spec.data),
            channels_last=turned,
        )  # fmt: skip
        self.world, self.trainer = world, PyTorch(setup)
        batches = Batches(spec.data, study, True, rows, Share(), seed=0)
        self.batch = next(batches.stream(1, world.devices, 1, setup.dtype, False, turned))

    def seconds(self, rows: int) -> list[float]:
        """Of one step's forward pass, backward pass and update."""
        trainer, batch, device = self.trainer, self.batch, self.world.device
        assert batch.inputs is not None and batch.labels is not None
        heartbeat.beat()
        began = now(device)
        output = trainer.forward(trainer.network, batch.inputs[:rows])
        loss = trainer.setup.loss(output, batch.labels[:rows], rows)
        forth = now(device)
        trainer.backward(loss, True)
        back = now(device)
        trainer.update(0.0)
        return [forth - began, back - forth, now(device) - back]


def whole_steps(spec: Task, world: World, study: Path, sizes: list[int], two_fit: bool) -> Record:
    """By size, a step of one rank alone, of the slowest when all step at once, and at one
    size without tuning. They take turns, so that a machine whose speed drifts treats all alike."""
    trials: dict[str, dict[int, list]] = {"alone": {}, "together": {}, "untuned": {}}
    if not sizes:
        return trials
    steps = _Steps(spec, world, study, sizes[-1], spec.config.tuned)
    middle = sizes[-2] if len(sizes) > 1 else sizes[0]
    has_plain = world.rank == 0 and spec.config.tuned and two_fit
    plain = _Steps(spec, world, study, middle, False) if has_plain else None
    began, rounds = time.perf_counter(), 0
    while world.gather(_wants_another(rounds, time.perf_counter() - began, spec.thorough))[0]:
        rounds += 1
        for rows in sizes:
            if world.rank == 0:
                trials["alone"].setdefault(rows, []).append(steps.seconds(rows))
            if plain and rows == middle:
                trials["untuned"].setdefault(rows, []).append(plain.seconds(rows))
            if world.size > 1:
                world.gather(None)
                slowest = max(world.gather(steps.seconds(rows)), key=sum)
                trials["together"].setdefault(rows, []).append(slowest)
    return _levelled(trials) if world.rank == 0 else {}


def _wants_another(rounds: int, seconds: float, is_thorough: bool) -> bool:
    most, budget = (400, 40) if is_thorough else (12, 20)
    return rounds < 4 or (rounds < most and seconds < budget)


def _levelled(trials: dict[str, dict[int, list]]) -> Record:
    """The quickest steps tell how time depends on size. How much longer a step usually takes is
    told by all sizes together, but for the first round, which warms up."""
    best = {
        kind: {rows: np.array(min(found, key=sum)) for rows, found in by_size.items()}
        for kind, by_size in trials.items()
    }

    def usual(kind: str, like: str) -> dict[int, list[float]]:
        taken = sum(np.sum(found[1:]) / len(found[1:]) for found in trials[like].values())
        factor = taken / np.sum([*best["alone"].values()])
        return {rows: (seconds * factor).tolist() for rows, seconds in best[kind].items()}

    together = usual("alone", "together") if trials["together"] else {}
    untuned = usual("untuned", "alone")
    return {"alone": usual("alone", "alone"), "together": together, "untuned": untuned}


def input_seconds(data: Data, config: Config, study: Path, rows: int, world: World) -> float:
    """To read one sample and put it on the device, when nothing else is going on."""
    rows, ahead = min(rows, data.train), data.read_ahead(config.threads)
    warm, count = 1 + ahead, max(8, 2 * ahead)
    stream = Batches(data, study, True, rows, Share(), seed=0).stream(
        warm + count, world.devices, config.threads, torch.float32, config.tuned
    )
    seconds = [_seconds(world.device, lambda: next(stream)) for _ in range(warm + count)]
    return sum(seconds[warm:]) / count / rows


def copy_seconds(device: torch.device) -> float:
    """For each byte, from one place in the device's memory to another."""
    source, target = torch.zeros(2, 2**23, device=device)
    return median(_seconds(device, lambda: target.copy_(source)) for _ in range(5)) / source.nbytes
