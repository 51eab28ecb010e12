"""Which of a table's columns are the input and which the label, and what the input is."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto

import pyarrow as pa

from ddlbench.core import spelling
from ddlbench.core.errors import InputError
from ddlbench.core.options import CAUSAL_LM
from ddlbench.workloads import images
from ddlbench.workloads.sources.contents import Request
from ddlbench.workloads.sources.tables.rows import Rows, Table, as_number, is_blank, is_list

_SAMPLED_ROWS = 200
_MOST_COLUMNS_LISTED = 20
#: The usual names of a label's column. Those of a later group count only if no earlier one is there.
_LABEL_NAMES = (
    ("label", "labels"),
    ("target", "targets", "y", "class"),
    ("category", "sentiment", "outcome", "species", "classindex", "classid", "labelid"),
)
_TEXT_NAMES = ("text", "sentence", "content", "document", "review")
#: These columns describe a row, and are not learnt from unless the study names them.
_BOOKKEEPING = re.compile(
    r"(?i:|id|idx|index|unnamed: \d+|__.*|.*[_ ]id|split|url|source|meta|metadata|timestamp|date)"
    r"|.*[a-z]I[dD]"
)
#: Numbers in any spelling. One that cannot be read is then reported, and not taken for a word.
_LIKE_A_NUMBER = re.compile(r"[-+(\N{MINUS SIGN}$€£\s]*\d[\d\s.,']*[-)%€\s]*")
_MISSING = ("na", "n/a", "nan", "null", "none", "?", "-")


class Kind(Enum):
    NUMBER = auto()
    LIST = auto()
    IMAGE = auto()
    #: Texts of several words.
    PROSE = auto()
    #: Shorter strings, such as the names of classes.
    NAME = auto()
    EMPTY = auto()
    OTHER = auto()


NUMERIC = (Kind.NUMBER, Kind.LIST)
TEXTUAL = (Kind.PROSE, Kind.NAME)


@dataclass(frozen=True, kw_only=True)
class Roles:
    inputs: list[str]
    #: A text for language modelling has none.
    labels: list[str]
    #: Of every column.
    kinds: dict[str, Kind]

    @property
    def input_kind(self) -> Kind:
        return self.kinds[self.inputs[0]]

    @property
    def note(self) -> str:
        used = self.inputs + self.labels
        parts = [f"the input is {_listed(self.inputs, most=6)}"]
        if self.labels:
            parts.append(f"the label is {_listed(self.labels, most=6)}")
        if unused := [name for name in self.kinds if name and name not in used]:
            parts.append(f"not used: {_listed(unused)}")
        return "; ".join(parts)


def kinds_of(table: Table) -> dict[str, Kind]:
    return _kinds(_first_rows(table))


def column_called(typed: str, table: Table) -> str | None:
    return typed if typed in table.columns else spelling.match(typed, table.columns)


def assign(table: Table, request: Request, held_out: list[Table]) -> Roles:
    """The columns that the study names, and those that are evident."""
    sample = _first_rows(table)
    kinds = _kinds(sample)
    inputs = _named(request.inputs, table)
    labels = _named(request.labels, table)
    if overlap := set(inputs) & set(labels):
        raise InputError(f'columns: "{min(overlap)}" cannot be both the input and the label')

    names_only_a_text = inputs and not labels and kinds[inputs[0]] in TEXTUAL
    is_language = request.objective == CAUSAL_LM or (names_only_a_text and not request.objective)
    # Even for language modelling the label is looked for, so that it is not taken for the text.
    if not labels:
        candidates = {name: kind for name, kind in kinds.items() if name not in inputs}
        labels = _evident_labels(table, sample, candidates, held_out)
    inputs = inputs or _evident_inputs({name: kinds[name] for name in kinds if name not in labels})
    if not inputs:
        raise _unclear(table, "the input")

    roles = Roles(inputs=inputs, labels=[] if is_language else labels, kinds=kinds)
    if is_language and roles.input_kind not in TEXTUAL:
        raise InputError(f'{table.where}: causal-lm needs text, and "{inputs[0]}" holds none')
    if not labels and not is_language:
        others = [name for name in _informative(kinds) if name not in (*inputs, "title")]
        if others or request.objective or roles.input_kind not in TEXTUAL:
            raise _unclear(table, "the label")
    _check(table, roles)
    return roles


def _first_rows(table: Table) -> Rows:
    for rows in table.batches(list(dict.fromkeys(table.columns))):
        return rows
    raise InputError(f"{table.where} has no rows")


def _kinds(sample: Rows) -> dict[str, Kind]:
    return {name: _kind(name, cells) for name, cells in sample.columns.items()}


def _kind(name: str, cells: pa.Array) -> Kind:
    kind = cells.type
    if is_list(kind):
        return Kind.LIST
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
    return Kind.PROSE if words_per_text > 3 or name.lower() in _TEXT_NAMES else Kind.NAME


def _is_like_a_number(text: str) -> bool:
    return not math.isnan(as_number(text)) or _LIKE_A_NUMBER.fullmatch(text) is not None


def _named(typed_names: list[str], table: Table) -> list[str]:
    names = []
    for typed in typed_names:
        # YAML reads `input: a, b` as one string.
        for part in [typed] if column_called(typed, table) else typed.split(","):
            name = column_called(part.strip(), table)
            if name is None:
                raise InputError(
                    f'{table.where} has no column "{part.strip()}"; it has {_listed(table.columns)}'
                )
            names.append(name)
    return list(dict.fromkeys(names))


def _informative(kinds: dict[str, Kind]) -> list[str]:
    return [
        name
        for name, kind in kinds.items()
        if kind is Kind.IMAGE or (kind is not Kind.EMPTY and not _BOOKKEEPING.fullmatch(name))
    ]


def _evident_labels(
    table: Table, sample: Rows, kinds: dict[str, Kind], held_out: list[Table]
) -> list[str]:
    squashed = {name: spelling.squash(name) for name in kinds}
    # Beside a column x, y is a coordinate as often as it is the label.
    has_coordinates = "x" in squashed.values() and len(kinds) > 2
    for usual_names in _LABEL_NAMES:
        named = [name for name in kinds if squashed[name] in usual_names]
        if named := [name for name in named if not (squashed[name] == "y" and has_coordinates)]:
            return named if len(named) == 1 else []
    if not table.has_header and (digit := _label_beside_pixels(table, sample)):
        return digit
    # Kaggle's test.csv has every column but the label.
    for other in held_out:
        if len(absent := [name for name in kinds if not column_called(name, other)]) == 1:
            return absent

    *others, last = _informative(kinds) or [""]
    not_images = [name for name in (*others, last) if name and kinds[name] is not Kind.IMAGE]
    if len(not_images) == 1 and Kind.IMAGE in _kinds(sample).values():
        return not_images if kinds[not_images[0]] in (Kind.NUMBER, Kind.NAME) else []
    ends_in_classes = kinds.get(last) is Kind.NAME and _repeats_itself(sample, last)
    if ends_in_classes and others and all(kinds[name] in NUMERIC for name in others):
        return [last]
    return []


def _repeats_itself(sample: Rows, column: str) -> bool:
    return len(set(sample.as_texts(column))) <= len(sample) / 2


def _label_beside_pixels(table: Table, sample: Rows) -> list[str]:
    """Copies of MNIST have the class first or last. The corner pixel at the other end is black."""
    pixels = len(table.columns) - 1
    if pixels < 64 or math.isqrt(pixels) ** 2 != pixels:
        return []
    ends = [table.columns[0], table.columns[-1]]
    black_share = {end: Counter(sample.as_texts(end))["0"] / len(sample) for end in ends}
    lit = [end for end in ends if black_share[end] < 0.99]
    return lit if len(lit) == 1 else []


def _evident_inputs(kinds: dict[str, Kind]) -> list[str]:
    candidates = _informative(kinds)

    def of_kind(*wanted: Kind) -> list[str]:
        return [name for name in candidates if kinds[name] in wanted]

    texts = [name for name in of_kind(Kind.PROSE) if name.lower() == "text"]
    if named := of_kind(Kind.IMAGE) or texts:
        return named if len(named) == 1 else []
    if of_kind(*NUMERIC):
        return [] if of_kind(Kind.PROSE) else of_kind(*NUMERIC)
    texts = of_kind(Kind.PROSE) or of_kind(Kind.NAME)
    return texts if len(texts) == 1 else []


def _check(table: Table, roles: Roles) -> None:
    counts = Counter(table.columns)
    for name in roles.inputs + roles.labels:
        if counts[name] > 1:
            raise InputError(f'{table.where} has two columns called "{name}"; rename one')
        if roles.kinds[name] is Kind.EMPTY:
            raise InputError(f'{table.where}: column "{name}" is empty')
        if roles.kinds[name] is Kind.OTHER:
            raise InputError(f'{table.where}: column "{name}" holds no numbers, text or images')
    kinds = {roles.kinds[name] for name in roles.inputs}
    if len(roles.inputs) > 1 and not (kinds.issubset(NUMERIC) or kinds.issubset(TEXTUAL)):
        odd = next(name for name in roles.inputs if roles.kinds[name] not in NUMERIC)
        raise InputError(
            f'{table.where}: column "{odd}" does not hold numbers. '
            "The input is one image, or only numbers, or only texts"
        )
    for name in roles.labels:
        if roles.kinds[name] is Kind.IMAGE:
            raise InputError(f'{table.where}: the label "{name}" is an image; save masks as .npz')


def _unclear(table: Table, role: str) -> InputError:
    numbered = "" if table.has_header else "It has no header, so they are numbered. "
    return InputError(
        f"{table.where}: which column is {role}? Its columns are {_listed(table.columns)}. "
        f"{numbered}Name them, as in columns: {{input: [a, b], label: c}}"
    )


def _listed(names: list[str], most: int = _MOST_COLUMNS_LISTED) -> str:
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[: most - 3])}, ..., {names[-1]} ({len(names):,} columns)"
