"""Notices whatever makes the host wait for a CUDA device while ddlbench's clock is running.

It rests on torch's own detection, so it works on a real GPU as it does on the stand-in.
"""

import traceback
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

from ddlbench.worker.clock import Clock

_TORCH = Path(torch.__file__).parent
_STAND_IN = Path(__file__).parents[1] / "cuda_stand_in"
#: torch's detection does not cover these.
_EXPLICIT_WAITS = (
    (torch.cuda, "synchronize"),
    (torch.accelerator, "synchronize"),
    (torch.cuda.Event, "synchronize"),
)


class WindowWatch(ExitStack):
    """Run some training inside this context. Afterwards, `waits` should be empty."""

    def __enter__(self):
        super().__enter__()
        #: The callers of each wait in the timed window, as "inner.py:function < outer.py:function".
        self.waits = set()
        #: How often the clock was started, so that a test can tell that it watched something.
        self.starts = 0
        self._clock = None
        self._watch_clock()
        self._watch_waits()
        return self

    @property
    def is_running(self):
        """Whether the clock is running. Time to target includes the warm-up."""
        return self._clock is not None

    @property
    def is_timing(self):
        """Whether it is running, and the warm-up is over."""
        return self.is_running and self._clock._warm_since is not None

    def _watch_clock(self):
        start, stop = Clock.start, Clock.stop

        def watched_start(clock):
            start(clock)
            self._clock = clock
            self.starts += 1

        def watched_stop(clock):
            self._clock = None
            stop(clock)

        self.enter_context(mock.patch.multiple(Clock, start=watched_start, stop=watched_stop))

    def _watch_waits(self):
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("always", message="called a synchronizing CUDA operation")
        warnings.filterwarnings("ignore", message="Synchronization debug mode")
        show = warnings.showwarning

        def on_warning(message, *details):
            if "called a synchronizing CUDA operation" in str(message):
                self._note_wait()
            else:
                show(message, *details)

        warnings.showwarning = on_warning
        torch.cuda.set_sync_debug_mode("warn")
        self.callback(torch.cuda.set_sync_debug_mode, "default")
        for owner, name in _EXPLICIT_WAITS:
            self.enter_context(mock.patch.object(owner, name, self._noting(getattr(owner, name))))

    def _noting(self, wait):
        def noted_wait(*arguments, **options):
            self._note_wait()
            return wait(*arguments, **options)

        return noted_wait

    def _note_wait(self):
        if self.is_timing:
            self.waits.add(callers())


def callers():
    """The two innermost functions that belong neither to torch nor to the machinery here."""
    names = []
    for frame in traceback.extract_stack():
        path = Path(frame.filename)
        is_machinery = path.name in ("warnings.py", "window_watch.py") or path.parent == _STAND_IN
        if not is_machinery and not path.is_relative_to(_TORCH):
            names.append(f"{path.name}:{frame.name}")
    return " < ".join(reversed(names[-2:]))
