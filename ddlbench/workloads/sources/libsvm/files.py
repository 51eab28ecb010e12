"""Recognising LIBSVM files, and pairing a training file with its held-out file.

They have no suffix of their own, so they are recognised by their first lines.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from pathlib import Path
from typing import IO, Any, NamedTuple

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.contents import TABLE_SUFFIX, TAR_SUFFIX, TRAIN_NAMES
from ddlbench.workloads.sources.tree import Folder, last_part

#: How to read a compressed file, by the bytes that it starts with.
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$", re.IGNORECASE)
_OWN_SUFFIX = re.compile(r"\.(libsvm|svmlight|svm)$", re.IGNORECASE)
_TEXT_SUFFIX = re.compile(r"\.(txt|text|md|tokens|raw)$", re.IGNORECASE)
_OTHER_SUFFIX = re.compile(r"\.(npz|zip|jpe?g|png|bmp|gif|ppm|tiff?|webp)$", re.IGNORECASE)
_FEATURE = re.compile(r"(\d+|qid):[^:]*")
_LABEL = re.compile(r"[-+]?\.?\d[-+.,\deE]*")
_CHARACTERS_LOOKED_AT = 2**14
#: A folder with more files than this holds something else, and looking into each would take long.
_MOST_FILES = 200

#: LIBSVM's own collection has a9a and a9a.t, and sometimes the parts of the first as .tr and .val.
_TRAIN_WORDS = (*TRAIN_NAMES, "tr")
#: In the order in which they are preferred.
_HELD_OUT_WORDS = ("val", "valid", "validation", "dev", "test", "testing", "eval", "t")
_FORMAT_WORDS = ("libsvm", "svmlight", "svm", "txt")


class _Name(NamedTuple):
    """A file's name, as the words that name its dataset and the word that names its split."""

    dataset: list[str]
    split: str | None


def with_its_held_out_file(path: Path) -> list[Path]:
    """This file, and the held-out file beside it if there is one. Other formats give none."""
    folder = Folder(path.parent, [])
    if not path.is_file() or not _may_be_libsvm(path.name) or not _is_libsvm(folder, path.name):
        return []
    dataset = _parsed(path.name).dataset
    neighbours = [
        each.name
        for each in path.parent.glob("[!.]*")
        if _may_be_libsvm(each.name) and _parsed(each.name).dataset == dataset and each.is_file()
    ]
    held_out = _held_out_for(path.name, neighbours)
    return [path, path.with_name(held_out)] if held_out else [path]


def splits_in(tree: Folder) -> list[str]:
    """The training file and then the held-out file, if this is a folder of LIBSVM files."""
    if len(tree.names) > _MOST_FILES:
        return []
    candidates = [name for name in tree.names if _may_be_libsvm(name)]
    # A compressed file is often kept beside what was unpacked from it.
    candidates = [it for it in candidates if it == _unpacked(it) or _unpacked(it) not in candidates]
    names = [name for name in candidates if _is_libsvm(tree, name)]
    held_out = [name for name in names if _parsed(name).split in _HELD_OUT_WORDS]
    train = [name for name in names if name not in held_out]
    if not names or _has_other_data(tree, names, is_pair=bool(train and held_out)):
        return []
    if not train:
        raise InputError(f"{tree.path} has {held_out[0]}, but no LIBSVM file to train on")
    if len(train) > 1:
        raise InputError(
            f"{tree.path} has several LIBSVM files that could be the training set "
            f"({', '.join(train[:4])}); name one, or a folder that holds only one"
        )
    dataset = _parsed(train[0]).dataset
    related = [name for name in candidates if _parsed(name).dataset == dataset]
    if chosen := _held_out_for(train[0], related):
        return [train[0], chosen]
    if len(held_out) > 1:
        raise InputError(
            f"{tree.path} has several LIBSVM files that could be held out "
            f"({', '.join(held_out[:4])}); give one the name {_unpacked(train[0])}.t"
        )
    return train + held_out


def is_named_as_text(name: str) -> bool:
    return _TEXT_SUFFIX.search(_unpacked(name)) is not None


