"""Tiny ImageNet: train/CLASS/images/, and val/images/ with its classes in val_annotations.txt."""

from collections import defaultdict

from ddlbench.core import records
from ddlbench.core.errors import InputError
from ddlbench.workloads import images
from ddlbench.workloads.sources import imagesets
from ddlbench.workloads.sources.contents import Contents, Request
from ddlbench.workloads.sources.tree import Folder, last_part

_ANNOTATIONS = "val/val_annotations.txt"


def read(tree: Folder, request: Request) -> Contents | None:
    candidates = [name for name in tree.names if f"/{name}".endswith(f"/{_ANNOTATIONS}")]
    if not candidates:
        return None
    # Kaggle's copy holds the dataset a second time, in a subfolder.
    annotations = min(candidates, key=len)
    root = annotations.removesuffix(_ANNOTATIONS)
    class_of = _held_out_classes(tree, annotations)

    train, test = defaultdict(list), defaultdict(list)
    for name in filter(images.has_image_suffix, tree.names):
        if name.startswith(f"{root}train/"):
            label, slash, _ = name.removeprefix(f"{root}train/").partition("/")
            if slash:
                train[label].append(name)
        elif name.startswith(f"{root}val/"):
            if last_part(name) not in class_of:
                raise InputError(f"{tree.describe(annotations)} has no line for {name}")
            test[class_of[last_part(name)]].append(name)
    notes = [f"{root}val is held out, with the classes in {last_part(annotations)}"]
    return imagesets.read_by_class(tree, train, test, request, notes)


def _held_out_classes(tree: Folder, annotations: str) -> dict[str, str]:
    """A line has an image's name, its class, and then a box, which is not used."""
    classes = {}
    for number, line in enumerate(records.decode(tree.content(annotations)).splitlines(), start=1):
        fields = line.split()
        if len(fields) == 1:
            raise InputError(f"{tree.describe(annotations)}, line {number}: there is no class")
        if fields:
            classes[fields[0]] = fields[1]
    return classes
