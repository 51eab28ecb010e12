"""The stream of batches. A batch is a function of the seed and the step, and of nothing else.

The order and the augmentation are drawn for the whole global batch, and only then does a rank take
its share. So a sample looks the same whichever rank gets it, at any number of workers.
"""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddlbench.core.data import Data
from ddlbench.core.mesh import Share, split
from ddlbench.workloads import nested, userdata
from ddlbench.workloads.copies import arranged, upload
from ddlbench.workloads.crops import crop_and_flip
from ddlbench.workloads.loaders import Loaders, Request
from ddlbench.workloads.samples import DRAWS_PER_SAMPLE, open_split

#: A group has at most this many batches, and at most this many bytes as they are stored.
_GROUP_BATCHES = 16
_GROUP_BYTES = 2**21
#: What the model is called on, and what its output is compared with. Each is a tensor, or for a
#: dataset factory any structure of them. See nested.py.
Inputs = Any
Labels = Any
#: A rank's inputs and labels as they are stored, and the size of their global batch.
StoredBatch = tuple[Inputs | None, Labels | None, int]


@dataclass(frozen=True)
class Batch:
    """One rank's samples of a global batch. What the rank does not need is None."""

    inputs: Inputs | None
    labels: Labels | None
    #: The number of samples in the whole global batch.
    size: int
    lr: float = 0.0
    #: The number of batches, this one included, before the next evaluation or the end.
    until_drain: int = 0

    @property
    def weight(self) -> float:
        """The weight of the whole global batch, in a loss that counts its samples alike."""
        return self.size


