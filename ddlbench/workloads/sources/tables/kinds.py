"""What each column of a table holds, as its first rows show."""

import math
import re
from enum import Enum, auto

import pyarrow as pa

from ddlbench.core.errors import InputError
from ddlbench.workloads import images
from ddlbench.workloads.sources.tables.imagepaths import ImageFinder
from ddlbench.workloads.sources.tables.rows import Rows, Table, as_number, is_blank, is_list

_SAMPLED_ROWS = 200
_TEXT_NAMES = ("text", "sentence", "content", "document", "review")
_TOKEN_NAMES = ("input_ids", "token_ids", "tokens")
#: Such a column may name image files without their suffix.
_MAY_NAME_FILES = re.compile(
    r"(?i:(.*[_ ])?id([_ ].*)?|.*(name|image|img|file|path).*)|.*[a-z]I[dD]"
)
_FILES_TRIED = 5
#: Numbers in any spelling. One that cannot be read is then reported, and not taken for a word.
_LIKE_A_NUMBER = re.compile(r"[-+(\N{MINUS SIGN}$€£\s]*\d[\d\s.,']*[-)%€\s]*")
_MISSING = ("na", "n/a", "nan", "null", "none", "?", "-")


class Kind(Enum):
    NUMBER = auto()
    LIST = auto()
    IMAGE = auto()
    #: Texts of several words.
    PROSE = auto()
    #: Shorter strings that repeat, such as the names of classes.
    CATEGORY = auto()
    #: Other short strings.
    NAME = auto()
    #: Lists of the ids that a tokenizer gave.
    TOKENS = auto()
    EMPTY = auto()
    OTHER = auto()


NUMERIC = (Kind.NUMBER, Kind.LIST)
SHORT_STRINGS = (Kind.CATEGORY, Kind.NAME)
TEXTUAL = (Kind.PROSE, *SHORT_STRINGS)


def first_rows(table: Table) -> Rows:
    for rows in table.batches(list(dict.fromkeys(table.columns))):
        return rows
    raise InputError(f"{table.where} has no rows")


def kinds_of(table: Table, sample: Rows) -> dict[str, Kind]:
    kinds = {name: _kind(name, sample) for name in sample.columns}
    if Kind.IMAGE not in kinds.values() and (column := _column_of_file_names(table, sample, kinds)):
        kinds[column] = Kind.IMAGE
    return kinds


def _column_of_file_names(table: Table, sample: Rows, kinds: dict[str, Kind]) -> str | None:
    """In Kaggle's competitions, the row with the id 17 is about train/17.png."""
    candidates = [
        name
        for name, kind in kinds.items()
        if kind in (Kind.NUMBER, Kind.NAME) and _MAY_NAME_FILES.fullmatch(name)
    ]
    for name in candidates:
        first_cells = sample.as_texts(name)[:_FILES_TRIED]
        if not _repeats_itself(sample, name) and all(map(ImageFinder(table).find, first_cells)):
            return name
    return None


def _kind(name: str, sample: Rows) -> Kind:
    cells = sample.columns[name]
    kind = cells.type
    if is_list(kind):
        are_ids = name.lower() in _TOKEN_NAMES and pa.types.is_integer(kind.value_type)
        return Kind.TOKENS if are_ids else Kind.LIST
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return Kind.IMAGE
    if pa.types.is_struct(kind):
        return Kind.IMAGE if {"bytes", "path"} & {field.name for field in kind} else Kind.OTHER
    if pa.types.is_temporal(kind) or pa.types.is_nested(kind):
        return Kind.OTHER
    texts = [str(cell).strip() for cell in cells[:_SAMPLED_ROWS].to_pylist() if not is_blank(cell)]
    texts = [text for text in texts if text.lower() not in _MISSING] or texts
    if not texts:
        return Kind.PROSE if name.lower() in _TEXT_NAMES else Kind.EMPTY
    if sum(map(_is_like_a_number, texts)) > len(texts) / 2:
        return Kind.NUMBER
    if sum(map(images.has_image_suffix, texts)) > len(texts) / 2:
        return Kind.IMAGE
    words_per_text = sum(len(text.split()) for text in texts) / len(texts)
    if words_per_text > 3 or name.lower() in _TEXT_NAMES:
        return Kind.PROSE
    return Kind.CATEGORY if _repeats_itself(sample, name) else Kind.NAME


def _is_like_a_number(text: str) -> bool:
    return not math.isnan(as_number(text)) or _LIKE_A_NUMBER.fullmatch(text) is not None


def _repeats_itself(sample: Rows, column: str) -> bool:
    return len(set(sample.as_texts(column))) <= len(sample) / 2
