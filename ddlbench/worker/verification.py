"""Proof that a trainer follows its update rule: a few steps in fp64, beside the serial oracle."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn

from ddlbench.core.data import Data
from ddlbench.core.errors import Unsupported, one_line
from ddlbench.core.mesh import Mesh, Share
from ddlbench.core.records import Record
from ddlbench.implementations import tuning
from ddlbench.implementations.base import Setup
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.meter import Meter
from ddlbench.worker import oracle
from ddlbench.worker.training import Training, trainer_class
from ddlbench.workloads.batches import Batch, Batches
from ddlbench.workloads.catalog import learning_rate
from ddlbench.workloads.models import example, seed_everything

#: The error allowed, as a share of each tensor's change: above rounding, and below any real fault.
#: Then the least change to reckon with, since a bias before BatchNorm changes only by rounding.
LIMITS = {torch.float64: (1e-9, 1e-6), torch.float32: (1e-2, 1e-3)}


def tiny(setup: Setup) -> Setup:
    """The same implementation and layout on a generated model with a block for each stage."""
    config, layout = setup.config, setup.layout
    seed_everything(0)
    blocks = [
        nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh())
        for _ in range(max(layout.stages, 2))
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(4 * 3 * 3, 5))
    channels_last = config.tuned and IMPLEMENTATIONS[config.implementation].channels_last
    tuning.arrange(model, channels_last)
    # Rows that do not divide among the replicas, so that wrong weighting shows.
    pieces = config.pieces
    uneven = IMPLEMENTATIONS[config.implementation].rule.delay(2) > 0
    batch = pieces * (2 * max(layout.replicas) + 1) + (uneven and pieces > 1)
    return replace(
        setup,
        config=replace(config, scaling="strong", batch_size=batch, sequence_length=None),
        data=Data("noise", [4, 3, 3], 5, batch * 1000, 0, "tiny", "plain"),
        model=model,
        layout=Mesh(layout.replicas, [3 * stage for stage in range(1, layout.stages)]),
        criterion=nn.functional.cross_entropy,
        dynamic=False,
        channels_last=channels_last,
    )


def verify(setup: Setup, study: Path) -> Record:
    """Every rank runs the oracle and checks what it holds, so the replicas are checked too."""
    world, steps = setup.world, 2 * setup.layout.stages + 2
    dtype = torch.float64 if IMPLEMENTATIONS[setup.config.implementation].fp64 else torch.float32
    tolerance, floor = LIMITS[dtype]
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    # Settings of its own: every term of the update is exercised, and none is too small to see.
    config = replace(
        setup.config, lr=1e-3, lr_batch=None, momentum=0.9, weight_decay=0.01, schedule="cosine",
        precision="fp32", compile=False, warmup_steps=0, steps=steps, epochs=None,
    )  # fmt: skip
    reference = copy.deepcopy(_without_dropout(setup.model.to(dtype))).to(world.device)
    tuning.arrange(reference, False)
    initial = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    floats = str(dtype).removeprefix("torch.")
    data = replace(setup.data, dtype=setup.data.dtype.replace("float32", floats))
    # With its usual epsilon, AdamW would hide the gradient's scale and magnify rounding.
    setup = replace(setup, config=config, data=data, dtype=dtype, meter=Meter(), epsilon=0.1)
    try:
        with torch.no_grad():
            reference.eval()(example(data, 2, world.device))
    except RuntimeError as error:
        if "type" not in str(error):
            raise
        raise Unsupported(f"the model cannot run in fp64: {one_line(error)}") from None
    reference.train()
    if config.clip:  # at the middle norm, so that some steps are clipped and some are not
        unclipped = replace(
            setup, model=copy.deepcopy(reference), config=replace(config, clip=None)
        )
        middle = median(oracle.train(unclipped, _batches(setup, study), {}))
        setup = replace(setup, config=replace(config, clip=world.gather(middle)[0]))

    trainer = trainer_class(config.implementation)(setup)
    Training(trainer, study, seed=0).run()
    states = trainer.states()
    held = world.gather([[stage, list(state)] for stage, state in states.items()])
    stage_of = {name: stage for stages in held for stage, names in stages for name in names}

    oracle.train(replace(setup, model=reference), _batches(setup, study), stage_of)
    expected = reference.state_dict()
    if config.layout and (config.deferred_batch_norm or config.recomputes):
        # torchgpipe then keeps running statistics by rules of its own.
        expected = {n: p.data for n, p in reference.named_parameters(remove_duplicate=False)}
    # What no rank holds must be something that training does not touch.
    found = {name: tensor for name, tensor in initial.items() if name not in stage_of}
    found |= {name: tensor for state in states.values() for name, tensor in state.items()}
    worst, where = max(world.gather(_worst(initial, found, expected, floor)))
    reason = f"the change in {where} is off by {worst:.2g} of itself"
    return {
        "verified": worst <= tolerance,
        "reason": None if worst <= tolerance else reason,
        "error": worst,
        "limit": tolerance,
        "steps": steps,
        "tensors": len(expected),
    }


def _batches(setup: Setup, study: Path) -> Iterator[Batch]:
    config, steps = setup.config, setup.config.steps or 0
    whole = Batches(setup.data, study, True, config.global_batch, Share(), seed=0)
    for step, batch in enumerate(whole.stream(steps, [setup.world.device], 1, setup.dtype)):
        lr = learning_rate(config, step, whole.per_epoch, steps)
        yield replace(batch, lr=lr, until_drain=steps - step)


def _worst(
    initial: dict[str, Tensor], found: dict[str, Tensor], expected: dict[str, Tensor], floor: float
) -> tuple[float, str]:
    def distance(a: Tensor, b: Tensor) -> float:
        gap = (a.to(b.device).double() - b.double()).abs().nan_to_num(nan=torch.inf)
        return float(gap.max()) if gap.numel() else 0.0

    changes = {name: distance(initial[name], tensor) for name, tensor in expected.items()}
    errors = [
        (distance(found[name], expected[name]) / max(change, floor), name)
        for name, change in changes.items()
        if name in found
    ]
    return max(((math.inf if math.isnan(e) else e, n) for e, n in errors), default=(0.0, ""))


def _without_dropout(model: nn.Module) -> nn.Module:
    for module in model.modules():
        drops_paths = "StochasticDepth" in str(type(module))
        if drops_paths or isinstance(module, nn.modules.dropout._DropoutNd):
            vars(module)["p"] = 0.0
        if isinstance(getattr(module, "dropout", None), float):  # attention and recurrent layers
            vars(module)["dropout"] = 0.0
    return model