class Batches:
    """A rank's share of every batch of the training set or the held-out set, indexed by step."""

    def __init__(
        self, data: Data, study: Path, training: bool, size: int, share: Share, seed: int
    ) -> None:
        self.data = data
        self.study = study
        self.training = training
        self.size = size
        self.share = share
        self.seed = seed
        self.own = userdata.own_data(data.code) if data.kind == "factory" else None
        self.samples = None if self.own else open_split(data, study, training, seed)
        self.count = data.train if training else data.held_out
        # Training drops the last partial batch, but evaluation must see every sample.
        self.per_epoch = self.count // size if training else math.ceil(self.count / size)
        self._places_by_size: dict[int, np.ndarray] = {}
        #: Each of these becomes the first sample of one of an epoch's first training batches.
        self.leading_samples: list[int] = []
        #: Whether the rank makes several batches of small images as one. Otherwise half of the time
        #: goes into calling NumPy, whose code each step drives out of the CPU's caches.
        self.reads_in_groups = False
        self._ordered_epoch = -1
        self._order = np.empty(0, dtype=int)

    def __getitem__(self, step: int) -> StoredBatch:
        return self.piece(step, 0, pieces=1)

    def piece(self, step: int, piece: int, pieces: int) -> StoredBatch:
        """One of the consecutive pieces of this rank's samples, for one loader to read."""
        ids, draws = self._draw(step)
        places = self._places(len(ids))
        if pieces > 1:
            places = places[split(range(len(places)), pieces)[piece]]

        if self.samples is None:
            microbatches = self.share.samples(len(ids)) if pieces == 1 else [places.tolist()]
            return *self._from_factory(ids, draws, microbatches), len(ids)
        return *self._from_samples(ids[places], draws[places]), len(ids)

    def stream(
        self,
        steps: int | Iterable[int],
        devices: list[torch.device],
        loaders: Loaders | int | None,
        dtype: torch.dtype,
        tuned: bool = False,
        channels_last: bool = False,
    ) -> Iterator[Batch]:
        """The first `steps` batches, or those of the steps listed, ready for the model.

        Inputs go to the first device, and labels to the last. Pixels travel as bytes, and are
        normalised on the device. Slow data is read by `loaders`, if there are any. Given a number,
        it forks that many for this stream, which is safe only before NCCL or Horovod has started.
        """
        input_device, label_device = devices[0], devices[-1]
        move: Callable[..., Tensor] = upload if tuned else Tensor.to
        if self.samples and tuned and input_device.type != "cpu" and self.share.inputs:
            self.samples.keep_on(input_device)
        numbers = range(steps) if isinstance(steps, int) else steps
        pinned_for = input_device if tuned and input_device.type == "cuda" else None
        normalisation = [
            move(term, device=input_device) for term in _scale_and_shift(self.data, dtype)
        ]

        to_input_device = partial(move, device=input_device)
        to_label_device = partial(move, device=label_device)

        def as_input(tensor: Tensor) -> Tensor:
            if self.data.image_input:
                tensor = _resized(tensor.to(dtype), self.data.image_input.shape)
            if not normalisation:
                return _floats_as(arranged(tensor, channels_last), dtype)
            scale, shift = normalisation
            return arranged(tensor.to(dtype).mul_(scale).sub_(shift), channels_last)

        def as_batch(pieces: list[StoredBatch]) -> Batch:
            inputs, labels, sizes = zip(*pieces, strict=True)
            inputs = userdata.joined([nested.map_tensors(to_input_device, it) for it in inputs])
            labels = userdata.joined([nested.map_tensors(to_label_device, it) for it in labels])
            return Batch(
                nested.map_tensors(as_input, inputs), nested.floats_as(labels, dtype), sizes[0]
            )

        for pieces in self._read(numbers, loaders, pinned_for):
            yield as_batch(pieces)

    def tokens(self, steps: Iterable[int]) -> int | None:
        """Those in these steps' global batches, without padding. It is None unless this is text."""
        if self.samples is None or not self.data.is_text:
            return None
        return sum(self.samples.tokens(self._ids(step)) for step in steps)

    @property
    def reads_whole_batches(self) -> bool:
        """Whether every rank reads all samples of a global batch, for a user's `collate`."""
        return bool(self.own and self.own.collate and self.own.can_be_sliced)

    def busy_loaders(self, loaders: Loaders) -> int:
        """How many of these can be reading at the same time."""
        return min(loaders.count, loaders.read_ahead * self._pieces(self.size, loaders))

    def _draw(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the whole global batch, and a row of random numbers for each."""
        ids = self._ids(step)
        generator = np.random.default_rng([self.seed, *divmod(step, self.per_epoch), 1])
        return ids, generator.random((len(ids), DRAWS_PER_SAMPLE))

    def _ids(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.per_epoch)
        return self._order_of(epoch)[index * self.size : (index + 1) * self.size]

    def _from_samples(self, ids: np.ndarray, draws: np.ndarray) -> tuple[Inputs, Labels]:
        assert self.samples is not None
        inputs, labels = self.samples.read(ids, draws, self.share.inputs, self.share.labels)
        if inputs is not None and self.training and self.data.augment == "crop":
            inputs = crop_and_flip(inputs, draws)
        return inputs, labels

    def _from_factory(
        self, ids: np.ndarray, draws: np.ndarray, microbatches: Sequence[Sequence[int]]
    ) -> tuple[Inputs, Labels]:
        assert self.own is not None
        share = self.share
        if not share.inputs and not share.labels:
            return None, None
        seeds = draws[:, 0] * 2**32 if self.training else ids
        inputs, labels = userdata.read_share(self.own, self.training, ids, seeds, microbatches)
        return inputs if share.inputs else None, labels if share.labels else None

    def _read(
        self, steps: Iterable[int], loaders: Loaders | int | None, pinned_for: torch.device | None
    ) -> Iterator[list[StoredBatch]]:
        """The pieces of each step's batch."""
        if not self.data.needs_loaders(self.share):
            yield from ([batch] for batch in self._in_groups(steps))
        elif not loaders:
            yield from ([self._without_drawing(step)] for step in steps)
        elif isinstance(loaders, int):
            with Loaders(loaders, self.data.read_ahead(loaders)) as forked:
                yield from self._read(steps, forked, pinned_for)
        else:
            yield from loaders.read(self._requests(steps, loaders), pinned_for)

    def _in_groups(self, steps: Iterable[int]) -> Iterator[StoredBatch]:
        remaining = iter(steps)
        while group := list(islice(remaining, self._group_size())):
            yield from self._group(group) if len(group) > 1 else [self[group[0]]]

    def _group_size(self) -> int:
        """Only pixels are grouped, because normalising gives each batch memory of its own."""
        if not (self.reads_in_groups and self.training and self.data.is_pixels):
            return 1
        sample_bytes = math.prod(self.data.shape) + 8 * math.prod(self.data.label_shape)
        batch_bytes = len(self._places(self.size)) * sample_bytes
        return max(1, min(_GROUP_BYTES // max(batch_bytes, 1), _GROUP_BATCHES))

    def _group(self, steps: list[int]) -> list[StoredBatch]:
        """These steps' training batches, which are read and augmented together."""
        places = self._places(self.size)
        drawn = [self._draw(step) for step in steps]
        inputs, labels = self._from_samples(
            np.concatenate([ids[places] for ids, _ in drawn]),
            np.concatenate([draws[places] for _, draws in drawn]),
        )
        parts = [slice(it * len(places), (it + 1) * len(places)) for it in range(len(steps))]
        return [
            (
                None if inputs is None else inputs[part],
                # A loss may change its labels in place.
                None if labels is None else labels[part].clone(),
                self.size,
            )
            for part in parts
        ]

    def _requests(self, steps: Iterable[int], loaders: Loaders) -> Iterator[list[Request]]:
        """The loaders are older than this object, so each request says how to make it again."""
        arguments = (self.data, self.study, self.training, self.size, self.share, self.seed)
        description = pickle.dumps((arguments, self.leading_samples))
        for step in steps:
            size = min(self.size, self.count - step % self.per_epoch * self.size)
            pieces = self._pieces(size, loaders)
            yield [partial(_in_loader, description, step, it, pieces) for it in range(pieces)]

    def _pieces(self, size: int, loaders: Loaders) -> int:
        """The number of pieces in which these loaders read a global batch of this size."""
        if self.own and self.own.collate:
            return 1  # A user's function has to see the samples together.
        return max(1, min(loaders.pieces, len(self._places(size))))

    def _without_drawing(self, step: int) -> StoredBatch:
        with userdata.keeping_random_state():
            return self[step]

    def _places(self, size: int) -> np.ndarray:
        """Where this rank's samples lie in a global batch of this size."""
        if size not in self._places_by_size:
            places = [place for microbatch in self.share.samples(size) for place in microbatch]
            self._places_by_size[size] = np.array(places, dtype=int)
        return self._places_by_size[size]

    def _order_of(self, epoch: int) -> np.ndarray:
        """The ids of all samples, in the order in which this epoch takes them."""
        if epoch != self._ordered_epoch:
            self._ordered_epoch = epoch
            if self.training:
                self._order = np.random.default_rng([self.seed, epoch]).permutation(self.count)
                starts = range(0, self.count, self.size)
                for start, sample in zip(starts, self.leading_samples, strict=False):
                    self._order[self._order == sample] = self._order[start]
                    self._order[start] = sample
            else:
                self._order = np.arange(self.count)
        return self._order


def _in_loader(description: bytes, step: int, piece: int, pieces: int) -> StoredBatch:
    return _made_again(description).piece(step, piece, pieces)


# A loader keeps the training set and the held-out set open.
@lru_cache(maxsize=2)
def _made_again(description: bytes) -> Batches:
    arguments, leading_samples = pickle.loads(description)
    batches = Batches(*arguments)
    batches.leading_samples = leading_samples
    return batches


def _scale_and_shift(data: Data, dtype: torch.dtype) -> list[Tensor]:
    """A byte times the scale, minus the shift, is normalised. It is empty for other data."""
    form = data.image_input or data
    if form.mean is None or form.std is None:
        return []

    # There is a value for every pixel, because a short innermost axis is slow to broadcast over.
    def for_each_pixel(by_channel: list[float]) -> Tensor:
        other_axes = [1] * (len(form.shape) - 1)
        return torch.tensor(by_channel).view(-1, *other_axes).expand(1, *form.shape)

    mean, std = for_each_pixel(form.mean), for_each_pixel(form.std)
    as_stored = torch.channels_last if data.is_pixels else torch.contiguous_format
    return [term.to(dtype, memory_format=as_stored) for term in (1 / (255 * std), mean / std)]


def _resized(images: Tensor, shape: list[int]) -> Tensor:
    """A grey image is repeated in each of the colours."""
    channels, *size = shape
    if list(images.shape[2:]) != size:
        shrinks = images.shape[2] > size[0]
        images = functional.interpolate(images, size, mode="bilinear", antialias=shrinks)
    return images if images.shape[1] == channels else images.repeat(1, channels, 1, 1)


def _floats_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
