"""Checking that a trainer trains the study's own model as the serial program does.

Both take a few steps from the same weights on the study's data, with an evaluation half-way and at
the end. Every rank runs the oracle and checks what it holds, so every replica is checked.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import nn

from ddlbench.core import compression
from ddlbench.core.errors import one_line
from ddlbench.core.outcomes import Verdict
from ddlbench.implementations import gpu_tuning, tuning
from ddlbench.implementations.base import Setup, State, model_for, trainer_class
from ddlbench.implementations.meter import Meter
from ddlbench.worker import compression_check, exactness, oracle, standin, usage
from ddlbench.worker.comparison import Reference, Result, on_cpu
from ddlbench.worker.training import Training
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.catalog import learning_rate
from ddlbench.workloads.userdata import random_state, seed_everything

#: An error up to this share of a tensor's change passes at once. It is below any real fault.
LIMITS = {torch.float64: 1e-9, torch.float32: 1e-4}
#: A larger error passes if it is within this multiple of what rounding alone is seen to do.
_NOISE_MULTIPLE = 3
#: Beyond this, rounding would hide a fault, and the check gives no verdict.
_LARGEST_PASSING_ERRORS = {torch.float64: 1e-4, torch.float32: 0.02}
#: To measure rounding, the initial weights are moved by this share. In fp32 that is ten units in
#: the last place. fp64 can afford several hundred, which covers a long sum taken in another order.
_PERTURBATIONS = {torch.float64: 1e-13, torch.float32: 1e-6}
_NAMES = {torch.float64: "fp64", torch.float32: "fp32"}
_NOISE_TRIALS = 3
#: A batch whose forward pass takes more FLOPs than this is replaced by a few samples.
_MOST_FLOPS = 2e9
#: The check holds about this many copies of the weights: its own, the optimiser's and a trainer's.
_WEIGHT_COPIES = 10
_USABLE_MEMORY_SHARE = 0.7


def verify(setup: Setup, study: Path, weight_bytes: int) -> Verdict:
    """`weight_bytes` is the size of the whole model. `setup.model` is not used, and may be spent.

    All ranks must call this together.
    """
    setup = replace(setup, model=nn.Identity())
    if compression.is_lossy(setup.config):
        return _verify_compressed(setup, study, weight_bytes)
    scoring = setup.workload.model.scoring
    if scoring.depends_on_split and _splits_the_loss(setup):
        reason = "the loss depends on how the batch is split, and this run splits it"
        return Verdict(verified=None, reason=reason, differs=True, checked="the loss alone")

    gpu_tuning.allow_tf32(False)
    dtypes = [torch.float64, torch.float32] if setup.description.fp64 else [torch.float32]
    why_not_fp64 = f"{setup.config.implementation} has no fp64"
    with exactness.without_dropout():
        for dtype in dtypes:
            check = _sized_to_fit(setup, study, dtype, weight_bytes)
            if check is None:
                why_not_fp64 = "fp64 would not fit in memory"
            elif dtype == torch.float32:
                return check.verdict(remark=why_not_fp64)
            elif fault := check.fault_in_its_dtype():
                why_not_fp64 = f"the model or the loss cannot run in fp64 ({fault})"
            else:
                return check.verdict()
        verdict = _Check(_made_exact(standin.tiny(setup), dtypes[0]), study).verdict()
    verdict["checked"] = f"a generated model, {verdict['checked']}"
    if verdict["verified"]:
        verdict["verified"] = None
        verdict["reason"] = (
            "serial training of this model does not fit on one worker; the implementation passed "
            "on a generated model"
        )
    return verdict


def _verify_compressed(setup: Setup, study: Path, weight_bytes: int) -> Verdict:
    """compression_check.py says what can be checked of such a run."""
    verdict = verify(replace(setup, config=compression.without(setup.config)), study, weight_bytes)
    if verdict["verified"] is False or verdict.get("differs"):
        return verdict
    check = _sized_to_fit(setup, study, torch.float32, weight_bytes)
    if check is None:
        check = _Check(_made_exact(standin.tiny(setup), torch.float32), study)
    config = replace(check.setup.config, lr=1e-9, clip=None, steps=compression_check.STEPS)
    check.setup = replace(check.setup, config=config)
    return compression_check.completed(verdict, check.new_trainer(), study)


def _splits_the_loss(setup: Setup) -> bool:
    """torchgpipe joins the outputs of its micro-batches before the loss."""
    has_parts = setup.config.passes > 1 or setup.mesh.replicas[-1] > 1
    return has_parts and not (setup.description.one_process and setup.description.is_pipeline)


def _sized_to_fit(
    setup: Setup, study: Path, dtype: torch.dtype, weight_bytes: int
) -> "_Check | None":
    """A check on whole batches if they are cheap, and otherwise on a few samples."""
    config, model = setup.config, setup.workload.model
    few = min(standin.few_samples(setup), config.global_batch)
    is_cheap = (model.flops or 0) * config.global_batch <= _MOST_FLOPS
    available = min(setup.world.gather(usage.worker_bytes(config, setup.world.device)))
    for batch_size in [config.global_batch, few] if is_cheap else [few]:
        stale_copies = setup.description.rule.delay(setup.mesh.stages)
        needed = (_WEIGHT_COPIES + stale_copies) * weight_bytes
        needed += 2 * batch_size * (model.activation_bytes or 0)
        if needed * dtype.itemsize / 4 < _USABLE_MEMORY_SHARE * available:
            sized = replace(config, scaling="strong", batch_size=batch_size)
            return _Check(_made_exact(replace(setup, config=sized), dtype), study)
    return None


def _made_exact(setup: Setup, dtype: torch.dtype) -> Setup:
    """Each term of the study's update is used, and is neither too small nor too large."""
    config = replace(
        setup.config,
        lr=1e-3,
        lr_batch=None,
        momentum=0.9 if setup.config.momentum else 0.0,
        weight_decay=0.01 if setup.config.weight_decay else 0,
        schedule="cosine",
        precision="fp32",
        warmup_steps=0,
        steps=2 * setup.mesh.stages + 2,
        epochs=None,
        target=None,
    )
    workload = setup.workload.with_dtype(dtype)
    data = replace(workload.data, held_out=min(workload.data.held_out, config.global_batch))
    return replace(
        setup,
        config=config,
        workload=replace(workload, data=data, with_rare_samples=True),
        meter=Meter(),
        # With its usual epsilon, AdamW would hide the gradient's scale and magnify rounding.
        epsilon=0.1,
        has_dropout=False,
    )


