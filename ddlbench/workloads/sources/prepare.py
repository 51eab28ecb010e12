"""From an entry of `datasets` to its description, and to the files that jobs read.

A finished study is prepared again each time that it is run. This module therefore imports NumPy,
Pillow and torch only when it has data to read.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.data import Data
from ddlbench.core.errors import InputError, MissingData
from ddlbench.workloads.catalog import DATASETS, TOY_TRANSLATION
from ddlbench.workloads.sources import formats, published, store
from ddlbench.workloads.sources.contents import Contents, Request, TextRequest
from ddlbench.workloads.sources.synthetic import has_jpeg_pool, synthetic_like

#: This is raised whenever a reader is corrected, so that study folders prepare their data again.
_READERS_REVISION = 2


def prepare(
    entry: str,
    synthetic: str | None,
    data_dir: Path,
    study: Path | None,
    columns: Mapping[str, str | list[str]] | None = None,
    objective: str | None = None,
    text: TextRequest | None = None,
) -> Data:
    """Describe a dataset, and store it in the study folder unless that has been done.

    `entry` is a published dataset's name, a path, or a dataset factory. `synthetic` is "noise" for
    random tensors in the dataset's shape, "jpeg" for random image files, or None for real data.
    `columns` and `objective` are the study keys. Without a study folder, nothing is downloaded or
    written.
    """
    request = Request(
        as_published=DATASETS.get(entry),
        inputs=_as_list((columns or {}).get("input", [])),
        labels=_as_list((columns or {}).get("label", [])),
        objective=objective,
        text=text or TextRequest(),
    )
    if entry == "tokens" and request.text.objective:
        objective = None  # For a library's model, random tokens can be given any kind of label.
    if request.as_published:
        _check_objective(entry, request.as_published, objective)
    try:
        if synthetic:
            data = _synthetic(entry, synthetic, data_dir, study, request)
        else:
            data = _real(entry, data_dir, study, request)
    except OSError as error:
        raise InputError(f"{error.filename or entry}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(
            f"{entry} is damaged, or too large to prepare in the memory that this process may use"
        ) from None
    _check_objective(entry, data, objective)
    return data


def _as_list(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def _check_objective(entry: str, data: Data, objective: str | None) -> None:
    """Most formats allow only one objective. A dataset factory brings its own loss."""
    if objective not in (None, data.objective) and data.kind != "factory":
        raise InputError(f"objective: {entry} is data for {data.objective}, not for {objective}")


def _real(entry: str, data_dir: Path, study: Path | None, request: Request) -> Data:
    if entry == "mnist-5k":
        return store.once(study, key=[entry], read=_read_mnist_5k, as_published=DATASETS[entry])
    if entry == TOY_TRANSLATION:
        from ddlbench.workloads.sources import toy_translation

        read = partial(toy_translation.read, request.text)
        return store.once(study, key=[entry, *request.text.key], read=read, as_published=None)
    if entry in DATASETS:
        return _published(entry, data_dir, study, request)
    if Path(entry).exists():
        return _from_path(entry, Path(entry), study, request)

    from ddlbench.workloads.sources import factory

    return factory.describe(entry)


def _published(name: str, data_dir: Path, study: Path | None, request: Request) -> Data:
    if path := published.find(name, data_dir):
        return _from_path(name, path, study, request)
    target = data_dir / name
    if name not in published.DOWNLOADS:
        parts = published.FILES_TO_FETCH.get(name) or (
            "train and valid texts"
            if DATASETS[name].kind == "tokens"
            else "tar archives, or its train and val folders,"
        )
        raise MissingData(
            f"{name} is not in {data_dir}. Put its {parts} in {target}, "
            "name another data_dir, or set synthetic: true"
        )
    if study is None:
        return replace(DATASETS[name], notes=[f"will be downloaded to {target}"])

    from ddlbench.workloads.sources.download import download

    download(name, target)
    return _from_path(name, target, study, request)


def _from_path(entry: str, path: Path, study: Path | None, request: Request) -> Data:
    key = [entry, _READERS_REVISION, request.inputs, request.labels, request.objective]
    key += request.text.key
    if study:
        # Taking the signature of a large folder is slow, and only storing needs it.
        key.append([store.signature(each) for each in formats.extent(path)])
    return store.once(
        study, key=key, read=lambda: formats.read(path, request), as_published=request.as_published
    )


def _read_mnist_5k() -> Contents:
    from ddlbench.workloads.sources import mnist5k

    return mnist5k.read()


def _synthetic(entry: str, kind: str, data_dir: Path, study: Path | None, request: Request) -> Data:
    original = DATASETS.get(entry) or _real(entry, data_dir, study=None, request=request)
    data = synthetic_like(original, kind)
    if kind != "jpeg" or study is None:
        return data

    key = [records.plain(data), str(data_dir), _READERS_REVISION]
    stored = store.load(study, key)
    # The image files are outside the study folder, so they may have gone since it was prepared.
    if stored and has_jpeg_pool(data, data_dir):
        return stored

    from ddlbench.workloads.sources import jpegpool

    pool = jpegpool.make(data, data_dir)
    return stored or store.save(study, key, pool, data)
