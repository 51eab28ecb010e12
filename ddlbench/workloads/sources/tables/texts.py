"""Columns of text: one stream of words for language modelling, or a text for each label."""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ddlbench.core.data import Data, Encoding
from ddlbench.core.errors import InputError
from ddlbench.workloads.catalog import LONGEST_DEFAULT_TEXT
from ddlbench.workloads.sources import text, tokenized
from ddlbench.workloads.sources.contents import Contents, TextRequest
from ddlbench.workloads.sources.labels import Labels, with_labels
from ddlbench.workloads.sources.tables.rows import Rows, Table
from ddlbench.workloads.sources.tables.selection import HELD_OUT, TRAIN, Selection, batches_of

_MASK = "attention_mask"


@dataclass(frozen=True)
class _Texts:
    """The ids of all the texts' words in one array. Text i lies from edge i to edge i + 1."""

    ids: np.ndarray
    edges: np.ndarray

    def part(self, is_wanted: np.ndarray) -> "_Texts":
        lengths = np.diff(self.edges)
        return _Texts(self.ids[np.repeat(is_wanted, lengths)], _edges(lengths[is_wanted]))


@dataclass(frozen=True, kw_only=True)
class LabelledTexts:
    train: _Texts
    test: _Texts
    labels: Labels
    vocabulary: int
    #: It says what the ids are.
    note: str
    encoding: Encoding | None = None
    came_as_ids: bool = False

    def describe(self) -> Data:
        digest = hashlib.sha256()
        for values in self._arrays().values():
            digest.update(str(values.shape).encode())
            digest.update(values.data)
        longest = max(np.diff(texts.edges).max() for texts in (self.train, self.test))
        data = Data(
            kind="texts",
            shape=[min(int(longest), LONGEST_DEFAULT_TEXT)],
            classes=0,
            train=0,
            held_out=0,
            fingerprint=digest.hexdigest()[:12],
            recipe="text",
            dtype="int64",
            vocabulary=self.vocabulary,
            encoding=self.encoding,
            came_as_ids=self.came_as_ids,
            notes=[*self.labels.notes, f"{self.note}; the longest text has {longest:,}"],
        )
        return with_labels(data, self.labels.train, self.labels.test)

    def save(self, prepared: Path) -> None:
        for name, values in self._arrays().items():
            np.save(prepared / f"{name}.npy", values)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            "x_train": self.train.ids,
            "edges_train": self.train.edges,
            "y_train": self.labels.train,
            "x_test": self.test.ids,
            "edges_test": self.test.edges,
            "y_test": self.labels.test,
        }


def for_language_modelling(
    train: list[Table],
    held_out: list[Table],
    columns: list[str],
    notes: list[str],
    request: TextRequest,
) -> Contents:
    """For a tokenizer, a cell is a document. For words, it is a line, or several, of a file."""
    check_size(train, columns)
    check_size(held_out, columns)
    path = train[0].tree.path / train[0].name
    held_out_lines = _cells(held_out, columns) if held_out else None
    if request.tokenizer is None:
        return text.as_words(path, _cells(train, columns), held_out_lines, notes, request)
    tokenizer = tokenized.Tokenizer(request)
    train_ids = tokenizer.of_documents(_cells(train, columns))
    held_out_ids = None if held_out_lines is None else tokenizer.of_documents(held_out_lines)
    return tokenized.packed(path, tokenizer, train_ids, held_out_ids, notes)


