"""Watching the batches that a script takes from torch's DataLoader.

script_samples.py works out which of them each step has trained on.
"""

import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ddlbench.worker.script_samples import Fetch, Pass

#: The attribute in which a DataLoader's iterator holds its `_Reading`.
_READING = "_ddlbench_reading"


class _Reading:
    """What is known of one pass while its iterator lives."""

    def __init__(self, iterator: Any) -> None:
        dataset, sampler = iterator._dataset, iterator._index_sampler
        self.is_stream = isinstance(dataset, IterableDataset)
        self.loader_makes_batches = iterator._auto_collation
        self.has_samples_first = iterator._collate_fn is default_collate
        #: The indices that were drawn for batches which have not yet been handed out.
        self.indices: deque[Any] = deque()
        self.record = Pass(
            dataset=id(dataset),
            dataset_length=_length(dataset),
            batches=None if self.is_stream else _length(sampler),
            sampler_length=None if self.is_stream else _length(getattr(sampler, "sampler", None)),
        )

    def samples_in(self, batch: Any, indices: Any) -> int | None:
        """The indices are exact whatever the batch's layout, so they count wherever they can."""
        if not self.is_stream and (self.loader_makes_batches or isinstance(indices, list)):
            return _length(indices)
        first_dimension = _first_dimension(batch)
        if not self.loader_makes_batches:
            self.record.is_counted_by_shape = True
            return first_dimension
        # A stream's last batch may be short, which only its shape shows.
        full = _length(indices)
        self.has_samples_first |= first_dimension == full
        if self.has_samples_first and first_dimension and full:
            return min(first_dimension, full)
        return full


class LoaderWatch:
    def __init__(self, steps_so_far: Callable[[], int], total_steps: int) -> None:
        self.fetches: list[Fetch] = []
        self._steps_so_far = steps_so_far
        self._total_steps = total_steps
        #: The indices and the contents of the run's last batches.
        self._last_batches: deque[tuple[Any, Any]] = deque(maxlen=2)
        self._thread = threading.local()

    def install(self) -> None:
        iterator_class: Any = _BaseDataLoaderIter
        reset, next_index = iterator_class._reset, iterator_class._next_index
        next_batch = iterator_class.__next__

        def watched_reset(iterator: Any, *args: Any, **kwargs: Any) -> None:
            """With persistent workers, one iterator makes every pass."""
            vars(iterator).pop(_READING, None)
            reset(iterator, *args, **kwargs)

        def watched_next_index(iterator: Any) -> Any:
            reading = _reading_of(iterator)
            reading.indices.append(indices := next_index(iterator))
            return indices

        def watched_next(iterator: Any) -> Any:
            if getattr(self._thread, "is_fetching", False):
                return next_batch(iterator)  # This loader only feeds another loader's dataset.
            self._thread.is_fetching = True
            try:
                batch = next_batch(iterator)
            except StopIteration:
                _reading_of(iterator).record.is_exhausted = True
                raise
            finally:
                self._thread.is_fetching = False
            self._note(_reading_of(iterator), batch)
            return batch

        iterator_class._reset = watched_reset
        iterator_class._next_index = watched_next_index
        iterator_class.__next__ = watched_next

    def _note(self, reading: _Reading, batch: Any) -> None:
        indices = reading.indices.popleft() if reading.indices else None
        step = self._steps_so_far() + 1
        self.fetches.append(
            Fetch(
                source=reading.record,
                step=step,
                samples=reading.samples_in(batch, indices),
                has_gradients=torch.is_grad_enabled(),
                is_in_background=threading.current_thread() is not threading.main_thread(),
            )
        )
        # A wrapper that reads ahead may fetch nothing during an epoch's last steps.
        if step > self._total_steps - 4:
            self._last_batches.append((None if reading.is_stream else indices, batch))

    def signature(self) -> str | None:
        """Ranks that train on the same batches have the same signature. None means unknown."""
        batches = list(self._last_batches)
        contents = [_digest(batch) for _, batch in batches]
        indices = [repr(indices) for indices, _ in batches if indices is not None]
        # A stream of constant values looks the same on every rank, whatever it stands for.
        if not contents or None in contents or (not indices and len(set(contents)) < 2):
            return None
        return hashlib.sha256(repr([indices, contents]).encode()).hexdigest()


def _reading_of(iterator: Any) -> _Reading:
    if _READING not in vars(iterator):
        setattr(iterator, _READING, _Reading(iterator))
    return getattr(iterator, _READING)


def _length(value: object) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except Exception:  # Wrappers raise all kinds of errors if what they wrap has no length.
        return None


def _tensors(batch: object) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(item)


def _first_dimension(batch: object) -> int | None:
    """It is None unless all the batch's tensors agree in it. A scalar belongs to one sample."""
    sizes = {
        tensor.size(0) if tensor.ndim else None
        for tensor in _tensors(batch)
        if not tensor.is_nested
    }
    return sizes.pop() if len(sizes) == 1 else None


def _digest(batch: object) -> str | None:
    dense = [it for it in _tensors(batch) if it.layout is torch.strided and not it.is_nested]
    digest = hashlib.sha256()
    for tensor in dense:
        values = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        digest.update(values.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest() if dense else None
