"""From a LIBSVM file to blocks of rows. Only about a megabyte of it is in memory at a time."""

import bisect
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.libsvm.files import opened
from ddlbench.workloads.sources.tree import Folder

_BLOCK_CHARACTERS = 2**20
_LONGEST_QUOTE = 40
_LARGEST_FLOAT = np.finfo(np.float32).max


class Block(NamedTuple):
    #: A feature's column is its index in the file, so column 0 is empty if the file counts from 1.
    features: sparse.csr_array
    labels: np.ndarray


def blocks(tree: Folder, name: str) -> Iterator[Block]:
    lines_before = 0
    with opened(tree, name) as text:
        while lines := text.readlines(_BLOCK_CHARACTERS):
            block = _parsed(lines)
            if block is None:
                place = _first_faulty(lines)
                where = f"{tree.describe(name)}, line {lines_before + place + 1}"
                raise InputError(f"{where}: {_fault(lines[place])}")
            lines_before += len(lines)
            if len(block.labels):
                yield block


def _parsed(lines: list[str]) -> Block | None:
    """None if any line is faulty. scikit-learn does not say which."""
    content = io.BytesIO("".join(lines).encode())
    try:
        features, labels = load_svmlight_file(content, dtype=np.float32, zero_based=True)
    except (ValueError, OverflowError):
        return None
    if not (np.isfinite(features.data).all() and (np.abs(labels) <= _LARGEST_FLOAT).all()):
        return None
    return Block(sparse.csr_array(features), labels)


def _first_faulty(lines: list[str]) -> int:
    places = range(len(lines))
    return bisect.bisect_left(places, True, key=lambda it: _parsed(lines[: it + 1]) is None)


def _fault(line: str) -> str:
    """What is wrong with a line that has been refused."""
    label, *features = line.partition("#")[0].split() or [line.strip("\n")]
    if "," in label and all(map(_is_number, label.strip(",").split(","))):
        return (
            f"{_quoted(label)} is several labels, or has a decimal comma. A sample must have one "
            "label; multi-label data needs a dataset factory"
        )
    if ":" in label:
        return (
            f"it starts with {_quoted(label)}, and has no label. A sample must have one label; "
            "multi-label data needs a dataset factory"
        )
    if not _is_number(label):
        return f"the label {_quoted(label)} is not a number; a line is like -1 3:0.5 11:2"
    if not abs(float(label)) <= float(_LARGEST_FLOAT):
        return f"the label {_quoted(label)} is NaN, infinite or too large"

    if features and features[0].startswith("qid:"):
        del features[0]
    previous = -1
    for feature in features:
        index, _, value = feature.partition(":")
        if not (index.isdecimal() and _is_number(value)):
            return f"{_quoted(feature)} is not INDEX:VALUE, as in 3:0.5"
        if not abs(float(value)) <= float(_LARGEST_FLOAT):
            return f"the value in {_quoted(feature)} is NaN, infinite or too large"
        if float(index) > np.iinfo(np.int32).max:
            return f"the index in {_quoted(feature)} is too large; number the features from 1"
        if int(index) <= previous:
            return f"feature {index} follows feature {previous}; the indices of a line must rise"
        previous = int(index)
    return "it has a character other than ASCII's, such as a non-breaking space"


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _quoted(word: str) -> str:
    return repr(word if len(word) <= _LONGEST_QUOTE else word[:_LONGEST_QUOTE] + "...")
