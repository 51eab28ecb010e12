"""The registry of file formats, and the order in which they are tried.

A reader is named as "module:function", so that its libraries are imported only when it is tried.
It is given a path or a `Folder`, and the study's `Request`. It returns one of three things:

    Contents             the dataset, if the format is its own
    None                 if the format is not its own, so that the next reader is tried
    a Path or a Folder   if the dataset is somewhere else, so that the search starts again there

If the format is its own but the data is faulty, it raises an InputError that names the file.
"""

import re
import tarfile
from pathlib import Path
from pkgutil import resolve_name

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.contents import TAR_SUFFIX, Contents, Request
from ddlbench.workloads.sources.libsvm.files import with_its_held_out_file
from ddlbench.workloads.sources.tars import TarArchive, WithTarsOpened
from ddlbench.workloads.sources.tree import Folder
from ddlbench.workloads.sources.zips import ZipArchive

#: These are given the path of a single file.
FILE_READERS = (
    "libsvm:read_file",
    "text:read",
    "npz:read",
    "idx:read_file",
    "formats:imagenet_download",
    "tables:read_file",
)
_KNOWN_FILES = (
    "a folder, a tar archive, a zip archive, an .npz file, a .txt file, a LIBSVM file, "
    "or a table in Parquet, CSV, TSV or JSON Lines"
)

#: These are given a folder or an archive, as a `Folder`.
FOLDER_READERS = (
    "parallel:read_if_asked",
    "tables:read_if_asked",
    "idx:read",
    "cifar:read",
    "classfolders:read_if_evident",
    "tinyimagenet:read",
    "imagenet:read",
    "formats:only_packed_file",
    "webdataset:read",
    "libsvm:read_folder",
    "text:read_folder",
    "tables:read_folder",
    "npz:read_folder",
    "classfolders:read",
    "formats:only_zip_file",
    "parallel:read",
)
_KNOWN_LAYOUTS = (
    "class folders under train/ and val/, tables or texts named train and valid, WebDataset "
    "shards, parallel texts such as train.en and train.de, IDX files, CIFAR batches, LIBSVM "
    "files, or ImageNet's archives"
)

#: The suffix of a file that holds a whole dataset. Such a file is also found in `data_dir` under
#: a published dataset's name, and when it is alone in a folder.
PACKED_SUFFIX = re.compile(r"\.(npz|zip|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)
IMAGENET_TRAIN_TAR = "ILSVRC2012_img_train.tar"
_IMAGENET_DOWNLOADS = (IMAGENET_TRAIN_TAR, "ILSVRC2012_img_val.tar", "ILSVRC2012_devkit_t12.tar.gz")


def read(source: Path | Folder, request: Request) -> Contents:
    answer: Contents | Path | Folder | None = None
    if isinstance(source, Path) and source.is_file():
        answer = _first_answer(FILE_READERS, source, request)
    if answer is None:
        tree = _open_as_folder(source) if isinstance(source, Path) else source
        answer = _first_answer(FOLDER_READERS, tree, request)
        if answer is None:
            raise InputError(f"{tree.path} holds no dataset; expected {_KNOWN_LAYOUTS}")
    return read(answer, request) if isinstance(answer, Path | Folder) else answer


def extent(path: Path) -> list[Path]:
    """The files or folders that hold all of this dataset. One file may stand for its whole set."""
    if path.name in _IMAGENET_DOWNLOADS:
        return [path.with_name(name) for name in _IMAGENET_DOWNLOADS]
    if path.is_file() and "idx" in path.name.lower():
        return [each for each in sorted(path.parent.iterdir()) if "idx" in each.name.lower()]
    return with_its_held_out_file(path) or [path]


def imagenet_download(path: Path, request: Request) -> Folder | None:
    """One of ImageNet's three archives stands for them all, whatever else is in their folder."""
    if path.name not in _IMAGENET_DOWNLOADS:
        return None
    return Folder(path.parent, [file.name for file in extent(path) if file.exists()])


def only_packed_file(tree: Folder, request: Request) -> Path | Folder | None:
    """A folder with one tar archive or .npz file, and no subfolders, stands for that file."""
    if any("/" in name for name in tree.names):
        return None
    packed = [name for name in tree.names if PACKED_SUFFIX.search(name) and not _is_zip(name)]
    if len(packed) != 1:
        return None
    if tree.path.is_dir():
        return tree.path / packed[0]
    return WithTarsOpened(tree, packed) if TAR_SUFFIX.search(packed[0]) else None


def only_zip_file(tree: Folder, request: Request) -> Path | None:
    """This comes last, because a zip archive is often kept beside what was unpacked from it."""
    zips = [name for name in tree.names if _is_zip(name) and "/" not in name]
    return tree.path / zips[0] if len(zips) == 1 and tree.path.is_dir() else None


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def _first_answer(readers: tuple[str, ...], *arguments: object) -> Contents | Path | Folder | None:
    for name in readers:
        reader = resolve_name(f"ddlbench.workloads.sources.{name}")
        answer = reader(*arguments)
        if answer is not None:
            return answer
    return None


def _open_as_folder(path: Path) -> Folder:
    if path.is_dir():
        return Folder(path)
    if _is_zip(path.name):
        return ZipArchive(path)
    # A file with a tar archive's suffix is opened even if it is damaged, for a better message.
    if path.is_file() and not TAR_SUFFIX.search(path.name) and not tarfile.is_tarfile(path):
        raise InputError(f"{path} is not {_KNOWN_FILES}")
    return TarArchive(Folder(path.parent, [path.name]), path.name)
