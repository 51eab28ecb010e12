"""The base of the pipelines in which each stage has processes of its own."""

from dataclasses import dataclass, replace
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor

from ddlbench.core.mesh import split
from ddlbench.implementations import snapshots
from ddlbench.implementations.base import Setup, State, Trainer, autocast
from ddlbench.implementations.normaliser import Normaliser, scale_gradients
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.implementations.ties import Tie
from ddlbench.workloads import deferred
from ddlbench.workloads.batches import Batch, Inputs
from ddlbench.workloads.block_layers import BlockLayers
from ddlbench.workloads.layers import layers_of
from ddlbench.workloads.stage import Stage, parted_weights
from ddlbench.workloads.workload import Output


@dataclass
class PendingTensor:
    """A tensor on its way to or from another stage. This keeps it alive until it has arrived."""

    tensor: Tensor
    requests: list[dist.Work | None]

    def wait(self) -> Tensor:
        while self.requests:
            request = self.requests.pop()
            assert request is not None
            request.wait()
        return self.tensor


class Staged(Trainer):
    module: Stage
    takes_deferred_weights = True

    def __init__(self, setup: Setup) -> None:
        world, mesh = setup.world, setup.mesh
        world.start_torch_distributed()
        self.setup = setup
        self.device = world.device
        self.stage = setup.position.stage
        self.is_first = self.stage == 0
        self.is_last = self.stage == mesh.stages - 1

        layers = layers_of(setup.model, setup.workload)
        held_layers = mesh.layers(self.stage, len(layers))
        self.module = layers.stage(held_layers)
        self.ties = self._ties(layers) if isinstance(layers, BlockLayers) else []
        deferred.materialise(self.module.parameters())
        self.module.to(self.device)
        if not self.module.own_train:  # Such a method may work on the weights of any layer.
            layers.keep_only([self.module], self.device)
        elif isinstance(layers, BlockLayers):
            deferred.materialise(setup.model.parameters())
            setup.model.to(self.device)
        share = mesh.share(world.rank, setup.config.microbatches or 1)
        self.share = replace(share, inputs=share.inputs or self.module.reads_inputs)
        self.normaliser = Normaliser(setup)
        self.parameters = {
            name: parameter
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad
        }
        self.optimizer = setup.optimizer(self.parameters.values())

        #: The shapes of one sample as it enters and leaves this stage.
        self.input_shape = layers.boundary(held_layers.start).shape
        self.output_shape = layers.boundary(held_layers.stop).shape
        #: The type in which activations and their gradients travel.
        self.wire_dtype = torch.bfloat16 if setup.config.precision == "bf16" else setup.dtype

        self.replica_group = world.group(mesh.replica_groups())
        # NCCL has no tags. With a group for each direction, messages match by their order alone.
        self.downstream = world.group([list(range(world.size))])
        self.upstream = world.group([list(range(world.size))])
        if self.share.replicas > 1:
            world.connect(self.replica_group)
        self.connect_routes()

    def _ties(self, layers: BlockLayers) -> list[Tie]:
        """A tied weight's gradient is summed over all replicas of all the stages that hold it."""
        mesh, world = self.setup.mesh, self.setup.world
        stages = [layers.stage(mesh.layers(it, len(layers))) for it in range(mesh.stages)]
        groups: dict[tuple[int, ...], dist.ProcessGroup] = {}
        ties = []
        for weight, holders in parted_weights(stages).items():
            ranks = tuple(rank for stage in holders for rank in mesh.ranks(stage))
            if ranks not in groups:
                groups[ranks] = world.group([list(ranks)])
                if world.rank in ranks:
                    world.connect(groups[ranks])
            if world.rank in ranks:
                ties.append(Tie([weight], groups[ranks], count=len(ranks)))
        return ties

    def connect_routes(self) -> None:
        """Use each route of training once, as NCCL connects two ranks only at their first use."""
        mesh, rank = self.setup.mesh, self.setup.world.rank
        microbatches = split(range(self.setup.config.global_batch), self.share.microbatches)
        sizes = {len(microbatch) for microbatch in microbatches}
        for stage in self.neighbouring_stages():
            peers = {peer for size in sizes for peer, _ in mesh.routes(rank, stage, size)}
            for peer in sorted(peers):
                self.setup.world.greet(peer, self.downstream, self.upstream)

    def neighbouring_stages(self) -> list[int]:
        """In this order, stages 0 and 1 meet while 2 and 3 do, and then 1 and 2 meet."""
        direction = 1 if self.stage % 2 == 0 else -1
        stages = (self.stage + direction, self.stage - direction)
        return [stage for stage in stages if 0 <= stage < self.setup.mesh.stages]

    def correct(self, total_weight: Tensor, losses: list[Tensor]) -> None:
        """Apply the normaliser's correction to the gradients, and in place to the losses."""
        correction = self.normaliser.correction(total_weight)
        scale_gradients(self.parameters.values(), correction)
        losses[:] = [loss * correction for loss in losses]

    def run(
        self, x: Inputs | Tensor, weights: dict[str, Tensor] | None = None, inputs: Inputs = None
    ) -> Output:
        """The stage's forward pass, optionally with another version of its weights.

        A stage that is cut by blocks may need the batch's `inputs`, besides what it has received.
        The result is the model's output, or else a tensor in the form that the next stage expects.
        """
        with autocast(self.setup.config):
            if weights:
                output = torch.func.functional_call(self.module, weights, (x, inputs))
            else:
                output = self.module(x, inputs)
        return output if self.is_last else output.to(self.wire_dtype).contiguous()

    def send(self, tensor: Tensor, stage: int, microbatch_size: int) -> PendingTensor:
        """Start sending this rank's samples of a micro-batch to a neighbouring stage."""
        group = self.downstream if stage > self.stage else self.upstream
        routes = self.setup.mesh.routes(self.setup.world.rank, stage, microbatch_size)
        tensor = tensor.detach().contiguous()
        return PendingTensor(
            tensor, [dist.isend(tensor[part], peer, group) for peer, part in routes]
        )

    def receive(self, stage: int, microbatch_size: int) -> PendingTensor:
        """Start receiving this rank's samples of a micro-batch from a neighbouring stage."""
        is_gradient = stage > self.stage
        group = self.upstream if is_gradient else self.downstream
        shape = self.output_shape if is_gradient else self.input_shape
        routes = self.setup.mesh.routes(self.setup.world.rank, stage, microbatch_size)
        samples = sum(part.stop - part.start for _, part in routes)
        tensor = torch.empty(samples, *shape, dtype=self.wire_dtype, device=self.device)
        return PendingTensor(
            tensor, [dist.irecv(tensor[part], peer, group) for peer, part in routes]
        )

    def send_weight(self, total_weight: Tensor, microbatch_size: int) -> PendingTensor:
        """Start sending a batch's weight back along the routes of one of its gradients."""
        routes = self.setup.mesh.routes(self.setup.world.rank, self.stage - 1, microbatch_size)
        return PendingTensor(
            total_weight, [dist.isend(total_weight, peer, self.upstream) for peer, _ in routes]
        )

    def receive_weight(self, microbatch_size: int) -> PendingTensor:
        """Start receiving what `send_weight` sends. Every route brings the same value."""
        routes = self.setup.mesh.routes(self.setup.world.rank, self.stage + 1, microbatch_size)
        copies = torch.empty(len(routes), 1, dtype=self.setup.dtype, device=self.device)
        requests = [
            dist.irecv(copy, peer, self.upstream)
            for copy, (peer, _) in zip(copies, routes, strict=True)
        ]
        return PendingTensor(copies[0], requests)

    def sum_gradients(self) -> None:
        """Each replica's loss is its part of the batch's mean, so their gradients add up."""
        replicas = self.share.replicas
        for tie in self.ties:
            self.setup.meter.sent_bytes[self.stage] += tie.sum_gradients()
        tied = {copy for tie in self.ties for copy in tie.copies}
        parameters = [weight for weight in self.parameters.values() if weight not in tied]
        if replicas == 1 or not parameters:
            return
        if self.setup.dynamic:
            # A serial optimiser skips a weight that has no gradient at all.
            users = torch.tensor(
                [float(p.grad is not None) for p in parameters], device=self.device
            )
            dist.all_reduce(users, group=self.replica_group)
            parameters = list(compress(parameters, users.tolist()))
            if not parameters:
                return
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat, group=self.replica_group)
        sums = flat.split([parameter.numel() for parameter in parameters])
        for parameter, gradient, total in zip(parameters, gradients, sums, strict=True):
            # It is copied back because the fused step needs the same strides as the weight has.
            parameter.grad = gradient.copy_(total.view(parameter.shape))
        # This is what each rank sends in a ring all-reduce.
        self.setup.meter.sent_bytes[self.stage] += 2 * flat.nbytes * (replicas - 1) // replicas

    def predict(self, batch: Batch) -> Output | None:
        if self.is_first:
            x = batch.inputs
            samples = self.setup.workload.count(x)
        else:
            x = self.receive(self.stage - 1, batch.size).wait()
            samples = len(x)
        if x is None or samples == 0:
            return None
        output = self.run(x, inputs=batch.inputs)
        if self.is_last:
            return output
        self.send(output, self.stage + 1, batch.size).wait()
        return None

    def share_buffers(self) -> None:
        if self.share.replicas == 1:
            return
        first_replica = dist.get_global_rank(self.replica_group, 0)
        for buffer in self.module.buffers():
            dist.broadcast(buffer, src=first_replica, group=self.replica_group)

    def states(self) -> dict[int, State]:
        return {self.stage: self.module.state()}

    def snapshot(self) -> Snapshot:
        return snapshots.take(self.module.parameters(), self.optimizer)

    def restore(self, saved: Snapshot) -> None:
        snapshots.restore(saved, self.module.parameters(), self.optimizer)