@contextmanager
def opened(tree: Folder, name: str) -> Iterator[IO[str]]:
    """The file's text, whether it is compressed or not, and whatever its line ends."""
    with tree.open(name) as file:
        start = file.read(max(map(len, _UNPACKERS)))
        file.seek(0)
        unpack = next((it for magic, it in _UNPACKERS.items() if start.startswith(magic)), None)
        is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if is_utf16 else "utf-8-sig"
        try:
            # Only a comment can have other characters than ASCII's, so none is lost by replacing.
            with io.TextIOWrapper(unpack(file) if unpack else file, encoding, "replace") as text:
                yield text
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise  # The disk is at fault, and not the file's content.
            where = tree.describe(name)
            raise InputError(f"{where} cannot be unpacked ({error}); fetch it again") from None


def _may_be_libsvm(name: str) -> bool:
    return not any(suffix.search(name) for suffix in (TABLE_SUFFIX, TAR_SUFFIX, _OTHER_SUFFIX))


def _is_libsvm(tree: Folder, name: str) -> bool:
    """Most of its first words decide, so that a faulty line does not make it prose."""
    if _OWN_SUFFIX.search(_unpacked(name)):
        return True
    try:
        with opened(tree, name) as text:
            start = text.read(_CHARACTERS_LOOKED_AT)
    except InputError:
        # Reading it will report the damage, unless its name shows that it is another reader's.
        is_another_format = is_named_as_text(name) or "idx" in name.lower()
        return name != _unpacked(name) and not is_another_format
    except OSError:
        return False  # An unreadable file need not be part of the dataset at all.
    if "\0" in start:
        return False
    lines = [words for line in start.splitlines() if (words := line.partition("#")[0].split())]
    features = sum(bool(_FEATURE.fullmatch(word)) for words in lines for word in words)
    labels = sum(bool(_LABEL.fullmatch(words[0])) for words in lines)
    return features > (sum(map(len, lines)) - labels) / 2


def _has_other_data(tree: Folder, own: list[str], is_pair: bool) -> bool:
    """Whether the folder has tables, arrays or prose, which are preferred to its LIBSVM files."""
    if any(is_named_as_text(name) and _parsed(name).split for name in own):
        return False  # They would be taken for prose.
    for name in tree.names:
        is_for_training = _parsed(name).split in _TRAIN_WORDS
        if TABLE_SUFFIX.search(name) or _OTHER_SUFFIX.search(name):
            is_alone_enough = not is_pair and not name.lower().endswith((".json", ".zip"))
            if is_for_training or is_alone_enough:
                return True
        elif is_for_training and is_named_as_text(name):
            return True
    return False


def _held_out_for(train: str, related: list[str]) -> str | None:
    """`related` are the files of the same dataset."""
    split = _parsed(train).split
    if split in _HELD_OUT_WORDS:
        return None
    words: tuple[str, ...] = _HELD_OUT_WORDS
    if split is None:
        # Beside data.train, a file such as data.test is likely to be a part of data itself.
        is_divided = any(_parsed(name).split in _TRAIN_WORDS for name in related)
        words = ("t",) if is_divided else ("t", *words)
    # If a dataset is there in several forms, train.svm goes with test.svm rather than test.txt.
    nearest_first = sorted(related, key=lambda it: (-SequenceMatcher(a=train, b=it).ratio(), it))
    return next((it for word in words for it in nearest_first if _parsed(it).split == word), None)


def _parsed(name: str) -> _Name:
    """The split may also be named by the file's folder, as in test/data.svm."""
    split_words = (*_TRAIN_WORDS, *_HELD_OUT_WORDS)
    file = _unpacked(last_part(name)).lower()
    words = [word for word in re.split(r"[\W_]+", file) if word not in _FORMAT_WORDS]
    for place in reversed(range(len(words))):
        # A single letter names a split only as a suffix, and so do two.
        is_evident = len(words[place]) > 2 or words[place] in file.split(".")[1:]
        if words[place] in split_words and is_evident:
            return _Name(words[:place] + words[place + 1 :], words[place])
    folder = last_part(name.rpartition("/")[0]).lower()
    return _Name(words, folder if folder in split_words else None)


def _unpacked(name: str) -> str:
    return _COMPRESSED.sub("", name)
