"""Keeps torchgpipe's threads alive from one batch to the next.

torchgpipe starts a thread for each device in every forward pass. cuDNN's algorithms are remembered
per thread, so with autotuning every step would search for them all over again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from queue import Queue
from typing import NamedTuple

import torch
from torchgpipe import pipeline, worker
from torchgpipe.stream import CPUStream


class _Thread(NamedTuple):
    tasks: Queue
    results: Queue


def keep_alive() -> None:
    pipeline.spawn_workers = _lend_threads


@contextmanager
def _lend_threads(devices: list[torch.device]) -> Iterator[tuple[list[Queue], list[Queue]]]:
    """It takes the place of torchgpipe's `spawn_workers`, and runs that module's own loop."""
    threads = [_thread_of(device) for device in devices]
    _call_in_each(threads, partial(torch.set_grad_enabled, torch.is_grad_enabled()))
    yield [thread.tasks for thread in threads], [thread.results for thread in threads]
    # A thread holds on to the tensors of its last task.
    _call_in_each(threads, lambda: None)


@cache
def _thread_of(device: torch.device) -> _Thread:
    thread = _Thread(tasks=Queue(), results=Queue())
    arguments = (thread.tasks, thread.results, device, torch.is_grad_enabled())
    threading.Thread(target=worker.worker, args=arguments, daemon=True).start()
    return thread


def _call_in_each(threads: list[_Thread], function: Callable[[], object]) -> None:
    for thread in threads:
        thread.tasks.put(worker.Task(CPUStream, compute=function, finalize=None))
    for thread in threads:
        thread.results.get()
