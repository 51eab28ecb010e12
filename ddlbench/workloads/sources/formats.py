"""The registry of file formats, and the order in which they are tried.

A reader is named as "module:function", so that its libraries are imported only when it is tried.
It returns one of three things:

    Contents   the dataset, if the format is its own
    None       if the format is not its own, so that the next reader is tried
    a Path     if the dataset is somewhere else, so that the search starts again from there

If the format is its own but the data is faulty, it raises an InputError that names the file.
"""

import re
import tarfile
from pathlib import Path
from pkgutil import resolve_name

from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.contents import Contents
from ddlbench.workloads.sources.tree import Archive, Folder

#: These are given the path of a single file.
FILE_READERS = (
    "text:read",
    "npz:read",
    "formats:folder_of_idx_file",
)
_KNOWN_FILES = "a folder, a tar archive, an .npz file or a .txt file"

#: These are given a folder or a tar archive, as a `Folder`. If the dataset is known by name, they
#: are also given its published description, and otherwise None.
FOLDER_READERS = (
    "idx:read",
    "cifar:read",
    "formats:only_packed_file",
    "text:read_folder",
    "classfolders:read",
)
_KNOWN_LAYOUTS = "class folders under train/ and val/, IDX files or CIFAR batches"

#: The suffix of a file that holds a whole dataset. Such a file is also found in `data_dir` under
#: a published dataset's name, and when it is alone in a folder.
PACKED_SUFFIX = re.compile(r"\.(npz|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)


def read(path: Path, as_published: Data | None) -> Contents:
    answer = _first_answer(FILE_READERS, path) if path.is_file() else None
    if answer is None:
        answer = _first_answer(FOLDER_READERS, _open_as_folder(path), as_published)
    if answer is None:
        raise InputError(f"{path} holds no dataset; expected {_KNOWN_LAYOUTS}")
    return read(answer, as_published) if isinstance(answer, Path) else answer


def extent(path: Path) -> Path:
    """The file or folder that holds all of this dataset. One IDX file stands for its whole set."""
    return path.parent if path.is_file() and "idx" in path.name else path


def folder_of_idx_file(path: Path) -> Path | None:
    """The other files of an IDX set are beside the one that the user named."""
    is_idx_file = "idx" in path.name and not PACKED_SUFFIX.search(path.name)
    return path.parent if is_idx_file else None


def only_packed_file(tree: Folder, as_published: Data | None) -> Path | None:
    """A folder with one packed dataset and no subfolders stands for that file."""
    if isinstance(tree, Archive) or any("/" in name for name in tree.names):
        return None
    packed = [name for name in tree.names if PACKED_SUFFIX.search(name)]
    return tree.path / packed[0] if len(packed) == 1 else None


def _first_answer(readers: tuple[str, ...], *arguments: object) -> Contents | Path | None:
    for name in readers:
        reader = resolve_name(f"ddlbench.workloads.sources.{name}")
        answer = reader(*arguments)
        if answer is not None:
            return answer
    return None


def _open_as_folder(path: Path) -> Folder:
    if path.is_dir():
        return Folder(path)
    # A file with a tar archive's suffix is opened even if it is damaged, for a better message.
    if path.is_file() and not PACKED_SUFFIX.search(path.name) and not tarfile.is_tarfile(path):
        raise InputError(f"{path} is not {_KNOWN_FILES}")
    return Archive(path)
