"""A rank's weights under `mesh`: its stages' layers, split into tensor slices, and then sharded."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ddlbench.implementations import sharding
from ddlbench.implementations.base import Setup, State
from ddlbench.implementations.clipping import clip_together
from ddlbench.implementations.tensor_slices import TensorSlices
from ddlbench.implementations.ties import Tie, local_gradient
from ddlbench.workloads import blocks, deferred, tensor_plans


class MeshWeights:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        mesh = setup.mesh
        self.device_mesh = sharding.device_mesh(mesh, setup)
        self.slices: TensorSlices | None = None
        if mesh.tensor > 1:
            plan = tensor_plans.plan_of(setup.model, setup.config.model, mesh.tensor)
            self.slices = TensorSlices(setup.model, plan, self.device_mesh["tensor"])
        # It is FSDP that computes in bf16 from fp32 weights, even if there is nothing to shard.
        self.uses_fsdp = mesh.replicas[0] > 1 or setup.config.precision == "bf16"
        self.trained: list[nn.Parameter] = []
        self.ties: list[Tie] = []
        self._on_own_heads: list[nn.Parameter] = []
        if setup.config.clip:
            setup.world.connect()

    def distribute(self, root: nn.Module) -> None:
        """`root` is the model, or one of this rank's stages."""
        setup = self.setup
        split = self.slices.split if self.slices else lambda unit: None
        if self.uses_fsdp:
            # A pipeline would otherwise gather each block again for every micro-batch.
            options = {"reshard_after_forward": False} if setup.mesh.stages > 1 else {}
            sharding.shard(root, self.device_mesh, setup, split, **options)
        else:
            held = set(root.modules())
            for unit in [*filter(held.__contains__, blocks.shards(setup.model)), root]:
                deferred.materialise(unit.parameters())
                split(unit)
            root.to(setup.world.device)
        trained = [weight for weight in root.parameters() if weight.requires_grad]
        self.trained += trained
        if self.slices:
            norms = set(nn.ModuleList(self.slices.on_own_heads()).parameters())
            self._on_own_heads += [weight for weight in trained if weight in norms]

    def optimizer(self) -> torch.optim.Optimizer:
        """A step over many weights at once needs them to be on the same mesh."""
        by_mesh = defaultdict(list)
        for weight in self.trained:
            by_mesh[getattr(weight, "device_mesh", None)].append(weight)
        first, *others = by_mesh.values() or [[]]
        optimizer = self.setup.optimizer(first, prime=False)
        for weights in others:
            optimizer.add_param_group({"params": weights})
        return optimizer

    def complete_gradients(self) -> int:
        """Make the sums that FSDP has not made. Returns the bytes sent to other stages."""
        for weight in self.trained:
            placements = getattr(weight, "placements", None)
            if isinstance(weight.grad, DTensor) and weight.grad.placements != placements:
                weight.grad = weight.grad.redistribute(placements=placements)
            if weight.grad is not None and not local_gradient(weight).is_contiguous():
                weight.grad = weight.grad.contiguous()  # The fused step needs the weight's strides.
        for weight in self._on_own_heads:
            dist.all_reduce(local_gradient(weight), group=self.device_mesh.get_group("tensor"))
        return sum(tie.sum_gradients() for tie in self.ties)

    def clip(self, max_norm: float) -> None:
        mesh = self.setup.mesh
        stages = {copy: tie.count for tie in self.ties for copy in tie.copies}
        copies = {
            weight: stages.get(weight, 1) * mesh.replicas[0] * mesh.tensor // _parts(weight)
            for weight in self.trained
        }
        clip_together(copies, max_norm, self.setup)

    def whole(self, states: Iterable[State], is_wanted: bool) -> State:
        """From the states of this rank's stages, which have the model's own names."""
        state = {name: value for each in states for name, value in each.items()}
        state = sharding.gathered(state, is_wanted)
        return self.slices.restored(state) if self.slices else state


def _parts(weight: nn.Parameter) -> int:
    """The number of different parts into which it is divided among the ranks of its stage."""
    parts = 1
    if isinstance(weight, DTensor):
        for size, placement in zip(weight.device_mesh.shape, weight.placements, strict=True):
            parts *= 1 if placement.is_replicate() else size
    return parts
