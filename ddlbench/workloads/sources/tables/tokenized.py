"""Rows of text that are padded and masked: those with a label, and those with a target text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ddlbench.core import records
from ddlbench.core.data import Data, Encoding
from ddlbench.core.errors import InputError
from ddlbench.workloads.catalog import LONGEST_DEFAULT_TEXT, TEXT
from ddlbench.workloads.sources import sentence_pairs, text
from ddlbench.workloads.sources.contents import Contents, TextRequest
from ddlbench.workloads.sources.labels import Labels, with_labels
from ddlbench.workloads.sources.spool import Spool
from ddlbench.workloads.sources.tables.selection import HELD_OUT, TRAIN, Selection
from ddlbench.workloads.sources.tokenized import Tokenizer, in_groups

_SPLIT_NAMES = {TRAIN: "train", HELD_OUT: "test"}


class _WordTokenizer:
    """ddlbench's own word ids, for a model that has no tokenizer."""

    name = None
    _PADDING, _UNKNOWN, _END = range(3)

    def __init__(self, texts: Iterable[str], most_ids: int) -> None:
        counts = Counter(word for each in texts for word in each.split())
        known = [word for word, count in counts.most_common(most_ids - 3) if count > 1]
        self._ids = {word: number for number, word in enumerate(known, self._END + 1)}
        self.size = len(known) + 3

    def encoding(self, of_pairs: bool = False) -> Encoding:
        return Encoding(padding_id=self._PADDING, keeps_last_token=True)

    def of_rows(self, *columns: list[str], as_targets: bool = False) -> dict[str, list[list[int]]]:
        rows = zip(*columns, strict=True)
        return {"input_ids": [[it for cell in row for it in self._of(cell)] for row in rows]}

    def _of(self, cell: str) -> list[int]:
        return [*(self._ids.get(word, self._UNKNOWN) for word in cell.split()), self._END]


@dataclass
class _Rows:
    """The arrays that `TextSamples` reads, by the names of their files."""

    arrays: dict[str, Spool] = field(default_factory=lambda: defaultdict(Spool))
    #: The most tokens in a row, by the name of its edges.
    longest: dict[str, int] = field(default_factory=lambda: defaultdict(int))

    def add(self, name: str, edges: str | None, split: int, ids: list[int]) -> None:
        values = self.arrays[f"{name}_{_SPLIT_NAMES[split]}"]
        values.extend(ids)
        if edges:
            ends = self.arrays[f"{edges}_{_SPLIT_NAMES[split]}"]
            ends.extend([len(values)] if len(ends) else [0, len(values)])
            self.longest[edges] = max(self.longest[edges], len(ids))


@dataclass(frozen=True, kw_only=True)
class PaddedTexts:
    rows: _Rows
    #: It is None if the labels are texts.
    labels: Labels | None
    vocabulary: int
    encoding: Encoding
    notes: list[str]

    def describe(self) -> Data:
        arrays, longest = self.rows.arrays, self.rows.longest
        content: list[Any] = [[name, arrays[name].digest()] for name in sorted(arrays)]
        if self.labels:
            content += [self.labels.train.tolist(), self.labels.test.tolist()]
        name = self.encoding.tokenizer
        source = f"the tokenizer is that of {name}" if name else "the ids are ddlbench's own words"
        data = replace(
            TEXT,
            kind="texts",
            shape=[min(longest["edges"], LONGEST_DEFAULT_TEXT)],
            train=len(arrays["edges_train"]) - 1,
            held_out=len(arrays["edges_test"]) - 1,
            fingerprint=records.digest(content),
            vocabulary=self.vocabulary,
            encoding=self.encoding,
            notes=[*self.notes, f"{source}; the longest text has {longest['edges']:,} tokens"],
        )
        if self.labels is None:
            target_length = min(longest["y_edges"], LONGEST_DEFAULT_TEXT)
            return replace(data, classes=self.vocabulary, label_shape=[target_length])
        data = replace(data, metric="accuracy", higher_is_better=True)
        return with_labels(data, self.labels.train, self.labels.test)

    def save(self, prepared: Path) -> None:
        for name, values in self.rows.arrays.items():
            values.save(prepared / f"{name}.npy")
        if self.labels:
            np.save(prepared / "y_train.npy", self.labels.train)
            np.save(prepared / "y_test.npy", self.labels.test)