def with_their_labels(
    selection: Selection, columns: list[str], labels: Labels, request: TextRequest
) -> LabelledTexts:
    """Several columns, such as a question and an answer, are joined with the end-of-line mark."""
    words = text.Words()
    numbers = {TRAIN: array("i"), HELD_OUT: array("i")}
    edges = {TRAIN: array("q", [0]), HELD_OUT: array("q", [0])}
    size = 0
    for table, rows, row_splits in selection.batches(columns):
        size = _within_limit(size + _size(rows), table)
        for cells, split in zip(_by_row(rows, columns), row_splits.tolist(), strict=True):
            if split in numbers:
                numbers[split].extend(words.of_line(f" {text.END_OF_LINE} ".join(cells)))
                edges[split].append(len(numbers[split]))
    if not numbers[TRAIN]:
        raise InputError(f'{selection.tables[0].where}: column "{columns[0]}" has no words')

    # Every id is one more than a language model's token would be, which leaves 0 for padding.
    ids = 1 + words.tokens(np.asarray(numbers[TRAIN]), text.most_words(request) - 1)
    train, test = (
        _Texts(ids[np.asarray(numbers[split])], np.asarray(edges[split]))
        for split in (TRAIN, HELD_OUT)
    )
    vocabulary = int(ids.max()) + 1
    note = f"words are ids below {vocabulary:,}, in which 0 is padding and 1 an unknown word"
    # A model that says how many words it has is a Hugging Face model, and takes a mask.
    encoding = Encoding() if request.most_words else None
    return LabelledTexts(
        train=train, test=test, labels=labels, vocabulary=vocabulary, note=note, encoding=encoding
    )


def token_streams(
    train: list[Table], held_out: list[Table], column: str, notes: list[str]
) -> text.TokenStreams:
    """Rows of token ids, joined end to end. The ids are used as they are."""
    check_size(train, [column])
    check_size(held_out, [column])
    train_ids = _token_ids(train, column).ids
    test_ids = _token_ids(held_out, column).ids if held_out else None
    path = train[0].tree.path / train[0].name
    train_ids, test_ids, notes = text.with_held_out(path, train_ids, test_ids, notes)
    return text.TokenStreams(
        train=train_ids,
        test=test_ids,
        vocabulary_size=int(max(train_ids.max(), test_ids.max())) + 1,
        notes=notes,
        came_as_ids=True,
    )


def tokens_with_their_labels(selection: Selection, column: str, labels: Labels) -> LabelledTexts:
    texts = _token_ids(selection.tables, column)
    train, test = (texts.part(selection.splits == split) for split in (TRAIN, HELD_OUT))
    vocabulary = int(texts.ids.max()) + 1
    note = f"its token ids are below {vocabulary:,}"
    return LabelledTexts(
        train=train, test=test, labels=labels, vocabulary=vocabulary, note=note, came_as_ids=True
    )


def _token_ids(tables: list[Table], column: str) -> _Texts:
    """The padding that an attention mask marks is left out."""
    parts = []
    size = 0
    for table in tables:
        columns = [column, _MASK] if _MASK in table.columns else [column]
        for rows in batches_of(table, columns):
            size = _within_limit(size + rows.columns[column].nbytes, table)
            parts.append(_without_padding(rows, column))
    if not parts:
        raise InputError(f"{tables[0].where} has no rows")
    ids, lengths = (np.concatenate(each) for each in zip(*parts, strict=True))
    return _Texts(ids, _edges(lengths))


def _without_padding(rows: Rows, column: str) -> tuple[np.ndarray, np.ndarray]:
    ids, lengths = rows.as_token_ids(column)
    if _MASK not in rows.columns:
        return ids, lengths
    mask, mask_lengths = rows.as_token_ids(_MASK)
    if (differs := mask_lengths != lengths).any():
        raise rows.fault(_MASK, int(differs.argmax()), f'is not as long as "{column}"')
    row_of_token = np.repeat(np.arange(len(rows)), lengths)
    return ids[mask > 0], np.bincount(row_of_token[mask > 0], minlength=len(rows))


def _edges(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def check_size(tables: list[Table], columns: list[str]) -> None:
    size = 0
    for table in tables:
        size = _within_limit(size + table.size_of(columns), table)


def _within_limit(size: int, table: Table) -> int:
    if size > text.MAX_BYTES:
        raise InputError(
            f"{table.where} takes the text over 1 GiB; use a part of it, or a dataset factory"
        )
    return size


def _size(rows: Rows) -> int:
    return sum(cells.nbytes for cells in rows.columns.values())


def _by_row(rows: Rows, columns: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(*map(rows.as_texts, columns), strict=True)


def _cells(tables: list[Table], columns: list[str]) -> Iterator[str]:
    size = 0
    for table in tables:
        for rows in batches_of(table, columns):
            # The size of a compressed file does not say how much it holds.
            size = _within_limit(size + _size(rows), table)
            for cells in _by_row(rows, columns):
                yield from cells
