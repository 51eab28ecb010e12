"""Image files that have labels, whichever layout they came in.

A small set is decoded once, into arrays. A large one is indexed, and jobs decode it as they go.
"""

import hashlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads import bitdepth, images
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.sources.arrays import LabelledArrays
from ddlbench.workloads.sources.contents import Contents, Request
from ddlbench.workloads.sources.imagefiles import ImageFiles, Split
from ddlbench.workloads.sources.labels import with_labels
from ddlbench.workloads.sources.tree import Folder

#: A set whose pixels take no more than this is decoded while it is prepared.
DECODED_BYTES = 2**30
#: If its files take no more than this, each is opened and checked. Otherwise only some are.
CHECKED_BYTES = 2**28
SAMPLED_FILES = 256

_RECIPE_FOR_AUGMENTATION = {"resized_crop": "imagenet", "crop": "cifar10", "none": "plain"}
#: The paths of one split's images, by class.
ImagesByClass = dict[str, list[str]]


class _ImageShape(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass(frozen=True, kw_only=True)
class _Examination:
    """What decoding the files, or a sample of them, has shown."""

    shapes: list[_ImageShape]
    #: The digests of the files, joined together.
    digests: bytes
    #: That of the 16-bit images, or None if there are no such images.
    scale: bitdepth.Scale | None


def read_by_class(
    tree: Folder, train: ImagesByClass, test: ImagesByClass, request: Request, notes: list[str]
) -> Contents:
    """Classes are numbered in the order of their names. Only those of `train` are used."""
    classes = sorted(train)
    if len(classes) < 2:
        raise InputError(f"{tree.path} has training images of fewer than two classes")
    if not test.keys() & train.keys():
        raise InputError(f"{tree.path} has no held-out image of any class that it trains on")
    if unused := sum(len(names) for label, names in test.items() if label not in train):
        notes = [
            *notes,
            f"{unused:,} held-out images of classes that are not trained on are not used",
        ]
    return read(tree, _split(tree, train, classes), _split(tree, test, classes), request, notes)


def read(tree: Folder, train: Split, test: Split, request: Request, notes: list[str]) -> Contents:
    names = train.names + test.names
    labels = np.concatenate([train.labels, test.labels])
    sizes = np.concatenate([train.sizes, test.sizes])
    examined = _examine(tree, _files_to_examine(tree, names, sizes))
    if request.as_published and request.as_published.is_pixels:
        shape, augment = request.as_published.shape, request.as_published.augment
    else:
        shape, augment = _choose_shape(examined.shapes)
    if labels.ndim > 1:
        # Targets for regression may describe the whole image, so none of it is cropped.
        augment = "none"

    notes = list(notes)
    scale = examined.scale or bitdepth.FULL_SCALE
    if examined.scale:
        notes.append(scale.note)
    # Random crops are taken from the original files, so those cannot be resized beforehand.
    if augment != "resized_crop":
        _, height, width = shape
        if any((each.height, each.width) != (height, width) for each in examined.shapes):
            notes.append(f"images of other sizes are resized to {height}x{width}")
        if len(names) * math.prod(shape) <= DECODED_BYTES:
            x_train, x_test = np.split(_decode(tree, names, shape, scale), [len(train.names)])
            return LabelledArrays(
                x_train=x_train,
                y_train=train.labels,
                x_test=x_test,
                y_test=test.labels,
                notes=notes,
            )

    summary = examined.digests + sizes.tobytes() + labels.tobytes()
    if scale != bitdepth.FULL_SCALE:
        summary += np.array(scale).tobytes()
    # Measuring the pixels' statistics would mean decoding them all, so the usual ones are used.
    similar = DATASETS["imagenet" if shape[0] == 3 else "mnist"]
    data = Data(
        kind="files",
        shape=shape,
        classes=0,
        train=0,
        held_out=0,
        fingerprint=hashlib.sha256(summary).hexdigest()[:12],
        recipe=_RECIPE_FOR_AUGMENTATION[augment],
        augment=augment,
        mean=similar.mean,
        std=similar.std,
        notes=notes,
        bit_depth=scale.bits,
        black_level=scale.black,
    )
    data = with_labels(data, train.labels, test.labels)
    return ImageFiles(tree, {"train": train, "test": test}, data)


def _split(tree: Folder, images_by_class: ImagesByClass, classes: list[str]) -> Split:
    names: list[str] = []
    labels: list[int] = []
    for number, label in enumerate(classes):
        of_this_class = images_by_class.get(label, [])
        names += sorted(of_this_class)
        labels += [number] * len(of_this_class)
    return Split.of(tree, names, np.array(labels))


def _files_to_examine(tree: Folder, names: list[str], sizes: np.ndarray) -> list[str]:
    if sizes.min() == 0:
        raise InputError(f"{tree.describe(names[sizes.argmin()])} is empty; replace or remove it")
    if sizes.sum() <= CHECKED_BYTES:
        return names
    return names[:: math.ceil(len(names) / SAMPLED_FILES)]


def _examine(tree: Folder, names: list[str]) -> _Examination:
    shapes = []
    digests = {}
    counts = np.zeros(bitdepth.VALUES, dtype=np.int64)
    for name, content in tree.read(names):
        where = tree.describe(name)
        with images.opened(content, where) as image:
            is_deep = images.has_sixteen_bits(image)
            image.load()
            channels = 1 if images.is_grey(image) else 3
            shapes.append(_ImageShape(channels, image.height, image.width))
        if is_deep:
            counts += bitdepth.histogram(images.sixteen_bit_values(content, where))
        digests[name] = hashlib.sha256(content).digest()
    return _Examination(
        shapes=shapes,
        digests=b"".join(digests[name] for name in names),
        scale=bitdepth.scale_of(counts) if counts.any() else None,
    )


def _choose_shape(shapes: list[_ImageShape]) -> tuple[list[int], str]:
    """The model's input shape and the augmentation.

    Large images are treated as ImageNet's are. Small ones keep their commonest size.
    """
    median_side = np.median([min(shape.height, shape.width) for shape in shapes])
    if median_side >= 224:
        return [3, 224, 224], "resized_crop"
    counts = Counter((shape.height, shape.width) for shape in shapes)
    height, width = max(counts, key=lambda size: (counts[size], size))
    if counts[height, width] < len(shapes) / 2:
        # No size is typical.
        height = width = int(median_side)
    channels = max(shape.channels for shape in shapes)
    return [channels, height, width], "crop" if channels == 3 else "none"


def _decode(tree: Folder, names: list[str], shape: list[int], scale: bitdepth.Scale) -> np.ndarray:
    pixels = np.empty((len(names), *shape), np.uint8)
    # An archive gives its files in its own order, and a table may list one file several times.
    positions = defaultdict(list)
    for position, name in enumerate(names):
        positions[name].append(position)
    for name, content in tree.read(positions):
        where = tree.describe(name)
        pixels[positions[name]] = images.pixels(content, where, shape, "none", scale=scale)
    return pixels
