"""The datasets that are known by name: where to get them, and how to recognise them on disk."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.formats import IMAGENET_TRAIN_TAR, PACKED_SUFFIX


@dataclass(frozen=True, kw_only=True)
class Download:
    url: str
    #: The MD5 checksum that the publisher gives, by the name of each file.
    files: dict[str, str]


DOWNLOADS = {
    "mnist": Download(
        url="https://ossci-datasets.s3.amazonaws.com/mnist/",
        files={
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Download(
        url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        files={
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": Download(
        url="https://www.cs.toronto.edu/~kriz/",
        files={"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
}

#: What to ask the user for, if a dataset's files have names of their own.
FILES_TO_FETCH = {"epsilon": "files epsilon_normalized.bz2 and epsilon_normalized.t.bz2"}

#: What a dataset's file or folder may be called, as `_plain_name` gives it. The first is preferred.
_NAMES_ON_DISK = {
    "mnist": ("mnist",),
    "fashion-mnist": ("fashionmnist",),
    "cifar10": ("cifar10", "cifar10batchespy", "cifar10python"),
    "epsilon": ("epsilon", *(f"epsilonnormalized{it}" for it in ("", "bz2", "xz", "gz"))),
    "imagenet": (
        "imagenet",
        "imagenet1k",
        "ilsvrc2012",
        "imagenet1kwds",
        "imagenetobjectlocalizationchallenge",
        "ilsvrc",
    ),
    "wikitext2": ("wikitext2", "wikitext2v1"),
}


def find(name: str, data_dir: Path) -> Path | None:
    """The file or folder in `data_dir` that holds this dataset, if there is one."""
    entries = sorted(data_dir.iterdir()) if data_dir.is_dir() else []
    candidates = []
    for name_on_disk in _NAMES_ON_DISK[name]:
        candidates += [entry for entry in entries if _plain_name(entry) == name_on_disk]
    if entries and _plain_name(data_dir) in _NAMES_ON_DISK[name]:
        # The user has given the dataset's own folder as data_dir.
        candidates.append(data_dir)
    # These are where the official download, and a clone of Hugging Face's repository, leave them.
    if name == "imagenet":
        candidates += data_dir.glob(IMAGENET_TRAIN_TAR)
    if name == "wikitext2":
        candidates += data_dir.glob("wikitext/wikitext-2-v1")
    # A zip archive is often kept beside what was unpacked from it.
    for candidate in sorted(candidates, key=lambda path: path.suffix.lower() == ".zip"):
        if not _is_incomplete(name, candidate):
            return candidate

    # MNIST and Fashion-MNIST have the same file names, so only a folder can tell them apart.
    if name.endswith("mnist") and any("idx3" in entry.name for entry in entries):
        raise InputError(
            f"{data_dir} has loose IDX files; if they are {name}, move them to {data_dir / name}"
        )
    return None


def reconcile(on_disk: Data, as_published: Data) -> Data:
    """Check what was read against the published facts, and give it the published recipe."""
    # A published dataset's recipe has the dataset's name.
    name = as_published.recipe
    if on_disk.shape != as_published.shape:
        raise InputError(
            f"{name} has shape {as_published.shape}, but its files have {on_disk.shape}"
        )
    if on_disk.encoding:
        return on_disk  # Its published counts and its target are those of words.
    notes = list(on_disk.notes)
    if _counts(on_disk) != _counts(as_published):
        notes.append(f"not the published {name}, which has {_counts(as_published)}")
    data = replace(on_disk, recipe=as_published.recipe, notes=notes)
    if on_disk.mean is None:
        # These are not raw pixels, so they are neither normalised nor augmented.
        return data
    return replace(data, augment=as_published.augment, mean=as_published.mean, std=as_published.std)


def _counts(data: Data) -> str:
    return f"{data.train:,} + {data.held_out:,} samples in {data.classes} classes"


def _plain_name(path: Path) -> str:
    """Its name in lower case, without punctuation or an archive's suffix."""
    return re.sub("[^a-z0-9]", "", PACKED_SUFFIX.sub("", path.name).lower())


def _is_incomplete(name: str, path: Path) -> bool:
    """Whether it is an empty folder, or a download that was cut off."""
    present = {entry.name for entry in path.glob("[!.]*")} if path.is_dir() else {path.name}
    to_download = set(DOWNLOADS[name].files) if name in DOWNLOADS else set()
    return not present or present < to_download
