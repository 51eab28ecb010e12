"""The profile: what pipelines are cut by, and what predictions are made from."""

import contextlib
import os
import time
from dataclasses import asdict
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import torch
from torch import nn

from ddlbench.advisor.partition import LayerCost, Link, Problem, partition
from ddlbench.core import records
from ddlbench.core.config import Config
from ddlbench.core.errors import Unsupported
from ddlbench.core.records import Record
from ddlbench.core.tasks import ProfileTask, Task
from ddlbench.implementations import tuning
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.world import World
from ddlbench.worker import links, timing
from ddlbench.worker.session import Session, resume_garbage_collection
from ddlbench.worker.usage import memory_of_node, process_memory
from ddlbench.workloads import blocks, models
from ddlbench.workloads.layers import Layers

#: Whole steps are timed only where weights and activations take less than this share of memory.
ROOM = 0.6


def run(session: Session[ProfileTask]) -> None:
    tuning.tune_process(session.task.config)
    world = session.join()
    resume_garbage_collection()
    profile(session.task, world, session.folder, dict(session.start))
    session.finish({})


def profile(spec: Task, world: World, task: Path, start: Record) -> None:
    """First the partitions, which pipelines wait for; then costs.json, which only predicts."""
    model = _Model(spec, world, task)
    torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports much more of torch
    heap = process_memory("RssAnon")  # so this is the libraries' own
    costs: Record = {"start_seconds": time.time() - start["started_at"]}
    earlier = records.read(task / "costs.json") or {}  # which may have had more ranks
    costs["links"] = earlier.get("links", {}) | links.measure(world)
    sizes, fitting = [], []
    if world.rank == 0:
        _write_partitions(model, costs["links"])
        sizes = [*takewhile(model.can_be_timed, _sizes(spec.batch_sizes))]
        fitting = [rows for rows in sizes if rows <= spec.data.train and model.fits(rows)]
    two_fit = bool(fitting) and model.fits(fitting[-1], times=2)
    costs |= timing.whole_steps(spec, world, task.parents[1], world.gather(fitting)[0], two_fit)
    if world.rank == 0:
        costs |= {
            "asked_rows": spec.batch_sizes,
            "rows": sizes,
            "input_seconds": _inputs(spec, world, task.parents[1], sizes[-1]),
            "copy_seconds_per_byte": timing.copy_seconds(world.device),
            "base_bytes": (heap + process_memory("RssFile")) * (world.device.type == "cpu"),
            "memory_bytes": _own_memory(spec.config, world.device) or memory_of_node(),
            "shares_memory": not _own_memory(spec.config, world.device),
            "oversubscribed": start["oversubscribed"],
            "room": spec.node_capacity,
        }
        records.write(task / "costs.json", costs | model.weights())


def _sizes(wanted: list[int]) -> list[int]:
    """The study's own, and smaller ones, for the time of a layer at sizes that it does not run."""
    smaller = (max(wanted) // parts for parts in (2, 4, 8, 32))
    return sorted({*wanted, *(rows for rows in smaller if rows > 1)})


class _Model:
    """The layers, and their costs at each size, which are timed once and then kept."""

    def __init__(self, spec: Task, world: World, task: Path) -> None:
        self.spec, self.device, self.task = spec, world.device, task
        self.skeleton = models.skeleton(spec.model, spec.data)

    @cached_property
    def parts(self) -> list[tuple[str, nn.Module]]:
        try:
            layers = Layers(self.skeleton, self.spec.data)
        except Exception:  # planning has said why, and asks for no cuts
            return [(self.spec.model.name, self.skeleton)]
        return layers.named()

    def costs(self, rows: int) -> list[LayerCost]:
        spec = self.spec
        if not (record := records.read(stored := self.task / f"layers-{rows}.json")):
            turned = tuning.suits_channels_last(spec.config, self.skeleton, spec.data)
            try:
                found = timing.layers(self.parts, spec, rows, self.device, turned)
            except RuntimeError:  # as for the runs: see tuning.tune_model
                found = timing.layers(self.parts, spec, rows, self.device, False)
            records.write(stored, record := {"rows": rows, "layers": found})
        return [*map(LayerCost.of, record["layers"])]

    def can_be_timed(self, rows: int) -> bool:
        try:
            return bool(self.costs(rows))
        except torch.OutOfMemoryError:
            if rows == _sizes(self.spec.batch_sizes)[0]:
                raise
            return False

    def weights(self) -> Record:
        """What of each layer is trained, and the bytes of FSDP's units, the root's last."""
        trained = [[p for p in part.parameters() if p.requires_grad] for _, part in self.parts]
        whole, *units = (
            sum(parameter.nbytes for parameter in module.parameters())
            for module in (self.skeleton, *blocks.shards(self.skeleton))
        )
        return {
            "trained_tensors": sum(map(len, trained)),
            "trained_bytes": [sum(parameter.nbytes for parameter in own) for own in trained],
            "unit_bytes": [*units, whole - sum(units)],
            "has_blocks": bool(blocks.blocks(self.skeleton)),
        }

    def fits(self, rows: int, times: int = 1) -> bool:
        copies = 2 + self.spec.config.optimiser_copies
        needed = sum(c.parameter_bytes * copies + c.activation_bytes for c in self.costs(rows))
        return times * needed < ROOM * _memory(self.spec.config, self.device)


def _write_partitions(model: _Model, measured: Record) -> None:
    found = {name: Link.of(link["exchange"]) for name, link in measured.items()}
    stored = {
        name: asdict(found[name]) if name in found else None for name in ("within", "between")
    }
    records.write(model.task / "links.json", stored)
    for path, config in model.spec.requests.items():
        target, description = model.task.parents[1] / path, IMPLEMENTATIONS[config.implementation]
        if "cuts" in (records.read(target) or {}):  # runs have been made with these
            continue
        problem = Problem(
            model.costs(config.rows),
            config.workers,
            config.workers_per_node,
            found.get("within", Link()),
            found.get("between", Link()),
            description.rule,
            config.microbatches or 1,
            config.optimiser_copies,
            config.memory_limit or _memory(config, model.device),
            config.recomputes,
        )
        records.write(target, _solve(problem, config) | {"links": stored})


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


def _inputs(spec: Task, world: World, study: Path, rows: int) -> Record:
    found = {}
    for label, data in spec.datasets.items():
        with contextlib.suppress(Exception):  # a fault of the data, which its runs will report
            found[label] = timing.input_seconds(data, spec.config, study, rows, world)
    return found


def _own_memory(config: Config, device: torch.device) -> int:
    """A worker's GPU, or what Slurm gives its cores. Otherwise 0: it shares the node's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return int(os.environ.get("SLURM_MEM_PER_CPU") or 0) * 2**20 * config.threads


def _memory(config: Config, device: torch.device) -> float:
    return _own_memory(config, device) or memory_of_node() / config.workers_per_node
