"""WebDataset: tar shards, in which the files of a sample share a name, as in 17.jpg and 17.cls."""

import json
from collections import defaultdict
from dataclasses import dataclass
from itertools import compress

import numpy as np

from ddlbench.core.errors import InputError
from ddlbench.workloads import images
from ddlbench.workloads.sources import imagesets, splits
from ddlbench.workloads.sources.contents import TAR_SUFFIX, Contents, Request
from ddlbench.workloads.sources.imagefiles import Split
from ddlbench.workloads.sources.labels import evident_objective, standard_labels
from ddlbench.workloads.sources.tars import TarArchive, WithTarsOpened
from ddlbench.workloads.sources.tree import Folder, last_part

#: The extensions of the files that hold a label, and then the keys of a label in a .json file.
_LABEL_FILES = ("cls", "cls.txt", "class", "label", "json")
_LABEL_KEYS = ("label", "cls", "class", "class_id", "label_id", "target", "category")
#: The files of one sample, by their extensions. An extension is all that follows the first dot.
_Sample = dict[str, str]


@dataclass(frozen=True)
class _Samples:
    names: list[str]
    labels: np.ndarray

    def part(self, is_wanted: np.ndarray) -> "_Samples":
        return _Samples(list(compress(self.names, is_wanted)), self.labels[is_wanted])


def read(tree: Folder, request: Request) -> Contents | None:
    shards = [name for name in tree.names if TAR_SUFFIX.search(name)]
    test = None
    if not shards:
        # The tree may be a single shard.
        if not isinstance(tree, TarArchive) or not _has_labels(tree.names, request):
            return None
        train = _read_samples(tree, tree.names, request)
        notes = []
    else:
        first_shard = min(shards, key=lambda name: splits.split_word(name) != "train")
        if not _has_samples(TarArchive(tree, first_shard).names):
            return None
        files = splits.find_splits(tree, shards, "shard")
        tree, train = _read_shards(tree, files.train, request)
        notes = splits.shard_notes(files.train)
        if files.held_out:
            tree, test = _read_shards(tree, files.held_out[0], request)
            notes.append(f"{splits.in_brief(files.held_out[0])} is held out")

    where = str(tree.path)
    objective = request.objective or evident_objective(train.labels, f"{where}: the label")
    if test is None:
        is_held_out = splits.draw_held_out(train.labels, objective, where)
        train, test = train.part(~is_held_out), train.part(is_held_out)
        notes.append(splits.HELD_OUT_NOTE)
    labels = standard_labels(train.labels, test.labels, objective, where)
    return imagesets.read(
        tree,
        Split.of(tree, train.names, labels.train),
        Split.of(tree, test.names, labels.test),
        request,
        notes + labels.notes,
    )


def _read_shards(tree: Folder, shards: list[str], request: Request) -> tuple[Folder, _Samples]:
    """The tree with these shards opened, and their samples."""
    opened = WithTarsOpened(tree, shards)
    # The members come after the files that the tree had, among which the shards were.
    members = opened.names[len(tree.names) - len(shards) :]
    return opened, _read_samples(opened, members, request)


def _grouped(names: list[str]) -> list[_Sample]:
    samples: dict[str, _Sample] = defaultdict(dict)
    for name in names:
        extension = last_part(name).partition(".")[2]
        samples[name.removesuffix(extension)][extension.lower()] = name
    return list(samples.values())


def _image_extensions(sample: _Sample) -> list[str]:
    return [extension for extension in sample if images.has_image_suffix(f".{extension}")]


def _has_samples(names: list[str]) -> bool:
    return any(len(sample) > 1 and _image_extensions(sample) for sample in _grouped(names))


def _has_labels(names: list[str], request: Request) -> bool:
    extensions = {*_LABEL_FILES, *request.labels}
    return any(_image_extensions(each) and extensions & set(each) for each in _grouped(names))


def _read_samples(tree: Folder, names: list[str], request: Request) -> _Samples:
    image_names, label_names = [], []
    for sample in _grouped(names):
        # A file that belongs to no sample, such as a README, is passed over.
        if _image_extensions(sample) or "cls" in sample:
            image_names.append(_image_file(tree, sample, request))
            label_names.append(_label_file(tree, sample, request))
    if not image_names:
        raise InputError(f"{tree.path} has shards that hold no images")
    labels = {
        name: _label(tree, name, content, request) for name, content in tree.read(label_names)
    }
    try:
        return _Samples(image_names, np.array([labels[name] for name in label_names]))
    except ValueError:
        raise InputError(f"{tree.path}: its labels are lists of different lengths") from None


def _image_file(tree: Folder, sample: _Sample, request: Request) -> str:
    candidates = _image_extensions(sample)
    if len(candidates) > 1:
        candidates = [extension for extension in candidates if extension in request.inputs]
    if len(candidates) != 1:
        raise InputError(
            f"{tree.describe(min(sample.values()))}: this sample has {', '.join(sample)}, but it "
            "needs one image. If it has several, choose one, as in columns: {input: jpg}"
        )
    return sample[candidates[0]]


def _label_file(tree: Folder, sample: _Sample, request: Request) -> str:
    """`columns` may name the label's extension, or its key in the .json file."""
    for extension in [*request.labels, "json"] if request.labels else _LABEL_FILES:
        if extension in sample:
            return sample[extension]
    wanted = request.labels[0] if request.labels else "cls"
    raise InputError(
        f"{tree.describe(min(sample.values()))} has no .{wanted} or .json file with its label; "
        f"the sample has {', '.join(sample)}"
    )


def _label(tree: Folder, name: str, content: bytes, request: Request) -> object:
    text = content.decode("utf-8-sig", errors="replace").strip()
    is_json = name.lower().endswith(".json")
    try:
        label = json.loads(text)
    except (ValueError, RecursionError):
        if is_json or not text:
            raise InputError(f"{tree.describe(name)} is empty or damaged") from None
        return text  # It is the name of a class.
    if isinstance(label, dict):
        wanted = [key for key in request.labels if key != "json"] or _LABEL_KEYS
        keys = [key for key in wanted if label.get(key) is not None]
        if not keys:
            raise InputError(
                f"{tree.describe(name)} has no {wanted[0]}; it has {', '.join(label)}. "
                "Name the label's key, as in columns: {label: KEY}"
            )
        has_several = len(request.labels) > 1
        return [label.get(key) for key in wanted] if has_several else label[keys[0]]
    return label
