"""`mesh` with a pipeline, run by one of torch.distributed.pipelining's schedules.

The ranks that have the same replica and the same tensor slice make one pipeline. The model is cut
into parts, which go to its stages in turn. Only the interleaved schedule gives each several.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from ddlbench.core.mesh import Share
from ddlbench.core.options import PIPELINE_SCHEDULE
from ddlbench.implementations import sharding, snapshots
from ddlbench.implementations.base import OnUpdate, Setup, State, Trainer, autocast, step
from ddlbench.implementations.mesh_weights import MeshWeights
from ddlbench.implementations.metered_stage import MeteredStage, StageModule, as_computed, connect
from ddlbench.implementations.normaliser import Normaliser, scale_gradients
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.implementations.split_backward import SplitStage
from ddlbench.implementations.ties import Tie
from ddlbench.workloads import blocks, deferred
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.block_layers import BlockLayers, BlockStage
from ddlbench.workloads.stage import parted_weights
from ddlbench.workloads.workload import Output

_SINGLE_SCHEDULES = {"gpipe": pipelining.ScheduleGPipe, "1f1b": pipelining.Schedule1F1B}
_LOOPED_SCHEDULES = {
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
}


class MeshPipeline(Trainer):
    def __init__(self, setup: Setup) -> None:
        world, mesh, config = setup.world, setup.mesh, setup.config
        world.start_torch_distributed()
        self.setup = setup
        self.stage = setup.position.stage
        self.weights = MeshWeights(setup)
        self.normaliser = Normaliser(setup)
        #: The type in which activations and their gradients travel.
        self.wire_dtype = torch.bfloat16 if config.precision == "bf16" else setup.dtype
        self.updates = 0
        self.losses: list[Tensor] = []

        self.pipeline_group = self.weights.device_mesh.get_group("stage")
        self.replica_group = world.group(mesh.replica_groups())
        self._connect()
        self.parts = self._cut_and_distribute()
        self.module = nn.ModuleList(part.module for part in self.parts)
        self.optimizer = self.weights.optimizer()

        share = mesh.share(world.rank, config.passes)
        reads_inputs = share.inputs or any(part.layers.reads_inputs for part in self.parts)
        self.share = replace(share, inputs=reads_inputs)
        self.local_sizes = [len(part) for part in self.share.samples(config.global_batch)]
        self.schedule = self._schedule()

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        setup, microbatches = self.setup, self.share.microbatches
        # The library wants an input and a target to split, though the parts take neither from it.
        stand_in = torch.zeros(microbatches, device=setup.world.device)
        inputs = [stand_in] if self.parts[0].is_first else []
        target = stand_in if self.parts[-1].is_last else None
        for batch in batches:
            split = setup.workload.split(batch, self.local_sizes)
            for part in self.parts:
                part.waiting.extend(split)
            self.schedule.step(*inputs, target=target)
            loss = torch.stack(self.losses).sum() if self.losses else None
            self.losses.clear()

            activations = sum(part.sent_bytes_per_sample for part in self.parts)
            tied_gradients = self.weights.complete_gradients()
            sent_bytes = activations * sum(self.local_sizes) + tied_gradients
            setup.meter.sent_bytes[self.stage] += sent_bytes
            if self.normaliser.is_needed:
                correction = self._agree_on_correction()
                scale_gradients(self.weights.trained, correction)
                loss = None if loss is None else loss * correction
            if setup.config.clip:
                self.weights.clip(setup.config.clip)
            with self.timed("update", microbatches - 1):
                step(self.optimizer, batch.lr)
            self.updates += 1
            if not on_update(loss):
                return

    def predict(self, batch: Batch) -> Output | None:
        """A replica without samples must still help to gather the weights, so it makes one up."""
        workload, device = self.setup.workload, self.setup.world.device
        samples = len(Share(self.share.replica, self.share.replicas).samples(batch.size)[0])
        if samples == 0:
            batch = replace(batch, inputs=workload.example(1, device))
        for part in self.parts:
            x = part.example_input(max(samples, 1)).detach()
            if not part.is_first:
                dist.recv(x, self._neighbour(-1), self.pipeline_group)
            part.waiting.append(batch)
            output = part.module(x)
            if not part.is_last:
                dist.send(output, self._neighbour(+1), self.pipeline_group)
        return output if self.parts[-1].is_last and samples else None

    def share_buffers(self) -> None:
        if self.share.replicas > 1:
            for buffer in self.module.buffers():
                dist.broadcast(buffer, group=self.replica_group, group_src=0)

    def states(self) -> dict[int, State]:
        return self.states_to_save(is_wanted=True)

    def states_to_save(self, is_wanted: bool) -> dict[int, State]:
        sharding.reshard(self.module)
        states = (part.layers.state() for part in self.parts)
        return {self.stage: self.weights.whole(states, is_wanted)}

    def snapshot(self) -> Snapshot:
        sharding.reshard(self.module)
        return snapshots.take(self.module.parameters(), self.optimizer)

    def restore(self, saved: Snapshot) -> None:
        sharding.reshard(self.module)
        snapshots.restore(saved, self.module.parameters(), self.optimizer)

    def timed(self, kind: str, microbatch: int) -> AbstractContextManager:
        index_in_run = self.updates * self.share.microbatches + microbatch
        return self.setup.meter.span(self.stage, kind, index_in_run, self.setup.world.device)

    def _agree_on_correction(self) -> Tensor:
        weight = self.normaliser.take_weight()  # Only the last stage's is not zero.
        dist.all_reduce(weight)
        return self.normaliser.correction(weight / self.setup.mesh.tensor)

    def _neighbour(self, direction: int) -> int:
        stage = (self.stage + direction) % self.setup.mesh.stages
        return dist.get_global_rank(self.pipeline_group, stage)

    # Setting up.

    def _connect(self) -> None:
        world, mesh = self.setup.world, self.setup.mesh
        peers = []
        if self.stage > 0 or mesh.chunks > 1:
            peers.append(self._neighbour(-1))
        if self.stage < mesh.stages - 1 or mesh.chunks > 1:
            peers.append(self._neighbour(+1))
        connect(world, sorted(set(peers)), self.pipeline_group)
        if self.normaliser.is_needed:
            world.connect()

    def _cut_and_distribute(self) -> list["_Part"]:
        setup, mesh = self.setup, self.setup.mesh
        layers = BlockLayers(setup.model, setup.workload)
        count = mesh.stages * mesh.chunks
        stages = [layers.stage(mesh.layers(number, len(layers))) for number in range(count)]
        parts = [_Part(self, it, stages[it]) for it in range(self.stage, count, mesh.stages)]
        parted = parted_weights(stages)
        # Slicing and sharding replace the weights, so these are remembered by their names.
        names = {
            (part, weight): name
            for part in parts
            for name, weight in part.module.named_parameters()
        }
        layers.keep_only([part.layers for part in parts], setup.world.device)
        _give_each_its_own_weights([part.layers for part in parts])
        blocks.recompute(setup.model, setup.config.checkpoint)
        for part in parts:
            self.weights.distribute(part.module)

        groups: dict[tuple[int, ...], Any] = {}
        for weight, holders in parted.items():
            holding_stages = tuple(sorted({number % mesh.stages for number in holders}))
            if holding_stages not in groups:
                groups[holding_stages] = self._group_of(holding_stages)
            copies = [
                part.module.get_parameter(names[part, weight])
                for part in parts
                if part.number in holders
            ]
            if copies:
                self.weights.ties.append(Tie(copies, groups[holding_stages], len(holders)))
        return parts

    def _group_of(self, stages: tuple[int, ...]) -> dist.ProcessGroup | None:
        """The ranks of this rank's pipeline that are in these stages."""
        mesh, world = self.setup.mesh, self.setup.world
        if len(stages) == 1:
            return None
        group = world.group([list(it) for it in zip(*map(mesh.ranks, stages), strict=True)])
        if self.stage in stages:
            world.connect(group)
        return group

    def _schedule(self) -> Any:
        setup, samples = self.setup, self.local_sizes[0]
        name = setup.config.value_of(PIPELINE_SCHEDULE)
        stage_class = SplitStage if name == "zero-bubble" else MeteredStage
        stages = []
        for part in self.parts:
            # Without examples, the library would run the part to find its shapes, and BatchNorm
            # would count that pass.
            stage = stage_class(
                part.module,
                part.number,
                setup.mesh.stages * setup.mesh.chunks,
                setup.world.device,
                part.example_input(samples),
                part.example_output(samples),
                group=self.pipeline_group,
            )
            stage.timed = self.timed
            stages.append(stage)
        # The gradients need no scaling, because each loss is its part of the batch's mean.
        options: dict[str, Any] = {"loss_fn": as_computed, "scale_grads": False}
        if name in _SINGLE_SCHEDULES:
            return _SINGLE_SCHEDULES[name](stages[0], self.share.microbatches, **options)
        return _LOOPED_SCHEDULES[str(name)](list(stages), self.share.microbatches, **options)


