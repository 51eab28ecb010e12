"""Synthetic data, in the shape of a real dataset. Jobs generate its samples themselves."""

from dataclasses import replace
from pathlib import Path

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.core.records import digest

#: Synthetic JPEG data is read from this pool of files, which jpegpool.py writes.
JPEG_POOL_NAMES = [f"{number:03}.jpg" for number in range(256)]


def synthetic_like(original: Data, kind: str) -> Data:
    """`kind` is "noise" for random tensors, or "jpeg" for random files that have to be decoded."""
    if original.kind == "factory":
        raise InputError(
            "synthetic cannot stand in for a dataset factory; have the factory return random data"
        )
    form: list[object] = [kind, original.shape, original.classes, original.train]
    if original.label_shape or original.vocabulary:
        form += [original.label_shape, original.metric, original.vocabulary]
    data = replace(
        original,
        fingerprint=digest(form),
        location=None,
        source=None,
        notes=[],
    )
    if kind == "jpeg":
        if not original.is_pixels or original.shape[0] not in (1, 3):
            raise InputError("synthetic: jpeg needs a dataset of grey or colour images")
        return replace(data, kind="files")
    return replace(data, kind="tokens" if original.kind == "tokens" else "noise", augment="none")


def jpeg_pool_folder(data: Data, data_dir: Path) -> Path:
    return data_dir / "synthetic" / "x".join(map(str, data.shape))


def has_jpeg_pool(data: Data, data_dir: Path) -> bool:
    folder = jpeg_pool_folder(data, data_dir)
    return all((folder / name).is_file() for name in JPEG_POOL_NAMES)
