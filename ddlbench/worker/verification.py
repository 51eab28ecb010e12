"""Proof that a trainer follows its update rule: a few steps in fp64, beside the serial oracle."""

import copy
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ddlbench.errors import Unsupported, one_line
from ddlbench.implementations import tuning
from ddlbench.implementations.base import Setup
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.implementations.meter import Meter
from ddlbench.planning.layout import Layout, Share
from ddlbench.records import Record
from ddlbench.spec import Data
from ddlbench.worker import oracle
from ddlbench.worker.training import Training, trainer_class
from ddlbench.workloads.batches import Batches
from ddlbench.workloads.models import example, seed_everything

#: Of each tensor's change. Rounding in fp64 is far below it, and any real fault far above.
TOLERANCE = 1e-9


def tiny(setup: Setup) -> Setup:
    """The same implementation and layout on a generated model with a block for each stage."""
    config, layout = setup.config, setup.layout
    seed_everything(0)
    blocks = [
        nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh())
        for _ in range(layout.stages)
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(4 * 3 * 3, 5))
    tuning.arrange(model, config.tuned)
    # Rows that do not divide among the replicas, so that wrong weighting shows.
    pieces = config.microbatches or 1
    uneven = IMPLEMENTATIONS[config.implementation].rule.delay(2) > 0
    batch = pieces * (2 * max(layout.replicas) + 1) + (uneven and pieces > 1)
    return replace(
        setup,
        config=replace(config, scaling="strong", batch_size=batch),
        data=Data("noise", [4, 3, 3], 5, batch * 1000, 0, "tiny", "plain"),
        model=model,
        layout=Layout(layout.replicas, [3 * stage for stage in range(1, layout.stages)]),
        criterion=nn.functional.cross_entropy,
        dynamic=False,
        channels_last=config.tuned,
    )


def verify(setup: Setup, study: Path) -> Record:
    """Every rank runs the oracle and checks what it holds, so the replicas are checked too."""
    world, steps = setup.world, 2 * setup.layout.stages + 2
    # Settings of its own: every term of the update is exercised, and none is too small to see.
    config = replace(
        setup.config, lr=1e-3, lr_batch=None, momentum=0.9, weight_decay=0.01, schedule="cosine",
        precision="fp32", compile=False, warmup_steps=0, steps=steps, epochs=None,
    )  # fmt: skip
    model = _without_dropout(setup.model.double())
    reference = copy.deepcopy(model).to(world.device)
    tuning.arrange(reference, False)
    initial = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    data = replace(setup.data, dtype=setup.data.dtype.replace("float32", "float64"))
    setup = replace(setup, config=config, data=data, dtype=torch.float64, meter=Meter())
    try:
        with torch.no_grad():
            reference.eval()(example(data, 2, world.device))
    except RuntimeError as error:
        if "type" not in str(error):
            raise
        raise Unsupported(f"the model cannot run in fp64: {one_line(error)}") from None
    reference.train()

    trainer = trainer_class(config.implementation)(setup)
    training = Training(trainer, study, seed=0)
    training.run()
    held = world.gather([[stage, list(state)] for stage, state in trainer.states().items()])
    stage_of = {name: stage for stages in held for stage, names in stages for name in names}

    training.batches = Batches(setup.data, study, True, config.global_batch, Share(), seed=0)
    whole = (
        replace(batch, labels=batch.labels.to(world.device))
        for batch in training.stream()
        if batch.labels is not None
    )
    expected = oracle.train(replace(setup, model=reference), whole, stage_of)
    if config.deferred_batch_norm or config.checkpoint not in (None, "never"):
        # torchgpipe then keeps running statistics by rules of its own.
        expected = {n: p.data for n, p in reference.named_parameters(remove_duplicate=False)}
    # What no rank holds must be something that training does not touch.
    found = {name: tensor for name, tensor in initial.items() if name not in stage_of}
    found |= {name: t for state in trainer.states().values() for name, t in state.items()}
    worst, where = max(world.gather(_worst(initial, found, expected)))
    reason = f"the change in {where} is off by {worst:.2g} of itself"
    return {
        "verified": worst <= TOLERANCE,
        "reason": None if worst <= TOLERANCE else reason,
        "error": worst,
        "steps": steps,
        "tensors": len(expected),
    }


def _worst(
    initial: dict[str, Tensor], found: dict[str, Tensor], expected: dict[str, Tensor]
) -> tuple[float, str]:
    def distance(a: Tensor, b: Tensor) -> float:
        gap = (a.to(b.device).double() - b.double()).abs().nan_to_num(nan=torch.inf)
        return float(gap.max()) if gap.numel() else 0.0

    changes = {name: distance(initial[name], tensor) for name, tensor in expected.items()}
    # A bias before BatchNorm has no gradient, so its "change" is rounding and gives no scale.
    floor = 1e-6
    errors = [
        (distance(found[name], expected[name]) / max(change, floor), name)
        for name, change in changes.items()
        if name in found
    ]
    return max(((e if e == e else torch.inf, name) for e, name in errors), default=(0.0, ""))


def _without_dropout(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd) or "StochasticDepth" in str(
            type(module)
        ):
            vars(module)["p"] = 0.0
        if isinstance(getattr(module, "dropout", None), float):  # attention and recurrent layers
            vars(module)["dropout"] = 0.0
    return model
