"""Adds to the watch on the timed window what only the stand-in can tell."""

import ctypes
import os
from unittest import mock

from device.window_watch import WindowWatch, callers

from cuda_stand_in import kernels, nccl
from cuda_stand_in.memory import runtime


class Watch(WindowWatch):
    def __enter__(self):
        super().__enter__()
        self._connections = []
        self._faults = set()
        self.enter_context(mock.patch.object(nccl, "on_first_use", self._on_first_use))
        self.enter_context(mock.patch.object(kernels, "on_search", self._on_search))
        os.register_at_fork(before=self._on_fork)
        return self

    def _watch_waits(self):
        """The runtime sees every wait, also those in C++ whose warnings never reach Python."""
        self._callback = ctypes.CFUNCTYPE(None)(self._note_wait)
        on_wait = ctypes.c_void_p.in_dll(runtime, "on_wait")
        on_wait.value = ctypes.cast(self._callback, ctypes.c_void_p).value
        self.callback(setattr, on_wait, "value", None)

    def findings(self):
        faults = self._faults | {f"waited in {place}" for place in self.waits}
        return {"faults": sorted(faults), "starts": self.starts, "connections": self._connections}

    def _on_first_use(self, what):
        self._connections.append(what)
        if self.is_running:
            self._faults.add(f"connected {what} on the clock")

    def _on_search(self):
        if self.is_timing:
            self._faults.add("searched for a convolution's algorithm")

    def _on_fork(self):
        if self._connections:
            self._faults.add(f"forked after NCCL had started, in {callers()}")
