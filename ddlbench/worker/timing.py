"""Timing the compute of a profile: each layer alone, and whole steps of the baseline's own loop."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn

from ddlbench.advisor.measurements import LayerCost, StepParts, WholeSteps
from ddlbench.core.config import Config
from ddlbench.core.tasks import ProfileTask
from ddlbench.implementations import base, tuning
from ddlbench.implementations.base import Setup, autocast
from ddlbench.implementations.meter import now
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import World
from ddlbench.worker import heartbeat
from ddlbench.workloads import deferred, nested
from ddlbench.workloads.batches import Batch, Inputs
from ddlbench.workloads.block_layers import BlockStage
from ddlbench.workloads.copies import arranged
from ddlbench.workloads.layers import call, forward_keeping
from ddlbench.workloads.loaders import Loaders
from ddlbench.workloads.workload import Workload

#: A layer counts at its fastest in this many sweeps, so a slow spell of the machine moves no cut.
SWEEPS = 3
#: The timings of fast layers are noisier. In each sweep, a layer gets up to this many trials while
#: together they have taken less than this time.
MOST_LAYER_TRIALS = 3
LAYER_SECONDS = 0.02
#: Whole steps get at least this many rounds, whatever they take.
FEWEST_ROUNDS = 4


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    heartbeat.beat()
    start = now(device)
    work()
    return now(device) - start


# Layers.


@dataclass(frozen=True, kw_only=True)
class LayerTimer:
    """Times one layer at a time, so that the whole model never has to fit on the device."""

    config: Config
    workload: Workload
    device: torch.device
    channels_last: bool

    def costs(self, layers: Sequence[nn.Module], batch_size: int) -> list[LayerCost]:
        sweeps = [self._sweep(layers, batch_size) for _ in range(SWEEPS)]
        return [LayerCost.fastest(trials) for trials in zip(*sweeps, strict=True)]

    def _sweep(self, layers: Sequence[nn.Module], batch_size: int) -> list[LayerCost]:
        costs = []
        x = batch = self.workload.example(batch_size, self.device, self.channels_last)
        for skeleton in layers:
            with _with_weights(skeleton, self.device) as layer:
                tuning.arrange(layer, self.channels_last)
                cost, output = self._time(layer, x, batch)
            costs.append(cost)
            x = torch.randn_like(output) if output.is_floating_point() else output
            if self.workload.model.code and layer is skeleton:
                x = output.detach()  # A user's layer may need inputs that make sense.
            # No gradient flows back into layers that are all frozen.
            x.requires_grad_(output.requires_grad)
        return costs

    def _time(self, layer: nn.Module, inputs: Inputs, batch: Inputs) -> tuple[LayerCost, Tensor]:
        """The layer's cost, and its output. `batch` is the inputs of the whole model."""
        config = self.config
        trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        is_fused = config.tuned and not self.workload.model.traits.sparse_gradients
        is_fused = is_fused and not any(parameter.is_complex() for parameter in trained)
        optimizer = base.optimizer(replace(config, lr=0), trained, is_fused)
        with autocast(config):
            results, activation_bytes = forward_keeping(self.workload, layer, inputs, batch)
        gradients = [torch.randn_like(result) for result in results if result.requires_grad]
        results = [result.detach().requires_grad_(result.requires_grad) for result in results]
        awaiting_backward: list[list[Tensor]] = []

        def forward() -> None:
            with autocast(config):
                awaiting_backward.append(call(self.workload, layer, inputs, batch))

        def backward() -> None:
            roots = [result for result in awaiting_backward.pop() if result.requires_grad]
            if roots:
                torch.autograd.backward(roots, gradients)

        def trial() -> StepParts:
            seconds = StepParts(
                forward=_seconds(self.device, forward),
                backward=_seconds(self.device, backward),
                update=_seconds(self.device, optimizer.step),
            )
            optimizer.zero_grad()
            for tensor in nested.tensors(inputs):
                tensor.grad = None
            return seconds

        trial()  # The first trial only warms up.
        trials = [trial()]
        while len(trials) < MOST_LAYER_TRIALS and np.sum(trials) < LAYER_SECONDS:
            trials.append(trial())
        cost = LayerCost(
            forward_seconds=min(seconds.forward for seconds in trials),
            backward_seconds=min(seconds.backward for seconds in trials),
            update_seconds=min(seconds.update for seconds in trials) if trained else 0.0,
            parameter_bytes=sum(parameter.nbytes for parameter in layer.parameters()),
            activation_bytes=activation_bytes,
            output_bytes=sum(result.nbytes for result in results),
        )
        return cost, results[0]


@contextmanager
def _with_weights(skeleton: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """The layer on the device. One that has no weights is given small finite ones meanwhile."""
    if isinstance(skeleton, BlockStage):
        with _hollow_but_for(skeleton, device):
            yield skeleton
    elif any(tensor.is_meta for tensor in (*skeleton.parameters(), *skeleton.buffers())):
        layer = copy.deepcopy(skeleton).to_empty(device=device)
        for tensor in (*layer.parameters(), *layer.buffers()):
            tensor.data = _made_up(tensor, device)
        yield layer
        # A stage refers to itself, so its weights would stay until a garbage collection.
        layer.to_empty(device="meta")
    else:
        yield skeleton.to(device)


@contextmanager
def _hollow_but_for(stage: BlockStage, device: torch.device) -> Iterator[None]:
    """Such a stage runs the whole model's code, so it cannot be copied by itself."""
    model = stage.layers.model
    for weight in model.parameters():
        if weight.is_meta:
            deferred.hollow(weight, device)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, _made_up(buffer, device) if buffer.is_meta else buffer)
    hollow = [weight for weight in stage.parameters() if deferred.is_hollow(weight)]
    model.to(device)
    for weight in hollow:
        weight.data = _made_up(weight, device)
    try:
        yield
    finally:
        for weight in hollow:
            deferred.hollow(weight, device)


def _made_up(like: Tensor, device: torch.device) -> Tensor:
    tensor = torch.zeros(like.shape, dtype=like.dtype, device=device)
    return tensor.uniform_(0.01, 0.1) if tensor.is_floating_point() else tensor


# Whole steps.


class _StepTimer:
    """The whole model on this rank's device, with batches of the data. It sends nothing."""

    def __init__(self, task: ProfileTask, world: World, study: Path, tuned: bool) -> None:
        config = replace(task.config, tuned=tuned, checkpoint=None, clip=None)
        self.workload = Workload(task.model, task.data)
        self.device = world.device
        setup = Setup.on_one_device(config, self.workload, world)
        self.trainer = PyTorch(setup)
        self.study = study
        self.batches: dict[int, Batch] = {}
        self.channels_last = setup.channels_last

    def _arrange_for(self, size: int) -> None:
        """Put the model into the memory format that a run with passes of this size has."""
        setup = self.trainer.setup
        is_few = tuning.is_too_few_for_channels_last(size, setup.config, setup.model, self.workload)
        channels_last = setup.channels_last and not is_few
        if channels_last == self.channels_last:
            return
        self.channels_last = channels_last
        tuning.arrange(setup.model, channels_last)
        for state in self.trainer.optimizer.state.values():
            state.update({name: arranged(tensor, channels_last) for name, tensor in state.items()})

    def _batch(self, size: int) -> Batch:
        if size not in self.batches:
            setup = self.trainer.setup
            stream = self.workload.batches(self.study, size).stream(
                1, setup.world.devices, 0, setup.dtype, channels_last=self.channels_last
            )
            self.batches[size] = next(stream)
        return self.batches[size]

    def seconds(self, batch_size: int) -> StepParts:
        """Take one step on the first batch of this size."""
        trainer = self.trainer
        self._arrange_for(batch_size)
        batch = self._batch(batch_size)
        heartbeat.beat()
        start = now(self.device)
        output = trainer.forward(trainer.network, batch.inputs)
        loss = trainer.setup.loss(output, batch.labels, batch_size)
        after_forward = now(self.device)
        trainer.backward(loss, is_last=True)
        after_backward = now(self.device)
        trainer.update(lr=0.0)
        end = now(self.device)
        return StepParts(
            after_forward - start, after_backward - after_forward, end - after_backward
        )


#: By batch size, the step that was timed in each round.
_Rounds = dict[int, list[StepParts]]


