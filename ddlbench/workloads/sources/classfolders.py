"""Images in a folder for each class, as in train/cat/1.jpg and val/cat/2.jpg.

A small set is decoded once, into arrays. A large one is indexed, and jobs decode it as they go.
"""

import hashlib
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads import images
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.sources.arrays import LabelledArrays
from ddlbench.workloads.sources.contents import HELD_OUT_NAMES, TRAIN_NAMES
from ddlbench.workloads.sources.imagefiles import ImageFiles, Split
from ddlbench.workloads.sources.tree import Folder

#: A set whose pixels take no more than this is decoded while it is prepared.
DECODED_BYTES = 2**30
#: If its files take no more than this, each is opened and checked. Otherwise only some are.
CHECKED_BYTES = 2**28
SAMPLED_FILES = 256

_SPLIT_FOLDER = re.compile(rf"(?:^|/)({'|'.join(TRAIN_NAMES + HELD_OUT_NAMES)})/", re.IGNORECASE)
_RECIPE_FOR_AUGMENTATION = {"resized_crop": "imagenet", "crop": "cifar10", "none": "plain"}
#: The class of the images that lie directly in a split's folder.
_NO_CLASS = ""
#: The paths of one split's images, by class.
_ImagesByClass = dict[str, list[str]]


class _ImageShape(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass(frozen=True, kw_only=True)
class _Listing:
    """What the names and sizes of the files say, before any is opened."""

    train: Split
    test: Split
    classes: int
    notes: list[str]

    @property
    def names(self) -> list[str]:
        return self.train.names + self.test.names

    @property
    def labels(self) -> np.ndarray:
        return np.concatenate([self.train.labels, self.test.labels])

    @property
    def sizes(self) -> np.ndarray:
        return np.concatenate([self.train.sizes, self.test.sizes])


def read(tree: Folder, as_published: Data | None) -> LabelledArrays | ImageFiles | None:
    listing = _list_files(tree)
    if listing is None:
        return None
    shapes, content_digests = _examine(tree, _files_to_examine(tree, listing))
    if as_published:
        shape = as_published.shape
        augment = as_published.augment
    else:
        shape, augment = _choose_shape(shapes)

    notes = list(listing.notes)
    # Random crops are taken from the original files, so those cannot be resized beforehand.
    if augment != "resized_crop":
        _, height, width = shape
        if any((each.height, each.width) != (height, width) for each in shapes):
            notes.append(f"images of other sizes are resized to {height}x{width}")
        if len(listing.names) * math.prod(shape) <= DECODED_BYTES:
            return _decode_all(tree, listing, shape, notes)

    summary = content_digests + listing.sizes.tobytes() + listing.labels.tobytes()
    # Measuring the pixels' statistics would mean decoding them all, so the usual ones are used.
    similar = DATASETS["imagenet" if shape[0] == 3 else "mnist"]
    data = Data(
        kind="files",
        shape=shape,
        classes=listing.classes,
        train=len(listing.train.names),
        held_out=len(listing.test.names),
        fingerprint=hashlib.sha256(summary).hexdigest()[:12],
        recipe=_RECIPE_FOR_AUGMENTATION[augment],
        augment=augment,
        mean=similar.mean,
        std=similar.std,
        notes=notes,
    )
    return ImageFiles(tree, {"train": listing.train, "test": listing.test}, data)


def _list_files(tree: Folder) -> _Listing | None:
    """None if there is no folder of training images."""
    folders = _images_by_split_folder(tree)
    train_folders = _folders_called(TRAIN_NAMES, list(folders))
    if not train_folders:
        return None
    train, *others = train_folders
    if others:
        raise InputError(f"{tree.path} holds several datasets ({train}, {others[0]}); name one")

    siblings = [folder for folder in folders if Path(folder).parent == Path(train).parent]
    held_out_folders = _folders_called(HELD_OUT_NAMES, siblings)
    if not held_out_folders:
        raise InputError(f"{tree.describe(train)} has no val, valid or test folder beside it")
    test, *unused = held_out_folders

    notes = []
    if unused:
        notes.append(f"{test} is held out; {', '.join(unused)} is not used")
    for folder in (train, test):
        unlabelled = len(folders[folder].pop(_NO_CLASS, []))
        labelled = sum(len(names) for names in folders[folder].values())
        if unlabelled > labelled:
            raise InputError(f"{tree.describe(folder)} is flat; put its images in class folders")
        if unlabelled:
            notes.append(f"{unlabelled} images directly in {folder} have no class and are not used")

    _check_classes(tree, folders, train, test)
    return _Listing(
        train=_split(tree, folders[train]),
        test=_split(tree, folders[test]),
        classes=len(folders[train]),
        notes=notes,
    )


def _images_by_split_folder(tree: Folder) -> dict[str, _ImagesByClass]:
    """The keys are the paths of folders such as pets/train and pets/val."""
    folders: dict[str, _ImagesByClass] = defaultdict(lambda: defaultdict(list))
    for name in tree.names:
        if images.has_image_suffix(name) and (match := _SPLIT_FOLDER.search(name)):
            split_folder = name[: match.end() - 1]
            first_part, slash, _ = name[match.end() :].partition("/")
            folders[split_folder][first_part if slash else _NO_CLASS].append(name)
    return folders


def _folders_called(words: tuple[str, ...], folders: list[str]) -> list[str]:
    """The folders whose own name is one of these words, in the order of the words."""
    return [folder for word in words for folder in folders if Path(folder).name.lower() == word]


def _check_classes(tree: Folder, folders: dict[str, _ImagesByClass], train: str, test: str) -> None:
    if unmatched := set(folders[train]) ^ set(folders[test]):
        label = min(unmatched)
        has_it, lacks_it = (train, test) if label in folders[train] else (test, train)
        raise InputError(
            f'classes differ: "{label}" is in {tree.describe(has_it)} but not in {lacks_it}'
        )
    if len(folders[train]) < 2:
        raise InputError(f"{tree.describe(train)} has only one class folder")


def _split(tree: Folder, images_by_class: _ImagesByClass) -> Split:
    """Classes are numbered in the order of their names."""
    names: list[str] = []
    labels: list[int] = []
    for number, label in enumerate(sorted(images_by_class)):
        names += sorted(images_by_class[label])
        labels += [number] * len(images_by_class[label])
    return Split.of(tree, names, np.array(labels))


def _files_to_examine(tree: Folder, listing: _Listing) -> list[str]:
    names = listing.names
    sizes = listing.sizes
    if sizes.min() == 0:
        raise InputError(f"{tree.describe(names[sizes.argmin()])} is empty; replace or remove it")
    if sizes.sum() <= CHECKED_BYTES:
        return names
    return names[:: math.ceil(len(names) / SAMPLED_FILES)]


def _examine(tree: Folder, names: list[str]) -> tuple[list[_ImageShape], bytes]:
    """Decode these files. Return their shapes, and their digests joined together."""
    shapes = []
    digests = {}
    for name, content in tree.read(names):
        with images.opened(content, tree.describe(name)) as image:
            image.load()
            channels = 1 if images.is_grey(image) else 3
            shapes.append(_ImageShape(channels, image.height, image.width))
        digests[name] = hashlib.sha256(content).digest()
    return shapes, b"".join(digests[name] for name in names)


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


def _decode_all(
    tree: Folder, listing: _Listing, shape: list[int], notes: list[str]
) -> LabelledArrays:
    names = listing.names
    pixels = np.empty((len(names), *shape), np.uint8)
    # An archive gives its files in its own order.
    positions = {name: position for position, name in enumerate(names)}
    for name, content in tree.read(names):
        pixels[positions[name]] = images.pixels(content, tree.describe(name), shape, "none")
    train_count = len(listing.train.names)
    return LabelledArrays(
        x_train=pixels[:train_count],
        y_train=listing.train.labels,
        x_test=pixels[train_count:],
        y_test=listing.test.labels,
        notes=notes,
    )
