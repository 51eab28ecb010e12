"""ImageNet as it is distributed. Its archives are read in place.

    image-net.org   ILSVRC2012_img_train.tar holds a tar for each class. ILSVRC2012_img_val.tar is
                    flat, and its classes are in ILSVRC2012_devkit_t12.tar.gz.
    Kaggle          ILSVRC/Data/CLS-LOC/train has a folder for each class. val beside it is flat,
                    and its classes are in LOC_val_solution.csv.

Any of the archives may have been unpacked. Classes are numbered in the order of their WordNet ids,
as in class folders and in torchvision, and not as in the devkit.
"""

import csv
import io
import re
from collections import defaultdict

from ddlbench.core import records
from ddlbench.core.errors import InputError, one_line
from ddlbench.workloads import images
from ddlbench.workloads.sources import imagesets
from ddlbench.workloads.sources.contents import Contents, Request, WithOtherFiles
from ddlbench.workloads.sources.imagesets import ImagesByClass
from ddlbench.workloads.sources.tars import WithTarsOpened
from ddlbench.workloads.sources.tree import Folder, last_part

_TRAIN_TAR = "ILSVRC2012_img_train.tar"
_VAL_TAR = "ILSVRC2012_img_val.tar"
_DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
_GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
_SYNSETS = "meta.mat"
_SOLUTION = "LOC_val_solution.csv"
_KAGGLE_FOLDER = "Data/CLS-LOC/"
#: The solution file lies this many folders above CLS-LOC.
_KAGGLE_DEPTH = 3

_CLASS_TAR = re.compile(r"n\d{8}\.tar")
_CLASS_OF_IMAGE = re.compile(r"(?:^|/)(n\d{8})(?:\.tar)?/")
_VAL_IMAGE = re.compile(r"ILSVRC2012_val_(\d+)\.\w+$")


def read(tree: Folder, request: Request) -> Contents | None:
    has_archives = _file_called(_TRAIN_TAR, tree) or _file_called(_VAL_TAR, tree)
    if not has_archives and not _val_images(tree):
        return None
    # The labels come first, because they are quickly found to be missing.
    class_of, other_files = _held_out_classes(tree)

    if not _val_images(tree):
        tree = _with_opened(_VAL_TAR, tree)
    test = defaultdict(list)
    for number, name in _val_images(tree).items():
        if number not in class_of:
            raise InputError(f"{tree.describe(name)} has no class in the validation labels")
        test[class_of[number]].append(name)

    # The archive is preferred, because unpacking it may have been cut off.
    if _file_called(_TRAIN_TAR, tree) or not (_training_images(tree) or _class_tars(tree)):
        tree = _with_opened(_TRAIN_TAR, tree)
    tree = WithTarsOpened(tree, _class_tars(tree))
    contents = imagesets.read_by_class(tree, _training_images(tree), test, request, notes=[])
    return WithOtherFiles(contents, other_files) if other_files else contents


def _file_called(wanted: str, tree: Folder) -> str | None:
    candidates = (name for name in tree.names if name.endswith(wanted))
    return next((name for name in candidates if last_part(name) == wanted), None)


def _with_opened(archive: str, tree: Folder) -> Folder:
    name = _file_called(archive, tree)
    if name is None:
        raise InputError(f"{tree.path} has a part of ImageNet, but not {archive} or its contents")
    return WithTarsOpened(tree, [name])


def _class_tars(tree: Folder) -> list[str]:
    """One archive for each class. The outer archive's come last in the tree, and are kept."""
    names = (name for name in tree.names if name.endswith(".tar"))
    by_class = {last_part(name): name for name in names if _CLASS_TAR.fullmatch(last_part(name))}
    return list(by_class.values())


def _val_images(tree: Folder) -> dict[int, str]:
    """By the number in their names, which counts from 1."""
    return {
        int(match[1]): name
        for name in tree.names
        if (match := _VAL_IMAGE.search(name)) and images.has_image_suffix(name)
    }


def _training_images(tree: Folder) -> ImagesByClass:
    names = [name for name in tree.names if images.has_image_suffix(name)]
    # The full challenge has other tasks' images too, in folders with the same names.
    names = [name for name in names if _KAGGLE_FOLDER in name] or names
    # An image may be there twice, packed and unpacked. The packed one comes last, and is kept.
    by_class: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if (match := _CLASS_OF_IMAGE.search(name)) and not _VAL_IMAGE.search(name):
            by_class[match[1]][last_part(name)] = name
    return {label: list(files.values()) for label, files in by_class.items()}


def _held_out_classes(tree: Folder) -> tuple[dict[int, str], list[str]]:
    """The WordNet id by each image's number, and the files outside the tree that gave them."""
    if solution := _file_called(_SOLUTION, tree):
        return _from_solution(tree, solution), []
    if not _file_called(_GROUND_TRUTH, tree) and _file_called(_DEVKIT, tree):
        tree = _with_opened(_DEVKIT, tree)
    ground_truth, synsets = _file_called(_GROUND_TRUTH, tree), _file_called(_SYNSETS, tree)
    if ground_truth and synsets:
        return _from_devkit(tree, ground_truth, synsets), []
    for folder in tree.path.parents[:_KAGGLE_DEPTH]:
        if (folder / _SOLUTION).is_file():
            return _from_solution(Folder(folder, []), _SOLUTION), [str(folder / _SOLUTION)]
    raise InputError(
        f"{tree.path} has no classes for ImageNet's validation images; "
        f"put {_DEVKIT} or Kaggle's {_SOLUTION} beside them"
    )


def _from_solution(tree: Folder, name: str) -> dict[int, str]:
    """A row has an image's name, and then its class and a box for each object in it."""
    rows = csv.DictReader(records.decode(tree.content(name)).splitlines())
    try:
        return {
            int(row["ImageId"].rpartition("_")[2]): row["PredictionString"].split()[0]
            for row in rows
        }
    except (KeyError, ValueError, IndexError, AttributeError, csv.Error):
        raise InputError(
            f"{tree.describe(name)}, line {rows.line_num}: expected ImageId and PredictionString"
        ) from None


def _from_devkit(tree: Folder, ground_truth: str, synsets: str) -> dict[int, str]:
    """The ground truth has a line for each image, with a number that meta.mat explains."""
    from scipy.io import loadmat

    content = tree.content(synsets)
    try:
        table = loadmat(io.BytesIO(content), simplify_cells=True)["synsets"]
        wordnet_ids = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in table}
    except Exception as error:  # A damaged MATLAB file can raise nearly anything.
        raise InputError(f"{tree.describe(synsets)} cannot be read ({one_line(error)})") from None
    lines = tree.content(ground_truth).split()
    try:
        return {number: wordnet_ids[int(line)] for number, line in enumerate(lines, start=1)}
    except (KeyError, ValueError):
        raise InputError(
            f"{tree.describe(ground_truth)} has a line that is no class number of {_SYNSETS}"
        ) from None
