"""From a dataset's tables to its contents. The labels are read first, and then the inputs."""

import numpy as np

from ddlbench.core.errors import InputError
from ddlbench.core.options import CLASSIFICATION
from ddlbench.workloads import images
from ddlbench.workloads.sources import splits
from ddlbench.workloads.sources.contents import TRAIN_NAMES, Contents, Request
from ddlbench.workloads.sources.labels import Labels, evident_objective, standard_labels
from ddlbench.workloads.sources.splits import SplitFiles
from ddlbench.workloads.sources.tables import format_of, numeric, pictures, texts, tokenized
from ddlbench.workloads.sources.tables.columnar import ArrowTable, ParquetTable
from ddlbench.workloads.sources.tables.delimited import DelimitedTable
from ddlbench.workloads.sources.tables.jsonlines import JsonTable
from ddlbench.workloads.sources.tables.kinds import NUMERIC, Kind, first_rows, kinds_of
from ddlbench.workloads.sources.tables.roles import Roles, assign, column_called, listed
from ddlbench.workloads.sources.tables.rows import Rows, Table, as_number, is_blank, plain_name
from ddlbench.workloads.sources.tables.selection import (
    HELD_OUT,
    TRAIN,
    UNUSED,
    Selection,
    batches_of,
)
from ddlbench.workloads.sources.tree import Folder

_TABLE_TYPES: dict[str, type[Table]] = {
    **dict.fromkeys(["parquet", "parq", "pq"], ParquetTable),
    "arrow": ArrowTable,
    **dict.fromkeys(["csv", "tsv"], DelimitedTable),
    **dict.fromkeys(["jsonl", "ndjson", "json"], JsonTable),
}
#: Hugging Face gives this label to a sample whose class is not published.
_NO_LABEL = -1


def read(tree: Folder, files: SplitFiles, request: Request) -> Contents:
    train = [_open(tree, name) for name in files.train]
    candidates = {_open(tree, shards[0]): shards for shards in files.held_out}
    roles = assign(train[0], request, held_out=list(candidates))
    notes = [*train[0].notes, roles.note, *splits.shard_notes(files.train)]

    held_out: list[Table] = []
    for first, shards in candidates.items():
        if _has_labels(first, roles.labels):
            held_out = [first, *(_open(tree, name) for name in shards[1:])]
            notes += [f"{splits.in_brief(shards)} is held out", *splits.shard_notes(shards)]
            break
        notes.append(f"{splits.in_brief(shards)} has no labels, and is not used")

    if not roles.labels and roles.input_kind is Kind.TOKENS:
        return texts.token_streams(train, held_out, roles.inputs[0], notes)
    if not roles.labels:
        return texts.for_language_modelling(train, held_out, roles.inputs, notes, request.text)
    if roles.is_language:
        texts.check_size(train + held_out, roles.inputs)
    if roles.has_target_text:
        texts.check_size(train + held_out, roles.labels)
        selection, notes = _select_pairs(train, held_out, roles, notes)
        (target,) = roles.labels
        return tokenized.with_their_targets(selection, roles.inputs, target, request.text, notes)
    has_prose_label = roles.kinds[roles.labels[0]] is Kind.PROSE
    if has_prose_label and request.text.objective and not request.objective:
        both = ", ".join([*roles.inputs, *roles.labels])
        raise InputError(
            f'{train[0].where}: the label "{roles.labels[0]}" holds sentences, which only an '
            "encoder-decoder can learn to write. If they are classes, set objective: "
            f"classification; a language model can learn both with columns: {{input: [{both}]}}"
        )
    selection, labels = _select(train, held_out, roles, request.objective, notes)
    if roles.input_kind is Kind.IMAGE:
        return pictures.read(selection, roles.inputs[0], labels, request)
    if roles.input_kind is Kind.NUMBER:
        return numeric.read(selection, roles, labels)
    if roles.input_kind is Kind.TOKENS:
        return texts.tokens_with_their_labels(selection, roles.inputs[0], labels)
    reader = tokenized if request.text.tokenizer else texts
    return reader.with_their_labels(selection, roles.inputs, labels, request.text)


def has_columns(tree: Folder, names: list[str], columns: list[str]) -> bool:
    """Whether the first of these tables has any of the columns."""
    table = _table_if_readable(tree, names)
    return table is not None and any(column_called(name, table) for name in columns)


def only_describes_images(tree: Folder, names: list[str]) -> bool:
    """Whether the dataset is in folders of images, beside tables that do not list them."""
    in_splits = (name for name in tree.names if images.has_image_suffix(name))
    if not any(splits.split_word(name.rpartition("/")[0]) in TRAIN_NAMES for name in in_splits):
        return False
    table = _table_if_readable(tree, names)
    return table is None or Kind.IMAGE not in kinds_of(table, first_rows(table)).values()


def _table_if_readable(tree: Folder, names: list[str]) -> Table | None:
    """The training table if there is one. Beside other data, a .json file may be anything."""
    try:
        return _open(tree, min(names, key=lambda name: splits.split_word(name) not in TRAIN_NAMES))
    except InputError:
        return None


def _open(tree: Folder, name: str) -> Table:
    return _TABLE_TYPES[format_of(name)](tree, name)


def _has_labels(table: Table, columns: list[str]) -> bool:
    if not columns:
        return True
    if not column_called(columns[0], table):
        return False
    return any(
        not is_blank(cell) and as_number(cell) != _NO_LABEL
        for rows in batches_of(table, columns[:1])
        for cell in rows.columns[columns[0]].to_pylist()
    )


