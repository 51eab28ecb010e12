"""From an entry of `datasets` to a description, and to the files that jobs read."""

import re
import shutil
import tarfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.core.records import plain
from ddlbench.core.version import __version__
from ddlbench.workloads import images
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.sources import arrays, classfolders, factory, synthetic, text
from ddlbench.workloads.sources.download import DOWNLOADS, download
from ddlbench.workloads.sources.tree import Archive, Folder, walk

Source = arrays.Arrays | classfolders.Files | text.Text
#: What a dataset's file or folder may be called, without case, punctuation or suffixes.
_CALLED = {
    "mnist": ("mnist",),
    "fashion-mnist": ("fashionmnist",),
    "cifar10": ("cifar10", "cifar10batchespy", "cifar10python"),
    "imagenet": ("imagenet", "imagenet1k", "ilsvrc2012"),
    "wikitext2": ("wikitext2", "wikitext2v1"),
}
_SUFFIX = re.compile(r"\.(npz|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)


def prepare(entry: str, noise: str | None, data_dir: Path, study: Path | None) -> Data:
    """With no study folder, only look: nothing is downloaded or written."""
    try:
        if noise is None:
            return _real(entry, data_dir, study)
        data = synthetic.noise(DATASETS.get(entry) or _real(entry, data_dir, None), noise)
        if noise == "jpeg" and study:
            pool = synthetic.jpeg_pool(data, data_dir)
            return _once(study, [plain(data), str(data_dir)], lambda: pool, None)
        return data
    except OSError as error:
        raise InputError(f"{error.filename or entry}: {error.strerror or error}") from None


def _real(entry: str, data_dir: Path, study: Path | None) -> Data:
    published = DATASETS.get(entry)
    if entry == "mnist-5k":
        return _once(study, [entry], arrays.mnist_5k, published)
    if published is None and not Path(entry).exists():
        return factory.describe(entry)
    path = _find(entry, data_dir) if published else Path(entry)
    if published and path is None:
        if entry not in DOWNLOADS:
            parts = (
                "train and valid texts" if published.kind == "tokens" else "train and val folders"
            )
            raise InputError(
                f"{entry} is not in {data_dir}. Put its {parts} in {data_dir / entry}, "
                "name another data_dir, or set synthetic: true"
            )
        if study is None:
            return replace(published, notes=[f"will be downloaded to {data_dir / entry}"])
        download(entry, data_dir / entry)
    found = path or data_dir / entry
    signature = [entry, _signature(found)] if study else []
    return _once(study, signature, lambda: _read(found, published), published)


def _find(name: str, data_dir: Path) -> Path | None:
    def plain_name(path: Path) -> str:
        return re.sub("[^a-z0-9]", "", _SUFFIX.sub("", path.name).lower())

    beside = sorted(data_dir.iterdir()) if data_dir.is_dir() else []
    found = [p for called in _CALLED[name] for p in beside if plain_name(p) == called]
    if plain_name(data_dir) in _CALLED[name] and beside:  # data_dir is the dataset's own folder
        found.append(data_dir)
    wanted = set(DOWNLOADS[name].files) if name in DOWNLOADS else set()
    for path in found:
        held = {p.name for p in path.glob("[!.]*")} if path.is_dir() else {path.name}
        if held and not held < wanted:  # otherwise it is a download that was cut off
            return path
    # Loose IDX files do not say whether they are digits or clothes.
    if name.endswith("mnist") and any("idx3" in path.name for path in beside):
        raise InputError(
            f"{data_dir} has loose IDX files; if they are {name}, move them to {data_dir / name}"
        )
    return None


def _read(path: Path, published: Data | None) -> Source:
    if path.is_file() and (words := text.read(path)):
        return words
    if path.suffix.lower() == ".npz" and path.is_file():
        return arrays.read_npz(path)
    if path.is_file() and "idx" in path.name and not _SUFFIX.search(path.name):
        path = path.parent
    if path.is_file() and not _SUFFIX.search(path.name) and not tarfile.is_tarfile(path):
        raise InputError(f"{path} is not a folder, a tar archive, an .npz file or a .txt file")
    tree = Folder(path) if path.is_dir() else Archive(path)
    if source := arrays.read_idx(tree) or arrays.read_cifar(tree):
        return source
    packed = [name for name in tree.names if "/" not in name and _SUFFIX.search(name)]
    if path.is_dir() and len(packed) == 1 and not any("/" in name for name in tree.names):
        return _read(path / packed[0], published)
    has_images = any(name.lower().endswith(images.SUFFIXES) for name in tree.names)
    if path.is_dir() and not has_images and (words := text.read(path)):
        return words
    return classfolders.read(tree, published)


def _once(
    study: Path | None, key: list, read: Callable[[], Source], published: Data | None
) -> Data:
    """Read a source and store it in the study folder, unless that has been done."""
    location = f"data/{records.digest([__version__, *key])}"
    if study and (record := records.read(study / location / "data.json")):
        return Data.from_record(record["data"])
    source = read()
    data = _as_published(source.describe(), published) if published else source.describe()
    if study:
        data = replace(data, location=location)
        shutil.rmtree(study / location, ignore_errors=True)
        (study / location).mkdir(parents=True)
        data = replace(data, source=source.save(study / location))
        records.write(study / location / "data.json", {"data": plain(data)})
    return data


def _as_published(data: Data, published: Data) -> Data:
    """A dataset known by name keeps its own recipe, and is checked against its published facts."""
    name, notes = published.recipe, list(data.notes)
    if data.shape != published.shape:
        raise InputError(f"{name} has shape {published.shape}, but its files have {data.shape}")
    found, expected = ((d.train, d.held_out, d.classes) for d in (data, published))
    if found != expected:
        counts = "{:,} + {:,} samples in {} classes"
        notes.append(f"not the published {name}, which has {counts.format(*expected)}")
    if data.mean is None:
        return replace(data, recipe=name, notes=notes)
    own = {key: getattr(published, key) for key in ("recipe", "augment", "mean", "std")}
    return replace(data, **own, notes=notes)


def _signature(path: Path) -> list:
    """Changes when the source does. Past 50,000 files, only folders are looked at: a file that is
    added, removed or replaced shows there, and one edited in place does not."""
    watched = [path.parent if "idx" in path.name and path.is_file() else path]
    for parent, files in walk(watched[0]) if watched[0].is_dir() else ():
        watched += [Path(parent, name) for name in ["", *(files if len(watched) < 50_000 else ())]]
    return [(str(p), s.st_size, s.st_mtime_ns) for p in watched if p.exists() and (s := p.stat())]