@dataclass
class _Trials:
    """`WholeSteps` explains the three kinds."""

    alone: _Rounds = field(default_factory=lambda: defaultdict(list))
    together: _Rounds = field(default_factory=lambda: defaultdict(list))
    untuned: _Rounds = field(default_factory=lambda: defaultdict(list))

    def typical_steps(self) -> WholeSteps:
        """The fastest steps show how time depends on the batch size, with little noise.

        They are scaled up by how much longer a step usually takes, over all sizes together.
        """
        fastest_total = np.sum([min(steps, key=sum) for steps in self.alone.values()])

        def scaled(rounds: _Rounds, usual: _Rounds) -> dict[int, StepParts]:
            # The first round only warms up.
            usual_total = sum(np.sum(steps[1:]) / len(steps[1:]) for steps in usual.values())
            factor = float(usual_total / fastest_total)
            return {
                size: StepParts(*(seconds * factor for seconds in min(steps, key=sum)))
                for size, steps in rounds.items()
            }

        return WholeSteps(
            alone=scaled(self.alone, usual=self.alone),
            together=scaled(self.alone, usual=self.together) if self.together else {},
            untuned=scaled(self.untuned, usual=self.alone),
        )


def whole_steps(
    task: ProfileTask, world: World, study: Path, batch_sizes: list[int], two_models_fit: bool
) -> WholeSteps:
    """Time steps at these batch sizes. Every rank takes part, and only rank 0 gets the result.

    The sizes and the kinds take turns, so that a machine whose speed drifts treats them all alike.
    """
    nothing = WholeSteps(alone={}, together={}, untuned={})
    if not batch_sizes:
        return nothing
    timer = _StepTimer(task, world, study, task.config.tuned)
    untuned_size = batch_sizes[-2] if len(batch_sizes) > 1 else batch_sizes[0]
    untuned_timer = None
    if world.rank == 0 and task.config.tuned and two_models_fit:
        untuned_timer = _StepTimer(task, world, study, tuned=False)

    trials = _Trials()
    start = time.perf_counter()
    rounds = 0
    # Rank 0 decides when to stop, so that all ranks stop after the same round.
    while world.gather(_wants_another_round(task, rounds, time.perf_counter() - start))[0]:
        rounds += 1
        for size in batch_sizes:
            if world.rank == 0:
                trials.alone[size].append(timer.seconds(size))
            if untuned_timer and size == untuned_size:
                trials.untuned[size].append(untuned_timer.seconds(size))
            if world.size > 1:
                world.gather(None)  # The other ranks wait here while rank 0 steps alone.
                slowest = max(world.gather(timer.seconds(size)), key=sum)
                trials.together[size].append(StepParts(*slowest))
    return trials.typical_steps() if world.rank == 0 else nothing


def _wants_another_round(task: ProfileTask, rounds: int, seconds: float) -> bool:
    most_rounds = 400 if task.thorough else 12
    most_seconds = 40 if task.thorough else 20
    return rounds < FEWEST_ROUNDS or (rounds < most_rounds and seconds < most_seconds)


# Reading and copying.


def input_seconds(
    workload: Workload,
    config: Config,
    world: World,
    study: Path,
    batch_size: int,
    loaders: Loaders | None,
) -> float:
    """The time to read one sample and put it on the device, when nothing else is going on."""
    batch_size = min(batch_size, workload.data.train)
    # Batches that the loaders have read ahead would seem to take no time.
    read_ahead = workload.data.read_ahead(config.threads)
    untimed = 1 + read_ahead
    timed = max(8, 2 * read_ahead)
    stream = workload.batches(study, batch_size).stream(
        untimed + timed, world.devices, loaders, torch.float32, config.tuned
    )
    seconds = [_seconds(world.device, lambda: next(stream)) for _ in range(untimed + timed)]
    return sum(seconds[untimed:]) / timed / batch_size


def copy_seconds_per_byte(device: torch.device) -> float:
    """For a copy from one place in the device's memory to another."""
    source, target = torch.zeros(2, 2**23, device=device)
    return median(_seconds(device, lambda: target.copy_(source)) for _ in range(5)) / source.nbytes
