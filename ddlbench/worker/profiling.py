"""The profile that pipelines are cut by: each layer on the device, and the links between ranks."""

import copy
import os
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn

from ddlbench import records
from ddlbench.errors import Unsupported
from ddlbench.implementations import base, tuning
from ddlbench.implementations.base import autocast
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.world import World
from ddlbench.planning.partition import LayerCost, Link, Problem, partition
from ddlbench.records import Record
from ddlbench.spec import Config, Spec
from ddlbench.worker import heartbeat
from ddlbench.worker.usage import memory_of_node
from ddlbench.workloads import models
from ddlbench.workloads.copies import arranged
from ddlbench.workloads.layers import Layers, forward_keeping


def profile(spec: Spec, world: World, task: Path) -> None:
    """Write the partitions that pipelines wait for, then the times that are only reported."""
    within, between = _links(world)
    if world.rank != 0:
        return
    links = {"within": within and asdict(within), "between": between and asdict(between)}
    records.write(task / "links.json", links)
    layers = Layers(models.skeleton(spec.model, spec.data), spec.data)
    channels_last = tuning.suits_channels_last(spec.config, layers.model, spec.data)

    def costs(rows: int) -> list[LayerCost]:
        if not (record := records.read(stored := task / f"layers-{rows}.json")):
            try:
                found = _layers(layers, spec, rows, world.device, channels_last)
            except RuntimeError:  # as for the runs: see tuning.try_channels_last
                found = _layers(layers, spec, rows, world.device, False)
            records.write(stored, record := {"rows": rows, "layers": found})
        keys = LayerCost.__annotations__
        return [LayerCost(*(row[key] for key in keys)) for row in record["layers"]]

    for path, config in spec.requests.items():
        problem = Problem(
            costs(config.rows),
            config.workers,
            config.workers_per_node,
            within or Link(),
            between or Link(),
            IMPLEMENTATIONS[config.implementation].rule,
            config.microbatches or 1,
            optimiser_copies=2 if config.optimizer == "adamw" else int(config.momentum > 0),
            memory_limit=config.memory_limit or _memory(config, world.device),
            recompute=config.checkpoint not in (None, "never"),
        )
        records.write(task.parents[1] / path, _solve(problem, config) | {"links": links})
    for rows in spec.rows:
        costs(rows)


def _solve(problem: Problem, config: Config) -> Record:
    equal = IMPLEMENTATIONS[config.implementation].equal_replicas
    try:
        layout = partition(
            problem, config.replicas, equal, config.global_batch // problem.microbatches
        )
    except Unsupported as reason:
        return {"reason": str(reason)}
    seconds, memory = zip(*problem.stage_figures(layout), strict=True)
    return asdict(layout) | {"estimated_seconds": seconds, "estimated_bytes": memory}


def _memory(config: Config, device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if per_core := os.environ.get("SLURM_MEM_PER_CPU"):
        return int(per_core) * 2**20 * config.threads
    return memory_of_node() / config.workers_per_node


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    heartbeat.beat()
    start = now()
    work()
    return now() - start


def _layers(
    layers: Layers, spec: Spec, rows: int, device: torch.device, channels_last: bool
) -> list[Record]:
    """A layer at a time, so that the whole model never has to fit on the device."""
    x, costs = arranged(models.example(spec.data, rows, device), channels_last), []
    for index in range(len(layers)):
        layer = _materialised(layers.stage(range(index, index + 1)), device)
        tuning.arrange(layer, channels_last)
        cost, y = _layer(layer, x, spec.config)
        costs.append({"name": layers.name(index), **asdict(cost)})
        x = torch.randn_like(y).requires_grad_()
    return costs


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
            outputs.append(layer(x))

    def backward() -> None:
        if (output := outputs.pop()).requires_grad:
            output.backward(gradient)

    trials: list[list[float]] = []
    # The first trial warms up. Quick layers get more, as their timings are the noisier.
    while len(trials) < 3 or (len(trials) < 10 and sum(map(sum, trials[1:])) < 0.05):
        trials.append([_seconds(x.device, work) for work in (forward, backward, optimizer.step)])
        optimizer.zero_grad()
        x.grad = None
    forth, back, update = (median(column) for column in zip(*trials[1:], strict=True))
    held = sum(parameter.nbytes for parameter in layer.parameters())
    return LayerCost(forth, back, update if weights else 0.0, held, kept, y.nbytes), y.detach()


def _links(world: World) -> tuple[Link | None, Link | None]:
    """From rank 0 to a rank on its own node, and to one on another."""
    if world.size == 1:
        return None, None
    world.start_torch_distributed()
    nodes = world.gather(world.node)
    peers = [1 if nodes[1] == 0 else None, nodes.index(1) if 1 in nodes else None]
    within, between = (_link(world, peer) if peer else None for peer in peers)
    return within, between


def _link(world: World, peer: int) -> Link:
    def one_way(size: int) -> float:
        """Half a round trip, as every rank is told that rank 0 timed it."""
        message = torch.zeros(size, dtype=torch.uint8, device=world.device)
        round_trip = partial(world.round_trip, message, message, peer)
        trials = [_seconds(world.device, round_trip) for _ in range(21 if size == 1 else 3)]
        return world.gather(median(trials[1:]) / 2)[0]

    latency, size = one_way(1), 2**20
    while (seconds := one_way(size)) < 0.1 and size < 2**24:
        size *= 4
    return Link(latency, size / max(seconds - latency, seconds / 2))
