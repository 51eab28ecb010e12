"""Processes that read slow data while the model trains.

They are forked once, as soon as they are made, and then serve both training and evaluation. A rank
makes them before it starts NCCL or Horovod, because neither is safe to fork. A DataLoader would not
do: it has to know its dataset when it forks, and it gives each batch to a single process.
"""

import fcntl
import gc
import math
import multiprocessing
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ddlbench.core.errors import one_line
from ddlbench.workloads import nested

#: A function that reads one piece of a batch. It is pickled on its way to a loader.
Request = Callable[[], Any]
#: With this many requests each, a loader does not stand idle while its last result is taken.
_REQUESTS_PER_LOADER = 2
#: How often a loader checks that its rank is alive.
_WATCH_SECONDS = 0.25


class Loaders:
    def __init__(self, count: int, read_ahead: int, cpus: Iterable[int] = ()) -> None:
        """Fork `count` processes, which run on `cpus` if any are given.

        However many they are, they read at most `read_ahead` batches before those are asked for.
        """
        self.count = count
        self.read_ahead = read_ahead
        #: It takes this many pieces of each batch to keep all of the loaders busy.
        self.pieces = math.ceil(_REQUESTS_PER_LOADER * count / read_ahead)
        # Forked processes share the rank's imports and a user's dataset, which may not pickle.
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
        self._processes = ProcessPoolExecutor(
            count, context, initializer=_become_loader, initargs=(os.getpid(), list(cpus))
        )
        self._pinning_thread = ThreadPoolExecutor(
            1, initializer=torch.set_num_threads, initargs=(1,)
        )
        # The pool forks all of its processes at its first request.
        self.call(os.getpid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """An error has to be reported at once, so then it does not wait for a slow sample."""
        self._processes.shutdown(wait=error_type is None, cancel_futures=True)
        self._pinning_thread.shutdown(wait=error_type is None, cancel_futures=True)

    def call(self, request: Request) -> Any:
        """What the function returns in one of the loaders."""
        return self._processes.submit(request).result()

    def read(
        self, batches: Iterable[list[Request]], pinned_for: torch.device | None = None
    ) -> Iterator[list[Any]]:
        """The pieces of each batch, in order. They are in pinned memory if a GPU is given."""
        started = ([self._start(it, pinned_for) for it in requests] for requests in batches)
        try:
            ahead = deque(islice(started, self.read_ahead))
            while ahead:
                pieces = [_result(future) for future in ahead.popleft()]
                ahead.extend(islice(started, 1))
                yield pieces
        except BrokenProcessPool as error:
            if error.__cause__:  # They are alive, but a result could not be received.
                raise
            raise RuntimeError(
                "a loader process has died; its dataset crashed, or it was killed for its memory"
            ) from None

    def _start(self, request: Request, pinned_for: torch.device | None) -> Future:
        reading = self._processes.submit(_serve, request)
        if pinned_for is None:
            return reading
        return self._pinning_thread.submit(_pinned, reading, pinned_for)


def _result(future: Future) -> Any:
    error = future.exception()
    if error is None or isinstance(error, BrokenProcessPool):
        return future.result()
    # The pool gives the loader's traceback as the cause. A run's reason is the innermost cause,
    # and has to be the error itself.
    if error.__cause__:
        error.add_note(f"In a loader process: {error.__cause__}")
    raise error from None


def _pinned(reading: Future, gpu: torch.device) -> Any:
    torch.cuda.set_device(gpu)  # Otherwise this thread would make a context on the first GPU.
    return nested.map_tensors(Tensor.pin_memory, reading.result())


# These run in a loader.


def _become_loader(rank_process: int, cpus: list[int]) -> None:
    if cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)
    if sys.platform == "linux":
        _reopen_files()
    torch.set_num_threads(1)
    # The rank may have had collection off. Walking through its objects would copy their pages.
    gc.freeze()
    gc.enable()
    threading.Thread(target=_die_with, args=(rank_process,), daemon=True).start()


def _reopen_files() -> None:
    """Give this loader its own offset in each file that a dataset holds open for reading.

    Forked processes share a file's offset, so one loader's seek could move another's read.
    """
    for link in list(Path("/proc/self/fd").iterdir()):
        descriptor = int(link.name)
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if mode == os.O_RDONLY and link.is_file():
                with link.open("rb", buffering=0) as own:
                    own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), descriptor, inheritable=False)


def _die_with(rank_process: int) -> None:
    while os.getppid() == rank_process:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _serve(request: Request) -> Any:
    try:
        return request()
    except Exception as error:
        if _survives_pickling(error):
            raise
        raise RuntimeError(one_line(error)) from error


def _survives_pickling(error: Exception) -> bool:
    """An error whose class has arguments of its own often does not."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return True
