"""Telling the training set from the held-out set: by the names of files, or by drawing a part."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ddlbench.core.errors import InputError
from ddlbench.core.options import REGRESSION
from ddlbench.workloads.sources.contents import TRAIN_NAMES
from ddlbench.workloads.sources.labels import has_fractions
from ddlbench.workloads.sources.tree import Folder, last_part

#: Hugging Face's names for the held-out splits, in the order in which they are preferred.
HELD_OUT_WORDS = ("val", "valid", "validation", "dev", "test", "testing", "eval", "evaluation")
HELD_OUT_NOTE = "a tenth of the samples is held out, drawn with a fixed seed"
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+[^.]*|\d+")
_SHARD_COUNT = re.compile(r"-\d+-of-(\d+)")


@dataclass(frozen=True)
class SplitFiles:
    """The shards of the training set, and those of each split that could be held out."""

    train: list[str]
    #: The preferred split comes first.
    held_out: list[list[str]]


def find_splits(tree: Folder, names: Iterable[str], kind: str) -> SplitFiles:
    """Sort files such as data/train-00000-of-00002.parquet or val/0.tar into their splits.

    If none is named after a split, they all are the training set. `kind` is what messages call one.
    """
    groups: dict[str | None, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(names, key=_natural_order):
        folder = name.removesuffix(last_part(name))
        series = folder + _SHARD_NUMBER.sub("", last_part(name))
        groups[split_word(name)][series].append(name)

    train = [shards for word in TRAIN_NAMES for shards in groups[word].values()]
    held_out = [shards for word in HELD_OUT_WORDS for shards in groups[word].values()]
    train = train or list(groups[None].values())
    if not train:
        raise InputError(f"{tree.path} has {held_out[0][0]}, but no {kind} named train")
    if len(train) > 1:
        examples = ", ".join(shards[0] for shards in train[:4])
        raise InputError(
            f"{tree.path} has several {kind}s that could be the training set ({examples}); "
            "name one, or a folder that holds only one"
        )
    return SplitFiles(train[0], held_out)


def split_word(name: str) -> str | None:
    """The word such as train or val in a file's name, or else in its nearest folder's."""
    for part in reversed(name.lower().split("/")):
        for word in reversed(re.split("[^a-z]", part)):
            if word in TRAIN_NAMES or word in HELD_OUT_WORDS:
                return word
    return None


def shard_notes(shards: list[str]) -> list[str]:
    """People often download a part of a dataset on purpose, so missing shards are no error."""
    promised = _SHARD_COUNT.search(last_part(shards[0]))
    if promised and int(promised[1]) > len(shards):
        return [f"only {len(shards)} of the {int(promised[1])} shards like {shards[0]} are there"]
    return []


def in_brief(shards: list[str]) -> str:
    return shards[0] if len(shards) == 1 else f"{shards[0]} to {last_part(shards[-1])}"


def draw_held_out(labels: np.ndarray, objective: str | None, where: str) -> np.ndarray:
    """Whether each sample is held out. A tenth of each class is, however the samples are sorted."""
    # Unlike NumPy's newer generators, this one gives the same numbers in every version.
    order = np.random.RandomState(0).permutation(len(labels))
    is_held_out = np.zeros(len(labels), dtype=bool)
    has_classes = (
        objective != REGRESSION and labels.size == len(labels) and not has_fractions(labels)
    )
    if has_classes:
        labels = labels.ravel()
        order = order[np.argsort(labels[order], kind="stable")]
    is_held_out[order[9::10]] = True
    if has_classes:
        # The only sample of a class is kept for training.
        is_held_out &= np.isin(labels, labels[~is_held_out])
    if not is_held_out.any():
        raise InputError(f"{where} has too few samples, or too few of each class, to hold some out")
    return is_held_out


def _natural_order(name: str) -> list[tuple[int, str]]:
    """2.tar comes before 10.tar."""
    return [
        (int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)
    ]
