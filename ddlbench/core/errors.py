"""The errors that ddlbench explains to its users, without a traceback."""

import difflib
from collections.abc import Iterable

_MOST_NAMES_LISTED = 12
_LONGEST_REASON = 500
_LONGEST_MESSAGE = 1500
MPI_ADVICE = "add --mpi=pmix to the site's srun_options, or the type that your MPI needs"


class InputError(ValueError):
    """Something that the user gave cannot be used. It is raised before anything is submitted."""

    def __init__(self, message: str) -> None:
        super().__init__(shortened(message))

    def _render_traceback_(self) -> list[str]:
        """IPython shows this instead of a traceback."""
        return [f"InputError: {self}"]


class MissingData(InputError):
    """A named dataset is not on this machine, and cannot be downloaded."""


class Trouble(RuntimeError):
    """Something other than the user's input stopped a command."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this instead of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class Terminated(BaseException):
    """This process has been told to end, and not by Ctrl-C. A scheduler's jobs must go on."""


class Unsupported(Exception):
    """This one configuration cannot be run. The rest of the study can."""


class Unavailable(Exception):
    """Something that a run needs is not installed, or not present, where it runs."""


def shortened(message: str) -> str:
    """A message may quote a value of any length. Its start says where, and its end what to do."""
    if len(message) <= _LONGEST_MESSAGE:
        return message
    kept = _LONGEST_MESSAGE // 3
    return f"{message[:kept]} ... {message[-kept:]}"


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for an unknown name. It suggests the nearest known one."""
    names = list(known)
    if similar := difflib.get_close_matches(name.lower(), names, n=5):
        # A name with the same letters in another order is the most likely to have been meant.
        anagrams = [other for other in similar if sorted(other) == sorted(name.lower())]
        return f'unknown {kind} "{name}"; did you mean "{(anagrams or similar)[0]}"?'
    if len(names) > _MOST_NAMES_LISTED:
        names = [*names[:_MOST_NAMES_LISTED], "..."]
    return f'unknown {kind} "{name}"; choose from {", ".join(names)}'


def one_line(error: BaseException) -> str:
    """The innermost cause of an error, short enough for a table cell."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    if isinstance(error, InputError | Unsupported | Unavailable):
        return lines[0]
    # torch sends another process's error as the text of its traceback, which ends in the cause.
    if lines[0].startswith(("Caught ", "-- Process ")):
        return lines[-1][:_LONGEST_REASON]
    return f"{type(error).__name__}: {lines[0]}"[:_LONGEST_REASON]
