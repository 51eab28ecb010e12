"""What a user's dataset factory returns, and how its samples are put together into batches."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cache, cached_property
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddlbench.core.data import Code
from ddlbench.core.errors import InputError, unknown
from ddlbench.workloads import faults, nested, usercode

#: A sample that is one dict has its labels under the first of these keys that it has.
LABEL_KEYS = ("labels", "label")
_SAMPLE_FORMS = (
    "(inputs, label), where the inputs are a tensor, a tuple or a dict, or one dict with `labels`"
)
_NEEDS_COLLATE = "return a dict with a `collate` function that pads them"
#: Batches of these two sizes show which parts of a collated batch hold the samples.
_PROBE_SIZES = (3, 4)


@dataclass(frozen=True)
class Parts:
    """Micro-batches that were collated one by one, because a collated batch cannot be sliced."""

    values: list[Any]
    sizes: list[int]


@dataclass(frozen=True)
class OwnData:
    """The result of a dataset factory. None stands for the default."""

    train: Any
    held_out: Any
    loss: Callable[..., Any] | None = None
    metric: Callable[..., Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None

    def batch(self, samples: list[Any]) -> tuple[Any, Any]:
        """The inputs and the labels of these samples. The inputs of a dict keep its labels."""
        if self.collate is None:
            inputs, labels = inputs_and_labels(_stack(samples))
            return inputs, nested.map_tensors(_as_label, labels)
        return inputs_and_labels(_marked(self.collate(samples), *self._probes))

    @cached_property
    def can_be_sliced(self) -> bool:
        """Whether a collated batch has its samples along the first axis of everything in it."""
        return self.collate is None or _is_batch_first(*self._probes)

    @cached_property
    def _probes(self) -> list[Any]:
        assert self.collate is not None
        with keeping_random_state():
            return [
                self.collate([sample(self.train, 0, seed=0) for _ in range(size)])
                for size in _PROBE_SIZES
            ]


def own_data(code: Code | None) -> OwnData:
    """The result of a user's dataset factory, which is called only once in each process."""
    assert code is not None, "only a dataset factory has data of its own"
    return _call_factory(usercode.load(code), usercode.short_name(code))


@cache
def _call_factory(factory: Callable[[], Any], name: str) -> OwnData:
    with keeping_random_state(), faults.reporting(name, InputError):
        seed_everything(0)  # A random split must come out the same on every rank.
        returned = factory()
    if isinstance(returned, tuple | list) and 2 <= len(returned) <= 4:
        return OwnData(*returned)
    if not isinstance(returned, Mapping):
        raise InputError(
            f"{name} must return (train, held_out), then a loss and a metric if any, or a dict"
        )
    keys = [member.name for member in fields(OwnData)]
    for key in returned:
        if key not in keys:
            raise InputError(f"{name}: {unknown('key', str(key), keys)}")
    if "train" not in returned or "held_out" not in returned:
        raise InputError(f"{name} must return a dict that has both `train` and `held_out`")
    return OwnData(**returned)


def sample(dataset: Any, index: int, seed: int) -> Any:
    """It is seeded, so that a user's random transforms do not depend on which rank runs them."""
    seed_everything(seed)
    return dataset[index]


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # This seeds only the CPU's generator, which is far quicker than torch.manual_seed.
    torch.default_generator.manual_seed(seed)


def random_state(device: torch.device | None = None) -> tuple[Any, ...]:
    """The state of every generator that a model might draw from, in a form that compares."""
    numpy_state: Any = np.random.get_state()
    _, numpy_keys, numpy_position, *_ = numpy_state
    states = [torch.get_rng_state()]
    if device and device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    torch_states = [state.numpy().tobytes() for state in states]
    return random.getstate(), numpy_keys.tobytes(), numpy_position, *torch_states


@contextmanager
def keeping_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def inputs_and_labels(sample_or_batch: Any) -> tuple[Any, Any]:
    if isinstance(sample_or_batch, Mapping):
        for key in LABEL_KEYS:
            if key in sample_or_batch:
                return dict(sample_or_batch), sample_or_batch[key]
        given = f"a dict of {', '.join(map(str, sample_or_batch))}"
    elif isinstance(sample_or_batch, tuple | list):
        if len(sample_or_batch) == 2:
            return sample_or_batch[0], sample_or_batch[1]
        given = f"{len(sample_or_batch)} values"
    else:
        given = f"a {type(sample_or_batch).__name__}"
    raise InputError(f"samples and batches must be {_SAMPLE_FORMS}, not {given}")


def _as_label(label: Tensor) -> Tensor:
    return label if label.is_floating_point() else label.long()


