"""Which of a table's columns are the input and which the label, and what the input is."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from ddlbench.core import spelling
from ddlbench.core.errors import InputError
from ddlbench.core.options import CAUSAL_LM, SEQ2SEQ
from ddlbench.workloads.sources.contents import Request
from ddlbench.workloads.sources.tables.kinds import (
    NUMERIC,
    SHORT_STRINGS,
    TEXTUAL,
    Kind,
    first_rows,
    kinds_of,
)
from ddlbench.workloads.sources.tables.rows import Rows, Table

_MOST_COLUMNS_LISTED = 20
#: The usual names of a label's column. A later group counts only if no earlier one is there.
_LABEL_NAMES = (
    ("label", "labels"),
    ("target", "targets", "y", "class"),
    ("category", "sentiment", "outcome", "species", "classindex", "classid", "labelid"),
)
_TARGET_NAMES = ("label", "target", "output", "summary", "answer", "response")
#: A text may have these columns and still be evidently for language modelling.
_BESIDE_A_TEXT = ("title", "attention_mask", "token_type_ids", "input_ids", "labels")
#: These columns describe a row, and are not learnt from unless the study names them.
_BOOKKEEPING = re.compile(
    r"(?i:|id|idx|index|unnamed: \d+|__.*|.*[_ ]id|split|url|source|meta|metadata|timestamp|date)"
    r"|.*[a-z]I[dD]"
)


@dataclass(frozen=True, kw_only=True)
class Roles:
    inputs: list[str]
    #: A text for language modelling has none.
    labels: list[str]
    #: Of every column.
    kinds: dict[str, Kind]
    #: Whether the label is a text for the model to write.
    has_target_text: bool = False

    @property
    def input_kind(self) -> Kind:
        """NUMBER for a row of numbers and categories, PROSE for any text, IMAGE or TOKENS."""
        kinds = {self.kinds[name] for name in self.inputs}
        if self.has_target_text:
            return Kind.PROSE
        if kinds.intersection(NUMERIC) or (kinds == {Kind.CATEGORY} and len(self.inputs) > 1):
            return Kind.NUMBER
        return Kind.PROSE if kinds.issubset(TEXTUAL) else self.kinds[self.inputs[0]]

    @property
    def is_language(self) -> bool:
        return self.input_kind in (Kind.PROSE, Kind.TOKENS)

    @property
    def note(self) -> str:
        used = self.inputs + self.labels
        parts = [f"the input is {listed(self.inputs, most=6)}"]
        if self.labels:
            parts.append(f"the label is {listed(self.labels, most=6)}")
        if unused := [name for name in self.kinds if name and name not in used]:
            parts.append(f"not used: {listed(unused)}")
        return "; ".join(parts)


def column_called(typed: str, table: Table) -> str | None:
    return typed if typed in table.columns else spelling.match(typed, table.columns)


def assign(table: Table, request: Request, held_out: list[Table]) -> Roles:
    """The columns that the study names, and those that are evident."""
    sample = first_rows(table)
    kinds = kinds_of(table, sample)
    inputs = _named(request.inputs, table)
    labels = _named(request.labels, table)
    if overlap := set(inputs) & set(labels):
        raise InputError(f'columns: "{min(overlap)}" cannot be both the input and the label')

    objective = request.objective or request.text.objective
    if objective == SEQ2SEQ:
        if pair := _source_and_target(table, kinds, inputs, labels):
            return pair
        if request.objective:
            raise InputError(
                f"{table.where}: seq2seq needs a column of source texts and one of target texts. "
                f"Its columns are {listed(table.columns)}. Name them, as in "
                "columns: {input: english, label: german}"
            )

    names_only_a_text = (
        not labels and inputs and Roles(inputs=inputs, labels=[], kinds=kinds).is_language
    )
    is_causal = request.objective == CAUSAL_LM or (
        names_only_a_text and objective in (None, CAUSAL_LM)
    )
    # Even for language modelling the label is looked for, so that it is not taken for the text.
    labels = labels or _evident_labels(table, sample, kinds, inputs, held_out)
    inputs = inputs or _evident_inputs(
        {name: kind for name, kind in kinds.items() if not _gives_away(name, labels, sample, kinds)}
    )
    if not inputs:
        raise _unclear(table, "the input")

    roles = Roles(inputs=inputs, labels=[] if is_causal else labels, kinds=kinds)
    if is_causal and not roles.is_language:
        raise InputError(f'{table.where}: causal-lm needs text, and "{inputs[0]}" holds none')
    if not labels and not is_causal:
        others = [name for name in _informative(kinds) if name not in (*inputs, *_BESIDE_A_TEXT)]
        if others or request.objective or not roles.is_language:
            raise _unclear(table, "the label")
    _check(table, roles)
    return roles


def _source_and_target(
    table: Table, kinds: dict[str, Kind], inputs: list[str], labels: list[str]
) -> Roles | None:
    """Of two columns of text that the study does not name, the first is the source."""
    texts = [name for name in _informative(kinds) if kinds[name] in TEXTUAL]
    others = [name for name in texts if name not in inputs + labels]
    # The bookkeeping of other tables has a column of this name too.
    if len(others) + len(inputs + labels) == 1:
        others = [it for it in kinds if it.lower() == "source" and it not in inputs] + others
    if not labels:
        usual = [name for name in others if spelling.squash(name) in _TARGET_NAMES]
        is_last_left = len(others) == (1 if inputs else 2)
        labels = usual or (others[-1:] if is_last_left else [])
    inputs = inputs or [name for name in others if name not in labels]
    if not inputs or len(labels) != 1 or any(kinds[it] not in TEXTUAL for it in inputs + labels):
        return None
    roles = Roles(inputs=inputs, labels=labels, kinds=kinds, has_target_text=True)
    _check(table, roles)
    return roles


def _named(typed_names: list[str], table: Table) -> list[str]:
    names = []
    for typed in typed_names:
        # YAML reads `input: a, b` as one string.
        for part in [typed] if column_called(typed, table) else typed.split(","):
            name = column_called(part.strip(), table)
            if name is None:
                raise InputError(
                    f'{table.where} has no column "{part.strip()}"; it has {listed(table.columns)}'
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
    table: Table, sample: Rows, all_kinds: dict[str, Kind], inputs: list[str], held_out: list[Table]
) -> list[str]:
    kinds = {name: kind for name, kind in all_kinds.items() if name not in inputs}
    if Kind.TOKENS in all_kinds.values():
        # Beside token ids, a list called labels is only a copy of them for a language model.
        kinds = {name: kind for name, kind in kinds.items() if kind is not Kind.LIST}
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
    if len(not_images) == 1 and Kind.IMAGE in all_kinds.values():
        return not_images if kinds[not_images[0]] in (Kind.NUMBER, *SHORT_STRINGS) else []
    ends_in_classes = kinds.get(last) is Kind.CATEGORY
    if ends_in_classes and others and all(kinds[name] in NUMERIC for name in others):
        return [last]
    return []


def _gives_away(column: str, labels: list[str], sample: Rows, kinds: dict[str, Kind]) -> bool:
    """Whether it is the label, or the label in other words, as species is beside target."""
    if column in labels:
        return True
    if len(labels) != 1 or kinds[column] is not Kind.CATEGORY:
        return False
    cells, classes = sample.as_texts(column), sample.as_texts(labels[0])
    return 1 < len(set(cells)) == len(set(classes)) == len(set(zip(cells, classes, strict=True)))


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
    # Beside the image, there may be the path that it came from.
    pictures = [name for name in of_kind(Kind.IMAGE) if name.lower() in ("image", "img")]
    if named := pictures or of_kind(Kind.IMAGE) or texts or of_kind(Kind.TOKENS):
        return named if len(named) == 1 else []
    if of_kind(Kind.PROSE):
        is_alone = len(of_kind(Kind.PROSE, *NUMERIC)) == 1
        return of_kind(Kind.PROSE) if is_alone else []
    if of_kind(*NUMERIC) or not of_kind(Kind.NAME):
        return of_kind(*NUMERIC, Kind.CATEGORY)
    return of_kind(Kind.NAME) if len(of_kind(*SHORT_STRINGS)) == 1 else []


def _check(table: Table, roles: Roles) -> None:
    counts = Counter(table.columns)
    for name in roles.inputs + roles.labels:
        if counts[name] > 1:
            raise InputError(f'{table.where} has two columns called "{name}"; rename one')
        if roles.kinds[name] is Kind.EMPTY:
            raise InputError(f'{table.where}: column "{name}" is empty')
        if roles.kinds[name] is Kind.OTHER:
            raise InputError(f'{table.where}: column "{name}" holds no numbers, text or images')
    allowed = (*NUMERIC, *SHORT_STRINGS) if roles.input_kind is Kind.NUMBER else TEXTUAL
    odd = [name for name in roles.inputs if roles.kinds[name] not in allowed]
    if odd and len(roles.inputs) > 1:
        raise InputError(
            f'{table.where}: column "{odd[0]}" cannot be joined to the other inputs. '
            "The input is one image, or numbers and categories, or only texts"
        )
    for name in roles.labels:
        if roles.kinds[name] is Kind.IMAGE:
            raise InputError(f'{table.where}: the label "{name}" is an image; save masks as .npz')


def _unclear(table: Table, role: str) -> InputError:
    numbered = "" if table.has_header else "It has no header, so they are numbered. "
    return InputError(
        f"{table.where}: which column is {role}? Its columns are {listed(table.columns)}. "
        f"{numbered}Name them, as in columns: {{input: [a, b], label: c}}"
    )


def listed(names: list[str], most: int = _MOST_COLUMNS_LISTED) -> str:
    if len(names) <= most:
        return ", ".join(name or "(unnamed)" for name in names)
    return f"{', '.join(names[: most - 3])}, ..., {names[-1]} ({len(names):,} columns)"
