"""Text as words: one file, or a folder with a file for each split."""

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
from ddlbench.workloads.catalog import TEXT
from ddlbench.workloads.sources.classfolders import HELD_OUT, TRAIN

NAME = re.compile(r"[^.].*\.(txt|text|md|tokens|raw)(\.gz)?", re.IGNORECASE)
MAX_BYTES, MAX_VOCABULARY = 2**30, 50_000
END, UNKNOWN = "<eos>", "<unk>"


@dataclass
class Text:
    train: np.ndarray
    test: np.ndarray
    vocabulary: int
    notes: list[str]

    def describe(self) -> Data:
        content = hashlib.sha256(self.train.tobytes() + b"/" + self.test.tobytes()).hexdigest()[:12]
        train, held_out = len(self.train) - 1, len(self.test) - 1  # the last is only a label
        data = replace(TEXT, classes=self.vocabulary, train=train, held_out=held_out)
        return replace(data, fingerprint=content, notes=self.notes)

    def save(self, prepared: Path) -> None:
        np.save(prepared / "x_train.npy", self.train)
        np.save(prepared / "x_test.npy", self.test)


def read(path: Path) -> Text | None:
    """None if this is not text."""
    numbers: dict[str, int] = {}
    if path.is_file():
        if not NAME.fullmatch(path.name):
            return None
        whole = _words(path, numbers)
        train, test = np.split(whole, [len(whole) * 9 // 10])
        notes = ["its last tenth is held out"]
    else:
        files = sorted(
            file for file in path.iterdir() if file.is_file() and NAME.fullmatch(file.name)
        )
        own, others = (
            [f for word in words for f in files if word in re.split("[^a-z]", f.name.lower())]
            for words in (TRAIN, HELD_OUT)
        )
        if not (own or others):
            return None
        if len(own) != 1 or not others:
            raise InputError(
                f"{path} needs one train text and a valid or test text; or name a single file"
            )
        train, test = _words(own[0], numbers), _words(others[0], numbers)
        notes = [f"{others[0].name} is held out"]
    if min(len(train), len(test)) < 2:
        raise InputError(f"{path} has too few words to train on and to hold out")
    # Unless the text marks unknown words itself, its rarest stand in for them.
    least = 1 if UNKNOWN in numbers else 2
    unknown = numbers.setdefault(UNKNOWN, len(numbers))
    counts = np.bincount(train, minlength=len(numbers))
    known = [n for n in np.argsort(-counts, kind="stable") if counts[n] >= least and n != unknown]
    known = known[: MAX_VOCABULARY - 1]
    renumbered = np.zeros(len(numbers), np.int32)
    renumbered[known] = range(1, len(known) + 1)
    return Text(renumbered[train], renumbered[test], len(known) + 1, notes)


def _words(file: Path, numbers: dict[str, int]) -> np.ndarray:
    """What white space separates, with an end mark after each line."""
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            content = b"" if file.stat().st_size > MAX_BYTES else stream.read(MAX_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{file} cannot be unpacked ({error}); fetch it again") from None
    if max(len(content), file.stat().st_size) > MAX_BYTES:
        raise InputError(f"{file} is over 1 GiB; use a part of it, or a dataset factory")
    text = records.decode(content)
    if "\0" in text:
        raise InputError(f"{file} is not text; save it as UTF-8")
    found = array("i")
    for line in re.split(r"\r\n?|\n", text.removesuffix("\n").removesuffix("\r")):
        found.extend(numbers.setdefault(word, len(numbers)) for word in [*line.split(), END])
    return np.array(found, np.int32)
