"""Noise in the shape of a dataset."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.core.records import digest
from ddlbench.workloads.sources.classfolders import Files, Split
from ddlbench.workloads.sources.tree import Folder

POOL_FILES = 256


def noise(like: Data, kind: str) -> Data:
    """`kind` is noise, for tensors, or jpeg, for files that have to be decoded."""
    if like.kind == "factory":
        raise InputError("synthetic cannot stand in for a dataset factory; have it return noise")
    if kind == "jpeg" and (
        like.mean is None or len(like.shape) != 3 or like.shape[0] not in (1, 3)
    ):
        raise InputError("synthetic: jpeg needs a dataset of grey or colour images")
    return replace(
        like,
        kind="files" if kind == "jpeg" else "tokens" if like.kind == "tokens" else "noise",
        fingerprint=digest([kind, like.shape, like.classes, like.train]),
        augment=like.augment if kind == "jpeg" else "none",
        location=None,
        source=None,
        notes=[],
    )


def jpeg_pool(data: Data, data_dir: Path) -> Files:
    """The samples are the files of a small pool, over and over, each time with another label."""
    folder = data_dir / "synthetic" / "x".join(map(str, data.shape))
    names = [f"{index:03}.jpg" for index in range(POOL_FILES)]
    generator = np.random.default_rng(0)
    labels = generator.integers(data.classes, size=data.train)
    if not all((folder / name).is_file() for name in names):
        folder.mkdir(parents=True, exist_ok=True)
        drafts = Path(tempfile.mkdtemp(prefix=".", dir=folder))
        channels, height, width = data.shape
        for name in names:
            pixels = generator.integers(256, size=(height, width, channels), dtype=np.uint8)
            Image.fromarray(pixels if channels == 3 else pixels[..., 0]).save(drafts / name)
            (drafts / name).replace(folder / name)
        shutil.rmtree(drafts)
    tree = Folder(folder)
    return Files(tree, {"train": Split(names, labels, np.array([*map(tree.place, names)]))}, data)
