"""The default `steps` of training on a GPU, where a step may take a millisecond or a second.

Runs are ranked together only if they have equal `steps`. So the number follows from the model, the
data and the settings of the workload alone, and never from the implementation, the workers or
anything measured. The estimates behind it need only be right to within a factor of two or three.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ddlbench.core import folder as folders
from ddlbench.core import options, records, window
from ddlbench.core.config import Config, role_of
from ddlbench.core.data import Data, Model
from ddlbench.core.options import Role
from ddlbench.study import stored
from ddlbench.study.parameters import Study

if TYPE_CHECKING:
    from ddlbench.workloads.inspected import Inspection

#: The window is meant to last this long on one fast GPU, and this long on a node of them that share
#: the batch. The limit on an old GPU or a slow link overrules both.
_SECONDS_ON_ONE_GPU = 5
_SECONDS_ON_A_NODE = 2
_GPUS_IN_A_NODE = 8
_MOST_SECONDS = 180
#: A model whose forward pass could not be measured may be far slower than its weights suggest.
_MOST_STEPS_IF_UNMEASURED = 100

#: What an H100 and a T4 sustain in large matrix products, in FLOP/s.
_FAST_FLOPS = {"fp32": 45e12, "tf32": 250e12, "half": 500e12}
_OLD_FLOPS = {"fp32": 4.5e12, "tf32": 4.5e12, "half": 15e12}
#: In bytes per second: an H100's memory, and a link of 25 Gbit/s.
_MEMORY_RATE = 3e12
_SLOW_LINK_RATE = 25e9 / 8
#: What a loader takes to decode one sample, and each of its values.
_DECODING_SECONDS_PER_SAMPLE = 1e-4
_DECODING_SECONDS_PER_VALUE = 1e-8
#: What the host takes for a step of any model, to fetch the batch and to keep the records.
_HOST_SECONDS_PER_STEP = 2e-4
#: What the host takes to launch the kernels that go with one tensor of weights.
_HOST_SECONDS_PER_TENSOR = 1e-4
#: How often a step reads or writes as many bytes as the kept activations have, and the weights.
_ACTIVATION_TRAFFIC = 15
_WEIGHT_TRAFFIC = 8


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step of a workload, on a batch of `batch_size`."""

    config: Config
    data: Data
    model: Model
    #: The tensors of weights. They stand for the number of operations.
    tensors: int
    parameters: int
    trained_parameters: int

    def fast_seconds(self, gpus: int = 1) -> float:
        """On GPUs that share the batch at no cost. The host, they and the loaders work at once."""
        samples = max(self.config.batch_size / gpus, 1)
        # The activations were measured in fp32.
        activation_bytes = (self.model.activation_bytes or 0) / (2 if self._is_half else 1)
        traffic = samples * activation_bytes * _ACTIVATION_TRAFFIC
        traffic += 4 * self.parameters * _WEIGHT_TRAFFIC
        arithmetic = samples * self._flops_per_sample / _FAST_FLOPS[self._number_format]
        return max(
            _HOST_SECONDS_PER_STEP + self.tensors * _HOST_SECONDS_PER_TENSOR,
            arithmetic + traffic / _MEMORY_RATE,
            samples * self._decoding_seconds_per_sample / self.config.threads,
        )

    def slow_seconds(self) -> float:
        """On one old GPU, or with the gradients summed over a slow link."""
        flops = self.config.batch_size * self._flops_per_sample
        # In a ring, each rank sends the gradients about twice.
        sent_bytes = 2 * 4 * self.trained_parameters
        return max(
            self.fast_seconds(),
            flops / _OLD_FLOPS[self._number_format],
            sent_bytes / _SLOW_LINK_RATE,
        )

    @property
    def _is_half(self) -> bool:
        return self.config.precision != "fp32"

    @property
    def _number_format(self) -> str:
        if self._is_half:
            return "half"
        return "fp32" if self.config.tf32 is False else "tf32"

    @property
    def _flops_per_sample(self) -> int:
        forward, backward = self.model.flops or 0, self.model.backward_flops
        return forward + (2 * forward if backward is None else backward)

    @property
    def _decoding_seconds_per_sample(self) -> float:
        """A dataset factory's sample is assumed to cost as much as an image file of its size."""
        if not self.data.read_ahead(self.config.threads):
            return 0
        values = math.prod(self.data.shape)
        return _DECODING_SECONDS_PER_SAMPLE + values * _DECODING_SECONDS_PER_VALUE


def step_of(config: Config, inspection: "Inspection") -> Step | None:
    """It is None for a model that is too large to be built at planning."""
    if inspection.module is None:
        return None
    weights = list(inspection.module.parameters())
    return Step(
        config=config,
        data=inspection.workload.data,
        model=inspection.model,
        tensors=len(weights),
        parameters=sum(weight.numel() for weight in weights),
        trained_parameters=sum(weight.numel() for weight in weights if weight.requires_grad),
    )


def steps_to_fill_the_window(step: Step) -> int:
    wanted = _SECONDS_ON_ONE_GPU / step.fast_seconds()
    if step.config.scaling == "strong":
        wanted = max(wanted, _SECONDS_ON_A_NODE / step.fast_seconds(_GPUS_IN_A_NODE))
    most = window.rounded_down(_MOST_SECONDS / step.slow_seconds())
    if step.model.activation_bytes is None:
        most = min(most, _MOST_STEPS_IF_UNMEASURED)
    return min(window.rounded_up(wanted), most)


class DefaultSteps:
    """Lengthens a study's speed runs on GPUs, unless it gives `steps` itself.

    A workload that the folder already has keeps the default that it got there. Otherwise another
    version of ddlbench or of torch could put all of its runs aside.
    """

    def __init__(self, study: Study, folder: Path | None) -> None:
        self._study = study
        self._folder = folder
        #: What the plan says about the workloads that are kept shorter than today's default.
        self.notes: list[str] = []

    def applied_to(self, config: Config, inspection: "Inspection") -> Config:
        """`config` has the default of the CPU, which is the least that a GPU gets."""
        if self._study.steps or config.steps is None or config.device != "cuda":
            return config
        if config.phase != options.TRAINING:
            return config  # The released ids of inference on GPUs rest on its default.
        step = step_of(config, inspection)
        steps = max(config.steps, steps_to_fill_the_window(step)) if step else config.steps
        kept = self._earlier_defaults.get(_workload_id(config), steps)
        note = (
            f"{config.model} on {config.data_label} keeps the {kept} steps that it has in this "
            f"folder. For a longer timed window, use a new folder or set steps: {steps}."
        )
        if kept < steps and note not in self.notes:
            self.notes.append(note)
        return replace(config, steps=kept)

    @cached_property
    def _earlier_defaults(self) -> dict[str, int]:
        """By the id of each workload."""
        folder = self._folder
        if folder is None or stored.planned_keys(folder).get(options.STEPS.name):
            return {}
        return {
            _workload_id(run.config): run.config.steps
            for run in stored.first_planned_runs(folder)
            if run.config.steps and folders.outcome(folder / run.path)["status"] != "unsupported"
        }


def _workload_id(config: Config) -> str:
    """It covers everything that makes a workload, except `steps`."""
    settings = {
        name: value
        for name, value in config.settings().items()
        if role_of(name) in (Role.SUBJECT, Role.WORKLOAD)
        and name not in ("implementation", options.STEPS.name)
    }
    return records.digest(settings)
