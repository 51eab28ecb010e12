"""Reporting an error in a user's code by its file and line, in place of a traceback."""

import linecache
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ddlbench.core.errors import InputError, Unsupported, one_line
from ddlbench.core.resources import PACKAGE

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALLED = {"site-packages", "dist-packages"}


class Fault(Unsupported):
    """A model, its loss or its metric failed on a dataset. No implementation could run them."""


def is_installed(file: str | Path) -> bool:
    return bool(_INSTALLED.intersection(Path(file).parts))


def is_users_file(file: str | Path) -> bool:
    """Whether it belongs neither to Python, nor to an installed package, nor to ddlbench."""
    path = Path(file)
    if not path.is_absolute() or is_installed(path):
        return False
    return not path.is_relative_to(_STANDARD_LIBRARY) and not path.is_relative_to(PACKAGE)


def place_of(error: BaseException) -> str:
    """The innermost line of the user's code that led to the error, as the end of a sentence."""
    frames = list(traceback.walk_tb(error.__traceback__))
    for frame, line_number in reversed(frames):
        file = frame.f_code.co_filename
        if is_users_file(file):
            linecache.checkcache(file)
            line = linecache.getline(file, line_number).strip()
            return f" at {Path(file).name}:{line_number} `{line}`"
    return ""


def explained(subject: str, error: BaseException) -> str:
    """As in "the loss failed at data.py:7 `return a / b`: ZeroDivisionError: division by zero"."""
    if not isinstance(error, SystemExit):
        return f"{subject} failed{place_of(error)}: {one_line(error)}"
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    parses_arguments = any(Path(file).name == "argparse.py" for file in files)
    deed = "parses the command line" if parses_arguments else "exits"
    return f'{subject} {deed}{place_of(error)}; move that under `if __name__ == "__main__":`'


@contextmanager
def reporting(subject: str, error_class: type[Exception] = Fault) -> Iterator[None]:
    """Whatever the user's code raises in this block becomes an error of this class."""
    try:
        yield
    except (InputError, Unsupported):
        raise
    except (Exception, SystemExit) as error:
        raise error_class(explained(subject, error)) from None
