"""The files that sacrebleu's command reads: one sentence on each line, in UTF-8."""

from collections.abc import Iterable
from pathlib import Path

REFERENCES_FILE = "references.txt"
TRANSLATIONS_FILE = "translations.txt"


def write_lines(path: Path, sentences: Iterable[str]) -> None:
    path.write_bytes("".join(f"{sentence}\n" for sentence in sentences).encode())


def read_lines(path: Path) -> list[str]:
    """Only a line feed ends a line."""
    return path.read_bytes().decode().split("\n")[:-1]
