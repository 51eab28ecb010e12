"""Patches for the ranks of test_cuda_path.py. All but the first plant a fault."""

import os
from dataclasses import replace
from unittest import mock

import torch

from ddlbench.implementations.base import Setup
from ddlbench.implementations.world import World
from ddlbench.worker.checkpoint_store import CheckpointStore
from ddlbench.worker.training import Training


def killed_after_a_checkpoint():
    add = CheckpointStore.add

    def add_and_die(store, step, snapshot):
        add(store, step, snapshot)
        if step >= 7:  # The warm-up, which a resumed run replays, is shorter.
            os._exit(1)

    return mock.patch.object(CheckpointStore, "add", add_and_die)


def _after_each_update(action):
    on_update = Training._on_update

    def with_action(training, loss):
        action(loss)
        return on_update(training, loss)

    return mock.patch.object(Training, "_on_update", with_action)


def loss_is_read():
    return _after_each_update(lambda loss: loss.item())


def blocking_upload():
    return _after_each_update(lambda loss: torch.ones(3).to(loss.device))


def device_is_awaited():
    return _after_each_update(lambda loss: torch.cuda.synchronize())


def gradient_is_read():
    """This happens in autograd's own thread."""
    loss = Setup.loss

    def hooked_loss(*arguments):
        value = loss(*arguments)
        value.register_hook(lambda gradient: gradient if gradient.item() else None)
        return value

    return mock.patch.object(Setup, "loss", hooked_loss)


def ddp_logs_its_times():
    """This wait is in torch's C++ code."""
    return mock.patch("ddlbench.implementations.ddp.stop_logging_times", lambda _: None)


def groups_are_not_connected():
    return mock.patch.object(World, "connect", lambda *_: None)


def routes_are_not_connected():
    return mock.patch("ddlbench.implementations.staged.Staged.connect_routes", lambda _: None)


def new_threads_for_each_batch():
    return mock.patch("ddlbench.implementations.gpipe_threads.keep_alive", lambda: None)


def autocast_as_torch_has_it():
    return mock.patch("ddlbench.implementations.recurrent.keep_in_bf16", lambda: None)


def labels_on_the_first_device():
    load = Training._load

    def misplacing(*arguments, **options):
        for batch in load(*arguments, **options):
            yield replace(batch, labels=batch.labels.to("cuda:0"))

    return mock.patch.object(Training, "_load", misplacing)


def momentum_in_another_layout():
    optimizer = Setup.optimizer

    def with_contiguous_state(*arguments, **options):
        made = optimizer(*arguments, **options)
        for state in made.state.values():
            state["momentum_buffer"] = state["momentum_buffer"].contiguous()
        return made

    return mock.patch.object(Setup, "optimizer", with_contiguous_state)


def generators_are_not_restored():
    return mock.patch("torch.cuda.set_rng_state", lambda *_: None)


def forks_after_connecting():
    def fork(_):
        if os.fork() == 0:
            os._exit(0)

    return _after_each_update(fork)
