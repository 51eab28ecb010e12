"""The errors that ddlbench words for its users."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave cannot be used. Raised before anything is submitted."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this instead of a traceback."""
        return [f"InputError: {self}"]


class Trouble(RuntimeError):
    """Something other than the input stopped a command."""


class Unsupported(Exception):
    """This one configuration cannot be done; the rest of the study can."""


class Unavailable(Exception):
    """What a run needs is not installed, or not present, where it runs."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """A message for a name that is not known, with the nearest that is."""
    names = list(known)
    if nearest := difflib.get_close_matches(name.lower(), names, n=5):
        # Of the near names, one with the same letters in another order is the likeliest meant.
        best = max(nearest, key=lambda near: sorted(near) == sorted(name.lower()))
        return f'unknown {kind} "{name}"; did you mean "{best}"?'
    more = ", ..." if len(names) > 12 else ""
    return f'unknown {kind} "{name}"; choose from {", ".join(names[:12])}{more}'


def one_line(error: BaseException) -> str:
    """The innermost cause of an error, short enough for a table cell."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, InputError | Unsupported | Unavailable):
        return lines[0]
    if lines and lines[0].startswith("Caught "):  # a loader process's traceback, sent as text
        return lines[-1][:500]
    return ": ".join([type(error).__name__, *lines[:1]])[:500]
