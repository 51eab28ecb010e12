"""What a pipeline's stages do with their time, measured without making a GPU wait."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def now(*devices: torch.device) -> float:
    """The time, once these devices have done the work that they were given.

    Only the compute stream is waited for: the whole device would wait for receives posted ahead.
    """
    for device in devices:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()


def mark(device: torch.device) -> Any:
    """A moment in the device's own work: on a GPU an event, which is read only later."""
    if device.type == "cpu":
        return time.perf_counter()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def between(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000


class Meter:
    def __init__(self, keep_spans: bool = False) -> None:
        self.busy_seconds: dict[int, float] = defaultdict(float)  # by stage
        self.sent_bytes: dict[int, int] = defaultdict(int)
        self.peak_bytes: dict[torch.device, int] = defaultdict(int)  # of each GPU
        #: For a traced run: stage, kind, micro-batch, device, and the marks of its start and end.
        self.spans: list[tuple[int, str, int, torch.device, Any, Any]] = []
        self._keep_spans = keep_spans
        self._unread: deque[tuple[int, Any, Any]] = deque()

    @contextmanager
    def span(self, stage: int, kind: str, index: int, device: torch.device) -> Iterator[None]:
        start = mark(device)
        yield
        self.add(stage, kind, index, device, start)

    def add(self, stage: int, kind: str, index: int, device: torch.device, start: Any) -> None:
        """Work that began at `start` has just ended. Any thread may say so."""
        end = mark(device)
        self._unread.append((stage, start, end))
        if self._keep_spans:
            self.spans.append((stage, kind, index, device, start, end))

    def collect(self) -> None:
        """Add up the work that the device has finished."""
        while self._unread and (isinstance(end := self._unread[0][2], float) or end.query()):
            stage, start, end = self._unread.popleft()
            self.busy_seconds[stage] += between(start, end)

    def note_peaks(self, gpus: list[torch.device]) -> None:
        for gpu in gpus:
            self.peak_bytes[gpu] = max(self.peak_bytes[gpu], torch.cuda.max_memory_allocated(gpu))

    def restart(self) -> None:
        for counts in (self._unread, self.busy_seconds, self.sent_bytes, self.peak_bytes):
            counts.clear()
