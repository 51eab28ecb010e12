"""JSON Lines, and JSON files that hold one list of records.

The json module parses them. pyarrow would fix each column's type from the first lines, and so
refuse a 2.5 that follows a thousand whole numbers.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.tables.rows import BATCH_BYTES, BATCH_CELLS, Rows, Table
from ddlbench.workloads.sources.tree import Folder

#: The columns are the keys of this many records at the start.
_HEAD_RECORDS = 200
#: A list has to be parsed whole.
_MOST_LIST_BYTES = 2**28
_MOST_BATCH_RECORDS = 2**13
#: A record's number, its length in the file, and its fields.
_Record = tuple[int, int, dict[str, Any]]


class JsonTable(Table):
    def __init__(self, tree: Folder, name: str) -> None:
        super().__init__(tree, name)
        with self.open_text() as file:
            self._is_a_list = file.read(2**12).lstrip().startswith("[")
        with self.open_text() as file:
            head = [fields for _, _, fields in islice(self._records(file), _HEAD_RECORDS)]
        self.columns = list(dict.fromkeys(chain.from_iterable(head)))
        if not self.columns:
            raise InputError(f"{self.where} is empty")
        if len(head) == 1 and all(isinstance(cell, dict | list) for cell in head[0].values()):
            raise InputError(
                f"{self.where} is one JSON object, not a record for each sample; "
                'from pandas, save it with orient="records"'
            )

    def batches(self, columns: list[str]) -> Iterator[Rows]:
        most = min(_MOST_BATCH_RECORDS, max(1, BATCH_CELLS // len(self.columns)))
        waiting: list[_Record] = []
        size = 0
        with self.open_text() as file:
            for record in self._records(file):
                waiting.append(record)
                size += record[1]
                if len(waiting) >= most or size >= BATCH_BYTES:
                    yield self._as_rows(waiting, columns)
                    waiting = []
                    size = 0
        if waiting:
            yield self._as_rows(waiting, columns)

    @property
    def _unit(self) -> str:
        return "record" if self._is_a_list else "line"

    def _records(self, file: IO[str]) -> Iterator[_Record]:
        for number, size, record in (
            self._of_list(file) if self._is_a_list else self._of_lines(file)
        ):
            if not isinstance(record, dict):
                raise InputError(
                    f"{self.where}, {self._unit} {number} is not an object with named fields"
                )
            yield number, size, record

    def _of_lines(self, file: IO[str]) -> Iterator[tuple[int, int, Any]]:
        for number, line in enumerate(file, start=1):
            if line.strip():
                yield number, len(line), self._parse(line.strip(), first_line=number)

    def _of_list(self, file: IO[str]) -> Iterator[tuple[int, int, Any]]:
        too_large = f"{self.where} is a JSON list of over 256 MiB; save it as JSON Lines"
        if self.size_of([]) > _MOST_LIST_BYTES:
            raise InputError(too_large)
        text = file.read(_MOST_LIST_BYTES + 1)
        if len(text) > _MOST_LIST_BYTES:
            raise InputError(too_large)
        records = self._parse(text, first_line=1)
        for number, record in enumerate(records, start=1):
            yield number, len(text) // len(records), record

    def _parse(self, text: str, first_line: int) -> Any:
        expected = "the file must have one JSON object on each line, or one list of them"
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise InputError(f"{self.where}, line {line}: {error.msg}; {expected}") from None
        except (RecursionError, ValueError) as error:
            raise InputError(f"{self.where}, line {first_line}: {error}") from None

    def _as_rows(self, records: list[_Record], columns: list[str]) -> Rows:
        cells = {name: _array([it.get(name) for _, _, it in records]) for name in columns}
        return Rows(self.where, self._unit, [number for number, _, _ in records], cells)


def _array(cells: list[Any]) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):
        # Cells of mixed types become text, which is then read as a CSV file's would be.
        return pa.array(_as_texts(cells), pa.string())


def _as_texts(cells: Iterable[Any]) -> list[str | None]:
    """Half of an emoji, which JSON allows and UTF-8 does not, becomes a question mark."""
    return [None if cell is None else str(cell).encode(errors="replace").decode() for cell in cells]
