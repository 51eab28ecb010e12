"""The two kinds of vocabulary for pairs of sentences. Planning saves one, and jobs load it."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, Self

from ddlbench.core import records
from ddlbench.core.data import Encoding
from ddlbench.core.errors import InputError

_SUBWORDS_FILE = "subwords.model"
_TOKENIZER_FOLDER = "tokenizer"
_TRUST_FILE = "trust.json"
#: SentencePiece skips longer lines than about four times this.
_MOST_CHARACTERS_LEARNT = 1000


class Vocabulary(Protocol):
    size: int
    #: The token that ends every sentence.
    end: int
    encoding: Encoding
    #: What the plan says about it.
    note: str

    def ids(self, sentences: list[str], are_targets: bool) -> list[list[int]]: ...

    def text(self, ids: list[int]) -> str: ...

    def save(self, prepared: Path) -> None: ...


def load(prepared: Path) -> Vocabulary:
    if (prepared / _SUBWORDS_FILE).exists():
        return Subwords((prepared / _SUBWORDS_FILE).read_bytes())
    import transformers

    trusts_code = bool((records.read(prepared / _TRUST_FILE) or {}).get("trusts_code"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        prepared / _TOKENIZER_FOLDER, local_files_only=True, trust_remote_code=trusts_code
    )
    return Published(tokenizer, Encoding(), trusts_code)


class Subwords:
    """One byte-pair encoding for both languages, by SentencePiece."""

    _PADDING, _UNKNOWN, _END = range(3)

    def __init__(self, model: bytes) -> None:
        import sentencepiece

        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.size = self._processor.vocab_size()
        self.end = self._END
        self.encoding = Encoding(padding_id=self._PADDING, keeps_last_token=True)
        self.note = f"its {self.size:,} subwords are learnt from the training pairs"

    @classmethod
    def learnt(cls, sentences: Iterable[str], size: int) -> Self:
        """A small text gives fewer subwords than this, and a very large alphabet more."""
        import sentencepiece

        lines = [sentence[:_MOST_CHARACTERS_LEARNT] for sentence in sentences]
        alphabet = {character for line in lines for character in line}
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=max(size, len(alphabet) * 5 // 4 + 10),
            hard_vocab_limit=False,
            character_coverage=1.0,
            # A character that it normalised away could never match a reference.
            normalization_rule_name="identity",
            pad_id=cls._PADDING,
            unk_id=cls._UNKNOWN,
            eos_id=cls._END,
            bos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
        return cls(model.getvalue())

    def ids(self, sentences: list[str], are_targets: bool) -> list[list[int]]:
        return self._processor.encode(sentences, add_eos=True, num_threads=1)

    def text(self, ids: list[int]) -> str:
        return self._processor.decode(ids)

    def save(self, prepared: Path) -> None:
        (prepared / _SUBWORDS_FILE).write_bytes(self._model)


class Published:
    """A Hugging Face tokenizer."""

    def __init__(self, tokenizer: Any, encoding: Encoding, trusts_code: bool) -> None:
        self._tokenizer = tokenizer
        self._trusts_code = trusts_code
        self.size = len(tokenizer)
        ends = [it for it in (tokenizer.eos_token_id, tokenizer.sep_token_id) if it is not None]
        if not ends:
            raise InputError(
                f"the tokenizer of {encoding.tokenizer} has no token that ends a sentence, so a "
                "translation could not stop; set another tokenizer"
            )
        self.end = ends[0]
        self.encoding = encoding
        self.note = f"the tokenizer is that of {encoding.tokenizer}"

    def ids(self, sentences: list[str], are_targets: bool) -> list[list[int]]:
        rows = self._tokenizer(**{"text_target" if are_targets else "text": sentences})["input_ids"]
        # A language model's tokenizer does not end its texts.
        return [row if self.end in row[-2:] else [*row, self.end] for row in rows]

    def text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def save(self, prepared: Path) -> None:
        self._tokenizer.save_pretrained(prepared / _TOKENIZER_FOLDER)
        records.write(prepared / _TRUST_FILE, {"trusts_code": self._trusts_code})
