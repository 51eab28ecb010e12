"""The baseline: a plain training loop on one device.

The data-parallel trainers are subclasses. They keep this loop, and override some of its parts:
`wrap`, `accumulating`, `forward`, `backward` and `update`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from ddlbench.implementations import snapshots
from ddlbench.implementations.base import OnUpdate, Setup, Trainer, autocast, step
from ddlbench.implementations.meter import now
from ddlbench.implementations.normaliser import Normaliser, scale_gradients
from ddlbench.implementations.snapshots import Snapshot
from ddlbench.workloads import blocks
from ddlbench.workloads.batches import Batch, Inputs, Labels
from ddlbench.workloads.workload import Output


class PyTorch(Trainer):
    #: What training calls: the model itself, or a framework's wrapper around it.
    network: nn.Module
    optimizer: torch.optim.Optimizer

    def __init__(self, setup: Setup) -> None:
        config = setup.config
        self.setup = setup
        self.module = setup.model
        self.share = setup.mesh.share(setup.world.rank, config.passes)
        self.microbatch_sizes = [len(part) for part in self.share.samples(config.global_batch)]
        self.rows = self.microbatch_sizes  # Plug-ins may use it under this released name.

        self.normaliser = Normaliser(setup)
        #: The last update's factor for the loss, if the normaliser is needed.
        self.correction: Tensor | None = None

        blocks.recompute(self.module, config.checkpoint)
        if self.share.replicas > 1 or self.normaliser.is_needed:
            # A sparse gradient may share its values with that of another tensor. DDP divides it in
            # place during the backward pass, which would also change the other.
            for name in setup.workload.model.traits.sparse_gradients:
                self.module.get_parameter(name).register_hook(torch.clone)
        if config.precision == "fp16" and config.phase == "training":
            self.scaler = torch.amp.GradScaler(config.device)
        self.network = self.wrap()
        if config.compile:
            self.network.compile()

    def wrap(self) -> nn.Module:
        """Put the model on its device, make the optimiser, and return the network to train."""
        self.module.to(self.setup.world.device)
        self.optimizer = self.setup.optimizer(self.module.parameters())
        return self.module

    def train(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        if self.setup.config.phase == "inference":
            self._infer(batches, on_update)
            return
        for batch in batches:
            loss = self._compute_gradients(batch)
            if self.normaliser.is_needed:
                self.correction = self.agree_on_correction()
                loss = loss * self.correction
            self.update(batch.lr)
            if not on_update(loss):
                return

    def _compute_gradients(self, batch: Batch) -> Tensor:
        """Run a forward and a backward pass on each micro-batch, and return their total loss."""
        losses = []
        for inputs, labels, is_last in self.microbatches(batch):
            with nullcontext() if is_last else self.accumulating():
                output = self.forward(self.network, inputs)
                loss = self.normaliser.part(output, labels, batch.weight)
                del output  # Otherwise it would take up memory throughout the backward pass.
                # The replicas' gradients have to be added up, but the frameworks average them.
                replicas = self.share.replicas
                self.backward(loss * replicas if replicas > 1 else loss, is_last)
            losses.append(loss.detach())
        return sum(losses[1:], start=losses[0])

    def microbatches(self, batch: Batch) -> Iterator[tuple[Inputs, Labels, bool]]:
        """The inputs and labels of each pass, and whether it is the last pass of the batch."""
        parts = self.setup.workload.split(batch, self.microbatch_sizes)
        for part in parts:
            assert part.inputs is not None and part.labels is not None
            yield part.inputs, part.labels, part is parts[-1]

    def accumulating(self) -> AbstractContextManager:
        """The context of every pass but the last. Their gradients need not be sent yet."""
        return nullcontext()

    def forward(self, network: nn.Module, x: Inputs) -> Output:
        with autocast(self.setup.config):
            return self.setup.workload.forward(network, x)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if self.scaler:
            loss = self.scaler.scale(loss)
        loss.backward()

    def agree_on_correction(self) -> Tensor:
        return self.normaliser.correction(self.sum_over_replicas(self.normaliser.take_weight()))

    def sum_over_replicas(self, vector: Tensor) -> Tensor:
        """This waits for the device, so a trainer that has a framework uses that instead."""
        if self.share.replicas == 1:
            return vector
        local = vector.tolist() if self.setup.speaks_for_replica else [0] * len(vector)
        return vector.new_tensor(self.setup.world.gather(local)).sum(0)

    def unused_by_all(self) -> list[nn.Parameter]:
        """The weights that have no gradient on any replica. A serial optimiser skips those."""
        if not self.setup.dynamic:
            return []
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        is_used = [float(parameter.grad is not None) for parameter in trained]
        users = self.sum_over_replicas(torch.tensor(is_used, device=self.setup.world.device))
        return [it for it, count in zip(trained, users.tolist(), strict=True) if not count]

    def update(self, lr: float) -> None:
        """Every rank has the same gradients by now, so all of them skip an overflow together."""
        if self.correction is not None:
            scale_gradients(self.module.parameters(), self.correction)
        if max_norm := self.setup.config.clip:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.module.parameters(), max_norm)
        step(self.optimizer, lr, self.scaler)

    def predict(self, batch: Batch) -> Output | None:
        if batch.inputs is None or self.setup.workload.count(batch.inputs) == 0:
            return None
        return self.forward(self.module, batch.inputs)

    def share_buffers(self) -> None:
        """There is nothing to do: there is one replica, or the replicas are independent."""

    def snapshot(self) -> Snapshot:
        snapshot = snapshots.take(self.module.parameters(), self.optimizer)
        if self.scaler:
            snapshot["scaler"] = self.scaler.state_dict()
        return snapshot

    def restore(self, saved: Snapshot) -> None:
        snapshots.restore(saved, self.module.parameters(), self.optimizer)
        if self.scaler:
            self.scaler.load_state_dict(saved["scaler"])

    @torch.inference_mode()
    def _infer(self, batches: Iterator[Batch], on_update: OnUpdate) -> None:
        """A latency starts when the batch is on the device, and ends when its output is there."""
        device = self.setup.world.device
        self.module.eval()
        latencies: list[float] = []
        self.latencies = latencies
        for batch in batches:
            began = now(device)
            self.predict(batch)
            latencies.append(now(device) - began)
            if not on_update(None):
                return

    # Plug-ins may call or override `microbatches` under its released name.
    pieces = microbatches

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "pieces" in vars(cls):
            cls.microbatches = cls.pieces  # type: ignore[method-assign]
