"""Images in a folder for each class, as in train/cat/1.jpg and val/cat/2.jpg."""

import re
from collections import defaultdict
from pathlib import Path

from ddlbench.core.errors import InputError
from ddlbench.workloads import images
from ddlbench.workloads.sources import imagesets
from ddlbench.workloads.sources.contents import HELD_OUT_NAMES, TRAIN_NAMES, Contents, Request
from ddlbench.workloads.sources.imagesets import ImagesByClass
from ddlbench.workloads.sources.tree import Folder

_SPLIT_FOLDER = re.compile(rf"(?:^|/)({'|'.join(TRAIN_NAMES + HELD_OUT_NAMES)})/", re.IGNORECASE)
#: The class of the images that lie directly in a split's folder.
_NO_CLASS = ""


def read_if_evident(tree: Folder, request: Request) -> Contents | None:
    """Other layouts have train and val folders too, but not with several classes in both."""
    folders = _images_by_split_folder(tree)
    with_classes = [
        name for name, classes in folders.items() if len(classes.keys() - {_NO_CLASS}) > 1
    ]
    held_out = _folders_called(HELD_OUT_NAMES, list(folders))
    if _folders_called(TRAIN_NAMES, with_classes) and held_out and held_out[0] in with_classes:
        return _read_folders(tree, folders, request)
    return None


def read(tree: Folder, request: Request) -> Contents | None:
    """This is tried last, when it can only say what is wrong with a folder of training images."""
    return _read_folders(tree, _images_by_split_folder(tree), request)


def _read_folders(
    tree: Folder, folders: dict[str, ImagesByClass], request: Request
) -> Contents | None:
    train_folders = _folders_called(TRAIN_NAMES, list(folders))
    if not train_folders:
        return None
    train, *others = train_folders
    if others:
        raise InputError(f"{tree.path} holds several datasets ({train}, {others[0]}); name one")

    siblings = [folder for folder in folders if Path(folder).parent == Path(train).parent]
    held_out_folders = _folders_called(HELD_OUT_NAMES, siblings)
    if not held_out_folders:
        raise InputError(f"{tree.describe(train)} has no val, valid or test folder beside it")
    test, *unused = held_out_folders

    notes = []
    if unused:
        notes.append(f"{test} is held out; {', '.join(unused)} is not used")
    for folder in (train, test):
        unlabelled = len(folders[folder].pop(_NO_CLASS, []))
        labelled = sum(len(names) for names in folders[folder].values())
        if unlabelled > labelled:
            raise InputError(f"{tree.describe(folder)} is flat; put its images in class folders")
        if unlabelled:
            notes.append(f"{unlabelled} images directly in {folder} have no class and are not used")

    _check_classes(tree, folders, train, test)
    return imagesets.read_by_class(tree, folders[train], folders[test], request, notes)


def _images_by_split_folder(tree: Folder) -> dict[str, ImagesByClass]:
    """The keys are the paths of folders such as pets/train and pets/val."""
    folders: dict[str, ImagesByClass] = defaultdict(lambda: defaultdict(list))
    for name in tree.names:
        if images.has_image_suffix(name) and (match := _SPLIT_FOLDER.search(name)):
            split_folder = name[: match.end() - 1]
            first_part, slash, _ = name[match.end() :].partition("/")
            folders[split_folder][first_part if slash else _NO_CLASS].append(name)
    return folders


def _folders_called(words: tuple[str, ...], folders: list[str]) -> list[str]:
    """The folders whose own name is one of these words, in the order of the words."""
    return [folder for word in words for folder in folders if Path(folder).name.lower() == word]


def _check_classes(tree: Folder, folders: dict[str, ImagesByClass], train: str, test: str) -> None:
    if unmatched := set(folders[train]) ^ set(folders[test]):
        label = min(unmatched)
        has_it, lacks_it = (train, test) if label in folders[train] else (test, train)
        raise InputError(
            f'classes differ: "{label}" is in {tree.describe(has_it)} but not in {lacks_it}'
        )
    if len(folders[train]) < 2:
        raise InputError(f"{tree.describe(train)} has only one class folder")
