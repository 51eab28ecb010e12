"""Tables: Parquet, Arrow, CSV, TSV and JSON Lines, with images, text or numbers in their columns.

    reader.py      from the files to a dataset. Start here
    kinds.py       what each column holds
    roles.py       which columns are the input and the label
    rows.py        a table as batches of rows, and their cells as numbers or texts
    columnar.py, delimited.py, jsonlines.py    the file formats
    numeric.py, pictures.py, texts.py          the three kinds of input
    tokenized.py   texts that go through a tokenizer, and pairs of texts
    categories.py, imagepaths.py               one-hot inputs, and the files that rows name

pyarrow is imported only when there is a table to read.
"""

from pathlib import Path

from ddlbench.workloads import images
from ddlbench.workloads.sources.contents import TABLE_SUFFIX, TAR_SUFFIX, Contents, Request
from ddlbench.workloads.sources.splits import SplitFiles, find_splits, split_word
from ddlbench.workloads.sources.tree import Folder, last_part

#: If a folder has its data in several formats, the first of these is read.
_FORMATS = ("parquet", "parq", "pq", "arrow", "jsonl", "ndjson", "csv", "tsv", "json")
#: Kaggle and Hugging Face put these beside the data.
_NOT_DATA = ("submission", "dataset_info", "dataset_dict", "dataset-metadata", "state.json")


def read_file(path: Path, request: Request) -> Contents | None:
    if not TABLE_SUFFIX.search(path.name):
        return None
    from ddlbench.workloads.sources.tables import reader

    return reader.read(Folder(path.parent, [path.name]), SplitFiles([path.name], []), request)


def read_if_asked(tree: Folder, request: Request) -> Contents | None:
    """If the study names columns, a table of them is preferred to whatever else is there."""
    # Beside WebDataset shards, a table only describes them, and `columns` is meant for the shards.
    if not request.names_columns or any(TAR_SUFFIX.search(name) for name in tree.names):
        return None
    if not (names := _table_names(tree)):
        return None
    from ddlbench.workloads.sources.tables import reader

    if not reader.has_columns(tree, names, request.inputs + request.labels):
        return None
    return reader.read(tree, find_splits(tree, names, "table"), request)


def read_folder(tree: Folder, request: Request) -> Contents | None:
    names = _table_names(tree)
    if not names:
        return None
    from ddlbench.workloads.sources.tables import reader

    if reader.only_describes_images(tree, names):
        return None
    return reader.read(tree, find_splits(tree, names, "table"), request)


def format_of(name: str) -> str:
    return name.lower().removesuffix(".gz").rpartition(".")[2]


def _table_names(tree: Folder) -> list[str]:
    names = [
        name
        for name in tree.names
        if TABLE_SUFFIX.search(name) and not any(it in last_part(name).lower() for it in _NOT_DATA)
    ]
    if names:
        # A file such as 17.json beside 17.jpg describes that one image.
        stems = {name.rpartition(".")[0] for name in tree.names if images.has_image_suffix(name)}
        names = [name for name in names if name.removesuffix(".json") not in stems]
    formats = {format_of(name) for name in names if split_word(name)} or set(map(format_of, names))
    preferred = min(formats, key=_FORMATS.index, default=None)
    return [name for name in names if format_of(name) == preferred]