def _seed() -> None:
    """Where the batch is not split, both sides then draw the same random numbers."""
    seed_everything(0)
    torch.cuda.manual_seed_all(0)


@dataclass
class _Check:
    setup: Setup
    study: Path
    #: These three are found out by `verdict`.
    _initial: State = field(default_factory=dict)
    _stage_of: dict[str, int] = field(default_factory=dict)
    _draws_random_numbers: bool = False

    @property
    def steps(self) -> int:
        return self.setup.config.steps or 0

    @property
    def drains(self) -> list[int]:
        return [self.steps // 2, self.steps]

    def fault_in_its_dtype(self) -> str | None:
        """Why any rank's oracle cannot take a step, if that is so."""
        fault = None
        try:
            self._serial(steps=1)
        except Exception as error:
            fault = one_line(error)
        return next(filter(None, self.setup.world.gather(fault)), None)

    def verdict(self, remark: str | None = None) -> Verdict:
        world, dtype = self.setup.world, self.setup.dtype
        if not self._choose_rates():
            return self._verdict(None, "the serial program's own loss is not finite")
        actual = self._parallel()
        reference = self._reference()
        # A tensor that no rank holds has to be one that training leaves as it was.
        unheld = {name: it for name, it in self._initial.items() if name not in self._stage_of}
        actual = replace(actual, state=unheld | actual.state)
        error, subject = max(map(tuple, world.gather(reference.largest_error(actual))))

        if error > LIMITS[dtype] and dtype == torch.float64 and self._rounds_to_fp32():
            dtype = torch.float32
            remark = "the model or the loss computes partly in fp32"
        limit = LIMITS[dtype]
        if error > limit:
            limit = max(limit, _NOISE_MULTIPLE * self._noise(reference, dtype))
            remark = remark or "training this model magnifies rounding"
        mismatch = f"{subject} is off by {error:.2g} of itself"
        is_within_rounding = error <= limit
        limit = min(limit, _LARGEST_PASSING_ERRORS[dtype])
        if error <= limit:
            verdict = self._verdict(True, remark and f"checked to {limit:.0e}, because {remark}")
        elif any(world.gather(self._draws_random_numbers)):
            cause = "the model or the loss draws random numbers, which differ between workers"
            verdict = self._verdict(None, f"{cause}, and {mismatch}")
        elif is_within_rounding:
            verdict = self._verdict(
                None, f"{mismatch}, but rounding in {_NAMES[dtype]} does as much"
            )
        else:
            verdict = self._verdict(False, mismatch + self._likely_cause())
        return verdict | {"error": error, "limit": limit, "tensors": len(reference.expected.state)}

    def _verdict(self, verified: bool | None, reason: str | None) -> Verdict:
        setup = self.setup
        checked = f"batches of {setup.config.global_batch} in {_NAMES[setup.dtype]}"
        return Verdict(verified=verified, reason=reason, steps=self.steps, checked=checked)

    def _likely_cause(self) -> str:
        model = self.setup.workload.model
        is_split = self.setup.config.passes > 1 or max(self.setup.mesh.replicas) > 1
        if is_split and not self.setup.workload.objective.own.can_be_sliced:
            return "; `collate` is called for each micro-batch, since its result cannot be sliced"
        if is_split and (model.code or self.setup.data.code):
            return "; the model, a hook or the loss may depend on how the batch is split"
        return ""

    # The two sides.

    def _model(self, as_built: bool) -> nn.Module:
        """A new model, since a copy would lose the hooks on its weights."""
        workload = self.setup.workload
        builder = workload.with_dtype(torch.float32)  # Lazy layers are tried in their own type.
        if as_built:
            model = builder.with_model(unused=[]).build(seed=0)
        else:
            model = model_for(self.setup.config, builder, seed=0)
        if self.setup.dtype == torch.float64:
            model.double()
        exactness.zero_drop_rates(model)
        if not self._initial:
            self._initial = on_cpu(model.state_dict())
        elif workload.model.library is None:
            # A factory may hand out the same model every time.
            model.load_state_dict(self._initial, strict=False)
        _seed()
        return model

    def new_trainer(self) -> Any:
        setup = replace(self.setup, model=self._model(as_built=False))
        if setup.channels_last:
            tuning.arrange(setup.model, channels_last=True)
        return trainer_class(setup.config.implementation)(setup)

    def _parallel(self) -> Result:
        setup, trainer = self.setup, self.new_trainer()
        training = Training(trainer, self.study, seed=0, checked_drains=self.drains)
        _seed()
        training.run()
        states = trainer.states()
        if not setup.speaks_for_replica:
            states = {}
        held = {name: stage for stage, state in states.items() for name in state}
        self._stage_of = {
            name: it for rank in setup.world.gather(held) for name, it in rank.items()
        }
        state = {name: tensor for state in states.values() for name, tensor in state.items()}
        return Result(on_cpu(state), [point.get("eval_loss", math.nan) for point in training.curve])

    def _serial(
        self, steps: int | None = None, model: nn.Module | None = None
    ) -> tuple[nn.Module, oracle.History]:
        setup = self.setup
        model = self._model(as_built=True) if model is None else model
        model.to(setup.world.device)
        batches = list(self._whole_batches(steps or self.steps, training=True))
        held_out = next(self._whole_batches(1, training=False)) if setup.data.held_out else None
        before = random_state(setup.world.device)
        history = oracle.train(replace(setup, model=model), batches, held_out, self._stage_of)
        self._draws_random_numbers |= random_state(setup.world.device) != before
        return model, history

    def _whole_batches(self, steps: int, training: bool) -> Iterator[Batch]:
        setup = self.setup
        batches = setup.workload.batches(self.study, setup.config.global_batch, training=training)
        stream = batches.stream(steps, [setup.world.device], loaders=0, dtype=setup.dtype)
        for step, batch in enumerate(stream):
            lr = learning_rate(setup.config, step, batches.per_epoch, self.steps)
            until_drain = min(drain for drain in [*self.drains, steps] if drain > step) - step
            yield replace(batch, lr=lr, until_drain=until_drain)

    def _reference(self) -> Reference:
        config = self.setup.config
        model, history = self._serial()
        weights = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        expected = Result(on_cpu(model.state_dict()), history.eval_losses)
        is_torchgpipe = config.layout and self.setup.description.one_process
        has_own_statistics = is_torchgpipe and (config.deferred_batch_norm or config.recomputes)
        if has_own_statistics:
            # torchgpipe then keeps running statistics by rules of its own, so only weights compare.
            state = {name: tensor for name, tensor in expected.state.items() if name in weights}
            expected = Result(state, [])
        elif self.setup.workload.model.scoring.depends_on_split:
            expected = replace(expected, eval_losses=[])
        return Reference(self._initial, expected, weights, self.steps)

    # What has to be tried first, or in case of doubt.

    def _choose_rates(self) -> bool:
        """Lower the learning rate until the steps are tame. Returns whether that was possible.

        If the study clips, the limit becomes the median norm, so that only some steps are clipped.
        """
        clips = self.setup.config.clip is not None
        for lr in (1e-3, 1e-6, 1e-9):
            self.setup = replace(self.setup, config=replace(self.setup.config, lr=lr, clip=None))
            _, history = self._serial(steps=self.steps if clips else 2)
            norms = self.setup.world.gather(history.gradient_norms)[0]
            if all(map(math.isfinite, norms)) and (norms[1] <= 10 * norms[0] or lr == 1e-9):
                clip = (median(norms) or 1.0) if clips else None
                self.setup = replace(self.setup, config=replace(self.setup.config, clip=clip))
                return True
        return False

    def _rounds_to_fp32(self) -> bool:
        model = self._model(as_built=True)
        with exactness.WatchingForFp32() as watch:
            self._serial(steps=1, model=model)
        return any(self.setup.world.gather(watch.has_seen_any))

    def _noise(self, reference: Reference, dtype: torch.dtype) -> float:
        """How far apart two serial trainings end, if they differ by rounding in `dtype`."""
        errors = []
        for trial in range(_NOISE_TRIALS):
            model = self._model(as_built=True)
            generator = torch.Generator().manual_seed(trial)
            for weight in model.parameters():
                moves = torch.randn(weight.shape, generator=generator).to(dtype)
                factors = 1 + _PERTURBATIONS[dtype] * moves
                weight.data.mul_(factors.to(weight.device))
            start = on_cpu(model.state_dict())
            model, history = self._serial(model=model)
            state = on_cpu(model.state_dict())
            for name in reference.weights & state.keys():
                state[name] += self._initial[name] - start[name]
            errors.append(reference.largest_error(Result(state, history.eval_losses))[0])
        return max(self.setup.world.gather(max(errors)))
