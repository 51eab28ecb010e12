"""Text: one file, or a folder with a file for each split.

It goes through a tokenizer if the model has one, and is otherwise split into words.
Tables of text are numbered by the same `Words`, so that they give the same tokens.
"""

import gzip
import hashlib
import io
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ddlbench.core import records
from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads import images
from ddlbench.workloads.catalog import TEXT
from ddlbench.workloads.sources import parallel_names, tokenized
from ddlbench.workloads.sources.contents import (
    HELD_OUT_NAMES,
    TABLE_SUFFIX,
    TRAIN_NAMES,
    Contents,
    Request,
    TextRequest,
)
from ddlbench.workloads.sources.tree import Folder, last_part

MAX_BYTES = 2**30
MAX_VOCABULARY = 50_000
END_OF_LINE = "<eos>"
UNKNOWN = "<unk>"
_TEXT_FILE = re.compile(r"[^.].*\.(txt|text|md|tokens|raw)(\.gz)?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class TokenStreams:
    """Each split as one long array of token numbers."""

    train: np.ndarray
    test: np.ndarray
    vocabulary_size: int
    notes: list[str]
    came_as_ids: bool = False

    def describe(self) -> Data:
        digest = hashlib.sha256(self.train.tobytes() + b"/" + self.test.tobytes())
        return replace(
            TEXT,
            classes=self.vocabulary_size,
            # The last token is only a label.
            train=len(self.train) - 1,
            held_out=len(self.test) - 1,
            fingerprint=digest.hexdigest()[:12],
            notes=self.notes,
            came_as_ids=self.came_as_ids,
        )

    def save(self, prepared: Path) -> None:
        np.save(prepared / "x_train.npy", self.train)
        np.save(prepared / "x_test.npy", self.test)


class Words:
    """Numbers words in the order in which they first occur. White space separates them."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def of_line(self, line: str) -> list[int]:
        numbers = self._numbers
        return [numbers.setdefault(word, len(numbers)) for word in line.split()]

    def of_texts(self, texts: Iterable[str]) -> np.ndarray:
        """One stream of numbers, in which each line ends with a special word."""
        stream = array("i")
        for text in texts:
            for line in re.split(r"\r\n?|\n", text.removesuffix("\n").removesuffix("\r")):
                stream.extend(self.of_line(f"{line} {END_OF_LINE}"))
        return np.frombuffer(stream, np.int32)

    def tokens(self, train: np.ndarray, most: int) -> np.ndarray:
        """The token of each word's number, of which there are at most this many.

        Token 0 is the unknown word, and the commonest word of the training text is 1.
        """
        # The model has to meet unknown words in training too. Unless the text marks some itself,
        # the words that occur only once stand in for them.
        least_count = 1 if UNKNOWN in self._numbers else 2
        unknown = self._numbers.get(UNKNOWN, -1)
        counts = np.bincount(train, minlength=len(self._numbers))
        commonest_first = np.argsort(-counts, kind="stable")
        is_known = (counts[commonest_first] >= least_count) & (commonest_first != unknown)
        known = commonest_first[is_known][: most - 1]
        token_of_word = np.zeros(len(self._numbers), np.int32)
        token_of_word[known] = range(1, len(known) + 1)
        return token_of_word


def most_words(request: TextRequest) -> int:
    return min(MAX_VOCABULARY, request.most_words or MAX_VOCABULARY)


def read(path: Path, request: Request | None = None) -> Contents | None:
    """A single file."""
    if not _TEXT_FILE.fullmatch(path.name):
        return None
    return _of_files(path, Folder(path.parent, []), [path.name], request or Request())


def read_folder(tree: Folder, request: Request) -> Contents | None:
    """A folder or an archive with files such as wiki.train.tokens and wiki.valid.tokens."""
    # Beside images, files such as train.txt are lists of those images.
    if any(images.has_image_suffix(name) for name in tree.names):
        return None
    files = sorted(name for name in tree.names if _TEXT_FILE.fullmatch(last_part(name)))
    if len(tree.names) == len(files) == 1 and not tree.path.is_dir():
        return _of_files(tree.path, tree, files, request)
    # Those at the top are preferred, but an archive usually has its files in a folder.
    named = _files_called(TRAIN_NAMES + HELD_OUT_NAMES, files)
    depth = min((name.count("/") for name in named), default=0)
    files = [name for name in files if name.count("/") == depth]
    train_files = _files_called(TRAIN_NAMES, files)
    held_out_files = _files_called(HELD_OUT_NAMES, files)
    if len(train_files) != 1 or not held_out_files:
        if not named or any(TABLE_SUFFIX.search(name) for name in tree.names):
            return None
        if parallel_names.has_training_pair(tree.names, request):
            return None
        raise InputError(
            f"{tree.path} needs one train text and a valid or test text, but has "
            f"{', '.join((train_files + held_out_files)[:6])}; or name a single file"
        )
    return _of_files(tree.path, tree, [train_files[0], held_out_files[0]], request)


def _of_files(path: Path, tree: Folder, names: list[str], request: Request) -> Contents:
    """The first file is for training. A second one is held out."""
    notes = [f"{name} is held out" for name in names[1:]]
    if request.text.tokenizer is None:
        train, *held_out = ([_read_text(tree, name)] for name in names)
        return as_words(path, train, held_out[0] if held_out else None, notes, request.text)
    for name in names:
        _check_size(tree, name, tree.place(name).size)
    tokenizer = tokenized.Tokenizer(request.text)
    train_ids, *held_out_ids = (_token_ids(tree, name, tokenizer) for name in names)
    return tokenized.packed(path, tokenizer, train_ids, next(iter(held_out_ids), None), notes)


def as_words(
    path: Path,
    train: Iterable[str],
    held_out: Iterable[str] | None,
    notes: list[str],
    request: TextRequest,
) -> TokenStreams:
    words = Words()
    train_words = words.of_texts(train)
    held_out_words = None if held_out is None else words.of_texts(held_out)
    train_words, test_words, notes = with_held_out(path, train_words, held_out_words, notes)
    if request.most_words:
        notes = [*notes, "the ids are ddlbench's own words"]
    token_of_word = words.tokens(train_words, most_words(request))
    return TokenStreams(
        train=token_of_word[train_words],
        test=token_of_word[test_words],
        vocabulary_size=int(token_of_word.max()) + 1,
        notes=notes,
    )


def with_held_out(
    path: Path, train: np.ndarray, test: np.ndarray | None, notes: list[str]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """If there is no held-out text, the end of the training text is held out."""
    if test is None:
        train, test = np.split(train, [len(train) * 9 // 10])
        notes = [*notes, "its last tenth is held out"]
    if min(len(train), len(test)) < 2:
        raise InputError(f"{path} has too few words to train on and to hold out")
    return train, test, notes


def _files_called(words: tuple[str, ...], files: list[str]) -> list[str]:
    """The files that have one of these words in their names, in the order of the words."""
    words_in_name = {file: re.split("[^a-z]", last_part(file).lower()) for file in files}
    return [file for word in words for file in files if word in words_in_name[file]]


def _read_text(tree: Folder, name: str) -> str:
    _check_size(tree, name, tree.place(name).size)
    with unpacked(tree, name) as stream:
        # The size of a compressed file does not say how much it holds.
        content = stream.read(MAX_BYTES + 1)
    _check_size(tree, name, len(content))
    text = records.decode(content)
    if "\0" in text:
        raise _not_text(tree, name)
    return text


def _token_ids(tree: Folder, name: str, tokenizer: tokenized.Tokenizer) -> Iterator[Any]:
    """The file is read once before, so that a fault is reported without the wait for its tokens."""
    with unpacked(tree, name) as stream, io.TextIOWrapper(stream, "utf-8-sig") as text:
        while piece := text.read(tokenized.PIECE_CHARACTERS):
            _check_size(tree, name, stream.tell())
            if "\0" in piece:
                raise _not_text(tree, name)
    with unpacked(tree, name) as stream, io.TextIOWrapper(stream, "utf-8-sig") as text:
        yield from tokenizer.of_text(text)


@contextmanager
def unpacked(tree: Folder, name: str) -> Iterator[Any]:
    with tree.open(name) as file:
        try:
            yield gzip.GzipFile(fileobj=file) if name.lower().endswith(".gz") else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            where = tree.describe(name)
            raise InputError(f"{where} cannot be unpacked ({error}); fetch it again") from None
        except UnicodeDecodeError:
            raise InputError(f"{tree.describe(name)} is not UTF-8; save it as UTF-8") from None


def _check_size(tree: Folder, name: str, size: int) -> None:
    if size > MAX_BYTES:
        where = tree.describe(name)
        raise InputError(f"{where} is over 1 GiB; use a part of it, or a dataset factory")


def _not_text(tree: Folder, name: str) -> InputError:
    return InputError(f"{tree.describe(name)} is not text; save it as UTF-8")
