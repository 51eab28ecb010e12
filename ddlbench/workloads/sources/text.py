"""Text, split into words: one file, or a folder with a file for each split.

Tables of text are numbered by the same `Words`, so that they give the same tokens.
"""

import gzip
import hashlib
import re
import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ddlbench.core import records
from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads import images
from ddlbench.workloads.catalog import TEXT
from ddlbench.workloads.sources.contents import HELD_OUT_NAMES, TABLE_SUFFIX, TRAIN_NAMES, Request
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


def read(path: Path, request: Request | None = None) -> TokenStreams | None:
    """A single file."""
    if not _TEXT_FILE.fullmatch(path.name):
        return None
    return tokenise(path, [_read_text(Folder(path.parent, []), path.name)], held_out=None, notes=[])


def read_folder(tree: Folder, request: Request) -> TokenStreams | None:
    """A folder or an archive with files such as wiki.train.tokens and wiki.valid.tokens."""
    # Beside images, files such as train.txt are lists of those images.
    if any(images.has_image_suffix(name) for name in tree.names):
        return None
    files = sorted(name for name in tree.names if _TEXT_FILE.fullmatch(last_part(name)))
    if len(tree.names) == len(files) == 1 and not tree.path.is_dir():
        return tokenise(tree.path, [_read_text(tree, files[0])], held_out=None, notes=[])
    # Those at the top are preferred, but an archive usually has its files in a folder.
    named = _files_called(TRAIN_NAMES + HELD_OUT_NAMES, files)
    depth = min((name.count("/") for name in named), default=0)
    files = [name for name in files if name.count("/") == depth]
    train_files = _files_called(TRAIN_NAMES, files)
    held_out_files = _files_called(HELD_OUT_NAMES, files)
    if len(train_files) != 1 or not held_out_files:
        if not named or any(TABLE_SUFFIX.search(name) for name in tree.names):
            return None
        raise InputError(
            f"{tree.path} needs one train text and a valid or test text, but has "
            f"{', '.join((train_files + held_out_files)[:6])}; or name a single file"
        )
    return tokenise(
        tree.path,
        [_read_text(tree, train_files[0])],
        [_read_text(tree, held_out_files[0])],
        notes=[f"{held_out_files[0]} is held out"],
    )


def tokenise(
    path: Path, train: Iterable[str], held_out: Iterable[str] | None, notes: list[str]
) -> TokenStreams:
    words = Words()
    train_words = words.of_texts(train)
    held_out_words = None if held_out is None else words.of_texts(held_out)
    train_words, test_words, notes = with_held_out(path, train_words, held_out_words, notes)
    token_of_word = words.tokens(train_words, MAX_VOCABULARY)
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
    where = tree.describe(name)
    too_large = f"{where} is over 1 GiB; use a part of it, or a dataset factory"
    if tree.place(name).size > MAX_BYTES:
        raise InputError(too_large)
    with tree.open(name) as file:
        stream = gzip.GzipFile(fileobj=file) if name.lower().endswith(".gz") else file
        try:
            # The size of a compressed file does not say how much it holds.
            content = stream.read(MAX_BYTES + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{where} cannot be unpacked ({error}); fetch it again") from None
    if len(content) > MAX_BYTES:
        raise InputError(too_large)
    text = records.decode(content)
    if "\0" in text:
        raise InputError(f"{where} is not text; save it as UTF-8")
    return text
