"""Values as Python source code. Whatever text they hold stays text."""

from collections.abc import Mapping
from typing import Any

LINE_LENGTH = 100
#: A longer text is written in pieces, which Python joins again.
_LONGEST_PIECE = 72


class Source(str):
    """An expression, which is written as it is."""


def literal(value: Any, column: int = 0, indent: int = 0) -> str:
    """It begins at `column` of a line that has this `indent`, and goes on below if it is long."""
    flat = _flat(value)
    if column + len(flat) < LINE_LENGTH or isinstance(value, Source):
        return flat
    inner = indent + 4
    if isinstance(value, str):
        brackets = "()"
        lines = [_flat(piece) for piece in _pieces(value)]
    elif isinstance(value, Mapping):
        brackets = "{}"
        keys = [f"{_flat(key)}: " for key in value]
        lines = [
            f"{key}{literal(item, inner + len(key), inner)},"
            for key, item in zip(keys, value.values(), strict=True)
        ]
    elif isinstance(value, list | tuple):
        brackets = "[]" if isinstance(value, list) else "()"
        lines = [f"{literal(item, inner, inner)}," for item in value]
    else:
        return flat
    body = "".join(f"{' ' * inner}{line}\n" for line in lines)
    return f"{brackets[0]}\n{body}{' ' * indent}{brackets[1]}"


def constant(name: str, value: Any) -> str:
    return f"{name} = {literal(value, column=len(name) + 3)}"


def _flat(value: Any) -> str:
    if isinstance(value, Source):
        return value
    if isinstance(value, str):
        # Escapes keep the file readable in any locale, and hide no look-alike letters.
        text = ascii(value)
        return text if '"' in value else f'"{text[1:-1]}"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_flat(key)}: {_flat(it)}" for key, it in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flat, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_flat, value))}{',' if len(value) == 1 else ''})"
    text = repr(value)
    return f'float("{text}")' if text in ("inf", "-inf", "nan") else text


def _pieces(text: str) -> list[str]:
    pieces = [""]
    for character in text:
        if len(ascii(pieces[-1])) > _LONGEST_PIECE:
            pieces.append("")
        pieces[-1] += character
    return pieces
