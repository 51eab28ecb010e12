"""GPipe's schedule and PipeDream-Flush across processes, run by torch.distributed.pipelining."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

from ddlbench.core.schedules import Rule
from ddlbench.implementations.base import OnUpdate, Setup, step
from ddlbench.implementations.clipping import clip_together
from ddlbench.implementations.metered_stage import MeteredStage, StageModule, as_computed, connect
from ddlbench.implementations.staged import Staged
from ddlbench.workloads.batches import Batch


class Pipelining(Staged):
    """With r replicas per stage there are r separate pipelines, which add up their gradients."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        mesh = setup.mesh
        self.updates = 0
        self.local_sizes = [len(part) for part in self.share.samples(setup.config.global_batch)]
        #: The micro-batches of this step that await their forward pass, and the others' losses.
        self.waiting: deque[Batch] = deque()
        self.losses: list[Tensor] = []

        example_input, example_output = self._examples()
        self.sent_bytes_per_pass = 0
        if not self.is_first:
            self.sent_bytes_per_pass += example_input.nbytes
        if not self.is_last:
            self.sent_bytes_per_pass += example_output.nbytes

        stage = MeteredStage(
            StageModule(self.module, self.forward),
            self.stage,
            mesh.stages,
            self.device,
            example_input,
            example_output,
            group=self.pipeline_group,
        )
        stage.timed = self.timed
        schedule_class = ScheduleGPipe if setup.description.rule is Rule.GPIPE else Schedule1F1B
        # The gradients need no scaling, because each loss is its part of the batch's mean.
        self.schedule = schedule_class(
            stage, self.share.microbatches, loss_fn=as_computed, scale_grads=False
        )

    def connect_routes(self) -> None:
        """The library has a group of its own."""
        mesh, world = self.setup.mesh, self.setup.world
        # The first rank of every stage makes one pipeline, the second ranks another, and so on.
        ranks_by_stage = [mesh.ranks(stage) for stage in range(mesh.stages)]
        pipelines = [list(ranks) for ranks in zip(*ranks_by_stage, strict=True)]
        group = self.pipeline_group = world.group(pipelines)
        peers = [pipelines[self.share.replica][stage] for stage in self.neighbouring_stages()]
        connect(world, peers, group)
        if self.setup.config.clip or self.normaliser.is_needed:
            world.connect()

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        setup, microbatches = self.setup, self.share.microbatches
        # The library wants an input and a target to split, though `forward` takes neither from it.
        stand_in = torch.zeros(microbatches, device=self.device)
        inputs = [stand_in] if self.is_first else []
        for batch in batches:
            self.waiting.extend(setup.workload.split(batch, self.local_sizes))
            losses: list[Tensor] = []
            self.losses = losses
            self.schedule.step(*inputs, target=stand_in if self.is_last else None)
            setup.meter.sent_bytes[self.stage] += self.sent_bytes_per_pass * microbatches
            self.sum_gradients()
            if self.normaliser.is_needed:
                total_weight = self.normaliser.take_weight()  # Only the last stage's is not zero.
                dist.all_reduce(total_weight)
                self.correct(total_weight, losses)
            if setup.config.clip:
                self._clip(setup.config.clip)
            with self.timed("update", microbatches - 1):
                step(self.optimizer, batch.lr)
            self.updates += 1
            if not on_update(torch.stack(losses).sum() if losses else None):
                return

    def forward(self, x: Tensor) -> Tensor:
        """The next micro-batch's forward pass. The last stage's result is the loss.

        The library keeps that stage's results until the end of the step, and then joins them.
        Logits would make it hold all of a batch's at once.
        """
        microbatch = self.waiting.popleft()
        output = self.run(microbatch.inputs if self.is_first else x, inputs=microbatch.inputs)
        if not self.is_last:
            return output
        loss = self.normaliser.part(output, microbatch.labels, microbatch.weight)
        self.losses.append(loss.detach())
        return loss.to(self.setup.dtype).reshape(1)

    def timed(self, kind: str, microbatch: int) -> AbstractContextManager:
        index_in_run = self.updates * self.share.microbatches + microbatch
        return self.setup.meter.span(self.stage, kind, index_in_run, self.device)

    def _examples(self) -> tuple[Tensor, Tensor]:
        """The stage's input and output for one micro-batch.

        Without them, the library would run the stage to find its shapes, and BatchNorm would
        count that pass.
        """

        def example(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=self.device, requires_grad=True)

        samples = self.local_sizes[0]
        if self.is_first:
            x = torch.zeros(1, device=self.device)
        else:
            x = example(samples, *self.input_shape, dtype=self.wire_dtype)
        if self.is_last:
            return x, example(1, dtype=self.setup.dtype)
        return x, example(samples, *self.output_shape, dtype=self.wire_dtype)

    def _clip(self, max_norm: float) -> None:
        copies = dict.fromkeys(self.parameters.values(), self.share.replicas)
        copies |= {copy: tie.count for tie in self.ties for copy in tie.copies}
        clip_together(copies, max_norm, self.setup)
