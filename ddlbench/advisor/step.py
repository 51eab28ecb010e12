"""The prediction for one configuration: its step time, its memory, and what holds it back."""

import math
from dataclasses import dataclass, replace
from pkgutil import resolve_name

from ddlbench.advisor.costs import CostModel
from ddlbench.advisor.profile import Profile
from ddlbench.core.config import Config, usual_backend
from ddlbench.core.errors import Unsupported, one_line
from ddlbench.core.mesh import Mesh
from ddlbench.core.options import OFFLOAD, PIPELINE_PARALLEL, TENSOR_PARALLEL, TRAINING
from ddlbench.implementations.descriptions import IMPLEMENTATIONS, Description

#: A cause is said to limit a step only if it takes at least this share of it.
LIMITING_SHARE = 0.15


@dataclass(frozen=True, kw_only=True)
class Prediction:
    #: The time of one step.
    seconds: float
    #: The peak memory of the worker that needs the most.
    memory_bytes: float
    fits: bool
    #: By cause, the seconds of a step beyond an even share of the compute.
    losses: dict[str, float]

    @property
    def limit(self) -> str:
        """What limits the step, in words."""
        cause = max(self.losses, key=self.losses.__getitem__)
        share = self.losses[cause] / self.seconds
        return f"{cause} ({share:.0%} of a step)" if share >= LIMITING_SHARE else "compute"


def predict(profile: Profile, config: Config, mesh: Mesh) -> Prediction:
    """Raises `Unsupported` with a reason if there can be no prediction.

    Only the replicas and the cuts of `mesh` are read, so it may come from a result's layout.
    """
    description = description_of(config)
    if reason := _refusal(description, profile, config):
        raise Unsupported(reason)
    model_class = _cost_model_of(description)
    try:
        described = description.mesh(config)
        mesh = replace(mesh, shards=described.shards, tensor=described.tensor)
        model = model_class(description, profile, config, mesh)
        step = model.step_time()
        seconds = float(step.seconds)
        peak = float(model.peak_bytes())
    except Unsupported:
        raise
    except Exception as error:  # A fault in another package must not stop a report or a plan.
        raise Unsupported(
            f"its cost model {description.cost_model} failed with {one_line(error)}"
        ) from None
    if not (0 < seconds < math.inf and 0 <= peak < math.inf):
        raise Unsupported(
            f"its cost model {description.cost_model} gave an impossible step of {seconds:g} "
            f"seconds and {peak:g} bytes"
        )
    fits = peak <= profile.usable_bytes(config)
    return Prediction(seconds=seconds, memory_bytes=peak, fits=fits, losses=step.losses)


def description_of(config: Config) -> Description:
    """A study folder can outlive the package that added one of its implementations."""
    if config.implementation not in IMPLEMENTATIONS:
        raise Unsupported("it is not installed here")
    return IMPLEMENTATIONS[config.implementation]


def _refusal(description: Description, profile: Profile, config: Config) -> str | None:
    """Why the profile says nothing about this configuration, whatever its cost model."""
    if config.compile or config.phase != TRAINING:
        return "only training without compile is predicted"
    if config.recomputes and not config.layout and not profile.measured.weights.has_blocks:
        return "the model has no blocks of layers to recompute"
    if max(config.value_of(TENSOR_PARALLEL) or 1, config.value_of(PIPELINE_PARALLEL) or 1) > 1:
        return "tensor_parallel and pipeline_parallel are measured, but not predicted"
    if config.value_of(OFFLOAD):
        return "the time of an update on the host is not predicted"
    if config.backend not in (None, usual_backend(config.device)):
        return f"the profile's links were not timed over {config.backend}"
    if description.one_process and config.device == "cpu" and config.workers > 1:
        return "its stages take turns on the CPU"
    return None


def _cost_model_of(description: Description) -> type[CostModel]:
    name = description.cost_model
    if name is None:
        raise Unsupported("it has no cost model to say how it communicates")
    try:
        model_class = resolve_name(name)
    except Exception as error:
        raise Unsupported(f"its cost model {name} cannot be imported: {one_line(error)}") from None
    if not (isinstance(model_class, type) and issubclass(model_class, CostModel)):
        raise Unsupported(f"its cost model {name} does not extend ddlbench.advisor.costs.CostModel")
    return model_class
