"""What the readers of all formats have in common."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ddlbench.core.data import Data
from ddlbench.workloads.sources.hub import Repository

#: What people call the two splits, in the names of files and folders.
TRAIN_NAMES = ("train", "training")
#: If several of these are present, the first is held out.
HELD_OUT_NAMES = ("val", "valid", "validation", "test", "testing")

TAR_SUFFIX = re.compile(r"\.(tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)
TABLE_SUFFIX = re.compile(
    r"\.(parquet|parq|pq|arrow|(csv|tsv|jsonl|ndjson|json)(\.gz)?)$", re.IGNORECASE
)


@dataclass(frozen=True, kw_only=True)
class TextRequest:
    """What a model needs of a text."""

    #: Without one, the text is split into words.
    tokenizer: Repository | None = None
    trusts_code: bool = False
    #: The size of the model's vocabulary, which those words have to fit.
    most_words: int | None = None
    #: What the model was made for. It decides how a table is read, unless the study does.
    objective: str | None = None
    #: How many subwords to learn, for a model that only translates.
    subwords: int | None = None

    @property
    def key(self) -> list[object]:
        """What is added to the key of the prepared data."""
        if self == TextRequest():
            return []
        tokenizer = self.tokenizer and self.tokenizer.fingerprint(with_weights=False)
        key: list[object] = [tokenizer, self.most_words, self.objective]
        return [*key, self.subwords] if self.subwords else key


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the study says about how a dataset is to be read."""

    #: The published description, if the dataset is known by name.
    as_published: Data | None = None
    #: The names that `columns` gives. Where there are none, the reader infers them.
    inputs: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    objective: str | None = None
    text: TextRequest = field(default_factory=TextRequest)

    @property
    def names_columns(self) -> bool:
        return bool(self.inputs or self.labels)


class Contents(Protocol):
    """A dataset that has been read and checked.

    `LabelledArrays`, `ImageFiles`, `TokenStreams` and `LabelledTexts` are the forms that jobs read.
    """

    def describe(self) -> Data: ...

    def save(self, prepared: Path) -> str | None:
        """Write the files that jobs read into this empty folder. Return `Data.source`."""


@dataclass(frozen=True)
class WithOtherFiles:
    """A dataset that also depends on files outside its path, such as the images of a table."""

    contents: Contents
    files: list[str]

    def describe(self) -> Data:
        return self.contents.describe()

    def save(self, prepared: Path) -> str | None:
        return self.contents.save(prepared)