def _select(
    train: list[Table], held_out: list[Table], roles: Roles, objective: str | None, notes: list[str]
) -> tuple[Selection, Labels]:
    """Read the labels, and decide which split each row goes to."""
    where = train[0].where
    train_labels = _labels_of(train, roles, objective)
    values = train_labels + _labels_of(held_out, roles, objective)
    if len({batch.shape[1:] for batch in values}) > 1:
        raise InputError(f"{where}: its labels are lists of different lengths")
    y = _as_numbers_if_all_are(np.concatenate(values), roles)
    row_splits = np.full(len(y), HELD_OUT, np.int8)
    row_splits[: sum(map(len, train_labels))] = TRAIN
    notes = list(notes)
    if y.dtype.kind == "U":
        y, spelling_notes = _in_commonest_spelling(y)
        notes += spelling_notes

    has_class_numbers = roles.labels[0] in train[0].class_label_columns and y.ndim == 1
    if has_class_numbers and (unlabelled := y == _NO_LABEL).any():
        row_splits[unlabelled] = UNUSED
        notes.append(f"{unlabelled.sum():,} rows with the label -1 have no class, and are not used")
    if objective is None and not has_class_numbers:
        objective = evident_objective(
            y[row_splits == TRAIN], f'{where}: column "{roles.labels[0]}"'
        )

    if not held_out and (stated := _stated_splits(train, roles)) is not None:
        row_splits = np.where(row_splits == UNUSED, UNUSED, stated)
        notes.append("its column split says which rows are held out")
    elif not held_out:
        usable = np.flatnonzero(row_splits == TRAIN)
        row_splits[usable[splits.draw_held_out(y[usable], objective, where)]] = HELD_OUT
        notes.append(splits.HELD_OUT_NOTE)
    labels = standard_labels(y[row_splits == TRAIN], y[row_splits == HELD_OUT], objective, where)
    selection = Selection(train + held_out, row_splits)
    return selection, Labels(labels.train, labels.test, notes + labels.notes)


def _select_pairs(
    train: list[Table], held_out: list[Table], roles: Roles, notes: list[str]
) -> tuple[Selection, list[str]]:
    """Decide which split each row goes to, where its label is a text."""
    counts = [
        sum(len(rows) for table in tables for rows in batches_of(table, roles.labels))
        for tables in (train, held_out)
    ]
    row_splits = np.repeat(np.array([TRAIN, HELD_OUT], np.int8), counts)
    if not held_out and (stated := _stated_splits(train, roles)) is not None:
        row_splits = stated
        notes = [*notes, "its column split says which rows are held out"]
    elif not held_out:
        row_splits[splits.draw_held_out(np.zeros(counts[0]), None, train[0].where)] = HELD_OUT
        notes = [*notes, splits.HELD_OUT_NOTE]
    return Selection(train + held_out, row_splits), notes


def _labels_of(tables: list[Table], roles: Roles, objective: str | None) -> list[np.ndarray]:
    """An array for each batch of rows."""
    return [
        _labels_in(rows, roles, objective)
        for table in tables
        for rows in batches_of(table, roles.labels)
    ]


def _labels_in(rows: Rows, roles: Roles, objective: str | None) -> np.ndarray:
    if len(roles.labels) > 1:
        return np.column_stack([rows.as_numbers(name) for name in roles.labels])
    (name,) = roles.labels
    # Among numbers, a word is a mistake, unless the study says that these are classes.
    may_have_names = roles.kinds[name] is Kind.NUMBER and objective == CLASSIFICATION
    if roles.kinds[name] in NUMERIC and not may_have_names:
        return rows.as_numbers(name)
    return rows.as_class_names(name)


def _as_numbers_if_all_are(y: np.ndarray, roles: Roles) -> np.ndarray:
    """As numbers, 2 comes before 10, and 2.0 is the same class."""
    if y.dtype.kind != "U" or roles.kinds[roles.labels[0]] is not Kind.NUMBER:
        return y
    names, positions = np.unique(y, return_inverse=True)
    numbers = np.array([as_number(name) for name in names])
    return numbers[positions] if np.isfinite(numbers).all() else y


def _in_commonest_spelling(y: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """A label that was typed as Cat among many a cat is no class of its own."""
    names, positions, counts = np.unique(y, return_inverse=True, return_counts=True)
    commonest: dict[str, str] = {}
    for name in names[np.argsort(-counts, kind="stable")].tolist():
        commonest.setdefault(plain_name(name), name)
    usual = {name: commonest[plain_name(name)] for name in names.tolist()}
    changes = [f'"{name}" as "{usual[name]}"' for name in usual if usual[name] != name]
    notes = [f"it reads the label {listed(changes, most=6)}"] if changes else []
    return np.array(list(usual.values()))[positions], notes


def _stated_splits(tables: list[Table], roles: Roles) -> np.ndarray | None:
    """The split of each row, if a column called split names a training and a held-out set."""
    column = column_called("split", tables[0])
    if column is None or column in roles.inputs + roles.labels:
        return None
    batches = (rows.as_texts(column) for table in tables for rows in batches_of(table, [column]))
    words = np.concatenate([np.char.lower(np.char.strip(batch)) for batch in batches])
    held_out_word = next((word for word in splits.HELD_OUT_WORDS if word in words), None)
    is_train = np.isin(words, TRAIN_NAMES)
    if held_out_word is None or not is_train.any():
        return None
    return np.select([is_train, words == held_out_word], [TRAIN, HELD_OUT], UNUSED)
