"""What the tests of data formats share: writing small files, and reading them as a job does."""

import io
import tarfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ddlbench.core.data import Data
from ddlbench.core.mesh import Share
from ddlbench.workloads.batches import Batches
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.samples import DRAWS_PER_SAMPLE
from ddlbench.workloads.sources.prepare import prepare


class Seen(NamedTuple):
    """A dataset's description, and one split's samples in their stored order."""

    data: Data
    x: np.ndarray
    y: np.ndarray

    @property
    def notes(self):
        return "\n".join(self.data.notes)

    @property
    def greys(self):
        """The brightness of each image."""
        return self.x.mean(axis=(1, 2, 3)).round().astype(int).tolist()


def read(folder, entry, *, training=False, columns=None, objective=None):
    """`entry` is a path within the folder, or the name of a dataset that is there."""
    name = entry if entry in DATASETS else str(folder / entry)
    data = prepare(name, None, folder, folder / "study", columns, objective)
    return seen(data, folder / "study", training)


def seen(data, study, training=False):
    count = data.train if training else data.held_out
    samples = Batches(data, study, training, count, Share(), 0).samples
    draws = np.random.default_rng(0).random((count, DRAWS_PER_SAMPLE))
    x, y = samples.read(np.arange(count), draws, True, True)
    return Seen(data, x.numpy(), y.numpy())


def encoded(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def grey(level, kind="PNG", side=12):
    """A colour image of one brightness, by which a test can tell it from the others."""
    return encoded(np.full((side, side, 3), level, np.uint8), kind)


def tar_of(files, mode="w"):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def zip_of(files, method=zipfile.ZIP_DEFLATED):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", method) as packed:
        for name, content in files.items():
            packed.writestr(name, content)
    return archive.getvalue()


def write(folder: Path, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder
