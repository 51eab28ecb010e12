"""Parquet files, and the Arrow files that Hugging Face's `save_to_disk` writes."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

import pyarrow as pa
from pyarrow import parquet

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.tables.rows import BATCH_BYTES, BATCH_CELLS, Rows, Table
from ddlbench.workloads.sources.tree import Folder

_LFS_POINTER = b"version https://git-lfs"
_ARROW_FILE_MAGIC = b"ARROW1"
_READ_BUFFER_BYTES = 2**20


class _ColumnarTable(Table):
    def _take_schema(self, schema: pa.Schema) -> None:
        self.columns = schema.names
        # The description is optional, and other programs may write something else there.
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
            self.class_label_columns = [
                name
                for name, feature in features.items()
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
            ]

    def _as_rows(self, batches: Iterable[pa.RecordBatch], columns: list[str]) -> Iterator[Rows]:
        first = 1
        for batch in batches:
            if len(batch):
                cells = {name: _plain(batch.column(name)) for name in columns}
                yield Rows(self.where, "row", range(first, first + len(batch)), cells)
                first += len(batch)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with self.tree.open(self.name) as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(f"{self.where} is only a Git LFS pointer; run git lfs pull")
            file.seek(0)
            try:
                yield file
            except (pa.ArrowException, OSError) as error:
                cause = str(error).partition("\n")[0]
                raise InputError(f"{self.where} is truncated or damaged ({cause})") from None


class ParquetTable(_ColumnarTable):
    def __init__(self, tree: Folder, name: str) -> None:
        super().__init__(tree, name)
        with self._open() as file:
            reader = parquet.ParquetFile(file)
            self._metadata = reader.metadata
            self._take_schema(reader.schema_arrow)

    def size_of(self, columns: list[str]) -> int:
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        wanted = set(columns)
        return sum(
            chunk.total_uncompressed_size
            for chunk in chunks
            if wanted & {chunk.path_in_schema, chunk.path_in_schema.partition(".")[0]}
        )

    def batches(self, columns: list[str]) -> Iterator[Rows]:
        by_bytes = BATCH_BYTES * self._metadata.num_rows // max(1, self.size_of(columns))
        # A compressed column may grow far beyond its stated size, so rows are limited too.
        size = max(1, min(by_bytes, BATCH_CELLS // len(columns), 2**13))
        with self._open() as file:
            # Otherwise a whole row group is read at once, and it may be the whole file.
            reader = parquet.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
            batches = reader.iter_batches(size, columns=columns, use_threads=False)
            yield from self._as_rows(batches, columns)


class ArrowTable(_ColumnarTable):
    def __init__(self, tree: Folder, name: str) -> None:
        super().__init__(tree, name)
        with self._open() as file:
            self._take_schema(_arrow_stream(file).schema)

    def batches(self, columns: list[str]) -> Iterator[Rows]:
        with self._open() as file:
            yield from self._as_rows(_arrow_stream(file), columns)


def _arrow_stream(file: IO[bytes]) -> pa.RecordBatchReader:
    """Arrow has a format for streams, and another for files."""
    is_file_format = file.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
    file.seek(0)
    if not is_file_format:
        return pa.ipc.open_stream(file)
    reader = pa.ipc.open_file(file)
    batches = map(reader.get_batch, range(reader.num_record_batches))
    return pa.RecordBatchReader.from_batches(reader.schema, batches)


def _plain(cells: pa.Array) -> pa.Array:
    """pandas saves its categories as a dictionary and indices into it."""
    return cells.dictionary_decode() if isinstance(cells, pa.DictionaryArray) else cells