def with_their_labels(
    selection: Selection, columns: list[str], labels: Labels, request: TextRequest
) -> PaddedTexts:
    """Two columns are a pair for the tokenizer, as a premise and a hypothesis are."""
    tokenizer = Tokenizer(request)
    encoding = tokenizer.encoding(of_pairs=len(columns) > 1)
    rows = _Rows()
    for group in in_groups(_used_rows(selection, columns)):
        splits, *cells = map(list, zip(*group, strict=True))
        encoded = tokenizer.of_rows(*_at_most_two(cells))
        for place, split in enumerate(splits):
            # An empty text would leave attention nothing to look at.
            rows.add("x", "edges", split, encoded["input_ids"][place] or [encoding.padding_id])
            if encoding.has_token_types:
                rows.add("types", None, split, encoded["token_type_ids"][place] or [0])
    return PaddedTexts(
        rows=rows, labels=labels, vocabulary=tokenizer.size, encoding=encoding, notes=labels.notes
    )


def with_their_targets(
    selection: Selection, inputs: list[str], target: str, request: TextRequest, notes: list[str]
) -> Contents:
    columns = [*inputs, target]
    if request.subwords:

        def pairs(wanted: int) -> Iterator[tuple[str, str]]:
            for split, *sources, translation in _used_rows(selection, columns):
                if split == wanted:
                    yield " ".join(sources), translation

        where = selection.tables[0].where
        if all(map(_is_sentence, columns)):
            raise InputError(
                f'{where} seems to have no header, because it starts with "{inputs[0]}"; '
                "give each file a first line that names its columns, such as en and de"
            )
        notes = [*notes, f'it is translated from "{" ".join(inputs)}" to "{target}"']
        return sentence_pairs.read(where, partial(pairs, TRAIN), pairs(HELD_OUT), request, notes)
    tokenizer: Tokenizer | _WordTokenizer
    if request.tokenizer:
        tokenizer = Tokenizer(request)
    else:
        training = (row[1:] for row in _used_rows(selection, columns) if row[0] == TRAIN)
        texts = (cell for row in training for cell in row)
        tokenizer = _WordTokenizer(texts, text.most_words(request))
    encoding = tokenizer.encoding()
    rows = _Rows()
    for group in in_groups(_used_rows(selection, columns)):
        splits, *sources, targets = map(list, zip(*group, strict=True))
        source_ids = tokenizer.of_rows(*_at_most_two(sources))["input_ids"]
        target_ids = tokenizer.of_rows(targets, as_targets=True)["input_ids"]
        for split, source, wanted in zip(splits, source_ids, target_ids, strict=True):
            rows.add("x", "edges", split, source or [encoding.padding_id])
            rows.add("y", "y_edges", split, wanted)
    if not rows.longest["y_edges"]:
        raise InputError(f'{selection.tables[0].where}: column "{target}" has no words')
    return PaddedTexts(
        rows=rows, labels=None, vocabulary=tokenizer.size, encoding=encoding, notes=notes
    )


def _is_sentence(name: str) -> bool:
    """Whether this is too much like a sentence to be a column's name."""
    return len(name.split()) > 3 or name.endswith((".", "?", "!", "\N{IDEOGRAPHIC FULL STOP}"))


def _used_rows(selection: Selection, columns: list[str]) -> Iterator[tuple[Any, ...]]:
    """Each row's split, and then its texts."""
    for _, rows, row_splits in selection.batches(columns):
        for row in zip(row_splits.tolist(), *map(rows.as_texts, columns), strict=True):
            if row[0] in _SPLIT_NAMES:
                yield row


def _at_most_two(columns: list[list[str]]) -> list[list[str]]:
    """The columns after the first are joined by line breaks."""
    first, *others = columns
    return [first, ["\n".join(cells) for cells in zip(*others, strict=True)]] if others else [first]
