"""Text through a Hugging Face tokenizer, a piece at a time. The ids go to disk as they are made."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ddlbench.core import records
from ddlbench.core.data import Data, Encoding
from ddlbench.core.errors import InputError, one_line
from ddlbench.workloads.catalog import TEXT
from ddlbench.workloads.sources.contents import TextRequest
from ddlbench.workloads.sources.spool import Spool

#: A tokenizer takes some hundred bytes of memory for each character that it is given at once.
PIECE_CHARACTERS = 2**17
#: Each piece of a long text is tokenised with this much of its neighbours, so that its tokens are
#: those that the whole text would give.
_CONTEXT_CHARACTERS = 2**11


class Tokenizer:
    def __init__(self, request: TextRequest) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        assert request.tokenizer is not None
        self.name = request.tokenizer.name
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                request.tokenizer.folder,
                local_files_only=True,
                trust_remote_code=request.trusts_code,
            )
        except Exception as error:
            problem = one_line(error)
            if "trust_remote_code" in str(error):
                problem = (
                    "it is Python code of its own; if you trust it, set trust_remote_code: true"
                )
            raise InputError(f"the tokenizer of {self.name} cannot be loaded: {problem}") from None
        self.size = len(self._tokenizer)
        if self.size <= len(set(self._tokenizer.all_special_ids)):
            raise InputError(f"the tokenizer of {self.name} has no vocabulary; a file is missing")
        # A tokenizer may put special tokens before every text, and after it.
        marked = self._tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = marked["input_ids"], marked["special_tokens_mask"]
        self._opening = ids[: is_special.index(0)]
        self._closing = ids[len(ids) - is_special[::-1].index(0) :]

    @property
    def loaded(self) -> Any:
        """transformers' own object."""
        return self._tokenizer

    def encoding(self, of_pairs: bool = False) -> Encoding:
        tokenizer = self._tokenizer
        padding = [it for it in (tokenizer.pad_token_id, tokenizer.eos_token_id) if it is not None]
        return Encoding(
            tokenizer=self.name,
            padding_id=padding[0] if padding else 0,
            keeps_last_token=bool(self._closing),
            has_token_types=of_pairs and "token_type_ids" in tokenizer.model_input_names,
        )

    def of_rows(self, *columns: list[str], as_targets: bool = False) -> dict[str, list[list[int]]]:
        """The ids of each row, which has one text or a pair, with its special tokens."""
        arguments: dict[str, Any] = dict(zip(("text", "text_pair"), columns, strict=False))
        if as_targets:
            arguments = {"text_target": columns[0]}
        return dict(self._tokenizer(**arguments, return_attention_mask=False))

    def of_documents(self, documents: Iterable[str]) -> Iterator[list[int] | np.ndarray]:
        """Packed end to end, with the end-of-text token after each."""
        end = self._tokenizer.eos_token_id
        separator = [] if end is None or self._closing[-1:] == [end] else [end]
        for group in in_groups([document] for document in documents if document.strip()):
            if len(group[0][0]) > PIECE_CHARACTERS:
                yield from self.of_text(io.StringIO(group[0][0]))
                yield separator
                continue
            for ids in self.of_rows([document for (document,) in group])["input_ids"]:
                yield [*ids, *separator]

    def of_text(self, text: io.TextIOBase) -> Iterator[list[int] | np.ndarray]:
        """In pieces, the ids that the tokenizer would give for the whole text."""
        yield self._opening
        before, piece = "", self._next_piece(text)
        while piece:
            following = self._next_piece(text)
            yield self._between(before[-_CONTEXT_CHARACTERS:], piece, following)
            before, piece = piece, following
        yield self._closing

    def _next_piece(self, text: io.TextIOBase) -> str:
        """It ends with a line if it can, for the tokenizers that cannot use a context."""
        return text.read(PIECE_CHARACTERS) + text.readline(_CONTEXT_CHARACTERS)

    def _between(self, before: str, piece: str, following: str) -> list[int] | np.ndarray:
        """The tokens that begin in this piece."""
        if not self._tokenizer.is_fast:
            return list(self._tokenizer(piece, add_special_tokens=False)["input_ids"])
        encoded = self._tokenizer(
            before + piece + following[:_CONTEXT_CHARACTERS],
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=True,
        )
        starts = np.array([start for start, _ in encoded["offset_mapping"]]) - len(before)
        is_inside = (starts >= 0) & ((starts < len(piece)) | (not following))
        return np.array(encoded["input_ids"], dtype=np.int32)[is_inside]


def in_groups(rows: Iterable[Any]) -> Iterator[list[Any]]:
    """Rows of texts, in groups of at most a piece. A row that is longer is a group by itself."""
    group: list[Any] = []
    size = 0
    for row in rows:
        row_size = 1 + sum(len(cell) for cell in row if isinstance(cell, str))
        if group and size + row_size > PIECE_CHARACTERS:
            yield group
            group, size = [], 0
        group.append(row)
        size += row_size
    if group:
        yield group


@dataclass(frozen=True, kw_only=True)
class PackedText:
    """Each split as one long array of token ids."""

    train: Spool
    test: Spool
    tokenizer: Tokenizer
    notes: list[str]

    def describe(self) -> Data:
        return replace(
            TEXT,
            classes=self.tokenizer.size,
            # The last token is only a label.
            train=len(self.train) - 1,
            held_out=len(self.test) - 1,
            fingerprint=records.digest([self.train.digest(), self.test.digest()]),
            encoding=self.tokenizer.encoding(),
            notes=[*self.notes, f"the tokenizer is that of {self.tokenizer.name}"],
        )

    def save(self, prepared: Path) -> None:
        self.train.save(prepared / "x_train.npy")
        self.test.save(prepared / "x_test.npy")


def packed(
    path: Path,
    tokenizer: Tokenizer,
    train: Iterable[list[int] | np.ndarray],
    held_out: Iterable[list[int] | np.ndarray] | None,
    notes: list[str],
) -> PackedText:
    """If there is no held-out text, the end of the training text is held out."""
    train_ids = _spooled(train)
    if held_out is None:
        test_ids = train_ids.split_off(len(train_ids) * 9 // 10)
        notes = [*notes, "its last tenth is held out"]
    else:
        test_ids = _spooled(held_out)
    if min(len(train_ids), len(test_ids)) < 2:
        raise InputError(f"{path} has too few tokens to train on and to hold out")
    return PackedText(train=train_ids, test=test_ids, tokenizer=tokenizer, notes=notes)


def _spooled(pieces: Iterable[list[int] | np.ndarray]) -> Spool:
    spool = Spool()
    for piece in pieces:
        spool.extend(piece)
    return spool
