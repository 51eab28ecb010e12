"""The files that ddlbench makes for people: reports, results, answers and executed notebooks.

Saving one never replaces a user's work, and never fails because of it. See ownership.py.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ddlbench.core import ownership, records
from ddlbench.core.ownership import Author

#: A report may be kept anywhere, so it carries the digest of the rest of its text in this element.
BLANK_SEAL = '<meta name="ddlbench-digest" content="">'
_SEAL = re.compile(rb'<meta name="ddlbench-digest" content="(\w*)">')
#: Jupyter and papermill keep these in a notebook's metadata, and change them by themselves.
_AUTOMATIC_METADATA = ("kernelspec", "language_info", "papermill", "widgets")


@dataclass(frozen=True)
class Document:
    """A file of a study folder whose digest is kept in `.written/`."""

    study: Path
    path: Path
    #: Whether content that has no digest may be ddlbench's, as all that version 0.1.0 wrote is.
    looks_generated: Callable[[bytes], bool]
    essence: ownership.Essence = bytes

    def author_of(self, path: Path) -> Author:
        if ownership.is_replaceable(self.study, path, self.essence):
            return Author.DDLBENCH
        content = ownership.content_of(path)
        if content is None or ownership.is_tracked(self.study, path):
            return Author.USER
        return Author.UNKNOWN if self.looks_generated(content) else Author.USER

    @property
    def place(self) -> Path:
        return ownership.place(self.path, self.author_of)

    def save(self, text: str) -> Path:
        is_same = ownership.content_of(self.path) == text.encode()
        target = self.path if is_same else ownership.make_room(self.path, self.author_of)
        ownership.write(self.study, target, text, self.essence)
        return target


class _Notebook(Document):
    def author_of(self, path: Path) -> Author:
        content = ownership.content_of(path)
        if content is not None and _parsed(content) is None:
            return Author.UNKNOWN  # Nobody can open it, but it may hold the remains of an edit.
        return super().author_of(path)


def save_if_possible(document: Document, text: str) -> Path | None:
    """A study and its report can do without these files."""
    try:
        return document.save(text)
    except OSError as error:
        print(f"{document.path.name} was not written: {error.strerror}")
        return None


def results(study: Path) -> Document:
    return Document(study, study / "results.csv", lambda content: content.startswith(b"run_id,"))


def answer(study: Path) -> Document:
    # Version 0.1.0 wrote no such file, so one that has no digest is the user's.
    return Document(study, study / "answer.json", lambda content: False)


def proposal(study: Path) -> Document:
    return Document(study, study / "proposal.csv", lambda content: False)


def notebook(study: Path, name: str) -> Document:
    return _Notebook(study, study / "notebooks" / f"{name}.ipynb", _was_executed, _what_is_typed)


def _was_executed(content: bytes) -> bool:
    """papermill records itself in each notebook that it writes."""
    parsed = _parsed(content)
    return parsed is not None and "papermill" in parsed["metadata"]


def _what_is_typed(content: bytes) -> bytes:
    """JupyterLab changes the layout, the outputs and some metadata merely by saving a notebook."""
    parsed = _parsed(content)
    if parsed is None:
        return content
    metadata = {key: it for key, it in parsed["metadata"].items() if key not in _AUTOMATIC_METADATA}
    return json.dumps([parsed["cells"], metadata], sort_keys=True).encode()


def _parsed(content: bytes) -> records.Record | None:
    """A notebook's metadata, and its cells without their outputs. None if it is damaged."""
    try:
        stored = json.loads(content)
        cells = [
            [
                cell["cell_type"],
                "".join(cell["source"]),
                cell["metadata"].get("tags") or None,
                cell.get("attachments") or None,
            ]
            for cell in stored["cells"]
        ]
        return {"cells": cells, "metadata": dict(stored["metadata"])}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def author_of_report(path: Path) -> Author:
    if not os.path.lexists(path):
        return Author.DDLBENCH
    if not _starts_like_a_report(path):
        return Author.USER
    content = ownership.content_of(path) or b""
    if seal := _SEAL.search(content):
        blank = content.replace(seal[0], BLANK_SEAL.encode(), 1)
        is_intact = hashlib.sha256(blank).hexdigest().encode() == seal[1]
        return Author.DDLBENCH if is_intact else Author.USER
    return Author.UNKNOWN if b"<footer>Made by ddlbench " in content else Author.USER


def _starts_like_a_report(path: Path) -> bool:
    """This spares reading all of a dataset that was named by mistake."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return bool(re.search(rb"<title>ddlbench (report|proposal)</title>", file.read(1000)))


def report_place(study: Path) -> Path:
    return ownership.place(study / "report.html", author_of_report)


def save_report(path: Path, page: str) -> Path:
    """`page` has a `BLANK_SEAL`. Returns where it was written."""
    digest = hashlib.sha256(page.encode()).hexdigest()
    target = ownership.make_room(path, author_of_report)
    records.write_text(target, page.replace(BLANK_SEAL, BLANK_SEAL.replace('""', f'"{digest}"'), 1))
    return target
