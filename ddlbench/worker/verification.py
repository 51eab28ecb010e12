"""Checking that a trainer follows its update rule: a few steps in fp64, beside the oracle's."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ddlbench.core.data import Data, Model
from ddlbench.core.errors import Unsupported, one_line
from ddlbench.core.outcomes import Verdict
from ddlbench.implementations import tuning
from ddlbench.implementations.base import Setup, State, trainer_class
from ddlbench.implementations.meter import Meter
from ddlbench.worker import oracle
from ddlbench.worker.training import Training
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.catalog import learning_rate
from ddlbench.workloads.models import seed_everything
from ddlbench.workloads.workload import Workload


class Tolerance(NamedTuple):
    #: The error that is allowed, as a share of each tensor's change. It lies above rounding errors,
    #: and below any real fault.
    relative_error: float
    #: A smaller change counts as this much. A bias before BatchNorm changes only by rounding.
    least_change: float


TOLERANCES = {
    torch.float64: Tolerance(relative_error=1e-9, least_change=1e-6),
    torch.float32: Tolerance(relative_error=1e-2, least_change=1e-3),
}


def tiny(setup: Setup) -> Setup:
    """The same implementation and mesh, on a generated model that has a block for each stage."""
    config, mesh = setup.config, setup.mesh
    seed_everything(0)
    blocks = [
        nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh())
        for _ in range(max(mesh.stages, 2))
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(4 * 3 * 3, 5))
    channels_last = config.tuned and setup.description.channels_last
    tuning.arrange(model, channels_last)

    # The samples do not divide evenly among the replicas, so that a wrongly weighted loss shows.
    batch_size = config.passes * (2 * max(mesh.replicas) + 1)
    if setup.description.rule.is_asynchronous and config.passes > 1:
        batch_size += 1  # These pipelines also take micro-batches of unequal sizes.
    data = Data(
        kind="noise",
        shape=[4, 3, 3],
        classes=5,
        train=batch_size * 1000,
        held_out=0,
        fingerprint="tiny",
        recipe="plain",
    )
    return replace(
        setup,
        config=replace(config, scaling="strong", batch_size=batch_size, sequence_length=None),
        workload=Workload(Model("tiny"), data),
        model=model,
        mesh=replace(mesh, cuts=[len(blocks[0]) * stage for stage in range(1, mesh.stages)]),
        channels_last=channels_last,
    )


def verify(setup: Setup, study: Path) -> Verdict:
    """Train `setup.model` with the trainer, train a copy with the oracle, and compare the two.

    Every rank runs the oracle and checks what it holds, so every replica is checked.
    """
    world = setup.world
    steps = 2 * setup.mesh.stages + 2
    setup = _made_exact(setup, steps)
    reference = copy.deepcopy(setup.model).to(world.device)
    tuning.arrange(reference, channels_last=False)
    initial = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    _check_runs_in_dtype(reference, setup)
    if setup.config.clip:
        setup = _clipping_half_the_steps(setup, reference, study)

    trainer = trainer_class(setup.config.implementation)(setup)
    Training(trainer, study, seed=0).run()
    states = trainer.states()
    if not setup.speaks_for_replica:
        states = {}
    stage_of = _stage_of_each_tensor(states, setup)

    oracle.train(replace(setup, model=reference), _whole_batches(setup, study), stage_of)
    expected = _expected_state(reference, setup)
    # A tensor that no rank holds has to be one that training leaves as it was.
    actual = {name: tensor for name, tensor in initial.items() if name not in stage_of}
    for state in states.values():
        actual |= state

    tolerance = TOLERANCES[setup.dtype]
    error, worst_name = max(world.gather(_largest_error(initial, actual, expected, tolerance)))
    is_verified = error <= tolerance.relative_error
    mismatch = f"the change in {worst_name} is off by {error:.2g} of itself"
    return Verdict(
        verified=is_verified,
        reason=None if is_verified else mismatch,
        error=error,
        limit=tolerance.relative_error,
        steps=steps,
        tensors=len(expected),
    )


def _made_exact(setup: Setup, steps: int) -> Setup:
    """Remove rounding and randomness as far as possible. This changes the model in place."""
    dtype = torch.float64 if setup.description.fp64 else torch.float32
    tuning.allow_tf32(False)
    setup.model.to(dtype)
    _switch_off_dropout(setup.model)
    # With these settings, every term of the update is used, and none is too small to see.
    config = replace(
        setup.config,
        lr=1e-3,
        lr_batch=None,
        momentum=0.9,
        weight_decay=0.01,
        schedule="cosine",
        precision="fp32",
        compile=False,
        warmup_steps=0,
        steps=steps,
        epochs=None,
    )
    return replace(
        setup,
        config=config,
        workload=setup.workload.with_dtype(dtype),
        meter=Meter(),
        # With its usual epsilon, AdamW would hide the gradient's scale and magnify rounding.
        epsilon=0.1,
    )


def _switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        drops_paths = "StochasticDepth" in str(type(module))
        if drops_paths or isinstance(module, nn.modules.dropout._DropoutNd):
            vars(module)["p"] = 0.0
        # Attention and recurrent layers keep their rate in this attribute.
        if isinstance(getattr(module, "dropout", None), float):
            vars(module)["dropout"] = 0.0


def _check_runs_in_dtype(model: nn.Module, setup: Setup) -> None:
    workload = setup.workload
    try:
        with torch.no_grad():
            workload.forward(model.eval(), workload.example(2, setup.world.device))
    except RuntimeError as error:
        if "type" not in str(error):
            raise
        raise Unsupported(f"the model cannot run in fp64: {one_line(error)}") from None
    model.train()


def _clipping_half_the_steps(setup: Setup, reference: nn.Module, study: Path) -> Setup:
    """Clip at the median norm, so that some steps are clipped and some are not."""
    unclipped = replace(
        setup, model=copy.deepcopy(reference), config=replace(setup.config, clip=None)
    )
    norms = oracle.train(unclipped, _whole_batches(setup, study), stage_of={})
    max_norm = setup.world.gather(median(norms))[0]
    return replace(setup, config=replace(setup.config, clip=max_norm))


def _whole_batches(setup: Setup, study: Path) -> Iterator[Batch]:
    config = setup.config
    steps = config.steps or 0
    batches = setup.workload.batches(study, config.global_batch, seed=0)
    stream = batches.stream(steps, [setup.world.device], loaders=1, dtype=setup.dtype)
    for step, batch in enumerate(stream):
        lr = learning_rate(config, step, batches.per_epoch, steps)
        yield replace(batch, lr=lr, until_drain=steps - step)


def _stage_of_each_tensor(states: dict[int, State], setup: Setup) -> dict[str, int]:
    local = {name: stage for stage, state in states.items() for name in state}
    return {name: stage for rank in setup.world.gather(local) for name, stage in rank.items()}


def _expected_state(reference: nn.Module, setup: Setup) -> State:
    config = setup.config
    if config.layout and (config.deferred_batch_norm or config.recomputes):
        # torchgpipe then keeps running statistics by rules of its own, so only weights compare.
        return {name: p.data for name, p in reference.named_parameters(remove_duplicate=False)}
    return reference.state_dict()


def _largest_error(
    initial: State, actual: State, expected: State, tolerance: Tolerance
) -> tuple[float, str]:
    """The largest error as a share of its tensor's change, and the name of that tensor."""
    errors = []
    for name in expected.keys() & actual.keys():
        change = max(_distance(initial[name], expected[name]), tolerance.least_change)
        error = _distance(actual[name], expected[name]) / change
        errors.append((math.inf if math.isnan(error) else error, name))
    return max(errors, default=(0.0, ""))


def _distance(first: Tensor, second: Tensor) -> float:
    differences = (first.to(second.device).double() - second.double()).abs()
    if differences.numel() == 0:
        return 0.0
    return float(differences.nan_to_num(nan=torch.inf).max())