class _Part:
    """Consecutive layers on this rank."""

    def __init__(self, trainer: MeshPipeline, number: int, layers: BlockStage) -> None:
        mesh = trainer.setup.mesh
        self.trainer = trainer
        self.number = number
        self.layers = layers
        self.is_first = number == 0
        self.is_last = number == mesh.stages * mesh.chunks - 1
        self.module = StageModule(layers, self._forward)
        #: The micro-batches that await their forward pass.
        self.waiting: deque[Batch] = deque()
        sent = [] if self.is_first else [self.example_input(1)]
        sent += [] if self.is_last else [self.example_output(1)]
        self.sent_bytes_per_sample = sum(tensor.nbytes for tensor in sent)

    def example_input(self, samples: int) -> Tensor:
        if self.is_first:
            return torch.zeros(1, device=self.trainer.setup.world.device)
        return self._example((samples, *self.layers.start.shape), self.trainer.wire_dtype)

    def example_output(self, samples: int) -> Tensor:
        if self.is_last:
            return self._example((1,), self.trainer.setup.dtype)
        return self._example((samples, *self.layers.end.shape), self.trainer.wire_dtype)

    def _example(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        device = self.trainer.setup.world.device
        return torch.empty(shape, dtype=dtype, device=device, requires_grad=True)

    def _forward(self, x: Tensor) -> Output:
        """In training, the last part's result is the loss. The library would keep any logits."""
        trainer, microbatch = self.trainer, self.waiting.popleft()
        with autocast(trainer.setup.config):
            output = self.layers(microbatch.inputs if self.is_first else x, microbatch.inputs)
        if not self.is_last:
            # The zero-bubble schedule detaches it in place, which cannot be done to a view.
            return output.to(trainer.wire_dtype, memory_format=torch.contiguous_format, copy=True)
        if not torch.is_grad_enabled():
            return output
        loss = trainer.normaliser.part(output, microbatch.labels, microbatch.weight)
        trainer.losses.append(loss.detach())
        # The replicas' gradients have to be added up, but FSDP averages them.
        return loss.to(trainer.setup.dtype).reshape(1) * trainer.share.replicas


def _give_each_its_own_weights(stages: list[BlockStage]) -> None:
    """FSDP cannot have one weight in two of a rank's parts, so the later ones get a copy."""
    seen: set[nn.Parameter] = set()
    for stage in stages:
        shared = seen.intersection(stage.parameters())
        deferred.materialise(shared)
        copies = {it: nn.Parameter(it.data.clone(), it.requires_grad) for it in shared}
        for module in stage.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight in copies:
                    module._parameters[name] = copies[weight]
        seen.update(stage.parameters())
