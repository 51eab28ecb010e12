"""Images in a folder for each class: train/cat/1.jpg, val/cat/2.jpg."""

import hashlib
import math
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads import images, samples
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.sources.arrays import Arrays
from ddlbench.workloads.sources.tree import Folder

TRAIN = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "test", "testing")  # in order of preference
_SPLIT = re.compile(rf"(?:^|/)({'|'.join(TRAIN + HELD_OUT)})/", re.IGNORECASE)
#: A set no larger than this has every file opened while it is prepared; otherwise, a sample.
CHECKED_BYTES = 2**28
SAMPLED_FILES = 256


@dataclass
class Split:
    names: list[str]
    labels: np.ndarray
    places: np.ndarray  # offset and size of each file


@dataclass
class Files:
    """Too large to hold: a job decodes the files as it goes, from this index."""

    tree: Folder
    splits: dict[str, Split]
    data: Data

    def describe(self) -> Data:
        return self.data

    def save(self, prepared: Path) -> str:
        """Gives where the files are to be read from."""
        for key, split in self.splits.items():
            names = [os.fsencode(name) for name in split.names]
            edges = np.cumsum([0, *map(len, names)])
            arrays = {
                "names": np.frombuffer(b"".join(names), np.uint8),
                "index": np.column_stack([edges[:-1], edges[1:], split.places]),
                "y": split.labels.astype(np.int32),
            }
            for name, array in arrays.items():
                np.save(prepared / f"{name}_{key}.npy", array)
        return str(self.tree.for_random_access(prepared))


def read(tree: Folder, published: Data | None) -> Arrays | Files:
    splits, classes, notes = _index(tree)
    names = [name for split in splits.values() for name in split.names]
    sizes = np.concatenate([split.places[:, 1] for split in splits.values()])
    if not sizes.all():
        raise InputError(f"{tree.describe(names[sizes.argmin()])} is empty; replace or remove it")
    whole = sizes.sum() <= CHECKED_BYTES
    examined = names if whole else names[:: math.ceil(len(names) / SAMPLED_FILES)]
    forms, contents = _examine(tree, examined)
    if published:
        shape, augment = published.shape, published.augment
    else:
        shape, augment = _choose_shape(forms)
    if augment != "resized_crop" and {form[1:] for form in forms} != {tuple(shape[1:])}:
        notes.append(f"images of other sizes are resized to {shape[1]}x{shape[2]}")
    if augment != "resized_crop" and len(names) * math.prod(shape) <= samples.IN_MEMORY_BYTES:
        x = np.empty((len(names), *shape), np.uint8)
        rows = {name: row for row, name in enumerate(names)}
        for name, content in tree.read(names):
            x[rows[name]] = images.pixels(content, tree.describe(name), shape, augment)
        train, test = splits["train"].labels, splits["test"].labels
        return Arrays(x[: len(train)], train, x[len(train) :], test, notes)
    labels = np.concatenate([split.labels for split in splits.values()])
    fingerprint = hashlib.sha256(contents + sizes.tobytes() + labels.tobytes()).hexdigest()[:12]
    like = DATASETS["imagenet" if shape[0] == 3 else "mnist"]
    data = replace(
        like,
        kind="files",
        shape=shape,
        classes=classes,
        train=len(splits["train"].names),
        held_out=len(splits["test"].names),
        fingerprint=fingerprint,
        recipe={"resized_crop": "imagenet", "crop": "cifar10", "none": "plain"}[augment],
        augment=augment,
        notes=notes,
    )
    return Files(tree, splits, data)


def _index(tree: Folder) -> tuple[dict[str, Split], int, list[str]]:
    # The split's folder: its class folders: their images. "" holds images that are in no class.
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in tree.names:
        if name.lower().endswith(images.SUFFIXES) and (match := _SPLIT.search(name)):
            label, slash, _ = name[match.end() :].partition("/")
            found[name[: match.end() - 1]][label if slash else ""].append(name)

    def named(words: tuple[str, ...]) -> list[str]:
        return [f for word in words for f in found if f.rpartition("/")[2].lower() == word]

    if not named(TRAIN):
        forms = "class folders under train/ and val/, IDX files or CIFAR batches"
        raise InputError(f"{tree.path} holds no dataset; expected {forms}")
    train, *others = named(TRAIN)
    if others:
        raise InputError(f"{tree.path} holds several datasets ({train}, {others[0]}); name one")
    siblings = [f for f in named(HELD_OUT) if Path(f).parent == Path(train).parent]
    if not siblings:
        raise InputError(f"{tree.describe(train)} has no val, valid or test folder beside it")
    test, notes = siblings[0], []
    if len(siblings) > 1:
        notes.append(f"{test} is held out; {', '.join(siblings[1:])} is not used")
    for folder in (train, test):
        loose = found[folder].pop("", [])
        if len(loose) > sum(map(len, found[folder].values())):
            raise InputError(f"{tree.describe(folder)} is flat; put its images in class folders")
        if loose:
            notes.append(f"{len(loose)} images directly in {folder} have no class and are not used")
    classes = sorted(found[train])
    if odd := sorted(set(classes) ^ set(found[test])):
        has, lacks = (train, test) if odd[0] in classes else (test, train)
        raise InputError(
            f'classes differ: "{odd[0]}" is in {tree.describe(has)} but not in {lacks}'
        )
    if len(classes) < 2:
        raise InputError(f"{tree.describe(train)} has only one class folder")
    splits = {}
    for key, folder in (("train", train), ("test", test)):
        names = [name for label in classes for name in sorted(found[folder][label])]
        labels = np.repeat(range(len(classes)), [len(found[folder][label]) for label in classes])
        splits[key] = Split(names, labels, np.array([tree.place(name) for name in names]))
    return splits, len(classes), notes


def _examine(tree: Folder, names: list[str]) -> tuple[Counter[tuple[int, int, int]], bytes]:
    """Decode these files: how many have each (channels, height, width), and a digest of them."""
    forms: Counter[tuple[int, int, int]] = Counter()
    digests = {}
    for name, content in tree.read(names):
        with images.opened(content, tree.describe(name)) as image:
            image.load()
            forms[1 if images.is_grey(image) else 3, image.height, image.width] += 1
        digests[name] = hashlib.sha256(content).digest()
    return forms, b"".join(digests[name] for name in names)


def _choose_shape(forms: Counter[tuple[int, int, int]]) -> tuple[list[int], str]:
    """Small images keep their commonest size; large ones are treated as ImageNet's are."""
    sides = [min(height, width) for _, height, width in forms.elements()]
    if np.median(sides) >= 224:
        return [3, 224, 224], "resized_crop"
    sizes = Counter(form[1:] for form in forms.elements())
    height, width = max(sizes, key=lambda size: (sizes[size], size))
    if sizes[height, width] < len(sides) / 2:  # no size is typical
        height = width = int(np.median(sides))
    channels = max(form[0] for form in forms)
    return [channels, height, width], "crop" if channels == 3 else "none"
