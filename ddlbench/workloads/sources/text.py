"""Text, split into words: one file, or a folder with a file for each split."""

import gzip
import hashlib
import re
import zlib
from array import array
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ddlbench.core import records
from ddlbench.core.data import Data
from ddlbench.core.errors import InputError
from ddlbench.workloads import images
from ddlbench.workloads.catalog import TEXT
from ddlbench.workloads.sources.contents import HELD_OUT_NAMES, TRAIN_NAMES
from ddlbench.workloads.sources.tree import Archive, Folder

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


def read(path: Path) -> TokenStreams | None:
    """A single file."""
    if not _TEXT_FILE.fullmatch(path.name):
        return None
    word_numbers: dict[str, int] = {}
    words = _number_words(path, word_numbers)
    train, test = np.split(words, [len(words) * 9 // 10])
    return _tokenise(path, train, test, word_numbers, note="its last tenth is held out")


def read_folder(tree: Folder, as_published: Data | None) -> TokenStreams | None:
    """A folder with files such as wiki.train.tokens and wiki.valid.tokens."""
    # Beside images, files such as train.txt are lists of those images.
    if isinstance(tree, Archive) or any(images.has_image_suffix(name) for name in tree.names):
        return None
    folder = tree.path
    files = sorted(
        file for file in folder.iterdir() if file.is_file() and _TEXT_FILE.fullmatch(file.name)
    )
    train_files = _files_called(TRAIN_NAMES, files)
    held_out_files = _files_called(HELD_OUT_NAMES, files)
    if not train_files and not held_out_files:
        return None
    if len(train_files) != 1 or not held_out_files:
        raise InputError(
            f"{folder} needs one train text and a valid or test text; or name a single file"
        )
    word_numbers: dict[str, int] = {}
    train = _number_words(train_files[0], word_numbers)
    test = _number_words(held_out_files[0], word_numbers)
    return _tokenise(
        folder, train, test, word_numbers, note=f"{held_out_files[0].name} is held out"
    )


def _files_called(words: tuple[str, ...], files: list[Path]) -> list[Path]:
    """The files that have one of these words in their names, in the order of the words."""
    words_in_name = {file: re.split("[^a-z]", file.name.lower()) for file in files}
    return [file for word in words for file in files if word in words_in_name[file]]


def _tokenise(
    path: Path, train: np.ndarray, test: np.ndarray, word_numbers: dict[str, int], note: str
) -> TokenStreams:
    """Turn word numbers into tokens. Token 0 is the unknown word, and the commonest word is 1."""
    if min(len(train), len(test)) < 2:
        raise InputError(f"{path} has too few words to train on and to hold out")
    # The model has to meet unknown words in training too. Unless the text marks some itself, the
    # words that occur only once stand in for them.
    least_count = 1 if UNKNOWN in word_numbers else 2
    unknown = word_numbers.setdefault(UNKNOWN, len(word_numbers))
    counts = np.bincount(train, minlength=len(word_numbers))
    commonest_first = np.argsort(-counts, kind="stable")
    is_known = (counts[commonest_first] >= least_count) & (commonest_first != unknown)
    known = commonest_first[is_known][: MAX_VOCABULARY - 1]

    token_of_word = np.zeros(len(word_numbers), np.int32)
    token_of_word[known] = range(1, len(known) + 1)
    return TokenStreams(
        train=token_of_word[train],
        test=token_of_word[test],
        vocabulary_size=len(known) + 1,
        notes=[note],
    )


def _number_words(file: Path, word_numbers: dict[str, int]) -> np.ndarray:
    """The file's words as numbers. A word that is new is added to `word_numbers`.

    A word is whatever white space separates. Each line ends with a special word.
    """
    text = _read_text(file).removesuffix("\n").removesuffix("\r")
    numbers = array("i")
    for line in re.split(r"\r\n?|\n", text):
        for word in [*line.split(), END_OF_LINE]:
            numbers.append(word_numbers.setdefault(word, len(word_numbers)))
    return np.array(numbers, np.int32)


def _read_text(file: Path) -> str:
    too_large = f"{file} is over 1 GiB; use a part of it, or a dataset factory"
    if file.stat().st_size > MAX_BYTES:
        raise InputError(too_large)
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            # The size of a compressed file does not say how much it holds.
            content = stream.read(MAX_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{file} cannot be unpacked ({error}); fetch it again") from None
    if len(content) > MAX_BYTES:
        raise InputError(too_large)
    text = records.decode(content)
    if "\0" in text:
        raise InputError(f"{file} is not text; save it as UTF-8")
    return text
