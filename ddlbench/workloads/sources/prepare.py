"""From an entry of `datasets` to its description, and to the files that jobs read.

A finished study is prepared again each time that it is run. This module therefore imports NumPy,
Pillow and torch only when it has data to read.
"""

from dataclasses import replace
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.sources import formats, published, store
from ddlbench.workloads.sources.contents import Contents
from ddlbench.workloads.sources.synthetic import has_jpeg_pool, synthetic_like


def prepare(entry: str, synthetic: str | None, data_dir: Path, study: Path | None) -> Data:
    """Describe a dataset, and store it in the study folder unless that has been done.

    `entry` is a published dataset's name, a path, or a dataset factory. `synthetic` is "noise" for
    random tensors in the dataset's shape, "jpeg" for random image files, or None for real data.
    Without a study folder, nothing is downloaded or written.
    """
    try:
        if synthetic:
            return _synthetic(entry, synthetic, data_dir, study)
        return _real(entry, data_dir, study)
    except OSError as error:
        raise InputError(f"{error.filename or entry}: {error.strerror or error}") from None


def _real(entry: str, data_dir: Path, study: Path | None) -> Data:
    if entry == "mnist-5k":
        return store.once(study, key=[entry], read=_read_mnist_5k, as_published=DATASETS[entry])
    if entry in DATASETS:
        return _published(entry, data_dir, study)
    if Path(entry).exists():
        return _from_path(entry, Path(entry), study)

    from ddlbench.workloads.sources import factory

    return factory.describe(entry)


def _published(name: str, data_dir: Path, study: Path | None) -> Data:
    if path := published.find(name, data_dir):
        return _from_path(name, path, study)
    target = data_dir / name
    if name not in published.DOWNLOADS:
        parts = (
            "train and valid texts" if DATASETS[name].kind == "tokens" else "train and val folders"
        )
        raise InputError(
            f"{name} is not in {data_dir}. Put its {parts} in {target}, "
            "name another data_dir, or set synthetic: true"
        )
    if study is None:
        return replace(DATASETS[name], notes=[f"will be downloaded to {target}"])

    from ddlbench.workloads.sources.download import download

    download(name, target)
    return _from_path(name, target, study)


def _from_path(entry: str, path: Path, study: Path | None) -> Data:
    as_published = DATASETS.get(entry)
    # Taking the signature of a large folder is slow, and only storing needs it.
    key = [entry, store.signature(formats.extent(path))] if study else []
    return store.once(
        study, key=key, read=lambda: formats.read(path, as_published), as_published=as_published
    )


def _read_mnist_5k() -> Contents:
    from ddlbench.workloads.sources import mnist5k

    return mnist5k.read()


def _synthetic(entry: str, kind: str, data_dir: Path, study: Path | None) -> Data:
    original = DATASETS.get(entry) or _real(entry, data_dir, study=None)
    data = synthetic_like(original, kind)
    if kind != "jpeg" or study is None:
        return data

    key = [records.plain(data), str(data_dir)]
    stored = store.load(study, key)
    # The image files are outside the study folder, so they may have gone since it was prepared.
    if stored and has_jpeg_pool(data, data_dir):
        return stored

    from ddlbench.workloads.sources import jpegpool

    pool = jpegpool.make(data, data_dir)
    return stored or store.save(study, key, pool, data)
