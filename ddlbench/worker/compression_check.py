"""Checking that a trainer compresses its gradients by the stated rule, and loses nothing else.

A compressed run does not have the serial program's weights. So verification.py compares the trainer
with serial training while compression is off. This module then watches a few steps with it on. It
notes each worker's own gradients, averages them exactly over a connection of its own, and sets the
gradients that reach the optimiser against that mean. It uses none of the frameworks' hooks.
"""

import uuid
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddlbench.core import compression
from ddlbench.core.outcomes import Verdict
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import PATIENCE, World
from ddlbench.worker.compression_rules import Gradient, Rule, rule_of
from ddlbench.worker.training import Training

#: PowerSGD then compresses three times, which shows its error feedback and its warm start.
STEPS = compression.UNCOMPRESSED_STEPS + 3


def completed(uncompressed: Verdict, trainer: PyTorch, study: Path) -> Verdict:
    """Adds to the verdict on the same configuration without compression.

    The trainer is new, computes in fp32 and does not clip. All ranks must call this together.
    """
    setup = trainer.setup
    rule = rule_of(setup.config)
    training = Training(trainer, study, seed=0, checked_drains=[STEPS])
    _Watcher(trainer, training, rule).attach()
    training.run()

    by_rank = setup.world.gather([*rule.finding(), rule.error, rule.limit])
    # A fault on any rank is the verdict. Otherwise a doubt on any rank is.
    verified, outcome, error, limit = min(by_rank, key=lambda it: [False, None, True].index(it[0]))
    checked = f"{uncompressed['checked']} without compression, then {STEPS} steps with it"
    verdict = uncompressed | Verdict(verified=verified, checked=checked, is_lossy=True)
    if verified is False:
        return verdict | {"reason": outcome, "error": error, "limit": limit, "steps": STEPS}
    before = "it matched serial training"
    if not uncompressed["verified"]:
        verdict["verified"] = None
        before = "it is not verified"
    if uncompressed.get("reason"):
        before += f" ({uncompressed['reason']})"
    verdict["reason"] = (
        f"lossy, so its weights are not the serial program's. Without compression, "
        f"{before}. With it, {outcome}"
    )
    return verdict


class _Watcher:
    """Hands each gradient to the rule, just before the optimiser uses it."""

    def __init__(self, trainer: PyTorch, training: Training, rule: Rule) -> None:
        self.trainer = trainer
        self.training = training
        self.rule = rule
        self.world = trainer.setup.world
        self.group = _own_group(self.world)
        named = trainer.module.named_parameters()
        self.weights = {name: it for name, it in named if it.requires_grad and it.numel()}
        self.own_gradients: dict[str, Tensor] = {}
        self.steps_seen = 0

    def attach(self) -> None:
        # These run before the frameworks' hooks, which are on the node that accumulates.
        for name, weight in self.weights.items():
            weight.register_post_accumulate_grad_hook(partial(self._note, name))
        self.trainer.optimizer.register_step_pre_hook(self._compare)

    def _note(self, name: str, weight: Tensor) -> None:
        """With accumulation, the last call has the sum of all the passes."""
        assert weight.grad is not None
        self.own_gradients[name] = weight.grad.detach().to("cpu", copy=True)

    def _compare(self, *_: Any) -> None:
        step = self.training.updates
        if step < self.steps_seen:
            return  # Horovod's optimiser extends torch's, and both call the hooks.
        self.steps_seen += 1
        # A loss with padding or class weights is corrected after its gradients have been sent.
        correction = 1.0 if self.trainer.correction is None else float(self.trainer.correction)
        for name, weight in self.weights.items():
            own = self.own_gradients.pop(name, None)
            if own is None:
                own = torch.zeros(weight.shape)
            sums = torch.stack([_as_matrix(own, weight), _as_matrix(own, weight).abs()])
            self.group.allreduce([sums]).wait()
            mean, magnitude = sums.double() / self.world.size
            received = None
            if weight.grad is not None and correction:
                received = _as_matrix(weight.grad.detach().cpu(), weight).double() / correction
            self.rule.observe(Gradient(name, step, mean, magnitude, received))


def _own_group(world: World) -> Any:
    """Gloo between the hosts, whichever framework and backend the trainer uses."""
    name = world.gather(uuid.uuid4().hex)[0]
    store = dist.PrefixStore(name, world.store)
    return dist.ProcessGroupGloo(store, world.rank, world.size, PATIENCE)


def _as_matrix(gradient: Tensor, weight: nn.Parameter) -> Tensor:
    """The values in the order of the weight's memory, with as many rows as its first axis has."""
    axes = sorted(range(weight.dim()), key=weight.stride, reverse=True)
    return gradient.permute(axes).reshape(len(weight) if axes else 1, -1)
