"""Making the losses of all replicas and micro-batches add up to the loss of the global batch.

If every sample counts alike, each loss is simply divided by the size of the batch. With padding or
class weights, the divisor is known only when every part has been computed. Each loss is then
divided by a usual value, and the gradient is corrected once, before it is clipped and applied.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ddlbench.implementations.base import Setup
from ddlbench.workloads.batches import Labels
from ddlbench.workloads.workload import Output


class Normaliser:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        config, scoring = setup.config, setup.workload.model.scoring
        is_split = setup.mesh.replicas[-1] > 1 or config.passes > 1
        #: Whether the trainer has to add up the ranks' weights, and apply `correction`.
        self.is_needed = scoring.is_weighted and is_split
        self._usual_weight = scoring.usual_weight * config.global_batch
        self._weights: list[Tensor] = []

    def part(self, output: Output, labels: Labels, batch_size: float) -> Tensor:
        """These samples' part of the batch's loss, apart from the correction."""
        if not self.is_needed:
            return self.setup.loss(output, labels, batch_size)
        loss = self.setup.workload.loss(output, labels)
        self._weights.append(torch.as_tensor(loss.weight))
        return loss.sum / self._usual_weight

    def take_weight(self) -> Tensor:
        """The weight of this rank's parts since the last call. It stays on the device."""
        weight = torch.zeros(1, dtype=self.setup.dtype, device=self.setup.world.device)
        for part_weight in self._weights:
            weight += part_weight
        self._weights.clear()
        return weight

    def correction(self, total_weight: Tensor) -> Tensor:
        """The factor for the gradient and the loss. A batch of nothing but padding has no loss."""
        return torch.where(total_weight == 0, 0, self._usual_weight / total_weight).squeeze()


def scale_gradients(parameters: Iterable[Tensor], factor: Tensor) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            # FSDP's gradient is a DTensor, of which this rank holds one shard.
            gradient = getattr(parameter.grad, "_local_tensor", parameter.grad)
            gradient.mul_(factor.to(gradient.device))
