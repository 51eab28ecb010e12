"""The base class of cost models. A cost model says what one implementation sends and holds.

`Description.cost_model` names an implementation's class. data_parallel.py and pipelines.py have
those of the built-in implementations, which another package may use as they are, or extend:

    class CompressedCosts(AllReduceCosts):
        def overheads(self):
            touched_bytes = self.config.value_of(ROUNDS) * self.gradient_bytes
            return super().overheads() | {"compression": self.profile.copy_seconds(touched_bytes)}

A cost model runs in `plan`, `advise` and `report`, so its module should not import torch.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ddlbench.advisor.measurements import InputPath, Operation
from ddlbench.advisor.profile import LayerTable, Profile, Transfer
from ddlbench.advisor.reading import reading_speed_up
from ddlbench.core.config import Config
from ddlbench.core.mesh import Mesh
from ddlbench.implementations.descriptions import Description

# The causes of lost time that several cost models share. The advice shows them as they are here.
SMALL_BATCHES = "small batches per pass"
UPDATE = "the optimiser's step"
GRADIENT_TRAFFIC = "gradient traffic"
WEIGHT_TRAFFIC = "gathering weights"
READING = "reading the data"

#: Cross-entropy makes two tensors as large as the logits: log-probabilities and their gradient.
LOSS_TENSORS = 2


@dataclass
class StepTime:
    """The length of a step, which grows as one cause after another is taken into account."""

    seconds: float
    #: What each cause has added.
    losses: dict[str, float] = field(default_factory=dict)

    def add(self, cause: str, seconds: float) -> None:
        self.grow_to(cause, self.seconds + seconds)

    def grow_to(self, cause: str, total_seconds: float) -> None:
        self.losses[cause] = self.losses.get(cause, 0) + (total_seconds - self.seconds)
        self.seconds = total_seconds


class CostModel:
    """The costs of one configuration. By itself, it describes replicas that send nothing.

    A subclass usually overrides `overheads` for its time and `buffer_bytes` for its memory. It may
    raise `Unsupported` with a reason if it cannot predict the configuration.
    """

    #: Whether the weights and the gradients are split among `mesh.shards` workers. The optimiser's
    #: state and its step always are.
    shards_weights = False
    shards_gradients = False

    def __init__(
        self, description: Description, profile: Profile, config: Config, mesh: Mesh
    ) -> None:
        self.description = description
        self.profile = profile
        self.config = config
        self.mesh = mesh
        #: For each stage, one replica's layers on its samples of one pass. Without a pipeline,
        #: the whole model is the only stage.
        self.stages = [self._layers_of_stage(stage) for stage in range(mesh.stages)]

    # What an implementation's class overrides.

    def overheads(self) -> dict[str, float]:
        """By cause, the seconds that a step takes beyond compute and reading the data.

        Communication that is hidden behind compute does not count.
        """
        return {}

    def buffer_bytes(self) -> float:
        """What each worker holds besides weights, gradients, optimiser state and activations."""
        return 0

    # What it can use for that.

    @property
    def gradient_bytes(self) -> float:
        """The size of the whole model's gradient."""
        return sum(layers.trained_bytes.sum() for layers in self.stages)

    def transfer(
        self, operation: Operation, size: float, ranks: range | None = None, messages: float = 1
    ) -> Transfer:
        """An operation on `size` bytes in all, by default among all the workers."""
        ranks = ranks or range(self.config.workers)
        return self.profile.transfer(operation, size, ranks, self.config, messages)

    # Time.

    def step_time(self) -> StepTime:
        """A step starts as an even share of one worker's passes over the whole global batch."""
        config = self.config
        passes = update = 0.0
        for replicas, layers in zip(self.mesh.replicas, self.stages, strict=True):
            share_of_workers = replicas / config.workers
            passes += share_of_workers * (config.passes * layers.pass_seconds)
            update += share_of_workers * layers.update_seconds.sum()
        even_share = self._layers_at(config.global_batch).pass_seconds / config.workers

        step = StepTime(min(even_share, passes))
        step.grow_to(SMALL_BATCHES, passes)
        step.add(UPDATE, update / self.mesh.shards)

        seconds_per_sample = self.profile.measured.input_seconds.get(config.data_label, 0)
        speed_up = reading_speed_up(
            self._input_path.reader, config, self.mesh, self.description.one_process
        )
        reading = seconds_per_sample * (config.global_batch / speed_up)
        # A GPU's host reads while the device computes, so there reading only sets a floor.
        self.add_waiting(step, reading if config.device == "cpu" else 0)
        step.grow_to(READING, max(step.seconds, reading))
        return step

    def add_waiting(self, step: StepTime, reading_seconds: float) -> None:
        """Add to a step that so far has only compute. Pipelines add their schedules here."""
        for cause, seconds in self.overheads().items():
            step.add(cause, seconds)
        step.add(READING, reading_seconds)

    @property
    def _input_path(self) -> InputPath:
        return self.profile.measured.input_paths.get(self.config.data_label, InputPath())

    def _layers_of_stage(self, stage: int) -> LayerTable:
        parts = self.config.passes * self.mesh.replicas[stage]
        layers = self._layers_at(math.ceil(self.config.global_batch / parts))
        held = layers.part(self.mesh.layers(stage, self.profile.layer_count))
        if stage > 0 or not (tied_bytes := self.profile.measured.weights.tied_bytes):
            return held
        # Each layer that uses a tied weight has counted it, but the first stage holds it once.
        repeated = np.array(tied_bytes[: len(held)])
        return replace(
            held,
            parameter_bytes=held.parameter_bytes - repeated,
            trained_bytes=np.maximum(held.trained_bytes - repeated, 0),
        )

    def _layers_at(self, batch_size: int) -> LayerTable:
        """All the layers, with only the tuning that this implementation can use."""
        config, description = self.config, self.description
        together = config.workers > 1
        passes = self.profile.layers(batch_size, together, tuned=description.channels_last)
        is_fused = config.optimizer in description.fused
        updates = self.profile.layers(batch_size, together, tuned=is_fused)
        backward = passes.backward_seconds
        if config.recomputes:
            backward = backward + passes.forward_seconds
        return replace(passes, backward_seconds=backward, update_seconds=updates.update_seconds)

    # Memory.

    def peak_bytes(self) -> float:
        """The peak memory of the worker that needs the most."""
        peaks = [self.stage_bytes(stage) for stage in range(self.mesh.stages)]
        peaks[-1] += LOSS_TENSORS * self.stages[-1].output_bytes[-1]
        if self.config.device == "cuda":
            if self.config.tuned:
                peaks[0] += self._input_path.resident_bytes
            return max(peaks)
        # Every worker builds the whole model in the host's memory before it keeps its own part.
        whole_model = sum(layers.parameter_bytes.sum() for layers in self.stages)
        return self.profile.measured.base_bytes + max(whole_model, *peaks)

    def stage_bytes(self, stage: int) -> float:
        """The peak memory of one of this stage's workers, without the loss and the libraries."""
        config, layers = self.config, self.stages[stage]
        weight_share = 1 / self.mesh.shards if self.shards_weights else 1
        gradient_share = 1 / self.mesh.shards if self.shards_gradients else 1
        optimiser_state = layers.trained_bytes.sum() * config.optimiser_copies / self.mesh.shards
        held = layers.parameter_bytes.sum() * weight_share + optimiser_state + self.buffer_bytes()
        if config.recomputes:
            # Only the blocks' inputs are kept, and one block at a time is computed again.
            held += layers.activation_bytes.max()
            inputs = np.minimum(layers.activation_bytes, layers.output_bytes)
            layers = replace(layers, activation_bytes=inputs)
        return held + self.backward_bytes(layers, gradient_share)

    def backward_bytes(self, layers: LayerTable, gradient_share: float = 1) -> float:
        """The activations and gradients at the worst moment of a backward pass.

        Going backwards, activations are freed as gradients appear. The layer that is at work also
        needs the gradients of its input and its output, and a working copy of its weights.
        """
        if self.config.passes > 1:
            # All the gradients are already there from the previous pass.
            gradients = layers.trained_bytes.sum() * gradient_share
        else:
            gradients = np.cumsum(layers.trained_bytes[::-1])[::-1] * gradient_share
        input_bytes = np.append(0, layers.output_bytes[:-1])
        working = layers.output_bytes + input_bytes
        # A model that cannot be cut is timed as one layer, but is really many of unknown sizes.
        if len(layers) > 1:
            working = working + layers.parameter_bytes
        return float((np.cumsum(layers.activation_bytes) + gradients + working).max())
