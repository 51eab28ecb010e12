"""Sentences and their translations, as tokens to train on and as references for BLEU."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np

from ddlbench.core import records
from ddlbench.core.data import BLEU, Data
from ddlbench.core.errors import InputError
from ddlbench.workloads.catalog import LONGEST_DEFAULT_TEXT, LONGEST_TRANSLATION, TEXT
from ddlbench.workloads.sources.contents import TextRequest
from ddlbench.workloads.sources.spool import Spool
from ddlbench.workloads.sources.tokenized import Tokenizer, in_groups
from ddlbench.workloads.translation.references import REFERENCES_FILE, write_lines
from ddlbench.workloads.translation.vocabularies import Published, Subwords, Vocabulary

#: A sentence and its translation.
Pair = tuple[str, str]
#: A large corpus is never in memory, so it is read several times.
Pairs = Callable[[], Iterable[Pair]]

_DEFAULT_SUBWORDS = 8000
_MOST_PAIRS_LEARNT = 500_000
#: If a corpus has no held-out part, a tenth is drawn, up to about the size of WMT's test sets.
_MOST_PAIRS_DRAWN = 3000
#: Every sentence is padded to the sequence length, so the few longest must not set it.
_SHARE_UNCUT = 0.99


class _Side:
    """The tokens of one language in one split, as `TextSamples` reads them."""

    def __init__(self) -> None:
        self.ids = Spool()
        self._lengths = [np.zeros(0, np.int64)]

    def extend(self, rows: list[list[int]]) -> None:
        self.ids.extend([token for row in rows for token in row])
        self._lengths.append(np.array([len(row) for row in rows], np.int64))

    @property
    def lengths(self) -> np.ndarray:
        return np.concatenate(self._lengths)


@dataclass(frozen=True, kw_only=True)
class SentencePairs:
    #: By the name of each split, its sources and its targets.
    sides: dict[str, tuple[_Side, _Side]]
    #: The held-out translations as they were given. Blank lines may follow the last.
    references: list[str]
    vocabulary: Vocabulary
    notes: list[str]

    def describe(self) -> Data:
        lengths = np.maximum(*(side.lengths for side in self.sides["train"]))
        length = min(int(np.quantile(lengths, _SHARE_UNCUT, method="higher")), LONGEST_DEFAULT_TEXT)
        notes = [*self.notes, self.vocabulary.note]
        notes.append(
            f"half of the training pairs fit {int(np.quantile(lengths, 0.5, method='higher')):,} "
            f"tokens, and the longest has {int(lengths.max()):,}; the default sequence_length, "
            f"{length}, cuts {int((lengths > length).sum()):,} of them"
        )
        held_out_lengths = self.sides["test"][0].lengths
        if too_long := int((held_out_lengths > LONGEST_TRANSLATION).sum()):
            notes.append(
                f"of {too_long:,} held-out sources, only the first {LONGEST_TRANSLATION:,} tokens "
                "are translated, but their references count in full"
            )
        content = [side.ids.digest() for sides in self.sides.values() for side in sides]
        references = [_spaced(line) for line in self.references[: len(held_out_lengths)]]
        return replace(
            TEXT,
            kind="texts",
            shape=[length],
            label_shape=[length],
            classes=self.vocabulary.size,
            vocabulary=self.vocabulary.size,
            encoding=self.vocabulary.encoding,
            train=len(lengths),
            held_out=len(held_out_lengths),
            fingerprint=records.digest([content, references]),
            metric=BLEU,
            higher_is_better=True,
            notes=notes,
        )

    def save(self, prepared: Path) -> None:
        for split, (sources, targets) in self.sides.items():
            for side, ids, edges in ((sources, "x", "edges"), (targets, "y", "y_edges")):
                side.ids.save(prepared / f"{ids}_{split}.npy")
                np.save(prepared / f"{edges}_{split}.npy", np.append(0, side.lengths.cumsum()))
        self.vocabulary.save(prepared)
        write_lines(prepared / REFERENCES_FILE, self.references)


def read(
    where: str,
    train: Pairs,
    held_out: Iterable[Pair] | None,
    request: TextRequest,
    notes: list[str],
) -> SentencePairs:
    """`where` is what messages call the corpus."""
    for package in ("sacrebleu", "sentencepiece"):
        if not find_spec(package):
            raise InputError(f"{where} needs {package}; run pip install 'ddlbench[translation]'")
    count, one_sided = _count(train())
    if one_sided:
        notes = [*notes, f"training pairs with an empty side are left out: {one_sided:,}"]
    drawn: set[int] = set()
    if held_out is None:
        # Unlike NumPy's newer generators, this one gives the same numbers in every version.
        order = np.random.RandomState(0).permutation(count)
        drawn = set(order[: min(count // 10, _MOST_PAIRS_DRAWN)].tolist())
        held_out = (pair for place, pair in enumerate(_complete(train())) if place in drawn)
        notes = [*notes, f"{len(drawn):,} of the pairs are held out, drawn with a fixed seed"]

    def training_pairs() -> Iterator[Pair]:
        return (pair for place, pair in enumerate(_complete(train())) if place not in drawn)

    # A cell of a table may hold a line break.
    held_out = [(source, target.replace("\n", " ")) for source, target in held_out]
    references = [target for _, target in held_out]
    while held_out and not "".join(held_out[-1]).strip():
        held_out.pop()
    if not count or not _count(held_out)[0]:
        raise InputError(f"{where} has too few pairs of sentences to train on and to hold out")
    if seen := _count_seen(held_out, training_pairs()):
        notes = [
            *notes,
            f"{seen:,} of the {len(held_out):,} held-out pairs are also training pairs, which "
            "makes BLEU too high",
        ]

    vocabulary: Vocabulary
    if request.tokenizer:
        tokenizer = Tokenizer(request)
        encoding = replace(tokenizer.encoding(), keeps_last_token=True)
        vocabulary = Published(tokenizer.loaded, encoding, request.trusts_code)
    else:
        sample = islice(training_pairs(), 0, None, math.ceil(count / _MOST_PAIRS_LEARNT))
        size = request.subwords or min(request.most_words or _DEFAULT_SUBWORDS, _DEFAULT_SUBWORDS)
        vocabulary = Subwords.learnt((_spaced(it) for pair in sample for it in pair), size)
    sides = {
        "train": _encoded(training_pairs(), vocabulary),
        "test": _encoded(held_out, vocabulary),
    }
    return SentencePairs(sides=sides, references=references, vocabulary=vocabulary, notes=notes)


def _count(pairs: Iterable[Pair]) -> tuple[int, int]:
    """The pairs that have both sentences, and those that have only one."""
    by_sentences = [0, 0, 0]
    for pair in pairs:
        by_sentences[sum(1 for sentence in pair if sentence.strip())] += 1
    return by_sentences[2], by_sentences[1]


def _count_seen(held_out: list[Pair], train: Iterable[Pair]) -> int:
    """How many of the held-out pairs the model is trained on."""
    unseen = Counter((_spaced(source), _spaced(target)) for source, target in held_out)
    return sum(unseen.pop((_spaced(source), _spaced(target)), 0) for source, target in train)


def _complete(pairs: Iterable[Pair]) -> Iterator[Pair]:
    return (pair for pair in pairs if pair[0].strip() and pair[1].strip())


def _encoded(pairs: Iterable[Pair], vocabulary: Vocabulary) -> tuple[_Side, _Side]:
    sources, targets = _Side(), _Side()
    for group in in_groups(pairs):
        sources.extend(vocabulary.ids([_spaced(it) for it, _ in group], are_targets=False))
        targets.extend(vocabulary.ids([_spaced(it) for _, it in group], are_targets=True))
    return sources, targets


def _spaced(sentence: str) -> str:
    """BLEU takes every kind of white space, a Unicode line separator included, for a space."""
    return " ".join(sentence.split())