def _stack(values: Sequence[Any], is_whole_sample: bool = True) -> Any:
    """The default way to collate. Unlike torch's, it takes a list of numbers for a vector."""
    first = values[0]
    if isinstance(first, Mapping):
        _check_keys(values)
        return {key: _stack([value[key] for value in values], False) for key in first}
    if isinstance(first, tuple | list) and (is_whole_sample or not _is_numbers(first)):
        _check_lengths(values)
        return tuple(_stack(field, False) for field in zip(*values, strict=True))
    if first is None:
        return None
    if isinstance(first, str):
        return list(values)
    if not isinstance(first, Tensor | np.ndarray | np.generic | Number | tuple | list):
        kind = type(first).__name__
        raise InputError(f"a sample holds a {kind}; make it a tensor, or return a `collate`")
    tensors = [torch.as_tensor(value) for value in values]
    _check_shapes([tensor.shape for tensor in tensors])
    return torch.stack(tensors)


def joined(pieces: Sequence[Any]) -> Any:
    """Consecutive pieces of a batch as one, as if their samples had been stacked together."""
    first = pieces[0]
    if len(pieces) == 1 or first is None:
        return first
    if isinstance(first, Mapping):
        _check_keys(pieces)
        return {key: joined([piece[key] for piece in pieces]) for key in first}
    if isinstance(first, tuple):
        _check_lengths(pieces)
        return tuple(joined(field) for field in zip(*pieces, strict=True))
    if isinstance(first, list):
        return [value for piece in pieces for value in piece]
    _check_shapes([piece.shape[1:] for piece in pieces])
    return torch.cat(list(pieces))


def _check_keys(samples: Sequence[Mapping]) -> None:
    if any(other.keys() != samples[0].keys() for other in samples):
        raise InputError(f"the samples' keys differ; {_NEEDS_COLLATE}")


def _check_lengths(samples: Sequence[Sequence]) -> None:
    if any(len(other) != len(samples[0]) for other in samples):
        raise InputError(f"the samples' lengths differ; {_NEEDS_COLLATE}")


def _check_shapes(shapes: Sequence[torch.Size]) -> None:
    for other in shapes:
        if other != shapes[0]:
            both = f"{tuple(shapes[0])} and {tuple(other)}"
            raise InputError(f"the samples have the shapes {both}; {_NEEDS_COLLATE}")


def _is_numbers(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_numbers, value))
    return isinstance(value, Number | np.generic)


def _is_per_sample(*probes: Any) -> bool:
    return tuple(map(len, probes)) == _PROBE_SIZES


def _marked(batch: Any, small: Any, large: Any) -> Any:
    """The batch with tuples for fields, and lists for what has a value for each sample."""
    if isinstance(batch, np.ndarray):
        return torch.as_tensor(batch)
    if isinstance(batch, Mapping):
        return {key: _marked(item, small[key], large[key]) for key, item in batch.items()}
    if type(batch) not in (tuple, list):
        return batch
    if _is_per_sample(small, large):
        return list(batch)
    if not len(batch) == len(small) == len(large):
        return batch
    return tuple(map(_marked, batch, small, large))


def _is_batch_first(small: Any, large: Any) -> bool:
    if isinstance(small, Tensor | np.ndarray):
        is_strided = not isinstance(small, Tensor) or small.layout == torch.strided
        has_samples = small.ndim > 0 and _is_per_sample(small, large)
        return is_strided and has_samples and small.shape[1:] == large.shape[1:]
    if isinstance(small, Mapping):
        return all(_is_batch_first(small[key], large[key]) for key in small)
    if type(small) in (tuple, list):
        return _is_per_sample(small, large) or all(map(_is_batch_first, small, large))
    return small is None


def read_share(
    own: OwnData,
    training: bool,
    ids: np.ndarray,
    seeds: np.ndarray,
    microbatches: Sequence[Sequence[int]],
) -> tuple[Any, Any]:
    """A rank's inputs and labels. `microbatches` are its places in the global batch of `ids`.

    A user's `collate` is given the whole global batch, as it is in a serial program. Padding then
    does not depend on the number of workers.
    """
    dataset = own.train if training else own.held_out

    def collated(places: Sequence[int]) -> tuple[Any, Any]:
        return own.batch([sample(dataset, int(ids[place]), int(seeds[place])) for place in places])

    if not own.can_be_sliced:
        batches = [collated(part) if part else (None, None) for part in microbatches]
        sizes = [len(part) for part in microbatches]
        return Parts([it[0] for it in batches], sizes), Parts([it[1] for it in batches], sizes)
    places = [place for part in microbatches for place in part]
    if own.collate:
        return nested.select(collated(range(len(ids))), places)
    # A rank may have no sample in the last held-out batch. It reads one for the shapes.
    return collated(places) if places else nested.select(collated([0]), slice(0))
